"""Keep a copy of the user's code in a run's folder, so that later edits cannot change results.

Networks and custom scores both go through this module. It owns the run's `code/` folder:

    DIGEST/FILE.py       a copied FILE.py with its sibling modules and data (see `user_code`)
    DIGEST.module        a pickled Python object (see `structure`)
    DIGEST.hf.json       a Hugging Face config
    DIGEST.reads.json    hashes of the outside files that a custom score reads

A copy is run once before it is relied on. If it fails, a network's FILE.py falls back on a pickle
and then on the original file, and a score's FILE.py falls back on the original file.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import nn

from pipeline.models.architectures import Architecture
from pipeline.models.architectures.hub import ConfigArchitecture
from pipeline.models.architectures.user import (
    FileArchitecture,
    LiveArchitecture,
    PickledArchitecture,
)
from pipeline.models.checkpoints import Weights, load_strictly
from pipeline.models.huggingface import CONFIG_SUFFIX
from pipeline.models.network import is_close, probe_outputs
from pipeline.models.spec import NetworkSpec
from pipeline.models.structure import (
    STRUCTURE_SUFFIX,
    Structure,
    is_structure_intact,
    save_structure,
    structure_of,
    why_unstorable,
)
from pipeline.models.user_code import UserFunction, is_copy_intact
from store.db.files import DamagedFileError, delete, file_checksum, key, read_json, write_json
from store.errors import UserError

_FOLDER = "code"


def keep_source(code: UserFunction, works: Callable[[str], bool], run_folder: Path) -> str | None:
    """Copy a FILE.py:FUNCTION into a run's folder, and return the copy's relative reference.

    `works` tests the copy, given its absolute reference. If that fails, the result is None.
    """
    reference = code.copy_to(run_folder / _FOLDER)
    with contextlib.suppress(UserError):
        if works(reference):
            return Path(reference).relative_to(run_folder).as_posix()
    return None


def keep_structure(
    structure: Structure, name: str, obstacle: str | None, digest: str, run_folder: Path
) -> str:
    """Save a pickled object in a run's folder, and return the file's relative path."""
    code = f"{_FOLDER}/{digest}{STRUCTURE_SUFFIX}"
    save_structure(structure, name, obstacle, run_folder / code)
    return code


def is_code_intact(run_folder: Path, code: str) -> bool:
    """Verify kept code of any kind without running it. `code` is relative to the run's folder."""
    path = run_folder / code
    if code.endswith(CONFIG_SUFFIX):
        return _is_config_intact(path)
    return is_structure_intact(path) if code.endswith(STRUCTURE_SUFFIX) else is_copy_intact(path)


def kept_files(run_folder: Path, code: str) -> list[Path]:
    """List the files of kept code of any kind, with its data, relative to the run's folder."""
    if code.endswith((STRUCTURE_SUFFIX, CONFIG_SUFFIX)):
        return [Path(code)]
    folder = (run_folder / code).parent
    files = [each for each in folder.rglob("*") if each.is_file() and each.suffix != ".pyc"]
    return sorted(each.relative_to(run_folder) for each in files)


class PinnedFiles:
    """The hashes that files outside a run's folder had when some kept code first read them."""

    def __init__(self, run_folder: Path, digest: str) -> None:
        self._path = run_folder / _FOLDER / f"{digest}.reads.json"
        self._hashes: dict[str, str | None] = {}
        self.damaged = False
        try:
            self._hashes = read_json(self._path)
        except DamagedFileError:
            self.damaged = self._path.exists()

    def all_unchanged(self) -> bool:
        same = (_checksum_if_present(Path(path)) == known for path, known in self._hashes.items())
        return not self.damaged and all(same)

    def check(self, paths: Iterable[Path]) -> list[str]:
        """Pin the paths that are new, and return those that have changed since they were pinned."""
        now = {str(path): _checksum_if_present(path) for path in paths}
        if now.keys() - self._hashes.keys():
            self._hashes = now | self._hashes
            with contextlib.suppress(OSError):  # the store is read-only, so no scores are added
                write_json(self._path, self._hashes)
        return [path for path in now if now[path] != self._hashes[path]]


