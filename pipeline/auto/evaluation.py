"""How good a new detector is: its share of outliers caught, and how it compares with the last one.

Every figure comes from images that the detector was not fitted on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.auto.images import Mask, Pool
from pipeline.auto.split import LEFT_OUT, PARTS, TRAINING, Parts, Split
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.scores.scorer import OutputScorer
from pipeline.scoring.detection import JointScorer
from pipeline.scoring.member_scores import member_scorers
from pipeline.scoring.outputs import FEATURES, Array, Outputs, backbone_key
from pipeline.scoring.seen_images import Digests, seen_sets
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, saved_thresholds
from store.db.auto_settings import split_folder
from store.db.reader import Store
from store.errors import StoreWarning, UserError
from store.records import CALIBRATION, ID, RunRecord
from store.stats.decisions import Proportion, threshold_above_rank
from store.stats.groups import Groups, one_per_group

_FOLDS = 10


# Earlier runs


@dataclass(frozen=True, eq=False)
class EarlierRun:
    """A run that `auto` made of some of the same images."""

    record: RunRecord
    parts: Parts
    """The part that each image of the new data had in it, or `LEFT_OUT`."""
    is_same_data: bool
    """Whether the two share at least half of the smaller one's images."""


def earlier_runs(store: Store, name: str, digests: Digests) -> list[EarlierRun]:
    """Return the other runs that `auto` made of any of these images, oldest first."""
    found = []
    for run in sorted(store.runs(), key=lambda each: (each.created_at, store.run_id(each.run))):
        datasets = {each.dataset for each in store.datasets(run.run)} & {CALIBRATION, ID}
        if run.run == name or not datasets or not split_folder(store.files, run.run).exists():
            continue
        own = {part: store.digests(run.run, part) for part in datasets}
        own[TRAINING] = _fitted_on(store, run, TRAINING)
        parts = np.full(len(digests), LEFT_OUT)
        for part, theirs in own.items():
            parts[np.isin(digests, theirs)] = PARTS.index(part)
        if shared := int((parts != LEFT_OUT).sum()):
            smaller = min(len(digests), sum(map(len, own.values())))
            found.append(EarlierRun(run, parts, 2 * shared >= smaller))
    return found


def earlier_parts(runs: Sequence[EarlierRun], seed: int, images: int) -> Parts:
    """Return each image's part in the last run with this seed that has it, or `LEFT_OUT`."""
    parts = np.full(images, LEFT_OUT)
    for run in runs:
        if run.record.settings.seed == seed:
            parts = np.where(run.parts == LEFT_OUT, parts, run.parts)
    return parts


def _fitted_on(store: Store, run: RunRecord, role: str | None = None) -> Digests:
    sets = [each for each in seen_sets(store, run) if role in (None, each.role)]
    known = [each.digests for each in sets if each.digests is not None]
    return np.concatenate([np.empty(0, np.uint64), *known])


# Detectors on features


class _Verdicts(NamedTuple):
    class_names: NDArray[np.str_]
    flagged: Mask


class _Detector:
    """A run's saved detector, applied to features of its backbone."""

    def __init__(self, run: RunResults, threshold: Threshold) -> None:
        self.run, self.threshold, detection = run, threshold, threshold.detection
        self._score = run.averaged(detection.score) or detection.score
        members = [each for each in run.record.members if each.member in detection.used(run)]
        self.scorers: Sequence[OutputScorer] = list(
            member_scorers(run.store.files, run.record, members, only=self._score)
        )

    def __call__(self, features: Array) -> _Verdicts:
        predictions, scores = self.evaluate(self.scorers, features)
        per_class = np.array([each.value for each in self.threshold.per_class])
        limits = per_class[predictions] if len(per_class) else self.threshold.value
        return _Verdicts(np.array(self.run.record.class_names)[predictions], scores >= limits)

    def evaluate(self, scorers: Sequence[OutputScorer], features: Array) -> tuple[Array, Array]:
        """Return the predictions and scores."""
        joint, batches = JointScorer(self._score, scorers), torch.tensor(features).split(256)
        found = [joint([(each.head(h.double()), h) for each in scorers]) for h in batches]
        predictions, scores = (torch.cat(each).numpy() for each in zip(*found, strict=True))
        return predictions, scores


# The share of outliers caught


class OutOfFold(NamedTuple):
    """For each distinct outlier, whether a detector that was fitted on the others flags it."""

    digests: Digests
    features: Array
    groups: Groups
    flagged: Mask

    @property
    def caught(self) -> Proportion:
        return Proportion.of(self.flagged, self.groups)


