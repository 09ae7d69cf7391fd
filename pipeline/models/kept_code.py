"""Keeping the code of a user's network in a run's folder, and checking that the copy works."""

import contextlib
import tempfile
from pathlib import Path

from torch import nn

from pipeline.models.architectures import KEPT_CONFIG, STRUCTURE, Architecture, FromFile
from pipeline.models.checkpoints import Weights
from pipeline.models.hub import FromConfig
from pipeline.models.live import FromStructure, Live, obstacle_to_storing, save_structure
from pipeline.models.matching import load_strictly
from pipeline.models.network import agree, probe_outputs
from pipeline.models.spec import NetworkSpec
from pipeline.models.structure import structure_of
from store.db.files import delete, key
from store.errors import UserError


def rebuilt(architecture: Architecture, spec: NetworkSpec, weights: Weights) -> nn.Module:
    """A new network of the architecture, with these weights."""
    if spec.dropout:
        body = architecture.build(spec.outputs, spec.dropout)
    else:
        body = architecture.blank(spec.outputs)
    load_strictly(body, weights, f"The stored {spec.arch}")
    return body.requires_grad_(False)


def with_kept_code(
    architecture: Architecture, spec: NetworkSpec, body: nn.Module, weights: Weights, folder: Path
) -> NetworkSpec:
    """Keep a user's code or a model's config, so that the run outlives changes to it."""
    if isinstance(architecture, FromConfig):
        code = f"code/{architecture.digest}{KEPT_CONFIG}"
        architecture.save(folder / code)
        revision = architecture.revision or spec.revision
        return spec.model_copy(update={"code": code, "revision": revision})
    if not isinstance(architecture, FromFile | Live):
        return spec
    if isinstance(architecture, FromFile):
        with architecture.code.watched():
            probe = probe_outputs(body, spec)
        if copy := _working_copy(architecture, spec, weights, probe, folder / "code"):
            code = Path(copy).relative_to(folder).as_posix()
            return spec.model_copy(update={"code": code, "probe": _steady(probe, spec)})
        # The network that the file built needs none of the files that it read.
        structure = structure_of(rebuilt(architecture, spec, weights))
    else:
        probe, structure = probe_outputs(body, spec), architecture.structure(spec.outputs)

    def trial(network: nn.Module) -> None:
        load_strictly(network, weights, spec.arch)
        if not agree(probe_outputs(network, spec), probe) and not spec.varies:
            raise UserError(
                f"Two copies of {spec.arch} with the same weights give different outputs. Make "
                "its random tensors buffers, so that they are in its state dict."
            )

    unstored = obstacle_to_storing(structure, trial)
    if unstored and isinstance(architecture, FromFile):
        # The original serves, for as long as it gives the same outputs.
        return spec.model_copy(update={"probe": _steady(probe, spec)})
    code = f"code/{key(architecture.digest, spec.outputs)}{STRUCTURE}"
    save_structure(structure, spec.arch, unstored, folder / code)
    facts = {"code": code, "unstored": unstored}
    return spec.model_copy(update=facts | {"probe": _steady(probe, spec)})


def _steady(probe: tuple[float, ...], spec: NetworkSpec) -> tuple[float, ...] | None:
    return None if spec.varies else probe


def _working_copy(
    architecture: FromFile,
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
        copy = FromFile(reference)
        body = rebuilt(copy, spec, weights)
        with copy.code.watched():
            found = probe_outputs(body, spec)
        alone = all(each.is_relative_to(folder) for each in copy.code.data)
        if alone and (spec.varies or agree(found, probe)):
            return reference
    if is_new:
        delete(folder / code.digest)
    return None


def restore_code(architecture: Architecture, spec: NetworkSpec, folder: Path) -> None:
    """Write a member's kept code again, from the architecture that it was made of."""
    if spec.code and isinstance(architecture, FromConfig):
        architecture.save(folder / spec.code)
    if spec.code is None or not isinstance(architecture, FromFile | Live):
        return
    if spec.code.endswith(STRUCTURE):
        if isinstance(architecture, Live):
            structure = architecture.structure(spec.outputs)
        else:
            structure = structure_of(architecture.build(spec.outputs))
        if spec.unstored or not (structure.held or _loads(folder / spec.code)):
            save_structure(structure, spec.arch, spec.unstored, folder / spec.code)
    elif isinstance(architecture, FromFile) and architecture.digest in Path(spec.code).parts:
        architecture.code.copy_to(folder / "code")


def _loads(path: Path) -> bool:
    try:
        FromStructure(path).build(None)
    except UserError:
        return False
    return True
