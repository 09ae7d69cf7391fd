"""A score's metrics and alarms, split by class or by a key of the metadata."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.calibration import Verdicts
from store.analysis.operating_point import OperatingPoint
from store.analysis.requirements import missing_data_message, missing_labels_message
from store.analysis.run_results import RunResults
from store.analysis.thresholds import StoredScores, Threshold
from store.db.confinement import literal
from store.errors import UserError, unknown
from store.records import CLASS, ID, NO_LABEL, Role, Series
from store.stats.decisions import Proportion, shares_by_class
from store.stats.groups import effective_size
from store.stats.metrics import Sorted
from store.stats.numbers import MISSING, MISSING_NUMBER, plain_numbers
from store.stats.significance import slice_aurocs

NO_VALUE, SEEN_AS = "(none)", "seen as "
_MOST_NUMBERS, _RANGES = 20, 10


HEADER = (
    *("dataset", "role", "value", "samples", "flagged", "flagged_rate", "flagged_low"),
    *("flagged_high", "auroc", "auroc_low", "auroc_high", "error", "error_low", "error_high"),
)


class Grouping(NamedTuple):
    """The assignment of a dataset's samples to slices."""

    names: list[str]
    of_sample: NDArray[np.int64]
    """Each sample's index into `names`."""


def slice_keys(run: RunResults) -> list[str]:
    """List the keys that a run's results can be split by: the class and each metadata key."""
    return list(dict.fromkeys([CLASS, *_keys(run)]))


@lru_cache(maxsize=1)
def usable_keys(run: RunResults) -> list[str]:
    """List those of `slice_keys` that some of the run's samples have."""
    has_classes = CLASS in _keys(run) or any(_classes(run, name) for name in run.named())
    return [key for key in slice_keys(run) if key != CLASS or has_classes]


@lru_cache(maxsize=2)
def groupings(run: RunResults, key: str) -> dict[str, Grouping]:
    """Assign the samples of each dataset to slices by `key`. Many distinct numbers are binned.

    The key `class` means the true class, or the predicted class for an unlabelled dataset.
    """
    if key not in slice_keys(run):
        raise unknown("key", key, slice_keys(run))
    where = f"FROM _store.metadata_data WHERE {run.among(run.named())} AND key = {literal(key)}"
    texts = [text for (text,) in run.store.rows(f"SELECT DISTINCT value {where} ORDER BY 1")]
    of_text = _slice_names(texts, f"the column {key!r} of the run {run.name!r}")
    names = sorted({*of_text, NO_VALUE}, key=_numeric_order)
    position = {name: place for place, name in enumerate(names)}
    renumbered = np.array([position[name] for name in of_text], np.int64)
    rows = run.store.arrays(
        f"SELECT dataset_id, sample, dense_rank() OVER (ORDER BY value) - 1 AS place {where}"
    )
    found = {}
    for dataset in run.named():
        own = rows["dataset_id"] == run.keys[dataset]
        if key == CLASS and (classes := _classes(run, dataset)):
            found[dataset] = classes
        elif own.any():
            places = np.full(run.datasets[dataset].samples, position[NO_VALUE])
            places[rows["sample"][own]] = renumbered[rows["place"][own]]
            found[dataset] = Grouping(names, run.counted(dataset, places))
    return found


class Slice(NamedTuple):
    """The results on those samples of one dataset that share a value."""

    dataset: str
    role: Role
    value: str
    flagged: Proportion
    auroc: tuple[float, float | None, float | None] | None
    """(value, low, high). For a slice of `id`, the mean over the OOD datasets."""
    wrong: Proportion | None


@dataclass(frozen=True)
class Slices:
    """One score's slices: ID and shift, then OOD, then unlabelled, each with the worst first."""

    run: str
    key: str
    series: Series
    threshold: str
    """A sentence that says which threshold was used."""
    slices: list[Slice]


def split_by(stored: StoredScores, key: str, threshold: Threshold | float | None = None) -> Slices:
    """Evaluate each slice. `OperatingPoint.of` gives the default threshold."""
    run, series = stored.run, stored.detection.series
    found = groupings(run, key)
    datasets = [
        n for n in run.named("id", "shift", "ood", "unlabelled", having=[series]) if n in found
    ]
    if not run.has(ID, series):
        raise UserError(missing_data_message(run, "has no ID dataset with this score", ID))
    if not datasets:
        raise UserError(
            missing_labels_message(run, f"has no {key!r} for the images with this score")
        )
    values = stored.values([ID, *datasets, *run.named("ood")])
    of_id, *of_ood = (
        Sorted(values[name], effective_size(run.groups(name)))
        for name in run.named("id", "ood", having=[series])
    )
    point, slices = OperatingPoint.of(stored, threshold), []
    for name, judged in point.verdicts(datasets).items():
        others = {"id": of_ood, "ood": [of_id]}.get(run.datasets[name].role, [])
        slices += _slices(point, name, found[name], judged, others)
    return Slices(run.name, key, series, point.describe(), sorted(slices, key=_worst_first))


