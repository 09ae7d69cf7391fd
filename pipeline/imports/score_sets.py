"""`ScoreSet`: one dataset's imported scores, which can be merged and converted to stored rows."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.data.classes import Labels
from pipeline.imports.score_tables import Values
from store.db.evaluation import average
from store.db.files import array_key, key
from store.db.reader import Store
from store.display import average_name
from store.errors import UserError, comma_list
from store.records import NO_LABEL, Classification, Dataset, DatasetRows, Role, Series
from store.wording import option

_POSITION = re.compile(r"(.*#)?-?[0-9]+")
_BATCH = 1 << 16


class SampleMismatchError(Exception):
    """Two files don't have the same samples. The message says how they differ."""


def describe(series: Series) -> str:
    """Name a (score, member) series in a message."""
    return repr(series.score) + (f" of member {series.member}" if series.member else "")


@dataclass(frozen=True)
class ScoreSet:
    """One dataset's imported scores, without the averages that are derived from them."""

    name: str
    role: Role
    source: str
    scores: Mapping[Series, Values]
    names: Sequence[str] | None
    labels: Labels | None
    predictions: Mapping[int | None, Labels]

    @classmethod
    def stored(cls, store: Store, run: str, dataset: Dataset) -> Self:
        """Read a dataset back from the store."""
        name, series = dataset.dataset, store.series(run, dataset.dataset)
        derived = {Series(average_name(score)) for score, member in series if member}
        scores = {each: store.scores(run, name, *each) for each in series if each not in derived}
        names, labels = list(store.sources(run, name)), store.labels(run, name).astype(np.int64)
        owners = [*range(1, dataset.members + 1), None]
        predictions = {m: store.predictions(run, name, m).astype(np.int64) for m in owners}
        return cls(
            name,
            dataset.role,
            dataset.source,
            scores,
            None if names[-1] == _unnamed(dataset.source, len(names) - 1) else names,
            labels if (labels != NO_LABEL).any() else None,
            {member: found for member, found in predictions.items() if len(found)},
        )

    @property
    def samples(self) -> int:
        return len(next(iter(self.scores.values())))

    def in_order_of(self, other: "ScoreSet") -> "ScoreSet":
        """Reorder the samples to match `other`: by name if both have names, else unchanged."""
        if self.samples != other.samples:
            raise SampleMismatchError(f"{other.samples} samples there and {self.samples} here")
        result = self
        if self.names and other.names and self.names != other.names:
            index = {name: sample for sample, name in enumerate(self.names)}
            if unmatched := sorted(index.keys() ^ set(other.names)):
                raise SampleMismatchError(f"only one of them has {comma_list(unmatched, 3)}")
            if len(index) < self.samples:
                raise SampleMismatchError("their names repeat, and come in another order")
            order = np.array([index[name] for name in other.names])
            result = replace(
                self,
                scores={series: values[order] for series, values in self.scores.items()},
                names=other.names,
                labels=None if self.labels is None else self.labels[order],
                predictions={member: found[order] for member, found in self.predictions.items()},
            )
        if (mine := result.labels) is not None and (theirs := other.labels) is not None:
            differs = (mine != theirs) & (mine != NO_LABEL) & (theirs != NO_LABEL)
            if differs.any():
                raise SampleMismatchError(f"sample {differs.argmax()} has another label")
        return result

    def conflicts(self, other: "ScoreSet") -> list[Series]:
        """The series that both sets have, with different values."""
        shared = [series for series in self.scores if series in other.scores]
        return [
            each for each in shared if not np.array_equal(self.scores[each], other.scores[each])
        ]

    def overwrites(self, series: Series) -> bool:
        """Whether importing this set with `overwrite` removes a stored series.

        That includes a score that changes from ensemble-level to member-level, or back.
        """
        score, member = series
        if member is not None:
            return series in self.scores or Series(score) in self.scores
        of_members = (name for name, member in self.scores if member)
        return series in self.scores or any(score in (s, average_name(s)) for s in of_members)

    def joined(self, new: "ScoreSet") -> "ScoreSet":
        """Merge with a set in the same sample order. `new` wins where both have a series."""
        known = [labels for labels in (self.labels, new.labels) if labels is not None]
        return replace(
            self,
            role=new.role,
            scores={**self.scores, **new.scores},
            names=self.names or new.names,
            labels=np.max(known, axis=0) if known and new.role != "ood" else None,
            predictions={**self.predictions, **new.predictions},
        )

    def members(self) -> dict[str, list[int]]:
        """The members that have each member score."""
        found: dict[str, list[int]] = {}
        for score, member in self.scores:
            if member is not None:
                found.setdefault(score, []).append(member)
        return {score: sorted(members) for score, members in found.items()}

    def with_averages(self, members: int) -> dict[Series, Values]:
        """All series, plus the average of each score that has all of the run's members.

        An average over fewer might cover other members than that of the ID set.
        """
        of_members = self.members()
        scores = {
            Series(s, m): self.scores[Series(s, m)] for s in of_members for m in of_members[s]
        }
        for score, present in of_members.items():
            name = Series(average_name(score))
            if len(present) == members:
                with np.errstate(over="ignore"):  # overflow is reported when writing
                    scores[name] = average([scores[Series(score, each)] for each in present])
            given = self.scores.get(name)
            if given is not None and not (name in scores and _close(given, scores[name])):
                raise UserError(
                    f"In {self.source}, {name.score!r} of {self.name!r} is not the mean of "
                    f"{score!r} over members 1 to {members}. Import every member, or leave one of "
                    f"the two scores out with {option('score')}."
                )
        return scores | {at: values for at, values in self.scores.items() if at not in scores}

    @property
    def fingerprint(self) -> str:
        """A hash that two runs share only if they provably have the same samples in order."""
        names = self.names or ()
        digest = hashlib.sha256()
        # Row numbers would match between any two sets of one size.
        if len(set(names)) == self.samples and not all(map(_POSITION.fullmatch, names)):
            # With the dataset's name, since two folders may both hold 0001.png, 0002.png, …
            digest.update(json.dumps([self.name, names]).encode())
        else:
            for part in sorted(map(array_key, self.scores.values())):
                digest.update(part.encode())
        return digest.hexdigest()[:32]

    def to_store(self, members: int) -> tuple[Dataset, DatasetRows]:
        """The dataset's record and rows. The record changes whenever the rows do."""
        scores = self.with_averages(members)
        recipe = key(
            sorted(f"{series} {array_key(values)}" for series, values in scores.items()),
            sorted(f"{member} {array_key(found)}" for member, found in self.predictions.items()),
            None if self.labels is None else array_key(self.labels),
            self.names,
        )
        dataset = Dataset(
            self.name, self.role, self.samples, members, self.source, self.fingerprint, recipe
        )
        errors = list(self._errors())
        return dataset, DatasetRows(self._samples(), scores, self.predictions, {}, errors)

    def _errors(self) -> Iterator[Classification]:
        if self.labels is not None:
            known = self.labels != NO_LABEL
            for member, predicted in self.predictions.items():
                error = float((predicted != self.labels)[known].mean())
                yield Classification(member, int(known.sum()), error)

    def _samples(self) -> Iterator[pa.RecordBatch]:
        for start in range(0, self.samples, _BATCH):
            span = range(start, min(start + _BATCH, self.samples))
            names = [self.names[at] if self.names else _unnamed(self.source, at) for at in span]
            columns = {"source": pa.array(names, pa.string())}
            if self.labels is not None:
                labels = self.labels[span.start : span.stop]
                columns["label"] = pa.array(labels, mask=labels == NO_LABEL)
            yield pa.record_batch(columns)


def _unnamed(source: str, sample: int) -> str:
    return f"{source.rpartition('/')[2]}#{sample}"


def _close(given: Values, computed: Values) -> bool:
    """Whether the values agree to 0.1% of the largest, which allows for spreadsheet rounding."""
    return bool(np.allclose(given, computed, 0, 1e-3 * np.abs(computed).max()))
