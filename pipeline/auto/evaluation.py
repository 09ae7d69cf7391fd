"""How good a new detector is: its share of outliers caught, and how it compares with the last one.

Every figure comes from images that the detector was not fitted on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.auto.images import Mask, Pool
from pipeline.auto.split import LEFT_OUT, PARTS, TRAINING, Parts, Split
from pipeline.data.source import Indices, Source
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.scores.scorer import Outliers, OutputScorer
from pipeline.scoring.datasets import open_unchanged
from pipeline.scoring.detection import JointScorer, MemberOutputs
from pipeline.scoring.member_scores import member_scorers
from pipeline.scoring.outputs import FEATURES, Array, Outputs
from pipeline.scoring.seen_images import Digests, seen_sets
from store.analysis.run_results import RunResults
from store.analysis.thresholds import Threshold, saved_detector
from store.db.auto_settings import read_auto_settings, split_folder
from store.db.outputs import backbone_key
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


def earlier_runs(store: Store, digests: Digests) -> list[EarlierRun]:
    """Return the runs that `auto` made of any of these images, oldest first."""
    found = []
    for run in sorted(store.runs(), key=lambda each: (each.created_at, store.run_id(each.run))):
        datasets = {each.dataset for each in store.datasets(run.run)} & {CALIBRATION, ID}
        if not datasets or not any(split_folder(store.files, run.run).glob("*.npy")):
            continue
        own = {part: store.digests(run.run, part) for part in datasets}
        # Its inliers were not split, so they are new to the data, like the batch they came from.
        settings = read_auto_settings(store.files, run.run)
        inliers = np.array(settings.inlier_digests if settings else [], np.uint64)
        own[TRAINING] = np.setdiff1d(_fitted_on(store, run, TRAINING), inliers)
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
    """Empty texts if the detector has no classes."""
    flagged: Mask


class _Images(NamedTuple):
    """Some images as a detector's scores take them."""

    features: Tensor
    patch_distances: Tensor | None

    def take(self, rows: Array | Tensor) -> "_Images":
        return _Images._make(each if each is None else each[rows] for each in self)


class _Detector:
    """A run's saved detector, applied to the outputs of its backbone."""

    def __init__(self, run: RunResults, threshold: Threshold, pool: Pool) -> None:
        self.run, self.threshold, detection = run, threshold, threshold.detection
        self._score = run.averaged(detection.score) or detection.score
        members = [each for each in run.record.members if each.member in detection.used(run)]
        self.scorers: Sequence[OutputScorer] = list(
            member_scorers(run.store.files, run.record, members, only=self._score)
        )
        self.uses_patches = "patches" in JointScorer(self._score, self.scorers).score.needs
        self.backbone = replace(
            pool.backbone,
            run=run.name,
            member=run.record.members[0],
            precision=run.record.scoring.precision,
            ranks=ProcessGroup(),
            cache=pool.backbone.cache if self.uses_patches else None,
        )

    def images(self, features: Array, sources: Sequence[Source], rows: Indices) -> _Images:
        """Add to `features` the patch distances of the same images: those `rows` of `sources`."""
        if not self.uses_patches:
            return _Images(torch.tensor(features), None)
        found = [self.backbone.patch_distances(self.run.record, each) for each in sources]
        return _Images(torch.tensor(features), torch.tensor(np.concatenate(found)[rows]))

    def __call__(self, images: _Images) -> _Verdicts:
        predictions, scores = self.evaluate(self.scorers, images)
        per_class = np.array([each.value for each in self.threshold.per_class])
        limits = per_class[predictions] if len(per_class) else self.threshold.value
        classes = np.array(self.run.record.class_names or [""])
        return _Verdicts(classes[predictions], scores >= limits)

    def evaluate(self, scorers: Sequence[OutputScorer], images: _Images) -> tuple[Array, Array]:
        """Return the predictions and scores."""
        joint = JointScorer(self._score, scorers)
        found = [
            joint([MemberOutputs(_logits(each, h), h, distances) for each in scorers])
            for h, distances in map(images.take, torch.arange(len(images.features)).split(256))
        ]
        predictions, scores = (torch.cat(each).numpy() for each in zip(*found, strict=True))
        return predictions, scores


def _logits(scorer: OutputScorer, features: Tensor) -> Tensor:
    return scorer.head(features.double()) if scorer.member.has_logits else features[:, :0]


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
    detector, features = _Detector(run, threshold, pool), outliers.features
    assert features is not None
    rows = split.rows(CALIBRATION)
    part, ranked = pool.inputs.data.source.subset(rows), np.arange(len(rows))
    ranked = ranked[one_per_group(split.groups[rows])]
    calibration = detector.images(pool.features(rows[ranked]), [part], ranked)
    images = detector.images(features, *_distinct_outliers(pool))
    detector(images.take(np.arange(1)))  # loads the fitted state that the folds share
    flagged = np.zeros(len(folds), np.bool_)
    for held_out in (folds == fold for fold in np.unique(folds)):
        h, distances = images.take(~held_out)
        scorers = [each.with_outliers(Outliers(h.double(), distances)) for each in detector.scorers]
        limit = threshold_above_rank(detector.evaluate(scorers, calibration)[1], threshold.rank)
        flagged[held_out] = detector.evaluate(scorers, images.take(held_out))[1] >= limit
    return OutOfFold(outliers.digests, features, groups, flagged)


