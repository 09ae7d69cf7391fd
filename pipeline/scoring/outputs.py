"""The stored logits, features and thumbnails of a set of images, one file per shard.

Each member has its own folder. Members with the same backbone share another for the features. This
module does not import torch.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.preprocess import Preprocess
from pipeline.data.references import IN_MEMORY
from pipeline.data.related import SIGNATURE_BYTES, Signatures
from pipeline.data.source import Source
from store.db import thumbnails
from store.db.array_files import FLOATS, load_array, save_array
from store.db.files import SHARD, DamagedFileError, Files, is_intact, shard_count
from store.db.outputs import backbone_key, gather_rows, member_key, patch_output, shard_path
from store.db.reader import Store
from store.errors import UserError, plural, unknown
from store.records import CALIBRATION, ID, Dataset, FitSet, Member, RunRecord, given_as
from store.wording import FILE, SOURCE, command, option

Array = NDArray[Any]
LOGITS, FEATURES, PATCHES = "logits", "features", "patches"
PATCH_SAMPLE = "patch_sample"
_THUMBNAIL_SIDE = 112


class DamagedOutput(NamedTuple):
    """A missing or damaged file of logits, features or thumbnails."""

    path: Path
    kind: str
    needs_images: bool


@dataclass(frozen=True)
class Outputs:
    """Reads and writes the members' outputs for one set of images."""

    folder: Path
    samples: int
    precision: str
    classes: int | None = None
    """The expected width of the logits, if known."""
    patches: str | None = None
    """The files that the output `PATCHES` goes to: `PATCH_SAMPLE`, or the run's `patch_output`."""

    @property
    def has_patch_sample(self) -> bool:
        """Whether `PATCHES` has some images' patch features, and not all images' distances."""
        return self.patches == PATCH_SAMPLE

    @property
    def shards(self) -> range:
        return range(shard_count(self.samples))

    def span(self, shard: int) -> tuple[int, int]:
        """Return the start and stop rows of a shard."""
        return shard * SHARD, min((shard + 1) * SHARD, self.samples)

    def member_folder(self, member: Member) -> Path:
        """Return the folder of a member's logits."""
        return self.folder / member_key(member, self.precision)

    def backbone_folder(self, member: Member) -> Path:
        """Return the folder of a member's features, and of state fitted on features alone."""
        return self.folder / backbone_key(member, self.precision)

    def _path(self, member: Member, shard: int, name: str) -> Path:
        folder = self.member_folder(member) if name == LOGITS else self.backbone_folder(member)
        return shard_path(folder, shard, f"{self.patches}" if name == PATCHES else name)

    def paths(self, member: Member, shard: int) -> dict[str, Path]:
        """Return the paths of a member's files for a shard, by output name."""
        has = {LOGITS: member.has_logits, FEATURES: member.has_features, PATCHES: self.patches}
        return {name: self._path(member, shard, name) for name in has if has[name]}

    def thumbnails_path(self, shard: int) -> Path:
        return thumbnails.shard_path(self.folder, shard)

    def has(self, member: Member, shard: int) -> bool:
        """Return whether all of a member's files for a shard exist."""
        return all(path.exists() for path in self.paths(member, shard).values())

    def has_shared_features(self, member: Member, shard: int) -> bool:
        """Return whether a shard's backbone outputs exist, so that a head needs no images."""
        shared = (path for name, path in self.paths(member, shard).items() if name != LOGITS)
        return bool(member.network.get("backbone")) and all(path.exists() for path in shared)

    def has_seen(self, member: Member) -> bool:
        """Return whether a member has ever given these outputs, though some may be lost since."""
        folder = self.backbone_folder(member)
        return any(folder.glob(f"*.{self.patches}.npy")) if self.patches else folder.exists()

    def has_thumbnails(self, shard: int) -> bool:
        return self.thumbnails_path(shard).exists()

    def complete(self, members: Sequence[Member]) -> bool:
        return all(self.has(member, shard) for member in members for shard in self.shards)

    def members_to_run(self, members: Sequence[Member], shard: int) -> list[Member]:
        """Return the members whose networks still have to process a shard."""
        return [
            member
            for member in members
            if not (self.has_shared_features(member, shard) or self.has(member, shard))
        ]

    def need_images(self, members: Sequence[Member]) -> bool:
        """Return whether any missing file can only be computed from the images."""
        return any(
            self.members_to_run(members, n) or not self.has_thumbnails(n) for n in self.shards
        )

    def damaged(self, run: RunRecord, published: int = 0) -> list[DamagedOutput]:
        """Verify the files that exist, and all those of the first `published` members."""
        reads: dict[DamagedOutput, Callable[[], object]] = {}
        for shard in self.shards:
            path = self.thumbnails_path(shard)
            if run.has_networks and (published or path.exists()):
                reads[DamagedOutput(path, "thumbnails", True)] = partial(
                    self.read_thumbnails, shard
                )
            for member in run.members:
                for name, path in self.paths(member, shard).items():
                    if member.member <= published or path.exists():
                        from_features = name == LOGITS and member.network.get("backbone")
                        file = DamagedOutput(path, name, not (from_features and run.has_networks))
                        reads[file] = partial(self.read, member, shard, name)
        return [file for file, read in reads.items() if not is_intact(read)]

    def write_pass(self, shard: int, arrays: Sequence[tuple[Member, str, Array]]) -> None:
        """Store one shard of (member, output name, array) triples. Existing files are kept."""

        def order(output: tuple[Member, str, Array]) -> tuple[bool, bool]:
            member, name, _ = output
            return name == FEATURES and bool(member.network.get("backbone")), name == LOGITS

        # The file that marks the shard as done is written last: shared features, or else logits.
        for member, name, array in sorted(arrays, key=order):
            if array.shape[1] and not self._path(member, shard, name).exists():
                save_array(self._path(member, shard, name), array)

    def read(self, member: Member, shard: int, name: str) -> Array:
        """Read one shard of a member's output. With no head, logits are (N, 0)."""
        start, stop = self.span(shard)
        if name == LOGITS and not member.has_logits:
            return np.empty((stop - start, 0), np.float32)
        if name == PATCHES:
            path = self._path(member, shard, name)
            if self.has_patch_sample:
                return load_array(path, (None, None, None, None), ("<f2",))
            return load_array(path, (stop - start, None, None), FLOATS)
        shape = stop - start, self.classes if name == LOGITS else None
        return load_array(self._path(member, shard, name), shape, FLOATS)

    def read_all(self, member: Member, name: str) -> Array:
        """Read a member's output for every sample."""
        return np.concatenate([self.read(member, shard, name) for shard in self.shards])

    def read_rows(self, member: Member, rows: NDArray[np.int64], name: str) -> Array:
        """Read some rows of a member's output. `rows` must be in ascending order."""
        return gather_rows(lambda shard: self.read(member, shard, name), rows)

    def predictions(self, member: Member) -> NDArray[np.int64]:
        """Return a member's predicted class for every sample."""
        return np.concatenate([self.read(member, shard, LOGITS).argmax(1) for shard in self.shards])

    def read_thumbnails(self, shard: int) -> Any:
        """Read one shard's table of digests, original sizes, JPEGs and signatures."""
        return thumbnails.read_shard(self.folder, shard, self.samples)

    def digests(self) -> NDArray[np.uint64]:
        """Return the hash of every image's pixels."""
        tables = map(self.read_thumbnails, self.shards)
        return np.concatenate([table["digest"].to_numpy().copy() for table in tables])

    @property
    def has_signatures(self) -> bool:
        return not self.read_thumbnails(0)["signature"].null_count

    def signatures(self) -> Signatures:
        """Return the signatures used to find near-duplicates; zeros where an image has none."""
        unknown = bytes(SIGNATURE_BYTES)
        signatures = np.empty((self.samples, SIGNATURE_BYTES), np.uint8)
        for shard in self.shards:
            column = self.read_thumbnails(shard)["signature"].to_pylist()
            content = np.frombuffer(b"".join(each or unknown for each in column), np.uint8)
            signatures[slice(*self.span(shard))] = content.reshape(-1, SIGNATURE_BYTES)
        return signatures


