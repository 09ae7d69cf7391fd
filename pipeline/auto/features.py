"""The backbone's features of a source, computed only for images that the store has not seen.

Two images are the same if their pixel digests and thumbnails are. The thumbnail is made from the
network's input, so it also tells apart other transforms or colour profiles of the same pixels.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.data.source import Indices, Source
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.models.members import member_spec
from pipeline.models.patch_cache import PatchCache
from pipeline.progress import Progress
from pipeline.scoring.forward import Pass, forward, store_thumbnails
from pipeline.scoring.member_scores import fit_outputs
from pipeline.scoring.outputs import FEATURES, PATCHES, Array, Outputs
from pipeline.scoring.repair import discard_damaged
from store.db import thumbnails
from store.db.files import SHARD, DamagedFileError, Files, delete, key
from store.db.outputs import patch_output
from store.db.reader import Store
from store.errors import plural
from store.records import Member, RunRecord

Rows = tuple[Outputs, Indices]
"""Some rows of a set's outputs, in ascending order."""


@dataclass(frozen=True)
class FrozenBackbone:
    """The frozen network of a run, which stores each source's features under `folder`."""

    files: Files
    run: str
    member: Member
    precision: str
    folder: Path
    compute: Compute
    ranks: ProcessGroup
    progress: Progress
    cache: PatchCache | None = None
    """Keeps the patch features until the run has a bank. None if the run has no patches."""

    def outputs(self, source: Source) -> Outputs:
        """Return a source's features and thumbnails, computing those that are missing."""
        outputs = Outputs(self.folder / key(source.fingerprint), len(source), self.precision)
        run = RunRecord(self.run, "ensemble", [], [self.member])
        self.ranks.broadcast(lambda: discard_damaged(run, outputs))
        if not self.ranks.broadcast(lambda: outputs.need_images([self.member])):
            return outputs
        donors = self.ranks.broadcast(self._stored_outputs)
        if not donors:
            self._forward(run, Pass(source.name, source, outputs))
            return outputs

        known: dict[int, Array] = {}  # filled only on the main rank

        def find_new() -> Indices:
            store_thumbnails(source, member_spec(self.member).preprocess, outputs, self.progress)
            known.update(self._known_features(outputs, donors))
            return np.setdiff1d(np.arange(len(source)), list(known))

        def merge() -> None:
            if len(new):
                known.update(zip(new.tolist(), fresh.read_all(self.member, FEATURES), strict=True))
            for shard in outputs.shards:
                features = np.stack([known[row] for row in range(*outputs.span(shard))])
                outputs.write_pass(shard, [(self.member, FEATURES, features)])
            delete(outputs.folder / "new")

        new = self.ranks.broadcast(find_new)
        fresh = Outputs(outputs.folder / "new" / key(new.tolist()), len(new), self.precision)
        if reused := len(source) - len(new):
            self.progress.note(
                f"The store has the features of {plural(reused, 'image')} of {source.name}."
            )
        if len(new):
            self.ranks.broadcast(lambda: discard_damaged(run, fresh))
            self._forward(run, Pass(source.name, source.subset(new), fresh, thumbnails=False))
        self.ranks.broadcast(merge)
        return outputs

    def features(self, source: Source) -> Array:
        """Return a source's features, shaped (samples, width)."""
        return self.outputs(source).read_all(self.member, FEATURES)

    def patch_distances(self, run: RunRecord, source: Source) -> Array:
        """Return a source's distances to the patch bank of a run on this backbone."""
        name = key(source.fingerprint)
        stored = (self.files.run_folder(run.run) / kind / name for kind in ("data", "fit"))
        for folder in (*stored, self.folder / name):
            outputs = Outputs(folder, len(source), self.precision, patches=patch_output(run))
            if outputs.complete([self.member]) and not outputs.damaged(run):
                break
        else:
            discard_damaged(run, outputs)
            self._forward(run, Pass(source.name, source, outputs))
        return outputs.read_all(self.member, PATCHES)

    def copy(self, pieces: Sequence[Rows], folder: Path) -> None:
        """Store some rows of several sets as one set, where `train` or `score` will find it."""
        tables = (
            outputs.read_thumbnails(shard).take(rows[rows // SHARD == shard] % SHARD)
            for outputs, rows in pieces
            for shard in np.unique(rows // SHARD).tolist()
        )
        pictures = pa.concat_tables(tables)
        features = np.concatenate([o.read_rows(self.member, rows, FEATURES) for o, rows in pieces])
        target = Outputs(folder, len(features), self.precision)
        for shard in target.shards:
            start, stop = target.span(shard)
            if not target.has_thumbnails(shard):
                thumbnails.write_shard(folder, shard, pictures[start:stop].combine_chunks())
            target.write_pass(shard, [(self.member, FEATURES, features[start:stop])])

    def _forward(self, run: RunRecord, images: Pass) -> None:
        forward(self.files, run, [images], self.compute, self.ranks, self.progress, self.cache)

    def _stored_outputs(self) -> list[Outputs]:
        """List the store's datasets and fit sets that have these features, in this precision."""
        if not self.files.database.exists():
            return []
        found = []
        with Store.open(self.files.database) as store:
            for run in store.runs():
                found += [
                    fit_outputs(self.files, each.data, self.precision) for each in run.fit_sets
                ]
                found += [
                    Outputs(self.files.root / each.folder, each.samples, self.precision)
                    for each in store.datasets(run.run)
                    if each.folder
                ]
        return [each for each in found if each.backbone_folder(self.member).exists()]

    def _known_features(
        self, wanted: Outputs, donors: Sequence[Outputs]
    ) -> Iterator[tuple[int, Array]]:
        """Yield the row and features of each wanted image that a donor has."""
        missing: dict[tuple[int, int], list[int]] = {}
        keys = (each for shard in wanted.shards for each in _image_keys(wanted, shard))
        for row, each in enumerate(keys):
            missing.setdefault(each, []).append(row)
        shards = [(each, shard) for each in donors for shard in each.shards]
        for donor, shard in shards:
            with suppress(DamagedFileError):  # such images are computed again
                keys_here = _image_keys(donor, shard)
                if not missing.keys().isdisjoint(keys_here):
                    stored = donor.read(self.member, shard, FEATURES)
                    for each, features in zip(keys_here, stored, strict=True):
                        yield from ((row, features.copy()) for row in missing.pop(each, ()))


def _image_keys(outputs: Outputs, shard: int) -> list[tuple[int, int]]:
    table = outputs.read_thumbnails(shard)
    jpegs = map(hash, table["jpeg"].to_pylist())
    return list(zip(table["digest"].to_pylist(), jpegs, strict=True))
