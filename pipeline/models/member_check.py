"""Whether a stored member's weights and code are whole. Neither can be rebuilt from the store."""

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
