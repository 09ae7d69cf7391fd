"""Whether the copy of a user's code in a run's folder is still the one that was kept."""

import hashlib
import json
from pathlib import Path

from pipeline.models.architectures import KEPT_CONFIG, STRUCTURE
from pipeline.models.hub import FromConfig
from store.db.files import key
from store.errors import UserError


def _is_copy_whole(reference: Path) -> bool:
    """Check a kept FILE.py:FUNCTION without running it. Its folder's name is its digest."""
    folder, function = reference.parent, reference.name.rpartition(":")[2]
    manifest = folder / "kept-data.json"
    try:
        copies = dict(json.loads(manifest.read_bytes())) if manifest.exists() else {}
        for checksum, names in copies.items():
            if any(
                hashlib.sha256((folder / n).read_bytes()).hexdigest() != checksum for n in names
            ):
                return False
    except (ValueError, TypeError, FileNotFoundError):
        return False
    data_hashes = sorted(copies)
    paths = [each for each in folder.rglob("*") if each.suffix in (".py", ".so") and each.is_file()]
    texts = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    # A .py file that the code reads as data, such as a config, is not one of its modules.
    imported = {
        name: text for name, text in texts.items() if hashlib.sha256(text).hexdigest() not in copies
    }
    for modules in (texts, imported):
        digest = key(function, {name: text.hex() for name, text in modules.items()})
        if (key(digest, data_hashes) if data_hashes else digest) == folder.name:
            return True
    return False


def _is_structure_whole(path: Path) -> bool:
    """Check a stored module, which is a line of JSON and then a pickle, without loading it."""
    try:
        header, _, pickled = path.read_bytes().partition(b"\n")
        return bool(json.loads(header)["checksum"] == hashlib.sha256(pickled).hexdigest())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _is_config_whole(path: Path) -> bool:
    try:
        FromConfig.read(path)
    except UserError:
        return False
    return True


def is_code_whole(run_folder: Path, code: str) -> bool:
    """Check any kind of kept code, given by its path from the run's folder."""
    path = run_folder / code
    if code.endswith(KEPT_CONFIG):
        return _is_config_whole(path)
    return _is_structure_whole(path) if code.endswith(STRUCTURE) else _is_copy_whole(path)
