"""Rebuilding a detector from its weights, for versions of torch that cannot load its `.pt2`.

The export stores the architectures, the weights and the score's fitted state. To save space, large
tensors are read from the `.pt2`, which is a zip of raw tensor bytes. Its entries are matched by
content, so nothing depends on how torch names or describes them.
"""

import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from pipeline.bundles.module import DetectorModule, MemberGroup, torch_engines
from pipeline.bundles.old_formats import upgraded_score
from pipeline.bundles.program import first_line, on_arrays
from pipeline.models.huggingface import CONFIG_SUFFIX, in_checkpoint_format
from pipeline.models.kept_code import kept_files
from pipeline.models.members import build_network
from pipeline.models.predictors import LinearHead
from pipeline.models.spec import NetworkSpec
from pipeline.models.structure import STRUCTURE_SUFFIX
from pipeline.models.user_code import is_reference
from pipeline.runtime.manifest import PROGRAM, REBUILD, REMEDY, TENSORS, Manifest, intact
from pipeline.runtime.probe import Probe
from pipeline.scoring.detection import DetectionScorer, restored_scorer
from store.db.files import delete
from store.errors import UserError

_LARGE_TENSOR_BYTES = 1 << 16
"""Tensors of at least this size are looked for in the program's file."""


class Record(BaseModel):
    """Base class of the models in `rebuild.json`."""

    # Unknown fields are ignored, so that a later release can add some within a format.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class InProgram(Record):
    """A tensor whose bytes, in row-major order, are one entry of the program's zip."""

    entry: str
    dtype: str
    shape: list[int]


class SavedBackbone(Record):
    """A `MemberGroup` without its tensors."""

    network: dict[str, Any]
    """Its `NetworkSpec`, whose `code` is relative to the bundle's folder."""
    places: list[int]


class Parts(Record):
    """Everything needed to rebuild a detector."""

    backbones: list[SavedBackbone]
    score: dict[str, Any]
    """The score's name, version, settings and fitted state, for `restored_scorer`."""
    in_program: dict[str, InProgram]
    code: list[str]
    probe: Probe

    @property
    def runs(self) -> list[str]:
        """The Python files and pickles that a rebuild runs. A model's config is only read."""
        # `code` could be falsified, so also look at what would actually be loaded.
        archs = [each.network.get("code") or each.network["arch"] for each in self.backbones]
        loaded = [each for each in archs if is_reference(each) or each.endswith(STRUCTURE_SUFFIX)]
        if custom := self.score["custom"]:
            loaded.append(custom["function"])
        return [name for name in self.code if not name.endswith(CONFIG_SUFFIX)] or loaded


class Rebuild(Record):
    """The contents of `rebuild.json`."""

    exported: dict[str, Any]
    """The manifest's read-only fields as they were exported, to detect edits."""
    parts: Parts | None = None
    obstacle: str | None = None
    """Why the detector cannot be rebuilt, if `parts` is None."""
    probe: Probe | None = None
    """The kept results of a bundle in int8, which has no program and no parts."""

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Self:
        path = intact(folder, manifest, REBUILD)
        try:
            found = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise UserError(f"{path} is damaged. {REMEDY}") from error
        if found.parts and manifest.format == 2:
            parts = found.parts.model_copy(update={"score": upgraded_score(found.parts.score)})
            return found.model_copy(update={"parts": parts})
        return found