def cross_validate(
    run: RunResults, threshold: Threshold, pool: Pool, split: Split
) -> OutOfFold | None:
    """Refit and recalibrate without each fold of the outliers. None if they are one group."""
    if not pool.outliers:
        return None
    outliers, groups = pool.distinct_outliers()
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    if not folds.any():
        return None
    detector, features = _Detector(run, threshold), outliers.features
    assert features is not None
    rows = split.rows(CALIBRATION)
    calibration = pool.features(rows[one_per_group(split.groups[rows])])
    detector(features[:1])  # loads the fitted state that the folds share
    flagged = np.zeros(len(folds), np.bool_)
    for held_out in (folds == fold for fold in np.unique(folds)):
        rest = torch.tensor(features[~held_out]).double()
        scorers = [each.with_outliers(rest) for each in detector.scorers]
        limit = threshold_above_rank(detector.evaluate(scorers, calibration)[1], threshold.rank)
        flagged[held_out] = detector.evaluate(scorers, features[held_out])[1] >= limit
    return OutOfFold(outliers.digests, features, groups, flagged)


# The last detector


class Change(NamedTuple):
    """One figure of the last detector and of the new one, on the same images."""

    metric: str
    """`accuracy`, `false_alarms` or `caught`."""
    dataset: str | None
    """`id`, an OOD set of the last run, or None for the confirmed outliers."""
    before: Proportion
    after: Proportion


class Comparison(NamedTuple):
    """The new detector beside the last one, on images that neither was fitted on."""

    run: str
    changes: list[Change]


def compare_with_last(
    run: RunResults,
    threshold: Threshold,
    pool: Pool,
    split: Split,
    outliers: OutOfFold | None,
    progress: Progress,
) -> Comparison | None:
    """Compare with the last detector that `auto` made of this data before, if there is one."""
    store, order = run.store, run.store.run_id
    for earlier in earlier_runs(store, run.name, pool.images.digests[: pool.size])[::-1]:
        name = earlier.record.run
        saved = saved_thresholds(store, name)
        if earlier.is_same_data and saved and order(name) < order(run.name):
            last, new = _Detector(RunResults(store, name), saved[-1]), _Detector(run, threshold)
            try:
                return Comparison(name, list(_changes(last, new, earlier, pool, split, outliers)))
            except UserError as error:
                progress.warn(f"There is no comparison with {name!r}. {error}", StoreWarning)
                return None
    return None


def _changes(
    last: _Detector,
    new: _Detector,
    earlier: EarlierRun,
    pool: Pool,
    split: Split,
    outliers: OutOfFold | None,
) -> Iterator[Change]:
    store, member, inputs = new.run.store, earlier.record.members[0], pool.inputs
    fitted = np.concatenate([_fitted_on(store, each.run.record) for each in (last, new)])
    same_backbone = backbone_key(member, "") == backbone_key(pool.backbone.member, "")
    old_backbone = replace(
        pool.backbone, run=earlier.record.run, member=member, ranks=ProcessGroup()
    )

    used = split.groups[np.isin(earlier.parts, [PARTS.index(TRAINING), PARTS.index(CALIBRATION)])]
    rows = split.rows(ID)[~np.isin(split.groups[split.rows(ID)], used)]
    if len(rows):
        features, groups = pool.features(rows), split.groups[rows]
        truth = np.array(inputs.classes)[inputs.data.labels[rows]]
        theirs = (
            features if same_backbone else old_backbone.features(inputs.data.source.subset(rows))
        )
        both = last(theirs), new(features)
        right = (Proportion.of(each.class_names == truth, groups) for each in both)
        yield Change("accuracy", ID, *right)
        yield Change("false_alarms", ID, *(Proportion.of(each.flagged, groups) for each in both))

    if outliers is not None:
        learned = np.isin(outliers.digests, _fitted_on(store, earlier.record))
        unseen = ~np.isin(outliers.groups, outliers.groups[learned])
        if unseen.any():
            theirs = outliers.features
            if not same_backbone:
                digests = np.concatenate([each.digests() for each in pool.outliers])
                every = np.concatenate([old_backbone.features(e.source) for e in inputs.outliers])
                theirs = every[np.unique(digests, return_index=True)[1]]
            flags = last(theirs[unseen]).flagged, outliers.flagged[unseen]
            shares = (Proportion.of(each, outliers.groups[unseen]) for each in flags)
            yield Change("caught", None, *shares)

    fitted = np.concatenate([fitted, pool.images.digests])
    for name, dataset in last.run.datasets.items() if same_backbone else ():
        if dataset.role == "ood" and dataset.folder:
            sampling = store.sampling(earlier.record.run, name)
            learned = np.isin(store.digests(earlier.record.run, name), fitted)
            kept = sampling.counted & ~np.isin(sampling.groups, sampling.groups[learned])
            if kept.any():
                precision = earlier.record.scoring.precision
                outputs = Outputs(store.files.root / dataset.folder, dataset.samples, precision)
                features = outputs.read_rows(member, np.flatnonzero(kept), FEATURES)
                flags = last(features).flagged, new(features).flagged
                yield Change(
                    "caught", name, *(Proportion.of(e, sampling.groups[kept]) for e in flags)
                )
