"""Save members in a run's folder, load them, and verify their files."""

import contextlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures import Architecture, find_architecture
from pipeline.models.architectures.user import FileArchitecture
from pipeline.models.checkpoints import (
    Weights,
    read_checkpoint,
    save_weights,
    weights_digest,
    weights_of,
)
from pipeline.models.huggingface import CONFIG_SUFFIX
from pipeline.models.kept_code import build_with_weights, is_code_intact, keep_network_code
from pipeline.models.network import Network, class_rows, is_close, probe_outputs
from pipeline.models.spec import NetworkSpec
from store.db.files import Files, key
from store.db.migrations import old_weights
from store.errors import UserError
from store.records import Member
from store.wording import option


def save_member(
    files: Files,
    run: str,
    architecture: Architecture,
    spec: NetworkSpec,
    weights: Weights,
    others: Sequence[Member] = (),
    saved: Path | None = None,
) -> Member:
    """Save a network's weights and code in a run's folder, as the next member after `others`.

    If one of `others` has the same backbone, only the head is written. Otherwise `saved`, if given,
    is an existing file in the run's folder with all the weights, and nothing is written.
    """
    folder, spec = files.run_folder(run), spec.design()
    body = build_with_weights(architecture, spec, weights)
    # This comes first: it runs the code, and the files that this reads go into the digest.
    spec = keep_network_code(architecture, spec, body, weights, folder)
    digest = member_digest(architecture, spec, weights)
    backbone = backbone_digest(architecture, spec, weights)
    sibling = next((m for m in others if backbone and m.network.get("backbone") == backbone), None)
    shared = None if sibling is None else sibling.network.get("shared", sibling.weights)
    head = {name: value for name, value in weights.items() if is_head_weight(name, spec)}
    if shared:
        saved = folder / "weights" / f"{digest}.head.safetensors"
        save_weights(head, saved)
    elif saved is None:
        saved = folder / "weights" / f"{digest}.safetensors"
        save_weights(weights, saved)
    fields = {"backbone": backbone, "shared": shared, "checksum": weights_digest(weights)}
    spec = spec.model_copy(update=fields | {"head_checksum": weights_digest(head)})
    return Member(
        member=len(others) + 1,
        arch=spec.arch,
        digest=digest,
        weights=files.relative(saved),
        network=spec.model_dump(mode="json"),
        parameters=count_parameters(body),
    )


def save_head(
    files: Files, run: str, architecture: Architecture, sibling: Member, weights: Weights
) -> Member:
    """Save a member that differs from `sibling` only in its head. The caller guarantees that."""
    spec, checksum = member_spec(sibling), weights_digest(weights)
    digest = _digest(architecture, spec, checksum)
    saved = files.run_folder(run) / "weights" / f"{digest}.head.safetensors"
    head = {name: value for name, value in weights.items() if is_head_weight(name, spec)}
    save_weights(head, saved)
    fields: dict[str, object] = {"shared": spec.shared or sibling.weights, "checksum": checksum}
    fields["head_checksum"] = weights_digest(head)
    if spec.probe:
        fields["probe"] = probe_outputs(build_with_weights(architecture, spec, weights), spec)
    network = spec.model_copy(update=fields).model_dump(mode="json")
    return replace(sibling, digest=digest, weights=files.relative(saved), network=network)


def load_network(files: Files, run: str, member: Member) -> Network:
    """Load a member on the CPU, in eval mode. Raise if its weights or code have changed."""
    weights, spec = member_weights(files, run, member), member_spec(member)
    _check_code(files, run, member)
    architecture, network = _build(spec, files.run_folder(run), weights)
    if isinstance(architecture, FileArchitecture) and not spec.code:
        # The run has no copy of the user's file, so the original must be unchanged.
        with architecture.code.recording_reads():
            probe_outputs(network.body, spec)
        if not matches_member(member, architecture, weights):
            raise UserError(
                f"Member {member.member} of {run!r} is not the network that was stored: "
                f"{stored_arch(files, run, spec)} or {files.root / str(member.weights)} has "
                f"changed. {_remake_advice()}"
            )
    return network


def build_network(spec: NetworkSpec, folder: Path, weights: Weights) -> Network:
    """Build a network on the CPU, in eval mode. `folder` holds the files from `kept_files`."""
    return _build(spec, folder, weights)[1]


