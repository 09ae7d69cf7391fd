"""The tensors that a rebuild needs. Large ones are read from the program's own file.

A `.pt2` is a zip whose entries hold tensors' raw bytes. Entries are matched here by their content,
so nothing depends on how a version of torch names or describes them.
"""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from pipeline.bundles.manifest import Record

LARGE = 1 << 16
"""The bytes from which a tensor is worth looking for in the program's file."""


class InProgram(Record):
    """A tensor whose bytes, in row-major order, are one entry of the program's zip."""

    entry: str
    dtype: str
    shape: list[int]


def save_tensors(tensors: Mapping[str, Tensor], program: Path, path: Path) -> dict[str, InProgram]:
    """Write to `path` the tensors that `program` lacks, and say where it holds the others."""
    found, rest = {}, {}
    with zipfile.ZipFile(program) as archive:
        entries = defaultdict(list)
        for entry in archive.infolist():
            entries[entry.file_size, entry.CRC].append(entry.filename)
        for name, given in tensors.items():
            tensor = given.detach().clone(memory_format=torch.contiguous_format)
            data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            candidates = entries[len(data), zlib.crc32(data)] if len(data) >= LARGE else []
            if same := next((each for each in candidates if archive.read(each) == data), None):
                dtype = str(tensor.dtype).removeprefix("torch.")
                found[name] = InProgram(entry=same, dtype=dtype, shape=list(tensor.shape))
            else:
                rest[name] = tensor
    # Through memory, so that a full disk is an OSError and the file gets the usual permissions.
    path.write_bytes(safetensors.torch.save(rest))
    return found


def load_tensors(places: Mapping[str, InProgram], program: Path, path: Path) -> dict[str, Tensor]:
    """What `save_tensors` was given."""
    tensors = safetensors.torch.load(path.read_bytes())
    if places:
        with zipfile.ZipFile(program) as archive:
            for name, place in places.items():
                data, dtype = bytearray(archive.read(place.entry)), getattr(torch, place.dtype)
                tensors[name] = torch.frombuffer(data, dtype=dtype).reshape(place.shape)
    return tensors
