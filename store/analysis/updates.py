"""The commands that update a detector: from reviewed images, or with a new site's images."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from store.analysis.calibration import recalibrate_command
from store.analysis.run_results import RunResults
from store.analysis.thresholds import DetectionScore, saved_detector
from store.db.auto_settings import AutoSettings, read_auto_settings
from store.db.marks import SUFFIX, Mark, MarksFile, Verdict, scored_places
from store.db.originals import source_path
from store.errors import UserError, plural
from store.wording import SOURCE, Placeholder, command

_MARKS_SOURCE = re.compile(rf"(.+{re.escape(SUFFIX)})(::.*)", re.DOTALL)
_FEW_SHOT = "avg_few_shot"
_ARCH = Placeholder("ARCH")
_NORMAL_UNUSED = "Normal marks are not used: only `auto` learns from them."
_LONGEST_STEM = 190
"""A run's name has at most 200 characters, with its version."""


class Reviewed(NamedTuple):
    """The SOURCEs of a run's reviewed images: those that it has learned from, and its marks."""

    outliers: list[str]
    inliers: list[str]
    notes: list[str]
    """What is left out, and why."""


class Step(NamedTuple):
    """A command, and sentences on what it does and what follows."""

    command: str
    notes: list[str]


def marks_file(run: RunResults) -> MarksFile:
    """Return a run's marks. A run that learned from a marks file goes on using it.

    So all versions of a detector share their marks, and a correction replaces the earlier mark.
    """
    own = MarksFile.of_run(run.store.files, run.name)
    outliers, inliers = _learned_sources(run)
    return next(filter(None, (_marks_in(each, own) for each in outliers + inliers)), own)


def reviewed_sources(run: RunResults) -> Reviewed:
    """Return what the next version of a detector should learn from."""
    file = marks_file(run)
    marks = file.read()
    lost = _lost_marks(run, file, marks)
    usable = {mark.verdict for digest, mark in marks.items() if digest not in lost}
    outliers, inliers = _learned_sources(run)
    gone = [each for each in outliers + inliers if not _exists(each) and not _marks_in(each, file)]

    def sources(earlier: Sequence[str], verdict: Verdict) -> list[str]:
        kept = [each for each in earlier if each not in gone and _marks_in(each, file) != file]
        # Keep any other options that the marks were given with, such as labels=none.
        given = (_MARKS_SOURCE.fullmatch(each) for each in earlier if _marks_in(each, file) == file)
        marked = next((f"{file.path}{found[2]}" for found in given if found), file.source(verdict))
        return [*kept, marked] if verdict in usable else kept

    notes = [
        f"The run learned from {each}, which is left out: it is gone, or was passed from Python."
        for each in gone
    ]
    if lost:
        notes.append(
            f"Left out: {plural(len(lost), 'marked image')} whose source is gone, or was passed "
            "from Python. Score the same images from files, and their marks apply again."
        )
    return Reviewed(sources(outliers, "ood"), sources(inliers, "normal"), notes)


def learning_step(run: RunResults) -> Step:
    """Return the command that learns from a run's marks. Raises `UserError` if there is none."""
    outliers, inliers, notes = reviewed = reviewed_sources(run)
    file = marks_file(run)
    if made := _auto_settings(run):
        if not any(_marks_in(each, file) == file for each in outliers + inliers):
            raise UserError(" ".join([*notes, "Mark some images first."]))
        step = _auto_step(run, made, reviewed)
        return Step(step.command, [*step.notes, *notes])
    if not _has_features(run):
        raise UserError(
            f"The networks of {run.name} give no features, so it cannot learn from marks. This "
            f"makes a detector that can: `{_first_auto(run, outliers, inliers)}`."
        )
    if not any(_marks_in(each, file) == file for each in outliers):
        raise UserError(" ".join([*notes, "Mark some images as OOD first.", _NORMAL_UNUSED]))
    fit = None if run.record.active_fit else SOURCE
    threshold = replace(saved_detector(run), detection=DetectionScore(_FEW_SHOT))
    calibrating = recalibrate_command(run, threshold)
    exporting = command("export", run.name, Placeholder("FOLDER"), score=_FEW_SHOT)
    about = [
        f"It adds the score {_FEW_SHOT} to this run. {_NORMAL_UNUSED}",
        *([f"For {SOURCE}, give the images that the network was trained on."] if fit else []),
        f"Then set its threshold with `{calibrating}`, and ship it with `{exporting}`.",
    ]
    return Step(command("score", run.name, fit=fit, outliers=outliers), [*about, *notes])


