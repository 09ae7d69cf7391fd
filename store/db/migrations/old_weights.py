"""Verifying the weights that format 1 stored without a checksum.

A migration would have to read every weight file, so this is done when the weights are used.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path, PurePath

from store.db.files import key, write_json
from store.records import Member

_HASHED = ("outputs", "preprocess", "keep", "head", "head_gives_logits", "ends_in_softmax")


def has_weights(member: Member, checksum: str) -> bool:
    """Whether a member is of format 1, and its digest agrees with this hash of its weights."""
    network = member.network
    if network.get("checksum"):
        return False
    if network["code"]:
        code = PurePath(network["code"]).parts[1]  # a copy is in a folder named by its hash
    elif ".py:" in network["arch"]:
        return True  # the user's own file has to be run, which verifies the digest
    else:
        code = network["arch"]
    fields = {name: network[name] for name in _HASHED}
    fields["preprocess"] = network.get("hashed_preprocess", fields["preprocess"])
    return key(code, fields, checksum) == member.digest


def hash_snapshots(folder: Path) -> None:
    """Write the hash of each snapshot that has none, in the folder of a training's chains."""
    for snapshot in folder.glob("chain-*/epoch-*.safetensors"):
        if not snapshot.with_suffix(".json").exists():
            # A damaged snapshot gets no hash, and so its chain is trained again.
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                write_json(snapshot.with_suffix(".json"), _weights_hash(snapshot))


def _weights_hash(path: Path) -> str:
    """Hash the names and bytes of the tensors in a safetensors file."""
    content, digest = memoryview(path.read_bytes()), hashlib.sha256()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:start]))
    for name in sorted(header.keys() - {"__metadata__"}):
        first, end = header[name]["data_offsets"]
        digest.update(name.encode())
        digest.update(content[start + first : start + end])
    return digest.hexdigest()[:20]
