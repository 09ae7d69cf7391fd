"""The inputs of a scoring job: which datasets to add, and how to change the score settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from pipeline.data.benchmarks import find_benchmark
from pipeline.data.in_memory import named_datasets
from pipeline.data.references import DataRef, data_ref
from pipeline.data.spec import split_named
from pipeline.device import Compute
from pipeline.models.patch_cache import PatchCache
from pipeline.progress import Progress
from pipeline.runs import check_name
from pipeline.scores.fit import Head
from pipeline.scores.registry import OPTIONAL_SCORES, SCORES, SETTINGS, settings_of
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import (
    CustomScores,
    CustomSettings,
    add_custom_scores,
    load_custom,
    merge_custom_scores,
    with_custom_settings,
)
from pipeline.scoring.member_scores import (
    stored_head,
)
from store.corruptions import Corruption
from store.db.files import Files
from store.display import NO_CLASSIFIER, average_name
from store.errors import DataWarning, UserError, comma_list, unknown
from store.records import CALIBRATION, ID, Role, RunRecord
from store.run_config import ScoringSettings
from store.wording import NAME, SOURCE, Placeholder, command, option

Where = TypeVar("Where")
ALL, FEW_SHOT = "all", "few_shot"
_BY_NAME_ONLY = {"outliers", "patches"}
"""`all` leaves out the scores with these inputs, which many runs cannot have."""
_NEEDS_IMAGES = "a pass through the network, and so the images, which `rescore` does not read"
_NO_GRADIENTS = "A network in int8 gives no gradients."


# Jobs


@dataclass(frozen=True)
class Request(Generic[Where]):
    """A dataset to add to a run: its name, its role and where its data is."""

    name: str
    role: Role
    where: Where


@dataclass(frozen=True)
class Changes:
    """Changes to a run's score settings and to its set of scores."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """New values by name. None resets a setting to its default."""
    custom: CustomScores = None
    dropped: Sequence[str] = ()
    newest: bool = False
    """Whether to add new built-in scores, and to reset the settings that a migration pinned."""
    added: Sequence[str] = ()
    """The optional built-in scores to add."""
    custom_settings: CustomSettings = None

    def applied(self, files: Files, run: RunRecord, progress: Progress) -> ScoringSettings:
        """Return the run's settings with these changes applied."""
        stored = run.scoring
        added = _applicable(self.added, run, progress)
        is_int8 = self.settings.get("precision", stored.precision) == "int8"
        current = ScoreSettings.of(stored, self.newest)
        current = current.having(_without_gradients(added, progress) if is_int8 else added)
        for name, value in self.settings.items():
            if value is not None and name in SETTINGS and name not in current.declared:
                _refuse_optional_setting(name)
                raise UserError(
                    f"{option(name)} belongs to a score that is newer than the run {run.run!r}. "
                    f"`{command('rescore', run.run)}` adds it."
                )
        current = ScoreSettings.parse({**dict(current), **self.settings})
        optional = [name for name, score in current.built_in.items() if score.optional]
        for name in self.dropped:
            if name not in (*current.custom, *optional):
                raise unknown("custom or optional score", name, [*current.custom, *optional])
        custom = self._custom_scores(current, files, run, progress)
        current = current.having(dropped=[n for n in self.dropped if n not in current.custom])
        current = current.model_copy(update={"custom": custom})
        current = _without_shadowed_scores(stored, current, self.added, progress)
        if is_int8 and (names := [n for n, each in current.built_in.items() if each.perturbations]):
            raise UserError(
                f"The run has {comma_list(names)}. {_NO_GRADIENTS} First drop what takes them: "
                f"`{command('rescore', run.run, drop_score=names)}`."
            )
        new = current.stored()
        if not self.newest:
            pinned = {n: v for n, v in stored.pinned.items() if self.settings.get(n) is None}
            # An experiment resets every setting that its file leaves out, but keeps pinned ones.
            kept = {name: stored.values[name] for name in pinned if name in self.settings}
            new = replace(new, values={**new.values, **kept}, pinned=pinned, subsets=stored.subsets)
        _report_changed_scores(stored, new, progress)
        return new

    def _custom_scores(
        self, current: ScoreSettings, files: Files, run: RunRecord, progress: Progress
    ) -> Mapping[str, Any]:
        """Return the run's custom scores after dropping, adding and configuring some."""
        folder, head = files.run_folder(run.run), cache(lambda: _sample_head(files, run))
        kept = {name: each for name, each in current.custom.items() if name not in self.dropped}
        added = add_custom_scores(self.custom, head, folder, progress)
        for name, each in {} if run.has_classifier else added.items():
            if load_custom(name, each, folder).needs_classifier:
                raise UserError(
                    f"The score {name!r} takes `logits` or `head`, and the network has no head. "
                    "Compute it from `features`."
                )
        merged = merge_custom_scores(kept, added, progress)
        return with_custom_settings(merged, self.custom_settings, folder)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True)