def same_forward_pass(stored: RunRecord, run: RunRecord) -> bool:
    """Whether the outputs that a stored run has serve it after a change of settings or fit data."""
    same_patches = patch_output(run) in (None, patch_output(stored))
    return same_patches and stored.scoring.precision == run.scoring.precision


def by_backbone(members: Sequence[Member]) -> list[list[Member]]:
    """Group the members that have the same features, keeping their order."""
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(backbone_key(member, ""), []).append(member)
    return list(groups.values())


def check_logits(logits: Array, member: int, first: int, dataset: str) -> None:
    """Raise on NaN or +inf. −inf masks a class, and is allowed unless all classes are masked."""
    if logits.size and (bad := ~np.isfinite(logits.max(-1))).any():
        sample = int(bad.argmax())
        found = "NaN" if np.isnan(logits[sample]).any() else "infinite"
        raise UserError(
            f"Member {member} has {found} logits for sample {first + sample} of {dataset}. "
            "It has diverged or overflowed: leave it out, or compute it in float32."
        )


def check_features(features: Array, member: int, first: int, dataset: str) -> None:
    """Raise if any feature is NaN or infinite."""
    finite = np.isfinite(features).all(-1)
    if not finite.all():
        raise UserError(
            f"Member {member} has features that are not finite for sample "
            f"{first + int(finite.argmin())} of {dataset}. Leave that member out."
        )


# Whole datasets


def stored_logits(store: Store, files: Files, run: str, dataset: str) -> Array:
    """Read a dataset's logits, shaped (members, samples, classes)."""
    record = store.run(run)
    if not record.has_classifier:
        raise UserError(f"The run {run!r} has features and no logits: its network has no head.")
    return np.stack(
        [_read_dataset(store, files, record, each, LOGITS, dataset) for each in record.members]
    )


