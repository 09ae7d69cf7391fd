"""Individual samples: sorted lists of them, their details, and their places on the feature map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.calibration import Mask, Verdicts
from store.analysis.requirements import require_scores
from store.analysis.run_results import RunResults
from store.db import thumbnails
from store.db.reader import Store
from store.errors import UserError
from store.records import Series
from store.stats.metrics import Values
from store.wording import command

Order = Literal["highest", "lowest", "nearest"]


class Hit(NamedTuple):
    """An entry of a sample list: the dataset, the sample's index and its score."""

    dataset: str
    sample: int
    value: float


class Box(NamedTuple):
    """A rectangle in the plane of two scores, its borders included."""

    left: float
    right: float
    bottom: float
    top: float

    def holds(self, x: Values, y: Values) -> NDArray[np.bool_]:
        """Return a mask of the points inside."""
        return (x >= self.left) & (x <= self.right) & (y >= self.bottom) & (y <= self.top)


class SampleList:
    """Samples sorted lazily by a key, lowest first. Ties keep dataset and sample order."""

    def __init__(self, values: Mapping[str, Values], keys: Mapping[str, Values]) -> None:
        """A NaN among `keys` leaves that sample out."""
        self._values, self._names = values, list(values)
        self._starts = np.cumsum([0, *map(len, values.values())])
        every = np.concatenate([np.empty(0), *(keys[name] for name in values)])
        self._places = np.flatnonzero(~np.isnan(every))
        self._keys = every[self._places]

    def __len__(self) -> int:
        return len(self._places)

    def hits(self, run: RunResults, start: int = 0, stop: int | None = None) -> list[Hit]:
        """Return the entries from `start` to `stop`. Only the first `stop` samples are sorted."""
        stop = len(self) if stop is None else min(stop, len(self))
        if stop <= start:
            return []
        head = np.flatnonzero(self._keys <= np.partition(self._keys, stop - 1)[stop - 1])
        places = self._places[head[np.argsort(self._keys[head], kind="stable")[start:stop]]]
        owners = self._starts.searchsorted(places, "right") - 1
        rows = (places - self._starts[owners]).tolist()
        names = [self._names[owner] for owner in owners]
        return [
            Hit(name, int(run.samples(name)[row]), float(self._values[name][row]))
            for name, row in zip(names, rows, strict=True)
        ]


def ranked(
    judged: Mapping[str, Verdicts], order: Order, among: Mapping[str, Mask] | None = None
) -> SampleList:
    """List the samples in the masks `among`, or all: by score, or nearest their threshold first."""
    keys = {}
    for name, (_, scores, thresholds) in judged.items():
        key = abs(scores - thresholds) if order == "nearest" else scores
        key = -key if order == "highest" else key
        keys[name] = key if among is None else np.where(among[name], key, np.nan)
    return SampleList({name: each.scores for name, each in judged.items()}, keys)


def in_score_box(x: Mapping[str, Values], y: Mapping[str, Values], box: Box) -> SampleList:
    """The samples in a box, highest x first."""
    return SampleList(x, {n: np.where(box.holds(v, y[n]), -v, np.nan) for n, v in x.items()})


def score_of(run: RunResults, series: Series, dataset: str, sample: int) -> float | None:
    """One sample's score; None if the dataset has no such sample, or leaves it out."""
    samples = run.samples(dataset)
    row = int(samples.searchsorted(sample))
    if row == len(samples) or samples[row] != sample:
        return None
    return float(run.values(series, [dataset])[dataset][row])


class SampleInfo(NamedTuple):
    """A listed sample with its source name, label and predicted class."""

    hit: Hit
    source: str
    label: str | None
    prediction: str | None


def describe(run: RunResults, hits: Sequence[Hit], member: int | None) -> list[SampleInfo]:
    """Look up each sample's source and label, and the prediction of a member or the ensemble."""
    if not hits:
        return []
    where = run.among({hit.dataset for hit in hits})
    if len(hits) <= 1000:
        where += f" AND sample IN ({', '.join(str(int(hit.sample)) for hit in hits)})"
    owner = "IS NULL" if member is None else f"= {int(member)}"
    rows = run.store.rows(
        "SELECT dataset_id, sample, source, label, prediction "
        f"FROM (FROM _store.samples_data WHERE {where}) LEFT JOIN "
        f"(FROM _store.predictions_data WHERE {where} AND member {owner}) "
        "USING (dataset_id, sample)"
    )
    found = {row[:2]: row[2:] for row in rows}
    described = []
    for hit in hits:
        source, *classes = found[run.keys[hit.dataset], hit.sample]
        label, prediction = (None if each is None else run.class_name(each) for each in classes)
        described.append(SampleInfo(hit, source, label, prediction))
    return described