def keep_network_code(
    architecture: Architecture,
    spec: NetworkSpec,
    body: nn.Module,
    weights: Weights,
    run_folder: Path,
) -> NetworkSpec:
    """Keep a network's code or config in a run's folder, and return the spec that points to it."""
    if isinstance(architecture, ConfigArchitecture):
        code = f"{_FOLDER}/{architecture.digest}{CONFIG_SUFFIX}"
        architecture.save(run_folder / code)
        revision = architecture.revision or spec.revision
        return spec.model_copy(update={"code": code, "revision": revision})
    if not isinstance(architecture, FileArchitecture | LiveArchitecture):
        return spec
    probe = probe_and_record(architecture, body, spec)
    kept = spec.model_copy(update={"probe": None if spec.varies else probe})
    if isinstance(architecture, FileArchitecture):
        if copy := _keep_network_file(architecture, spec, weights, probe, run_folder):
            return kept.model_copy(update={"code": copy})
        # Pickle the built network instead: it no longer needs the files that built it.
        structure = structure_of(build_with_weights(architecture, spec, weights))
    else:
        structure = architecture.structure(spec.outputs)

    def trial(network: nn.Module) -> None:
        load_strictly(network, weights, spec.arch)
        if not is_close(probe_outputs(network, spec), probe) and not spec.varies:
            raise UserError(
                f"Two copies of {spec.arch} with the same weights give different outputs. Make "
                "its random tensors buffers, so that they are in its state dict."
            )

    unstored = why_unstorable(structure, trial)
    if unstored and isinstance(architecture, FileArchitecture):
        # Fall back on the original file. Each load checks it against the probe.
        return kept
    name = key(architecture.digest, spec.outputs)
    code = keep_structure(structure, spec.arch, unstored, name, run_folder)
    return kept.model_copy(update={"code": code, "unstored": unstored})


def restore_network_code(architecture: Architecture, spec: NetworkSpec, folder: Path) -> None:
    """Rewrite a member's lost or damaged code from the architecture that it was made of."""
    if spec.code and isinstance(architecture, ConfigArchitecture):
        architecture.save(folder / spec.code)
    if spec.code is None or not isinstance(architecture, FileArchitecture | LiveArchitecture):
        return
    if spec.code.endswith(STRUCTURE_SUFFIX):
        if isinstance(architecture, LiveArchitecture):
            structure = architecture.structure(spec.outputs)
        else:
            structure = structure_of(architecture.build(spec.outputs))
        if spec.unstored or not (structure.held or _is_loadable(folder / spec.code)):
            save_structure(structure, spec.arch, spec.unstored, folder / spec.code)
    elif (
        isinstance(architecture, FileArchitecture) and architecture.digest in Path(spec.code).parts
    ):
        architecture.code.copy_to(folder / _FOLDER)


def probe_and_record(
    architecture: Architecture, body: nn.Module, spec: NetworkSpec
) -> tuple[float, ...]:
    """Return `probe_outputs`. The files that a FILE.py reads meanwhile join its digest."""
    if not isinstance(architecture, FileArchitecture):
        return probe_outputs(body, spec)
    with architecture.code.recording_reads():
        return probe_outputs(body, spec)


def build_with_weights(
    architecture: Architecture, spec: NetworkSpec, weights: Weights
) -> nn.Module:
    """Build a network for inference, and load these weights strictly."""
    if spec.dropout:
        body = architecture.build(spec.outputs, spec.dropout)
    else:
        body = architecture.blank(spec.outputs)
    load_strictly(body, weights, f"The stored {spec.arch}")
    return body.requires_grad_(False)


def _checksum_if_present(path: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return file_checksum(path)
    return None


def _keep_network_file(
    architecture: FileArchitecture,
    spec: NetworkSpec,
    weights: Weights,
    probe: tuple[float, ...],
    run_folder: Path,
) -> str | None:
    """Copy a network's FILE.py if the copy is self-contained and reproduces the `probe` outputs."""
    code, folder = architecture.code, run_folder / _FOLDER
    if code.too_much_data:
        return None

    def works(reference: str) -> bool:
        # An empty working directory exposes reads of relative paths.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            copy = FileArchitecture(reference)
            found = probe_and_record(copy, build_with_weights(copy, spec, weights), spec)
        is_self_contained = all(each.is_relative_to(folder) for each in copy.code.data)
        return is_self_contained and bool(spec.varies or is_close(found, probe))

    is_new = not (folder / code.digest).exists()
    kept = keep_source(code, works, run_folder)
    if kept is None and is_new:
        delete(folder / code.digest)
    return kept


def _is_loadable(path: Path) -> bool:
    try:
        PickledArchitecture(path).build(None)
    except UserError:
        return False
    return True


def _is_config_intact(path: Path) -> bool:
    try:
        ConfigArchitecture.read(path)
    except UserError:
        return False
    return True