class ScoreJob:
    """A request to score datasets. With none, it updates those that the run already has."""

    run: str
    requests: Sequence[Request[DataRef]]
    compute: Compute
    fit: DataRef | None = None
    changes: Changes = field(default_factory=Changes)
    overwrite: bool = False
    skip_unreadable: bool = False
    ignore_labels: bool = False
    corrupt: Sequence[Corruption] = ()
    outliers: Sequence[DataRef] = ()
    """Confirmed OOD images, which replace the run's earlier ones."""
    cache: PatchCache | None = None
    """Has the outputs of images that the caller has already run the networks on."""

    @property
    def is_bare(self) -> bool:
        """Whether the job adds and changes nothing. Such a job verifies all of the run's files."""
        return not (self.requests or self.corrupt or self.fit or self.outliers or self.changes)


# Datasets


def dataset_requests(given: Mapping[Role, Any]) -> list[Request[DataRef]]:
    """Turn the user's arguments for each role into requests. None is ignored.

    `id` and `calibration` take one dataset each. The other roles take one dataset, a list, or a
    dict by name, and a string may be NAME=SOURCE.
    """
    requests = []
    for role, data in given.items():
        if data is None:
            continue
        if role in (ID, CALIBRATION):
            requests.append(Request(role, role, data_ref(data)))
        else:
            requests += [_request(role, name, each) for name, each in named_datasets(data)]
    return requests


def reviewed_refs(given: Any) -> list[DataRef]:
    """Turn the argument `outliers` or `inliers`, one dataset or a list, into references."""
    if given is None or (isinstance(given, list | tuple) and not given):
        return []
    return [data_ref(each) for _, each in named_datasets(given)]


def benchmark_requests(
    name: str, folder: Path, progress: Progress
) -> tuple[list[Request[DataRef]], DataRef | None]:
    """Return requests for the benchmark's datasets in `folder`, and its fit data if present."""
    benchmark = find_benchmark(name, folder)
    for missing in benchmark.missing:
        progress.warn(str(missing), DataWarning)
    requests = [
        Request(each.name, each.role, data_ref(each.spec))
        for each in benchmark.present
        if each.role != "fit"
    ]
    if not requests:
        remedy = option("data_root", Placeholder("FOLDER"))
        raise UserError(f"{folder.resolve()} has none of the sets of {name}. Give {remedy}.")
    fit = next((data_ref(each.spec) for each in benchmark.present if each.role == "fit"), None)
    return requests, fit


def check_requests(requests: Sequence[Request[Any]]) -> None:
    """Raise if a dataset's name is invalid, reserved or used twice."""
    names = [request.name for request in requests]
    for request in requests:
        check_name("dataset", request.name)
        renamed = option(request.role, {NAME: SOURCE})
        if request.name in (ID, CALIBRATION) and request.name != request.role:
            raise UserError(
                f"The name {request.name!r} belongs to {option(request.name, SOURCE)}. "
                f"Give the dataset another: {renamed}."
            )
        if names.count(request.name) > 1:
            raise UserError(f"Two datasets are named {request.name!r}. Name them with {renamed}.")


def _request(role: Role, name: str | None, data: Any) -> Request[DataRef]:
    if name is None and isinstance(data, str):
        name, ref = split_named(data, data_ref)
    else:
        # A shift set counts as new images, even if a transform derives it from the ID files.
        ref = data_ref(data, originals=role != "shift")
    return Request(ref.name if name is None else name, role, ref)


# Scores and their settings


def optional_names(given: Sequence[str]) -> list[str]:
    """Return the optional scores in `given`, expanding "all". Default scores are ignored."""
    names: list[str] = []
    for each in given:
        name = each.removeprefix(average_name(""))
        if name == ALL:
            names += [n for n, score in OPTIONAL_SCORES.items() if not score.needs & _BY_NAME_ONLY]
        elif name in OPTIONAL_SCORES:
            names.append(name)
        elif name not in SCORES:
            raise unknown("optional score", each, [*OPTIONAL_SCORES, ALL])
    return list(dict.fromkeys(names))


