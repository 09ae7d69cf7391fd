"""Whether a stored member's weights and code are whole. Neither can be rebuilt from the store."""

from contextlib import suppress

from pipeline.models.architectures import KEPT_CONFIG
from pipeline.models.checkpoints import Weights, weights_digest, weights_of
from pipeline.models.code_check import is_code_whole
from pipeline.models.members import load_network, member_spec, member_weights
from store.db.files import Files
from store.errors import UserError
from store.records import Member


def member_damage(files: Files, run: str, member: Member) -> str | None:
    """What is wrong with a member's files, with the remedy. None if nothing is."""
    spec = member_spec(member)
    try:
        # Only the network's digest can tell for a member of store format 1.
        if spec.checksum and (not spec.code or is_code_whole(files.run_folder(run), spec.code)):
            member_weights(files, run, member)
        else:
            load_network(files, run, member)
    except UserError as error:
        return str(error)
    return None


def with_stored_names(files: Files, run: str, member: Member, weights: Weights) -> Weights:
    """An hf: member's stored weights if they are these under other names, and else these."""
    spec, checksum = member_spec(member), weights_digest(weights)
    if spec.checksum != checksum and (spec.code or "").endswith(KEPT_CONFIG):
        with suppress(UserError):
            if weights_digest(weights_of(load_network(files, run, member).body)) == checksum:
                return member_weights(files, run, member)
    return weights