def member_spec(member: Member) -> NetworkSpec:
    """Parse a stored member's spec."""
    return NetworkSpec.model_validate(member.network)


def member_weights(files: Files, run: str, member: Member) -> Weights:
    """Read a member's weights and verify their checksum."""
    if member.weights is None:
        raise UserError(f"The run {run!r} was imported, and has no networks. Register them first.")
    weights: Weights = {}
    paths = [files.root / each for each in member_files(member)]
    for path in paths:
        if not path.is_file():
            raise UserError(
                f"The weights of member {member.member} of {run!r} are missing: {path}. "
                f"Keep the folder {files.root.name} beside the database. {_restore_advice(member)}"
            )
        try:
            weights |= read_checkpoint(path)
        except UserError as error:
            raise _damaged_error(run, member, str(path)) from error
    checksum = weights_digest(weights)
    if checksum != member.network.get("checksum") and not old_weights.has_weights(member, checksum):
        raise _damaged_error(run, member, " or ".join(map(str, paths)))
    return weights


def member_head(files: Files, run: str, member: Member) -> tuple[Tensor, Tensor] | None:
    """Return (w, b) with logits = features · wᵀ + b, if possible without building the network."""
    spec = member_spec(member)
    if not spec.head_gives_logits:
        return None
    if spec.second_head is None and member.weights:
        # If the file cannot be read, load_network reports it below.
        with contextlib.suppress(OSError, safetensors.SafetensorError):
            with safetensors.safe_open(files.root / member.weights, "pt") as file:
                own = {n: file.get_tensor(n) for n in file.keys() if is_head_weight(n, spec)}  # noqa: SIM118
            is_whole = spec.head_checksum in (None, weights_digest(own))
            weight, bias = own.pop(f"{spec.head}.weight", None), own.pop(f"{spec.head}.bias", None)
            if is_whole and weight is not None and not own:
                bias = torch.zeros(len(weight)) if bias is None else bias
                return class_rows(weight.flatten(1).float(), bias.float(), spec)
    return load_network(files, run, member).head_weights()


def member_files(member: Member) -> list[str]:
    """List a member's weight files, relative to the store's folder. Later ones override."""
    return [path for path in (member.network.get("shared"), member.weights) if path]


def stored_arch(files: Files, run: str, spec: NetworkSpec) -> str:
    """Return a member's ARCH, pointing to the run's own copy of the code if it has one."""
    return str(files.run_folder(run) / spec.code) if spec.code else spec.arch


def with_preprocess(files: Files, run: str, member: Member, preprocess: Preprocess) -> Member:
    """Fill in `unknown` preprocessing. The digest stays the same, so stored outputs stay valid."""
    spec = member_spec(member)
    if preprocess == spec.preprocess:
        return member
    first = spec.hashed_preprocess or spec.preprocess
    new = spec.model_copy(update={"preprocess": preprocess, "hashed_preprocess": first})
    if preprocess.geometry != spec.preprocess.geometry and "size" not in spec.preprocess.unknown:
        # The crop has changed, so earlier matches with a dataset's transform no longer hold.
        tensors = [
            each.model_copy(update={"same_crop": False}) if each.same_crop else each
            for each in spec.tensors
        ]
        new = new.model_copy(update={"tensors": tuple(tensors)})
    if preprocess.shape != spec.preprocess.shape:
        body = load_network(files, run, member).body
        try:
            probe = probe_outputs(body, new)
        except Exception as error:  # the user's own forward may raise anything
            raise UserError(
                f"Member {member.member} of {run!r} cannot take images of {preprocess.size_text} "
                f"px: {error}"
            ) from error
        new = new.model_copy(update={"probe": spec.probe and probe})
    return replace(member, network=new.model_dump(mode="json"))


def member_digest(architecture: Architecture, spec: NetworkSpec, weights: Weights) -> str:
    """Hash everything that determines a member's outputs."""
    return _digest(architecture, spec, weights_digest(weights))


def _digest(architecture: Architecture, spec: NetworkSpec, checksum: str) -> str:
    if spec.ignores_data_files and isinstance(architecture, FileArchitecture):
        return key(architecture.code.modules_digest, spec.hashed(), checksum)
    return key(architecture.digest, spec.hashed(), checksum)