def save_parts(
    folder: Path,
    run_folder: Path,
    groups: Sequence[MemberGroup],
    score: DetectionScorer,
    manifest: Manifest,
    probe: Probe,
) -> Rebuild:
    """Write the parts beside the program, and keep them only if a trial rebuild fits `probe`."""
    exported = manifest.as_exported()
    description, tensors = score.saved()
    specs = [each.network.spec for each in groups]
    custom = Path(description["custom"]["function"]) if description["custom"] else None
    if obstacle := _why_not_rebuildable(specs, custom):
        return Rebuild(exported=exported, obstacle=obstacle)
    kept_code = [each.code for each in specs if each.code] + ([str(custom)] if custom else [])
    code = {path for each in kept_code for path in kept_files(run_folder, each)}
    for path in code:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run_folder / path, folder / path)
    backbones = []
    for place, (network, heads, places) in enumerate(groups):
        weights = in_checkpoint_format(network.body, network.body.state_dict())
        tensors |= {f"network.{place}.{name}": value for name, value in weights.items()}
        for index, head in enumerate(heads):
            tensors |= head.state_dict(prefix=f"head.{place}.{index}.")
        spec = network.spec
        kept = spec.design().model_copy(
            update={"arch": without_paths(spec.arch), "code": spec.code}
        )
        backbones.append(SavedBackbone(network=kept.model_dump(mode="json"), places=list(places)))
    in_program = _save_tensors(tensors, folder / PROGRAM, folder / TENSORS)
    try:
        parts = Parts(
            backbones=backbones,
            score=description,
            in_program=in_program,
            code=sorted(path.as_posix() for path in code),
            probe=probe,
        )
        # Round-trip through JSON, as in a real rebuild.
        written = Parts.model_validate_json(parts.model_dump_json())
        probe.check(on_arrays(rebuild_module(folder, written, manifest)))
    except (UserError, ValueError, RuntimeError) as error:
        for name in {TENSORS, *(path.parts[0] for path in code)}:
            delete(folder / name)
        cause = first_line(error).replace(f"{folder}/", "")
        return Rebuild(exported=exported, obstacle=f"a trial failed: {cause.rstrip('.')}")
    finally:
        # Bytecode holds the path that it was compiled at.
        for cache in list(folder.rglob("__pycache__")):
            delete(cache)
    return Rebuild(exported=exported, parts=parts)


def rebuild_module(folder: Path, parts: Parts, manifest: Manifest) -> DetectorModule:
    """Build the detector from its parts, on the CPU. This runs any user code in the bundle."""
    tensors = _load_tensors(parts.in_program, folder / PROGRAM, folder / TENSORS)

    def under(prefix: str) -> dict[str, Tensor]:
        return {n.removeprefix(prefix): v for n, v in tensors.items() if n.startswith(prefix)}

    groups = []
    for place, kept in enumerate(parts.backbones):
        spec = NetworkSpec.model_validate(kept.network)
        network = build_network(spec, folder, under(f"network.{place}."))
        saved_heads = (under(f"head.{place}.{index}.") for index in range(len(kept.places) - 1))
        heads = [LinearHead(**each) for each in saved_heads if each]
        groups.append(MemberGroup(network, heads, kept.places))
    scorer = restored_scorer(parts.score, tensors, folder)
    engines = torch_engines(manifest.precision)
    return DetectorModule(groups, scorer, manifest.threshold, manifest.class_thresholds, engines)


def without_paths(text: str) -> str:
    """Reduce any absolute path in an architecture's name to the file name."""
    return re.sub(r"(^|:)/.*/", r"\1", text)


def _save_tensors(tensors: Mapping[str, Tensor], program: Path, path: Path) -> dict[str, InProgram]:
    """Write the tensors that `program` lacks to `path`, and return where it has the others."""
    found, rest = {}, {}
    with zipfile.ZipFile(program) as archive:
        entries = defaultdict(list)
        for entry in archive.infolist():
            entries[entry.file_size, entry.CRC].append(entry.filename)
        for name, given in tensors.items():
            tensor = given.detach().clone(memory_format=torch.contiguous_format)
            data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            candidates = (
                entries[len(data), zlib.crc32(data)] if len(data) >= _LARGE_TENSOR_BYTES else []
            )
            if same := next((each for each in candidates if archive.read(each) == data), None):
                dtype = str(tensor.dtype).removeprefix("torch.")
                found[name] = InProgram(entry=same, dtype=dtype, shape=list(tensor.shape))
            else:
                rest[name] = tensor
    # Through memory, so that a full disk is an OSError and the file gets the usual permissions.
    path.write_bytes(safetensors.torch.save(rest))
    return found


def _load_tensors(places: Mapping[str, InProgram], program: Path, path: Path) -> dict[str, Tensor]:
    """Load the tensors that `_save_tensors` was given."""
    tensors = safetensors.torch.load(path.read_bytes())
    if places:
        with zipfile.ZipFile(program) as archive:
            for name, place in places.items():
                data, dtype = bytearray(archive.read(place.entry)), getattr(torch, place.dtype)
                tensors[name] = torch.frombuffer(data, dtype=dtype).reshape(place.shape)
    return tensors


def _why_not_rebuildable(specs: Sequence[NetworkSpec], custom: Path | None) -> str | None:
    for spec in specs:
        name = without_paths(spec.arch)
        if spec.unstored:
            return f"{name} runs only in the process that registered it"
        if not spec.code and name != spec.arch:
            return f"{name} needs files that the run could not keep"
    if custom and custom.is_absolute():
        return f"the score {custom.name} needs files that the run could not keep"
    return None
