"""Step 3 of scoring: compute scores and classification metrics from stored logits and features.

No network runs here. The results are files in a folder named by `recipe`, a hash of everything that
they depend on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.classes import Labels
from pipeline.device import CPU
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.scores.declaration import InapplicableError, Score, Step
from pipeline.scores.patch_knn import patch_distances
from pipeline.scores.registry import ALL_SCORES
from pipeline.scores.scorer import EnsembleScorer, members_used, prepared
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import PlannedDataset, stored_dataset
from pipeline.scoring.member_scores import (
    MemberScorer,
    ensemble_scores,
    member_scorers,
    read_perturbed,
    scoring_key,
    why_ensemble_unavailable,
)
from pipeline.scoring.outputs import PATCHES, Outputs, by_backbone
from store.analysis.summary import unstable_score_notes
from store.db.array_files import ColumnFile, write_columns
from store.db.evaluation import (
    Subset,
    SubsetScores,
    ablation_subsets,
    average,
    read_rounding,
    rounding_path,
)
from store.db.files import (
    Files,
    array_key,
    delete,
    is_intact,
    key,
    read_json,
    write_json,
)
from store.db.outputs import member_key
from store.db.reader import Store
from store.display import average_info, average_name
from store.errors import DataWarning
from store.records import (
    NO_LABEL,
    Classification,
    DatasetRows,
    Member,
    RunRecord,
    ScoreInfo,
    Series,
)
from store.stats.metrics import Values

_CHUNK_VALUES = 1 << 17
_FITTED_ROWS = 256
_ECE_BINS = 15
_NOISE_ROWS = 16
_EPSILON = torch.finfo(torch.float32).eps
_NOISE_MARGIN = 32
"""Scales one sample's typical rounding error to the range seen over many samples."""


def recipe(run: RunRecord, labels: Labels | None) -> str:
    """Hash everything that determines a dataset's scores, except for its images."""
    labelled = labels is not None and (labels != NO_LABEL).any()
    members = [member_key(member, run.scoring.precision) for member in run.members]
    return key(members, scoring_key(run), array_key(labels) if labelled else None)


def derivation_of(
    files: Files, run: RunRecord, dataset: PlannedDataset, store: Store | None
) -> "Derivation":
    """Return a dataset's derivation. If the store has the same scores, it keeps their folder.

    Both recipes are computed now, so a stored one is only a name, and `recipe` is free to change.
    """
    name = recipe(run, dataset.counted_labels)
    stored = (
        {(each.dataset, each.fingerprint): each for each in store.datasets(run.run)}
        if store
        else {}
    )
    if store and (old := stored.get((dataset.name, dataset.fingerprint))):
        before = store.run(run.run)
        before = replace(before, members=before.members[: old.members])
        if recipe(before, stored_dataset(store, run.run, old).counted_labels) == name:
            name = old.recipe
    return Derivation(dataset.outputs(files, run), dataset.counted_labels, name)


@dataclass(frozen=True)
class _MemberNotes:
    """By score name: why it was left out, what fitting chose, and its values under noise."""

    left_out: dict[str, str]
    details: dict[str, str]
    disturbed: dict[str, list[float]]
    """The first samples' scores after adding float32 rounding noise to the inputs."""