def backbone_digest(architecture: Architecture, spec: NetworkSpec, weights: Weights) -> str | None:
    """Hash all that determines the features. None if the backbone cannot be shared."""
    if not spec.head_gives_logits or spec.varies:
        return None
    fields = {"preprocess", "head", "second_head", "embedding", "view", "masks"}
    feature_fields = spec.model_dump(include=fields)
    backbone_weights = {
        name: value for name, value in weights.items() if not is_head_weight(name, spec)
    }
    return key(architecture.backbone_digest, feature_fields, weights_digest(backbone_weights))


def matches_member(member: Member, architecture: Architecture, weights: Weights) -> bool:
    """Whether a stored member has this architecture and these weights."""
    return member_digest(architecture, member_spec(member), weights) == member.digest


def is_head_weight(name: str, spec: NetworkSpec) -> bool:
    """Whether the weight with that name belongs to the head."""
    return any(head and name.startswith(f"{head}.") for head in (spec.head, spec.second_head))


def count_parameters(body: nn.Module) -> int:
    """Count a network's parameters."""
    return sum(parameter.numel() for parameter in body.parameters())


def member_damage(files: Files, run: str, member: Member) -> str | None:
    """Return an error message if a member's weights or code are damaged, else None."""
    try:
        member_weights(files, run, member)
        _check_code(files, run, member)
    except UserError as error:
        return str(error)
    return None


def restore_weights(files: Files, run: str, member: Member, weights: Weights) -> None:
    """Rewrite a member's weight file if it is lost or damaged. `weights` must be the member's."""
    assert member.weights is not None
    with contextlib.suppress(UserError):
        if weights_digest(member_weights(files, run, member)) == weights_digest(weights):
            return
    if (spec := member_spec(member)).shared:
        weights = {name: value for name, value in weights.items() if is_head_weight(name, spec)}
    save_weights(weights, files.root / member.weights)


def with_stored_names(files: Files, run: str, member: Member, weights: Weights) -> Weights:
    """Return an hf: member's stored weights if `weights` differ only in names, else `weights`."""
    spec, checksum = member_spec(member), weights_digest(weights)
    if spec.checksum != checksum and (spec.code or "").endswith(CONFIG_SUFFIX):
        with suppress(UserError):
            if weights_digest(weights_of(load_network(files, run, member).body)) == checksum:
                return member_weights(files, run, member)
    return weights


def _remake_advice() -> str:
    return f"Restore a backup, or make the run again with {_overwrite_advice()}."


def _overwrite_advice() -> str:
    return f"{option('overwrite', True)}, which deletes the run's datasets and thresholds"


def _damaged_error(run: str, member: Member, path: str) -> UserError:
    return UserError(
        f"The weights of member {member.member} of {run!r} are damaged: {path}. "
        f"{_restore_advice(member)}"
    )


def _restore_advice(member: Member) -> str:
    """Say how to get back a member's lost files."""
    if member.chain is None:
        made_by = member.network.get("made_by", "register")
        return f"Restore a backup, or repeat its `{made_by}`, which writes them again."
    return f"Restore a backup, or repeat its `train` with {_overwrite_advice()}."


def _check_code(files: Files, run: str, member: Member) -> None:
    """Refuse a member whose kept code is lost or damaged, without running it."""
    code, folder = member_spec(member).code, files.run_folder(run)
    if code and not is_code_intact(folder, code):
        raise UserError(
            f"The kept files of the code of member {member.member} of {run!r} are missing or "
            f"damaged: {folder / code}. {_restore_advice(member)}"
        )


def _build(spec: NetworkSpec, folder: Path, weights: Weights) -> tuple[Architecture, Network]:
    with torch.random.fork_rng([]):
        architecture = find_architecture(str(folder / spec.code) if spec.code else spec.arch)
        body = build_with_weights(architecture, spec, weights)
    if spec.probe and not is_close(probe_outputs(body, spec), spec.probe):
        raise UserError(
            f"{spec.arch} no longer gives the outputs that it gave when it was stored, so it or "
            f"something that it uses has changed. Undo the change. {_remake_advice()}"
        )
    return architecture, Network(body, spec)
