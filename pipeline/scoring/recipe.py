"""Which scores a run has: changing them, hashing them, computing them and describing them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from pipeline.data.classes import Labels
from pipeline.device import CPU
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.scores.fit import Head
from pipeline.scores.registry import ALL_SCORES, FIRST_MEMBER_SCORES, SETTINGS
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import CustomScores, added_scores
from pipeline.scoring.custom_settings import CustomSettings, keeping_settings, with_custom_settings
from pipeline.scoring.derive import Derivation
from pipeline.scoring.member_scores import (
    MemberScorer,
    ensemble_obstacle,
    ensemble_scores,
    stored_head,
)
from pipeline.scoring.optional import check_has_score, yielding_to_custom
from pipeline.scoring.outputs import by_backbone, member_key
from store.analysis.summary import noise_notes
from store.db.files import Files, array_key, key
from store.db.reader import Store
from store.display import average_info
from store.errors import DataWarning, UserError, listed, unknown
from store.identity import scoring_identity
from store.records import NO_LABEL, RunRecord, ScoreInfo
from store.wording import command, option


def changed_settings(
    files: Files,
    run: RunRecord,
    progress: Progress,
    settings: Mapping[str, Any] | None = None,
    custom: CustomScores = None,
    dropped: Sequence[str] = (),
    newest: bool = False,
    added: Sequence[str] = (),
    custom_settings: CustomSettings = None,
) -> ScoreSettings:
    """A run's settings after some changes. It keeps its scores and their versions, unless `newest`.

    A setting that is None goes back to its default.
    """
    stored = ScoreSettings.model_validate(run.scoring) if run.scoring else ScoreSettings.newest()
    current = (stored.upgraded() if newest else stored).having(added)
    for name, value in (settings or {}).items():
        if value is not None and name in SETTINGS and name not in current.declared:
            check_has_score(name)
            raise UserError(
                f"{option(name)} belongs to a score that is newer than the run {run.run!r}. "
                f"`{command('rescore', run.run)}` adds it."
            )
    current = ScoreSettings.parse({**current.model_dump(), **(settings or {})})
    optional = [name for name, score in current.built_in.items() if score.optional]
    for name in dropped:
        if name not in (*current.custom, *optional):
            raise unknown("custom or optional score", name, [*current.custom, *optional])
    folder = files.run_folder(run.run)
    own = {name: each for name, each in current.custom.items() if name not in dropped}
    new = added_scores(custom, cache(lambda: _trial_head(files, run)), folder, progress)
    own = with_custom_settings(keeping_settings(own, new, progress), custom_settings, folder)
    current = current.having(dropped=[n for n in dropped if n not in current.custom])
    current = yielding_to_custom(
        stored, current.model_copy(update={"custom": own}), added, progress
    )
    _note_versions(stored, current, progress)
    return current


def _trial_head(files: Files, run: RunRecord) -> Head:
    """The first member's last layer, or else a made-up one with the run's number of classes."""
    if run.members[0].network.get("head_gives_logits"):
        return stored_head(files, run, run.members[0])
    weight = torch.eye(len(run.class_names), 8, dtype=torch.float64)
    return Head(weight, weight[:, 0])


def _note_versions(old: ScoreSettings, new: ScoreSettings, progress: Progress) -> None:
    before = old.built_in
    if moved := [n for n, score in new.built_in.items() if before.get(n, score) is not score]:
        progress.note(f"These scores move to their newest versions: {listed(moved, 20)}.")
    if added := [name for name in new.built_in if name not in before and name not in new.custom]:
        progress.note(f"These scores are new to the run: {listed(added, 20)}.")
    for name in new.custom:
        if name in new.built_in and not (name in old.custom and name in before):
            progress.note(
                f"{name!r} is also a built-in score's name. In this run it stays the custom score, "
                "and no built-in score takes its values. Give it another name to have both."
            )


def recipe(run: RunRecord, labels: Labels | None) -> str:
    """A hash of all that decides a dataset's scores, besides its images."""
    settings = ScoreSettings.model_validate(run.scoring)
    fit = settings.active_fit
    labelled = labels is not None and (labels != NO_LABEL).any()
    return key(
        [member_key(member, settings.precision) for member in run.members],
        scoring_identity(settings.model_dump(mode="json")),
        fit and (fit.fingerprint, fit.labels),
        # The first release hashed this list. A later run's scores are in its `versions`.
        FIRST_MEMBER_SCORES,
        array_key(labels) if labelled else None,
    )


def derive_all(
    files: Files,
    run: RunRecord,
    derivations: list[Derivation],
    ranks: ProcessGroup,
    progress: Progress,
    device: torch.device = CPU,
) -> None:
    """Compute the scores of some datasets, shared out among the ranks."""
    if not derivations:
        return
    for derivation in ranks.split(derivations):
        derivation.discard_damaged(run.members)
    ranks.barrier()
    groups, mine = ranks.split(by_backbone(run.members)), ranks.split(derivations)
    samples = sum(derivation.outputs.samples for derivation in derivations)
    steps = samples * sum(map(len, groups)) + sum(each.outputs.samples for each in mine)
    with progress.task("Computing scores", steps) as task:
        # Backbone by backbone, so that only one's fitted state is in memory.
        for group in groups:
            first = None
            for member in group:
                scorer = MemberScorer(files, run, member, first, device=device)
                first = first or scorer
                for derivation in derivations:
                    if not derivation.has_member(member):
                        derivation.score_member(scorer)
                    task.advance(derivation.outputs.samples)
        ranks.barrier()
        for derivation in mine:
            derivation.score_ensemble(run.members, ScoreSettings.model_validate(run.scoring))
            task.advance(derivation.outputs.samples)
    ranks.barrier()


def score_info(run: RunRecord, derivation: Derivation, progress: Progress) -> list[ScoreInfo]:
    """What each of a run's scores is, in display order. Notes what fitting chose."""
    settings = ScoreSettings.model_validate(run.scoring)
    left_out, details = derivation.left_out(run.members), derivation.details(run.members)
    singles = []
    for name, score in settings.built_in.items():
        if score.level != "member" or name in settings.custom:
            continue
        label = score.label
        if name in details and name not in left_out:
            progress.note(f"To suit the fit data, {name} uses {details[name]}.")
            label = f"{label} ({details[name]})"
        singles.append(ScoreInfo(name, label, left_out.get(name), version=score.version))
    for name in settings.custom:
        label = f"{name} (custom)" if name in ALL_SCORES else name
        singles.append(ScoreInfo(name, label, left_out.get(name)))
    joint = [
        ScoreInfo(
            score.name,
            score.label,
            ensemble_obstacle(score, settings, left_out),
            "ensemble",
            None if score.counterpart in settings.custom else score.counterpart,
            score.version,
        )
        for score in ensemble_scores(settings, len(run.members))
    ]
    return [*singles, *map(average_info, singles), *joint]


def warn_of_noise(files: Files, run: RunRecord, progress: Progress) -> None:
    """Warn of a published run's scores that vary by chance, or only by rounding."""
    with Store.open(files.database) as store:
        for note in noise_notes(run, store.metrics(run.run)):
            progress.warn(note, DataWarning)