def from_stored_outputs(
    run: RunRecord, asked: Sequence[str], settings: Mapping[str, Any], progress: Progress
) -> list[str]:
    """Like `optional_names`, for `rescore`, which has no images.

    Raises if a score or setting that needs the images is named. "all" skips such scores.
    """

    def remedy(names: str | list[str], **changed: Any) -> str:
        if not run.has_networks:
            return "An imported run has neither."
        listed = [names] if isinstance(names, str) else names
        takes_gradients = any(OPTIONAL_SCORES[each].perturbations for each in listed)
        if takes_gradients and run.scoring.precision == "int8":
            changed["precision"] = "float32"
        return f"Use `{command('score', run.run, with_=names, **changed)}`."

    for name in optional_names([each for each in asked if each != ALL]):
        if OPTIONAL_SCORES[name].image_steps:
            raise UserError(f"The score {name!r} takes {_NEEDS_IMAGES}. {remedy(name)}")
    for name, score in OPTIONAL_SCORES.items():
        own = {setting.name for step in score.image_steps for setting in step.settings}
        if changed := {each: value for each, value in settings.items() if each in own}:
            raise UserError(
                f"New settings of {name!r} take {_NEEDS_IMAGES}. {remedy(name, **changed)}"
            )
    names = optional_names(asked)
    if passed := [name for name in names if OPTIONAL_SCORES[name].perturbations]:
        progress.note(f"{comma_list(passed)} take {_NEEDS_IMAGES}. {remedy(passed)}")
    return [name for name in names if name not in passed]


def _applicable(names: Sequence[str], run: RunRecord, progress: Progress) -> list[str]:
    """Return the optional scores that the run's members can have. Raise if there is none."""
    forms = [OPTIONAL_SCORES[name].for_member(run.has_classifier) for name in names]
    kept = [each.name for each in forms if run.has_classifier or not each.needs_classifier]
    if lacking := [name for name in names if name not in kept]:
        text = f"The run {run.run!r} cannot have {comma_list(lacking, 20)}. {NO_CLASSIFIER}"
        if not kept:
            raise UserError(f"{text} Leave out {option('with_')}.")
        progress.note(text)
    return kept


def _without_gradients(names: Sequence[str], progress: Progress) -> list[str]:
    """Return the optional scores that take no gradient through the network. Raise if none does."""
    kept = [name for name in names if not OPTIONAL_SCORES[name].perturbations]
    if lacking := [name for name in names if name not in kept]:
        text = f"{_NO_GRADIENTS} So the run cannot have {comma_list(lacking)}."
        if not kept:
            remedy = f"Leave out {option('with_')}, or give {option('precision', 'float32')}."
            raise UserError(f"{text} {remedy}")
        progress.note(text)
    return kept


def _refuse_optional_setting(setting: str) -> None:
    """Raise if `setting` belongs to an optional score. Call it only if the run lacks the score."""
    for name, score in OPTIONAL_SCORES.items():
        if setting in settings_of([score]):
            raise UserError(
                f"{option(setting)} belongs to the score {name!r}, which the run lacks. Add "
                f"{option('with_', name)}."
            )


def _without_shadowed_scores(
    old: ScoringSettings, new: ScoreSettings, added: Sequence[str], progress: Progress
) -> ScoreSettings:
    """Drop the optional built-in scores that have the same name as a custom score."""
    taken = [name for name in new.custom if name in OPTIONAL_SCORES]
    for name in taken:
        if name in added or name not in old.custom:
            progress.note(
                f"{name!r} is also a built-in score's name. In this run it stays the custom score. "
                "Give it another name to have both."
            )
    return new.having(dropped=taken)


def _sample_head(files: Files, run: RunRecord) -> Head:
    """Return a head to validate custom scores with: the first member's, or else a dummy."""
    if run.members[0].network.get("head_gives_logits"):
        return stored_head(files, run, run.members[0])
    weight = torch.eye(len(run.class_names) or 2, 8, dtype=torch.float64)
    return Head(weight, weight[:, 0])


def _report_changed_scores(old: ScoringSettings, new: ScoringSettings, progress: Progress) -> None:
    before = old.versions or SCORES
    if moved := [
        n for n, version in old.versions.items() if new.versions.get(n, version) != version
    ]:
        progress.note(f"These scores move to their newest versions: {comma_list(moved, 20)}.")
    if reset := [
        name for name, value in old.pinned.items() if value == old.values[name] != new.values[name]
    ]:
        progress.note(
            f"These settings no longer keep an earlier release's value: {comma_list(reset)}."
        )
    if added := [name for name in new.versions if name not in before and name not in new.custom]:
        progress.note(f"These scores are new to the run: {comma_list(added, 20)}.")
    for name in new.custom:
        if name in new.versions and not (name in old.custom and name in before):
            progress.note(
                f"{name!r} is also a built-in score's name. In this run it stays the custom score, "
                "and no built-in score takes its values. Give it another name to have both."
            )
