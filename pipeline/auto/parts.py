"""The parts of a split as ordinary sources, and the one backbone pass that serves them all.

Grouping needs the features of every image before there is a split. They are computed once, and
then copied to where training and scoring look for each part's.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.auto.split import PARTS, TRAINING, Split
from pipeline.data.references import DataRef, InMemory, OnDisk
from pipeline.data.related import Images, find_groups
from pipeline.data.source import Indices, Source
from pipeline.device import Compute
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress
from pipeline.scoring.forward import Pass, forward
from pipeline.scoring.outputs import FEATURES, Outputs, backbone_key
from pipeline.scoring.repair import discard_damaged
from store.db import thumbnails
from store.db.array_files import load_array, save_array
from store.db.checksums import DamagedFileError
from store.db.files import SHARD, Files, array_key, delete, key, whole_file
from store.records import Member, RunRecord
from store.stats.groups import Groups

_PRECISION = "float32"


@dataclass(frozen=True, eq=False)
class SplitFiles:
    """What a run's folder keeps of the split of one source."""

    files: Files
    run: str
    source: Source
    labels: Indices
    seed: int

    @property
    def _folder(self) -> Path:
        return self.files.run_folder(self.run) / "split"

    @property
    def _key(self) -> str:
        stated = None if self.source.groups is None else array_key(self.source.groups)
        return key(self.source.fingerprint, array_key(self.labels), stated, self.seed)

    @property
    def _outputs(self) -> Outputs:
        """Those of the whole source, which last only until each part has its own."""
        folder = self._folder / "outputs" / key(self.source.fingerprint)
        return Outputs(folder, len(self.source), _PRECISION)

    def saved_parts(self) -> Indices | None:
        """Each image's part, if these very images were split before with this seed."""
        with suppress(DamagedFileError):
            saved = load_array(
                self._folder / f"{self._key}.npy", (None, len(self.source)), ("<i8",)
            )
            parts: Indices = saved[0]
            return parts
        return None

    def save(self, split: Split) -> None:
        save_array(self._folder / f"{self._key}.npy", np.stack([split.parts, split.groups]))

    def found_groups(
        self, backbone: Member, compute: Compute, ranks: ProcessGroup, progress: Progress
    ) -> Groups:
        """The groups that the images show. The backbone runs unless they were found before."""
        name = key(self._key, backbone_key(backbone, _PRECISION), self.source.independent)
        path = self._folder / f"{name}.groups.npy"

        def saved() -> Groups | None:
            with suppress(DamagedFileError):
                return load_array(path, (len(self.source),), ("<i8",))
            return None

        def find() -> Groups:
            save_array(path, groups := self._find_groups(backbone))
            return groups

        if (groups := ranks.broadcast(saved)) is not None:
            return groups
        alone = RunRecord(self.run, "ensemble", [], [backbone])
        ranks.broadcast(partial(discard_damaged, self.files, alone, self._outputs))
        whole = Pass(self.source.name, self.source, self._outputs)
        forward(self.files, alone, [whole], compute, ranks, progress)
        return ranks.broadcast(find)

    def _find_groups(self, backbone: Member) -> Groups:
        source, outputs = self.source, self._outputs
        if source.independent:
            return np.unique(outputs.digests(), return_inverse=True)[1]
        names = [source.origin(row) for row in range(len(source))]
        features = outputs.read_rows(backbone, np.arange(len(source)), FEATURES)
        images = Images(names, outputs.digests(), outputs.signatures(), features, self.labels)
        return find_groups(images)

    def share_features(self, backbone: Member, split: Split, part: str) -> None:
        """Copy a part's features and pictures to where `train` or `score` would compute them."""
        whole, rows = self._outputs, split.rows(part)
        if not whole.complete([backbone]):
            return
        kind, fingerprint = (
            "fit" if part == TRAINING else "data",
            self.source.subset(rows).fingerprint,
        )
        folder = self.files.run_folder(self.run) / kind / key(fingerprint)
        outputs = Outputs(folder, len(rows), _PRECISION)
        for shard in outputs.shards:
            at = rows[slice(*outputs.span(shard))]
            pictures = pa.concat_tables(
                whole.read_pictures(each).take(at[at // SHARD == each] % SHARD)
                for each in np.unique(at // SHARD).tolist()
            )
            thumbnails.write_shard(folder, shard, pictures.combine_chunks())
            outputs.write_pass(
                shard, [(backbone, FEATURES, whole.read_rows(backbone, at, FEATURES))]
            )

    def delete_outputs(self) -> None:
        delete(self._outputs.folder.parent)

    def part_refs(self, ref: DataRef, split: Split) -> dict[str, DataRef]:
        """Each part's images and groups. Any command can open those that are on disk."""
        if isinstance(ref, InMemory):
            grouped = ref.with_groups(split.groups)
            return {part: grouped.subset(split.rows(part), part) for part in PARTS}
        assert isinstance(ref, OnDisk)
        refs: dict[str, DataRef] = {}
        for part in PARTS:
            names: dict[int, list[str]] = {}
            for row in split.rows(part).tolist():
                names.setdefault(int(split.groups[row]), []).append(self.source.origin(row))
            groups = list(names.values())
            path = self._folder / f"{part}-{key(groups)}.json"
            with whole_file(path) as unfinished:
                unfinished.write_text(json.dumps(groups, indent=0), encoding="utf-8")
            refs[part] = ref.only(path)
        return refs