@dataclass(frozen=True)
class Derivation:
    """Computes one dataset's scores for one recipe. Each step writes a file, and runs once."""

    outputs: Outputs
    labels: Labels | None
    recipe: str

    @property
    def folder(self) -> Path:
        return self.outputs.folder / "scores" / self.recipe

    @property
    def subsets(self) -> Path:
        return self.folder / "subsets.npy"

    @property
    def scratch(self) -> Path:
        """The folder of results that go into the database. It is deleted after publishing."""
        return self.folder / "pending"

    def _member_path(self, member: Member) -> Path:
        return self.scratch / f"member-{member.member}.npy"

    def _notes(self, member: Member) -> _MemberNotes:
        return _MemberNotes(**read_json(self._member_path(member).with_suffix(".findings")))

    def _columns(self, path: Path) -> dict[str, Values]:
        """Map a file of pending scores that this process has written or verified."""
        columns = ColumnFile(path, self.outputs.samples)
        return dict(zip(columns.names, columns.unverified, strict=True))

    def verify_subsets(self) -> None:
        """Verify the files that are kept after publishing."""
        SubsetScores(self.subsets, self.outputs.samples).columns.verify()
        read_rounding(self.subsets)

    def discard_damaged(self, members: Sequence[Member]) -> None:
        """Delete incomplete or damaged files that an interrupted job left behind."""

        def verify(columns: Path, notes: Path) -> None:
            ColumnFile(columns, self.outputs.samples).verify()
            read_json(notes)

        joint = self.scratch / "ensemble.npy"
        steps = {
            self._member_path(each): self._member_path(each).with_suffix(".findings")
            for each in members
        }
        for columns, notes in (steps | {joint: self.scratch / "classification.json"}).items():
            if not is_intact(verify, columns, notes):
                delete(columns)
        if joint.exists() and not is_intact(self.verify_subsets):
            delete(joint)

    def has_member(self, member: Member) -> bool:
        return self._member_path(member).exists()

    def score_member(self, scorer: MemberScorer) -> None:
        """Compute and store all applicable scores of one member."""
        member, device = scorer.member, scorer.device
        left_out = {
            n: why for n, score in scorer.scores.items() if (why := scorer.why_unavailable(score))
        }
        wanted = {name: score for name, score in scorer.scores.items() if name not in left_out}
        needs = {need for score in wanted.values() for need in score.needs}
        outputs = [(member, kind) for kind in ("logits", "features") if kind in needs | {"logits"}]
        of_images: dict[Step, Values] = {
            step: read_perturbed(self.outputs, member, step, scorer.settings)
            for score in wanted.values()
            for step in score.perturbations
        }
        if "patches" in needs:
            of_images[patch_distances] = self.outputs.read_all(member, PATCHES)
        given = of_images | self._shared_feature_scores(scorer)
        with write_columns(self._member_path(member), self.outputs.samples) as columns:
            for rows, (logits, *features) in self._chunks(outputs, "fit" in needs, device):
                known = {step: torch.tensor(v[rows], device=device) for step, v in given.items()}
                batch, chunk = scorer.batch(logits, features[0] if features else None, known), {}
                for name, score in list(wanted.items()):
                    try:
                        chunk[name] = batch(score).cpu().numpy()
                    except InapplicableError as why:
                        left_out[name] = f"For member {member.member}: {why}"
                        del wanted[name]
                columns.append(chunk)
            _, first = next(self._chunks(outputs))
            logits, moved = _add_rounding_noise(member, *first)
            known = {
                step: torch.tensor(v[: len(logits)], device=device) for step, v in of_images.items()
            }
            batch = scorer.batch(
                logits.to(device), None if moved is None else moved.to(device), known
            )
            findings = _MemberNotes(
                left_out,
                {name: text for name, score in wanted.items() if (text := scorer.detail(score))},
                {name: batch(score).tolist() for name, score in wanted.items()},
            )
            write_json(self._member_path(member).with_suffix(".findings"), vars(findings))

    def _shared_feature_scores(self, scorer: MemberScorer) -> dict[Step, Values]:
        """Return the feature-only scores already computed for a member on the same backbone."""
        if scorer.sibling is None:
            return {}
        return {
            scorer.scores[name]: values
            for name, values in self._columns(self._member_path(scorer.sibling)).items()
            if not scorer.scores[name].needs & {"logits", "head", "member", "images"}
        }

    def score_ensemble(self, run: RunRecord) -> None:
        """Compute ensemble and subset scores, predictions and classification metrics."""
        members, settings = run.members, ScoreSettings.of(run.scoring)
        target, samples = self.scratch / "ensemble.npy", self.outputs.samples
        if target.exists() and rounding_path(self.subsets).exists():
            return
        singles = [self._columns(self._member_path(member)) for member in members]
        shared = [name for name in singles[0] if all(name in each for each in singles)]
        left_out = self.left_out(members)
        scores = [
            score
            for score in ensemble_scores(settings, len(members))
            if not why_ensemble_unavailable(score, run, left_out)
        ]
        owners = _predictors(members)
        meters = [_ClassificationMeter(owner) for owner in owners]
        chosen = ablation_subsets(len(members), run.scoring.subsets)
        with write_columns(target, samples) as whole, write_columns(self.subsets, samples) as parts:
            for rows, arrays in self._chunks([(member, "logits") for member in members]):
                logits = prepared(torch.stack(arrays), settings.temperature)
                p = logits.softmax(-1)
                own = {name: [each[name][rows] for each in singles] for name in shared}
                found = _subset_scores(scores, settings, logits, p, own, chosen)
                chunk = {average_name(name): average(values) for name, values in own.items()}
                chunk |= found.pop(chosen[-1])
                if not rows.start:
                    self._measure_rounding(members, scores, settings, arrays, own, chunk)
                all_probabilities = [*p, p.mean(0)]
                for owner, probabilities in zip(owners, all_probabilities, strict=False):
                    confidence, prediction = probabilities.max(-1)
                    chunk[f"prediction {owner}"] = prediction.numpy()
                    chunk[f"confidence {owner}"] = confidence.numpy()
                whole.append(chunk)
                parts.append({(n, s): v for s, values in found.items() for n, v in values.items()})
                if self.labels is not None:
                    _update_meters(
                        meters, logits, all_probabilities, torch.tensor(self.labels[rows]).long()
                    )
            results = [asdict(result) for meter in meters if (result := meter.result())]
            write_json(self.scratch / "classification.json", results)

    def _measure_rounding(
        self,
        members: Sequence[Member],
        scores: list[Score],
        settings: ScoreSettings,
        logits: list[Tensor],
        own: dict[str, list[Values]],
        joint: dict[str, Values],
    ) -> None:
        """Store how much each score changes under rounding noise, measured on the first rows."""
        findings = [self._notes(member).disturbed for member in members]
        moved = {name: [np.array(each[name]) for each in findings] for name in own}
        rows: list[tuple[str, int | None, float]] = []
        for name, values in own.items():
            errors = list(map(_rounding_range, values, moved[name]))
            rows += [(name, m.member, error) for m, error in zip(members, errors, strict=True)]
            rows.append((average_name(name), None, sum(errors) / len(errors)))
        disturbed = [_add_rounding_noise(*each)[0] for each in zip(members, logits, strict=True)]
        z = prepared(torch.stack(disturbed), settings.temperature)
        subset = tuple(range(1, len(members) + 1))
        found = _subset_scores(scores, settings, z, z.softmax(-1), moved, [subset])[subset]
        rows += [(name, None, _rounding_range(joint[name], v)) for name, v in found.items()]
        write_json(rounding_path(self.subsets), rows)

    def left_out(self, members: Sequence[Member]) -> dict[str, str]:
        """Return the member scores that some member lacks, with the first such member's reason."""
        return {n: why for m in reversed(members) for n, why in self._notes(m).left_out.items()}

    def details(self, members: Sequence[Member]) -> dict[str, str]:
        """Return the parameters that fitting chose for the first member, as text by score."""
        return self._notes(members[0]).details

    def rows(self, members: Sequence[Member]) -> DatasetRows:
        """Return the finished results, memory-mapped, without the sample rows."""
        singles = {member.member: self._columns(self._member_path(member)) for member in members}
        joint: dict[str, Any] = self._columns(self.scratch / "ensemble.npy")
        owners = _predictors(members)
        predictions = {owner: joint.pop(f"prediction {owner}") for owner in owners}
        confidences = {owner: joint.pop(f"confidence {owner}") for owner in owners}
        names = [name for name in singles[members[0].member] if average_name(name) in joint]
        scores = {Series(n, m): columns[n] for n in names for m, columns in singles.items()}
        scores |= {Series(name): values for name, values in joint.items()}
        errors = [Classification(**row) for row in read_json(self.scratch / "classification.json")]
        return DatasetRows(None, scores, predictions, confidences, errors)

    def _chunks(
        self, wanted: Sequence[tuple[Member, str]], fitted: bool = False, device: torch.device = CPU
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield the outputs in chunks of rows on `device`. CPU chunks fit in its cache."""
        for shard in self.outputs.shards:
            start, stop = self.outputs.span(shard)
            arrays = [torch.from_numpy(self.outputs.read(m, shard, kind)) for m, kind in wanted]
            size = max(16, _CHUNK_VALUES // max(1, arrays[0].shape[1]))
            size = min(size, _FITTED_ROWS) if fitted else size
            if device.type != "cpu":
                arrays, size = [array.to(device) for array in arrays], stop - start
            for first in range(0, stop - start, size):
                rows = slice(start + first, min(start + first + size, stop))
                yield rows, [array[first : first + size] for array in arrays]


def _predictors(members: Sequence[Member]) -> list[int | None]:
    """List who predicts classes: each member, and None for the ensemble. With no head, nobody."""
    return [*(each.member for each in members), None] if members[0].has_logits else []


def derive_all(
    files: Files,
    run: RunRecord,
    derivations: list[Derivation],
    ranks: ProcessGroup,
    progress: Progress,
    device: torch.device = CPU,
) -> None:
    """Compute the scores of several datasets, dividing the work among the ranks."""
    if not derivations:
        return
    for derivation in ranks.split(derivations):
        derivation.discard_damaged(run.members)
    ranks.barrier()
    groups, mine = ranks.split(by_backbone(run.members)), ranks.split(derivations)
    samples = sum(derivation.outputs.samples for derivation in derivations)
    steps = samples * sum(map(len, groups)) + sum(each.outputs.samples for each in mine)
    with progress.task("Computing scores", steps) as task:
        # One backbone at a time, to limit the fitted state in memory.
        for group in groups:
            for scorer in member_scorers(files, run, group, device=device):
                for derivation in derivations:
                    if not derivation.has_member(scorer.member):
                        derivation.score_member(scorer)
                    task.advance(derivation.outputs.samples)
        ranks.barrier()
        for derivation in mine:
            derivation.score_ensemble(run)
            task.advance(derivation.outputs.samples)
    ranks.barrier()


def score_info(run: RunRecord, derivation: Derivation, progress: Progress) -> list[ScoreInfo]:
    """Describe each of a run's scores, in display order, and report what fitting chose."""
    settings = ScoreSettings.of(run.scoring)
    left_out, details = derivation.left_out(run.members), derivation.details(run.members)
    singles = []
    for name, score in settings.built_in.items():
        if score.level != "member" or name in settings.custom:
            continue
        label = score.label
        if name in details and name not in left_out:
            progress.note(f"Based on the fit data, {name} uses {details[name]}.")
            label = f"{label} ({details[name]})"
        singles.append(ScoreInfo(name, label, left_out.get(name), version=score.version))
    for name in settings.custom:
        label = f"{name} (custom)" if name in ALL_SCORES else name
        singles.append(ScoreInfo(name, label, left_out.get(name)))
    joint = [
        ScoreInfo(
            score.name,
            score.label,
            why_ensemble_unavailable(score, run, left_out),
            "ensemble",
            None if score.counterpart in settings.custom else score.counterpart,
            score.version,
        )
        for score in ensemble_scores(settings, len(run.members))
    ]
    return [*singles, *map(average_info, singles), *joint]


def warn_of_noise(files: Files, run: RunRecord, progress: Progress) -> None:
    """Warn of published scores that vary only by chance or by rounding."""
    with Store.open(files.database) as store:
        for note in unstable_score_notes(run, store.metrics(run.run)):
            progress.warn(note, DataWarning)


def _subset_scores(
    scores: list[Score],
    settings: ScoreSettings,
    logits: Tensor,
    p: Tensor,
    own: dict[str, list[Values]],
    chosen: list[Subset],
) -> dict[Subset, dict[str, Values]]:
    """Compute the ensemble scores of each subset of members, for one chunk of rows."""
    used = {name for score in scores for name in members_used(score)}
    of_members = {name: torch.from_numpy(np.stack(own[name])) for name in used}
    needs = {need for score in scores for need in score.needs}
    stacked = {n: v for n, v in {"logits": logits, "probabilities": p}.items() if n in needs}
    sums: dict[Subset, Tensor] = {}
    found = {}
    for subset in chosen:
        rows = [member - 1 for member in subset]
        # Smaller subsets come first, so most sums take one addition to an earlier sum.
        earlier = sums.get(subset[:-1])
        sums[subset] = p[rows].sum(0) if earlier is None else earlier + p[rows[-1]]
        inputs = {name: values[rows] for name, values in stacked.items()}
        inputs["mean_probabilities"] = sums[subset] / len(rows)
        scorer = EnsembleScorer(settings, inputs, {n: v[rows] for n, v in of_members.items()})
        found[subset] = {s.name: scorer(s).numpy() for s in scores if len(rows) >= s.least_members}
    return found


# Classification metrics


class _ClassificationMeter:
    """Accumulates error, top-5 error, NLL, Brier score and ECE for a member or the ensemble."""

    def __init__(self, member: int | None) -> None:
        self._member, self._count = member, 0
        self._sums = torch.zeros(4, dtype=torch.float64)
        self._overconfidence = torch.zeros(_ECE_BINS, dtype=torch.float64)

    def add(self, p: Tensor, log_p_label: Tensor, labels: Tensor) -> None:
        """Add the labelled rows. `log_p_label` is passed separately because p may underflow."""
        known = labels != NO_LABEL
        p, log_p_label, labels = p[known], log_p_label[known], labels[known]
        confidence, prediction = p.max(-1)
        right, p_label = (prediction == labels).double(), p.gather(-1, labels[:, None])
        # Ties go to the lower class, as they do in the prediction.
        earlier = torch.arange(p.shape[-1]) < labels[:, None]
        outside_top5 = ((p > p_label) | ((p == p_label) & earlier)).sum(-1) >= 5
        brier = p.square().sum(-1) - 2 * p_label[:, 0] + 1
        self._count += len(labels)
        self._sums += torch.stack([1 - right, outside_top5, -log_p_label, brier]).sum(-1)
        bins = ((confidence * _ECE_BINS).ceil().long() - 1).clamp(0, _ECE_BINS - 1)
        self._overconfidence.index_add_(0, bins, confidence - right)

    def result(self) -> Classification | None:
        if not self._count:
            return None
        error, top5_error, nll, brier = (self._sums / self._count).tolist()
        ece = float(self._overconfidence.abs().sum()) / self._count
        return Classification(self._member, self._count, error, top5_error, nll, brier, ece)


def _update_meters(
    meters: list[_ClassificationMeter],
    logits: Tensor,
    all_probabilities: list[Tensor],
    labels: Tensor,
) -> None:
    at_label = labels.clamp(min=0).expand(len(logits), -1)[..., None]
    log_p = logits.log_softmax(-1).gather(-1, at_label)[..., 0]
    of_ensemble = log_p.logsumexp(0) - math.log(len(logits))
    for meter, p, log_p_label in zip(meters, all_probabilities, [*log_p, of_ensemble], strict=True):
        meter.add(p, log_p_label, labels)


# Sensitivity to rounding


def _add_rounding_noise(
    member: Member, logits: Tensor, features: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return a member's first outputs with noise the size of float32 rounding errors.

    This measures how far rounding can move a score. The score's magnitude cannot tell: an MSP of
    1e-20 is exact, while an energy of 1e-7 may be noise.
    """
    generator = torch.Generator().manual_seed(member.member)

    def noise(*shape: int) -> Tensor:
        return _EPSILON * torch.randn(shape, generator=generator, dtype=torch.float64)

    z = logits[:_NOISE_ROWS].double()
    if member.has_logits:
        sizes = z.abs().nan_to_num(posinf=0)
        # A logit near 0 is a difference of larger terms and inherits their rounding error, so its
        # noise has a floor. Each row also gets one shared offset, scaled by its top logit.
        sizes = sizes.maximum(sizes.amax(-1, keepdim=True).clamp(max=1))
        z = z + sizes * noise(*z.shape) + sizes.gather(-1, z.argmax(-1, True)) * noise(len(z), 1)
    if features is None:
        return z, None
    h = features[:_NOISE_ROWS].double()
    return z, h * (1 + noise(*h.shape))


def _rounding_range(values: Values, noisy: Values) -> float:
    """Return the range within which a score's values may differ by rounding alone."""
    with np.errstate(invalid="ignore"):
        moves = np.abs(values[: len(noisy)] - noisy)
    # A quantile, not the maximum: some scores jump when the noise flips a prediction.
    return _NOISE_MARGIN * float(np.quantile(np.nan_to_num(moves, posinf=0), 0.9, method="lower"))