def worst_slices(slices: Sequence[Slice], most: int) -> list[Slice]:
    """Return at most `most` slices, divided evenly between ID, OOD and unlabelled ones."""
    kinds: dict[str, list[Slice]] = {}
    for each in slices:
        kinds.setdefault("id" if each.role == "shift" else each.role, []).append(each)
    if len(slices) <= most:
        return list(slices)
    return [each for own in kinds.values() for each in own[: most // len(kinds)]]


def slice_row(each: Slice) -> tuple[object, ...]:
    """Return a slice as a row with the columns `HEADER`. Rates are fractions."""
    flagged, wrong, absent = each.flagged, each.wrong, (None, None, None)
    return (
        *(each.dataset, each.role, each.value, flagged.whole, flagged.part, flagged.rate),
        *flagged.interval,
        *(each.auroc or absent),
        *((wrong.rate, *wrong.interval) if wrong else absent),
    )


@lru_cache(maxsize=1)
def _keys(run: RunResults) -> list[str]:
    query = f"SELECT DISTINCT key FROM _store.metadata_data WHERE {run.among(run.datasets)}"
    return sorted(key for (key,) in run.store.rows(query))


def _classes(run: RunResults, dataset: str) -> Grouping | None:
    names = list(run.record.class_names)
    if run.datasets[dataset].role == "unlabelled":
        classes, names = run.predictions(None, dataset), [SEEN_AS + name for name in names]
    else:
        classes = run.classes(dataset)
    if classes is None:
        return None
    names += map(run.class_name, range(len(names), int(classes.max()) + 1))
    places = np.where(classes == NO_LABEL, len(names), classes).astype(np.int64)
    return Grouping([*names, NO_VALUE], places)


def _slice_names(texts: list[str], where: str) -> list[str]:
    """Return each distinct value's slice name. Numbers are binned if there are many of them."""
    plain = plain_numbers(texts)
    gaps = {text: NO_VALUE for text in texts if text.lower() in MISSING_NUMBER}
    if 2 * len(plain) <= len(texts) - len(gaps):
        return [NO_VALUE if text.lower() in MISSING else text for text in texts]
    names = gaps | {text: number for text, number in plain.items() if number}
    ambiguous = [text for text, number in plain.items() if number is None]
    # 2.685 may be a decimal or a thousands number. If all values have that form, they sort the same
    # either way, so it is no error.
    if ambiguous and (len(ambiguous) < len(plain) or len({"," in text for text in plain}) > 1):
        raise UserError(
            f"In {where}, {ambiguous[0]!r} may be a fraction or a number in the thousands. Save "
            "that column with no thousands separator, and fractions with four or more decimals. "
            "Then score the dataset again."
        )
    if len(plain) > _MOST_NUMBERS:
        names |= _ranges(plain, ambiguous)
    return [names.get(text, text) for text in texts]


def _ranges(plain: dict[str, str | None], ambiguous: list[str]) -> dict[str, str]:
    """Bin numbers into ranges that hold equally many distinct values."""
    values = [
        float(number or text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        for text, number in plain.items()
    ]
    shown = ambiguous or [repr(value).removesuffix(".0") for value in values]
    _, firsts, ranks = np.unique(values, return_index=True, return_inverse=True)
    names: list[str] = []
    for part in np.array_split(firsts, min(_RANGES, len(firsts))):
        names += [f"{shown[part[0]]} to {shown[part[-1]]}"] * len(part)
    return {text: names[rank] for text, rank in zip(plain, ranks.tolist(), strict=True)}


def _numeric_order(name: str) -> tuple[bool, float, str]:
    """Numbers and ranges by value, then other names, then `NO_VALUE`."""
    try:
        return False, float(name.partition(" to ")[0].replace(",", ".")), name
    except ValueError:
        return name == NO_VALUE, math.inf, name


def _slices(
    point: OperatingPoint, dataset: str, grouping: Grouping, judged: Verdicts, others: list[Sorted]
) -> list[Slice]:
    run, counts, values = point.run, point.held_out(dataset), judged.scores
    role = run.datasets[dataset].role
    present, places = np.unique(grouping.of_sample[counts], return_inverse=True)

    groups = run.groups(dataset)

    def shares(hits: NDArray[np.bool_], among: NDArray[np.bool_]) -> dict[int, Proportion]:
        return shares_by_class(hits[among], grouping.of_sample[among], groups[among])

    wrong: dict[int, Proportion] = {}
    labels = None if role == "ood" else run.classes(dataset)
    if labels is not None and (seen := point.stored.known_predictions(dataset)) is not None:
        wrong = shares(labels != seen, counts & (labels != NO_LABEL))
    aurocs: list[tuple[float, float | None, float | None] | None] = [None] * len(present)
    if others:
        columns = slice_aurocs(values[counts], places, groups[counts], others, role == "ood")
        aurocs = [
            (value, None, None) if np.isnan(low) else (value, low, high)
            for value, low, high in zip(*(each.tolist() for each in columns), strict=True)
        ]
    alarms = shares(judged.flagged, counts)
    return [
        Slice(dataset, role, grouping.names[name], flagged, auroc, wrong.get(name))
        for (name, flagged), auroc in zip(alarms.items(), aurocs, strict=True)
    ]


def _worst_first(each: Slice) -> tuple[int, float, float]:
    auroc = each.auroc[0] if each.auroc else 1.0
    if each.role == "ood":
        return 1, auroc, each.flagged.rate
    return 2 if each.role == "unlabelled" else 0, -each.flagged.rate, auroc
