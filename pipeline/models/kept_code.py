"""Keeping the code of a user's network in a run's folder, and checking that the copy works."""

import contextlib
import tempfile
from pathlib import Path

from torch import nn

from pipeline.models.architectures import Architecture
from pipeline.models.architectures.hub import ConfigArchitecture
from pipeline.models.architectures.user import (
    FileArchitecture,
    LiveArchitecture,
    PickledArchitecture,
)
from pipeline.models.checkpoints import (
    Weights,
    load_strictly,
)
from pipeline.models.huggingface import CONFIG_SUFFIX
from pipeline.models.network import is_close, probe_outputs
from pipeline.models.spec import NetworkSpec
from pipeline.models.structure import (
    STRUCTURE_SUFFIX,
    is_structure_intact,
    save_structure,
    structure_of,
    why_unstorable,
)
from pipeline.models.user_code import is_copy_intact
from store.db.files import delete, key
from store.errors import UserError


def build_with_weights(
    architecture: Architecture, spec: NetworkSpec, weights: Weights
) -> nn.Module:
    """A new network of the architecture, with these weights."""
    if spec.dropout:
        body = architecture.build(spec.outputs, spec.dropout)
    else:
        body = architecture.blank(spec.outputs)
    load_strictly(body, weights, f"The stored {spec.arch}")
    return body.requires_grad_(False)


def keep_code(
    architecture: Architecture, spec: NetworkSpec, body: nn.Module, weights: Weights, folder: Path
) -> NetworkSpec:
    """Keep a user's code or a model's config, so that the run outlives changes to it."""
    if isinstance(architecture, ConfigArchitecture):
        code = f"code/{architecture.digest}{CONFIG_SUFFIX}"
        architecture.save(folder / code)
        revision = architecture.revision or spec.revision
        return spec.model_copy(update={"code": code, "revision": revision})
    if not isinstance(architecture, FileArchitecture | LiveArchitecture):
        return spec
    if isinstance(architecture, FileArchitecture):
        with architecture.code.watched():
            probe = probe_outputs(body, spec)
        if copy := _working_copy(architecture, spec, weights, probe, folder / "code"):
            code = Path(copy).relative_to(folder).as_posix()
            return spec.model_copy(update={"code": code, "probe": _steady(probe, spec)})
        # The network that the file built needs none of the files that it read.
        structure = structure_of(build_with_weights(architecture, spec, weights))
    else:
        probe, structure = probe_outputs(body, spec), architecture.structure(spec.outputs)

    def trial(network: nn.Module) -> None:
        load_strictly(network, weights, spec.arch)
        if not is_close(probe_outputs(network, spec), probe) and not spec.varies:
            raise UserError(
                f"Two copies of {spec.arch} with the same weights give different outputs. Make "
                "its random tensors buffers, so that they are in its state dict."
            )

    unstored = why_unstorable(structure, trial)
    if unstored and isinstance(architecture, FileArchitecture):
        # The original serves, for as long as it gives the same outputs.
        return spec.model_copy(update={"probe": _steady(probe, spec)})
    code = f"code/{key(architecture.digest, spec.outputs)}{STRUCTURE_SUFFIX}"
    save_structure(structure, spec.arch, unstored, folder / code)
    facts = {"code": code, "unstored": unstored}
    return spec.model_copy(update=facts | {"probe": _steady(probe, spec)})


def _steady(probe: tuple[float, ...], spec: NetworkSpec) -> tuple[float, ...] | None:
    return None if spec.varies else probe


def _working_copy(
    architecture: FileArchitecture,
    spec: NetworkSpec,
    weights: Weights,
    probe: tuple[float, ...],
    folder: Path,
) -> str | None:
    """The reference of a copy that gives the same outputs from any folder, on its own files."""
    code = architecture.code
    if code.too_much_data:
        return None
    is_new = not (folder / code.digest).exists()
    reference = code.copy_to(folder)
    with (
        tempfile.TemporaryDirectory() as empty,
        contextlib.chdir(empty),
        contextlib.suppress(UserError),
    ):
        copy = FileArchitecture(reference)
        body = build_with_weights(copy, spec, weights)
        with copy.code.watched():
            found = probe_outputs(body, spec)
        alone = all(each.is_relative_to(folder) for each in copy.code.data)
        if alone and (spec.varies or is_close(found, probe)):
            return reference
    if is_new:
        delete(folder / code.digest)
    return None


def restore_code(architecture: Architecture, spec: NetworkSpec, folder: Path) -> None:
    """Write a member's kept code again, from the architecture that it was made of."""
    if spec.code and isinstance(architecture, ConfigArchitecture):
        architecture.save(folder / spec.code)
    if spec.code is None or not isinstance(architecture, FileArchitecture | LiveArchitecture):
        return
    if spec.code.endswith(STRUCTURE_SUFFIX):
        if isinstance(architecture, LiveArchitecture):
            structure = architecture.structure(spec.outputs)
        else:
            structure = structure_of(architecture.build(spec.outputs))
        if spec.unstored or not (structure.held or _loads(folder / spec.code)):
            save_structure(structure, spec.arch, spec.unstored, folder / spec.code)
    elif (
        isinstance(architecture, FileArchitecture) and architecture.digest in Path(spec.code).parts
    ):
        architecture.code.copy_to(folder / "code")


def _loads(path: Path) -> bool:
    try:
        PickledArchitecture(path).build(None)
    except UserError:
        return False
    return True


def _is_config_whole(path: Path) -> bool:
    try:
        ConfigArchitecture.read(path)
    except UserError:
        return False
    return True


def is_code_intact(run_folder: Path, code: str) -> bool:
    """Check any kind of kept code, given by its path from the run's folder."""
    path = run_folder / code
    if code.endswith(CONFIG_SUFFIX):
        return _is_config_whole(path)
    return is_structure_intact(path) if code.endswith(STRUCTURE_SUFFIX) else is_copy_intact(path)


def kept_files(spec: NetworkSpec, run_folder: Path) -> list[Path]:
    """The code that `build_network` runs, and its data, relative to the run's folder."""
    if spec.code is None or spec.code.endswith((STRUCTURE_SUFFIX, CONFIG_SUFFIX)):
        return [Path(spec.code)] if spec.code else []
    folder = (run_folder / spec.code).parent
    files = [each for each in folder.rglob("*") if each.is_file() and each.suffix != ".pyc"]
    return sorted(each.relative_to(run_folder) for each in files)
