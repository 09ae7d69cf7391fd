"""Keeping a member in a run's folder, and getting its network back."""

from pathlib import Path

from torch import nn

from pipeline.models.architectures import Architecture, FromFile, find_architecture
from pipeline.models.checkpoints import (
    Weights,
    load_strictly,
    read_checkpoint,
    weights_digest,
)
from pipeline.models.network import Network, NetworkSpec
from store.db.files import Files, key
from store.errors import UserError
from store.records import Member


def keep_code(architecture: Architecture, spec: NetworkSpec, run_folder: Path) -> NetworkSpec:
    """Copy a user's architecture into the run's folder, so that the run outlives edits to it."""
    if not isinstance(architecture, FromFile):
        return spec
    copy = architecture.code.copy_to(run_folder / "code")
    try:
        FromFile(copy).build(spec.outputs)
    except UserError:
        # It needs more than its modules, such as a file of settings, so the original serves.
        return spec
    return spec.model_copy(update={"code": Path(copy).relative_to(run_folder).as_posix()})


def member_digest(architecture: Architecture, spec: NetworkSpec, weights: Weights) -> str:
    """A hash of all that decides a member's outputs."""
    code = architecture.code.digest if isinstance(architecture, FromFile) else spec.arch
    return key(code, spec.model_dump(exclude={"arch", "code"}), weights_digest(weights))


def count_parameters(body: nn.Module) -> int:
    """The number of a network's parameters."""
    return sum(parameter.numel() for parameter in body.parameters())


def member_spec(member: Member) -> NetworkSpec:
    """How a stored member is built and fed."""
    return NetworkSpec.model_validate(member.network)


def member_weights(files: Files, run: str, member: Member) -> Weights:
    """A stored member's weights."""
    if member.weights is None:
        raise UserError(f"The run {run!r} was imported and has no networks. Use `register`.")
    path = files.root / member.weights
    if not path.is_file():
        raise UserError(
            f"The weights of member {member.member} of {run!r} are missing: {path}. "
            f"Keep the folder {files.root.name} beside the database."
        )
    return read_checkpoint(path)


def located(files: Files, run: str, spec: NetworkSpec) -> str:
    """A stored member's ARCH, pointing at the run's own copy where it has one."""
    return str(files.run_folder(run) / spec.code) if spec.code else spec.arch


def load_network(files: Files, run: str, member: Member) -> Network:
    """A stored member on the CPU, in eval mode."""
    weights = member_weights(files, run, member)
    spec = member_spec(member)
    body = find_architecture(located(files, run, spec)).build(spec.outputs)
    load_strictly(body, weights, f"Member {member.member} of {run!r}")
    return Network(body.requires_grad_(False), spec)