def stored_features(
    store: Store, files: Files, run: str, dataset: str, member: int, rows: Array | None = None
) -> Array:
    """Read one member's features, shaped (samples, width). `rows` must be in ascending order."""
    record = store.run(run)
    chosen = next((each for each in record.members if each.member == member), None)
    if chosen is None:
        members = plural(len(record.members), "member")
        raise UserError(f"The run {run!r} has {members}, numbered from 1, and none is {member!r}.")
    if not chosen.network:
        raise UserError(f"The run {run!r} was imported without features.")
    if not chosen.has_features:
        raise UserError(f"Member {member} has no linear layer whose input would be its features.")
    return _read_dataset(store, files, record, chosen, FEATURES, dataset, rows)


def _read_dataset(
    store: Store,
    files: Files,
    run: RunRecord,
    member: Member,
    output: str,
    name: str,
    rows: Array | None = None,
) -> Array:
    datasets = {each.dataset: each for each in store.datasets(run.run)}
    if name not in datasets:
        raise unknown("dataset", str(name), datasets)
    dataset = datasets[name]
    if dataset.folder is None:
        raise UserError(f"Only the scores of {name!r} were imported, not its logits.")
    precision = run.scoring.precision
    outputs = Outputs(files.root / dataset.folder, dataset.samples, precision, len(run.class_names))
    if member.member > dataset.members and not outputs.complete([member]):
        raise UserError(
            f"Member {member.member} has yet to score {name!r}. Compute its {output}: "
            f"{command('score', run.run)}"
        )
    with with_repair_hint(run, dataset):
        return outputs.read_rows(
            member, np.arange(dataset.samples) if rows is None else rows, output
        )


# Error messages for damaged files


@contextmanager
def with_repair_hint(run: RunRecord, dataset: Dataset | None = None) -> Iterator[None]:
    """Add the command that repairs the file to any `DamagedFileError` raised in the block."""
    try:
        yield
    except DamagedFileError as error:
        fit_sets = (e for e in run.fit_sets if e.data.folder in error.path.as_posix())
        if (images := dataset or next(fit_sets, None)) and not run.has_networks:
            cause = "Imported outputs cannot be rebuilt."
        elif images and _needs_images_from_memory(images, error.path):
            cause = "Its images were in memory."
        else:
            raise error.of_run(run.run) from error
        raise DamagedFileError(error.path, f"{cause} {resupply_hint(run, images)}") from error


def resupply_hint(run: RunRecord, dataset: Dataset | FitSet, in_same_call: bool = False) -> str:
    """Return the commands that supply a set of images again or drop it, for an error message."""
    imported = not run.has_networks
    if isinstance(dataset, FitSet):
        if imported:
            return f"Import them again with `{command('import_logits', run.run, fit=FILE)}`."
        again = command("score", run.run, **{dataset.option: SOURCE})
        without = f", or do without the feature scores: `{command('score', run.run, no_fit=True)}`"
        return f"Give its images again with `{again}`{without if run.has_classifier else ''}."
    where: str = SOURCE
    if imported:
        where = dataset.source if Path(dataset.source).is_file() else FILE
    role = given_as(run, dataset)
    given = {role: where if role in (ID, CALIBRATION) else {dataset.dataset: where}}
    if dataset.corruption:
        given = {"id": SOURCE}
    if imported:
        probabilities = run.scoring.from_probabilities or None
        line = command("import_logits", run.run, **given, probabilities=probabilities)
        first = f"Import them again with `{line}`"
    elif in_same_call:
        [(name, value)] = given.items()
        first = f"Give its images too, with {option(name, value)}"
    else:
        first = f"Give its images again with `{command('score', run.run, **given, overwrite=True)}`"
    return f"{first}, or drop it with `{command('remove', run.run, dataset=dataset.dataset)}`."


def _needs_images_from_memory(images: Dataset | FitSet, path: Path) -> bool:
    source = images.data.source if isinstance(images, FitSet) else images.source
    needs_images = path.name.startswith("labels-") or any(
        f".{each}" in path.name for each in (FEATURES, "patch_")
    )
    return needs_images and source.startswith(IN_MEMORY)


# Thumbnails


def make_thumbnails(pixels: Array, source: Source | None, preprocess: Preprocess) -> list[bytes]:
    """Encode a JPEG thumbnail of each image in a (N, H, W, C) batch loaded for `preprocess`."""
    if pixels.dtype != np.uint8:
        if source is None or source.fixed_inputs is None:
            levels = (pixels + 1) * 127.5  # generated inputs are displayed from −1 to 1
        else:
            levels = preprocess.denormalise(pixels)
            if preprocess.grey:
                levels = levels[..., [0, 0, 0]]
        pixels = np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8)
    else:
        pixels = preprocess.as_rgb(pixels)
    return [_jpeg(each) for each in pixels]


def _jpeg(pixels: Array) -> bytes:
    picture, buffer = Image.fromarray(pixels), io.BytesIO()
    longest = max(picture.size)
    small = longest <= _THUMBNAIL_SIDE
    if not small:
        width, height = (max(1, side * _THUMBNAIL_SIDE // longest) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BOX, reducing_gap=1.0)
    picture.save(buffer, "JPEG", quality=92 if small else 80, subsampling=0 if small else 2)
    return buffer.getvalue()