def new_site_advice(run: RunResults) -> list[str]:
    """Return lines that say how to extend a detector to normal images of a new kind."""
    add = "Label them, add them" if run.record.has_classifier else "Add them"
    if made := _auto_settings(run):
        data = source_path(made.data) or "the data"
        step = _auto_step(run, made, reviewed_sources(run))
        return [f"{add} to {data}, and make a new detector:", step.command]
    if not run.record.has_networks:
        return ["Label them, train the networks on them as well, and import the new results."]
    if not (_has_features(run) and run.record.has_classifier):
        return [f"{add} to the data, and make a new detector:", _first_auto(run)]
    name = _next_run_name(run)
    # A registered network may be one that cannot be trained, but its head can be fitted anew.
    frozen = run.record.method == "registered" or run.record.settings.hyperparameters.get("frozen")
    members = None if frozen else len(run.record.members)
    return [
        "Label them, add some to each of the training, test and calibration images, and then:",
        command("train", name, data=SOURCE, init=run.name, frozen=frozen or None, members=members),
        command("score", name, id=SOURCE, calibration=SOURCE),
        command("calibrate", name, score="avg_fused"),
    ]


def _auto_settings(run: RunResults) -> AutoSettings | None:
    return read_auto_settings(run.store.files, run.name)


def _auto_step(run: RunResults, made: AutoSettings, reviewed: Reviewed) -> Step:
    """Return the `auto` command that made a run, with new names and these reviewed images."""
    name, precision = _next_run_name(run), run.record.scoring.precision
    keywords: dict[str, Any] = {
        "data": made.data if _exists(made.data) else SOURCE,
        "outliers": reviewed.outliers or None,
        "inliers": reviewed.inliers or None,
        **{keyword: _as_typed(keyword, value) for keyword, value in made.options.items()},
        "precision": None if precision == "float32" else precision,
        "export": made.export and _next_version(made.export, os.path.lexists),
    }
    notes = [f"It makes the run {name}, and leaves {run.name} as it is."]
    if keywords["data"] is SOURCE:
        notes.append(f"For {SOURCE}, give the images that were {made.data}.")
    if keywords.get("arch") is _ARCH:
        notes.append(f"For {_ARCH}, give the backbone, which was a module passed from Python.")
    return Step(command("auto", name, **keywords), notes)


def _as_typed(keyword: str, value: Any) -> Any:
    """Return a stored argument of `auto` in a form that both front ends accept."""
    if keyword == "arch" and value.startswith("module:"):
        return _ARCH
    if isinstance(value, list):
        return ("x" if keyword == "size" else ",").join(map(str, value))
    return value


def _first_auto(run: RunResults, outliers: Sequence[str] = (), inliers: Sequence[str] = ()) -> str:
    reviewed = {"outliers": list(outliers) or None, "inliers": list(inliers) or None}
    return command("auto", _next_run_name(run), data=SOURCE, **reviewed)


def _learned_sources(run: RunResults) -> tuple[list[str], list[str]]:
    """Return the SOURCEs of the outliers and of the inliers that a run has learned from."""
    learns = run.members("few_shot")
    outliers = [each.source for each in run.record.fitting.outliers if learns]
    if made := _auto_settings(run):
        return list(dict.fromkeys(made.outliers + outliers)), made.inliers
    return outliers, []


def _marks_in(source: str, sibling: MarksFile) -> MarksFile | None:
    """Return the marks file that a SOURCE names, if it is in the same store as `sibling`."""
    if not (found := _MARKS_SOURCE.fullmatch(source)):
        return None
    named = Path(found[1])
    here = sibling.path.with_name(named.name)
    has_moved_here = not named.exists() and here.exists()
    return MarksFile(here) if has_moved_here or named.resolve() == here.resolve() else None


def _lost_marks(run: RunResults, file: MarksFile, marks: Mapping[int, Mark]) -> set[int]:
    """Return the digests of the marked images that have neither a copy nor a source."""
    sources = {each for each in {mark.source for mark in marks.values()} if _exists(each)}
    moved = [
        digest
        for digest, mark in marks.items()
        if mark.source not in sources and not file.copy_path(digest).exists()
    ]
    places = scored_places(run.store, moved)
    return {digest for digest in moved if not any(_exists(at.source) for at in places[digest])}


def _exists(source: str) -> bool:
    """Whether a stored SOURCE can be opened again: it is built in, or its path exists."""
    return source.startswith("builtin:") or source_path(source) is not None


def _has_features(run: RunResults) -> bool:
    return all(member.has_features for member in run.record.members)


def _next_run_name(run: RunResults) -> str:
    return _next_version(run.name[:_LONGEST_STEM], run.store.run_names().__contains__)


def _next_version(name: str, is_taken: Callable[[str], bool]) -> str:
    """Return the first unused one of NAME-v2, NAME-v3, ..., after any version that it has.

    >>> _next_version("pets-v2", {"pets-v3"}.__contains__)
    'pets-v4'
    """
    found = re.fullmatch(r"(.+)-v([0-9]{1,4})", name)
    stem, version = (found[1], int(found[2])) if found else (name, 1)
    names = (f"{stem}-v{number}" for number in count(version + 1))
    return next(each for each in names if not is_taken(each))