def pictures(run: RunResults, hits: Sequence[Hit]) -> list[bytes | None]:
    """Return each sample's thumbnail JPEG, or None if it is missing or damaged."""
    found: dict[tuple[str, int], bytes | None] = {}
    for name in {hit.dataset for hit in hits}:
        if folder := run.datasets[name].folder:
            samples = [hit.sample for hit in hits if hit.dataset == name]
            jpegs = thumbnails.read(
                run.store.files.root / folder, samples, run.datasets[name].samples
            )
            found |= {(name, sample): jpeg for sample, jpeg in zip(samples, jpegs, strict=True)}
    return [found.get((hit.dataset, hit.sample)) for hit in hits]


@dataclass(frozen=True)
class Detail:
    """One sample's predictions and scores, for each member and for the ensemble (None)."""

    predictions: dict[int | None, tuple[str, float | None]]
    """The predicted class and its probability."""
    scores: dict[Series, float]


def detail(run: RunResults, dataset: str, sample: int) -> Detail:
    """Every prediction and score of one sample."""
    where = f"WHERE {run.among([dataset])} AND sample = {int(sample)}"
    predictions = run.store.rows(
        f"SELECT member, prediction, confidence FROM _store.predictions_data {where} "
        "ORDER BY member NULLS FIRST"
    )
    scores = run.store.rows(f"SELECT score, member, value FROM _store.scores_data {where}")
    return Detail(
        {member: (run.class_name(index), sure) for member, index, sure in predictions},
        {Series(score, member): value for score, member, value in scores},
    )


def original_sizes(store: Store, run: str, dataset: str) -> NDArray[np.int32] | None:
    """Return each image's (width, height) before resizing, or None for imported results."""
    found = store.arrays(
        "SELECT width, height FROM _store.samples_data "
        f"WHERE dataset_id = {store.dataset_id(run, dataset)} AND width IS NOT NULL ORDER BY sample"
    )
    return np.stack([found["width"], found["height"]], axis=1) if len(found["width"]) else None


class MapPoints(NamedTuple):
    """The feature map coordinates of some of a dataset's samples."""

    samples: NDArray[Any]
    x: Values
    y: Values
    rows: NDArray[Any]
    """Their indices among the counted samples."""


@lru_cache(maxsize=1)
def stored_map(run: RunResults) -> dict[str, MapPoints]:
    """Load the feature map, by dataset. Raises `UserError` if the run has none."""
    rows = run.store.arrays(
        "SELECT dataset_id, sample, x::DOUBLE AS x, y::DOUBLE AS y FROM _store.map_data "
        f"WHERE {run.among(run.datasets)}"
    )
    found = {}
    for name in run.datasets:
        own = np.flatnonzero(rows["dataset_id"] == run.keys[name])
        if len(own := own[np.isin(rows["sample"][own], run.samples(name))]):
            samples, x, y = (rows[column][own] for column in ("sample", "x", "y"))
            found[name] = MapPoints(samples, x, y, run.samples(name).searchsorted(samples))
    if found:
        return found
    if run.record.method.startswith("imported"):
        raise UserError(f"The run {run.name} was imported, so it has no features to map.")
    require_scores(run)
    raise UserError(f"The run {run.name} has no map yet. Next: `{command('map', run.name)}`.")


@lru_cache(maxsize=1)
def has_map(run: RunResults) -> bool:
    """Whether the run has a feature map."""
    query = f"SELECT 1 FROM _store.map_data WHERE {run.among(run.datasets)} LIMIT 1"
    return bool(run.store.rows(query))


def missing_from_map(run: RunResults) -> str | None:
    """Return a note if datasets were added or changed after the map was made."""
    if lacking := [name for name in run.named() if name not in stored_map(run)]:
        return (
            f"Not on the map: {', '.join(lacking)}. `{command('map', run.name)}` rebuilds the map."
        )
    return None


def in_map_box(run: RunResults, series: Series, datasets: list[str], box: Box) -> SampleList:
    """The mapped samples in a box, highest score first."""
    values, keys = run.values(series, datasets), {}
    for name, scores in values.items():
        _, x, y, rows = stored_map(run)[name]
        inside = rows[box.holds(x, y)]
        keys[name] = np.full(len(scores), np.nan)
        keys[name][inside] = -scores[inside]
    return SampleList(values, keys)