def _distinct_outliers(pool: Pool) -> tuple[list[Source], Indices]:
    digests = np.concatenate([each.digests() for each in pool.outliers])
    return [each.source for each in pool.inputs.outliers], np.unique(digests, return_index=True)[1]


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
    threshold: Threshold
    """The last run's detector: its threshold that was saved last."""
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
    for earlier in earlier_runs(store, pool.images.digests[: pool.size])[::-1]:
        name = earlier.record.run
        if not (earlier.is_same_data and order(name) < order(run.name)):
            continue
        try:
            last = RunResults(store, name)
            before = _Detector(last, saved_detector(last), pool)
            pair = _Pair(before, _Detector(run, threshold, pool), pool)
            changes = [
                *pair.on_test_images(split),
                *pair.on_outliers(outliers),
                *pair.on_ood_sets(),
            ]
            return Comparison(name, pair.last.threshold, changes)
        except UserError as error:
            progress.warn(f"There is no comparison with {name!r}. {error}", StoreWarning)
            break
    return None


class _Pair:
    """Evaluates the last and the new detector on the same images."""

    def __init__(self, last: _Detector, new: _Detector, pool: Pool) -> None:
        self.last, self._new, self._pool = last, new, pool
        self._store, backbones = last.run.store, (last.backbone, pool.backbone)
        self._same_backbone = len({backbone_key(e.member, e.precision) for e in backbones}) == 1
        calibration = self._store.digests(last.run.name, last.threshold.dataset)
        self._seen_by_last = np.r_[_fitted_on(self._store, last.run.record), calibration]

    def on_test_images(self, split: Split) -> Iterator[Change]:
        pool, inputs = self._pool, self._pool.inputs
        unseen = _unrelated(pool.images.digests[: pool.size], split.groups, self._seen_by_last)
        if not len(kept := np.flatnonzero(unseen[split.rows(ID)])):
            return
        rows, sources = split.rows(ID)[kept], [inputs.data.source.subset(split.rows(ID))]
        features, groups = pool.features(rows), split.groups[rows]
        ours = self._new(self._new.images(features, sources, kept))
        both = self._by_last(features, sources, kept), ours
        # If a class was renamed, the last detector's predictions cannot be judged.
        classes = set(self.last.run.record.class_names)
        if classes and classes <= set(inputs.classes):
            truth = np.array(inputs.classes)[inputs.data.labels[rows]]
            yield _change("accuracy", ID, [each.class_names == truth for each in both], groups)
        yield _change("false_alarms", ID, [each.flagged for each in both], groups)

    def on_outliers(self, outliers: OutOfFold | None) -> Iterator[Change]:
        if outliers is None:
            return
        unseen = _unrelated(outliers.digests, outliers.groups, self._seen_by_last)
        if not unseen.any():
            return
        theirs = self._by_last(outliers.features, *_distinct_outliers(self._pool))
        flags = [theirs.flagged[unseen], outliers.flagged[unseen]]
        yield _change("caught", None, flags, outliers.groups[unseen])

    def on_ood_sets(self) -> Iterator[Change]:
        """Use the last run's OOD sets, if its stored features serve both detectors."""
        store, run = self._store, self.last.run.record
        fitted = _fitted_on(store, self._new.run.record)
        used = np.r_[self._seen_by_last, fitted, self._pool.images.digests]
        for name, dataset in self.last.run.datasets.items():
            if not (self._same_backbone and dataset.role == "ood" and dataset.folder):
                continue
            sampling = store.sampling(run.run, name)
            kept = sampling.counted & _unrelated(
                store.digests(run.run, name), sampling.groups, used
            )
            if not kept.any():
                continue
            both, rows, sources = (self.last, self._new), np.flatnonzero(kept), []
            if any(each.uses_patches for each in both):
                skip = bool(store.skipped(run.run, name))
                if (source := open_unchanged(dataset.source, dataset.fingerprint, skip)) is None:
                    continue
                sources = [source]
            folder = store.files.root / dataset.folder
            outputs = Outputs(folder, dataset.samples, run.scoring.precision)
            features = outputs.read_rows(run.members[0], rows, FEATURES)
            flags = [each(each.images(features, sources, rows)).flagged for each in both]
            yield _change("caught", name, flags, sampling.groups[kept])

    def _by_last(self, features: Array, sources: Sequence[Source], rows: Indices) -> _Verdicts:
        """Return the last detector's verdicts, given the new backbone's features."""
        if not self._same_backbone:
            features = np.concatenate([self.last.backbone.features(e) for e in sources])[rows]
        return self.last(self.last.images(features, sources, rows))


def _unrelated(digests: Digests, groups: Groups, others: Digests) -> Mask:
    """Mark the images whose group has none of the `others`."""
    return ~np.isin(groups, groups[np.isin(digests, others)])


def _change(metric: str, dataset: str | None, hits: Sequence[Mask], groups: Groups) -> Change:
    return Change(metric, dataset, *(Proportion.of(each, groups) for each in hits))
