"""Atomic replacement of a bundle's folder, which never overwrites anything but a bundle.

A new bundle is written to a draft folder beside the target, and the two are swapped atomically. On
file systems without a swap, such as NFS, the old bundle first moves to a `.previous` folder.
Readers look there until the draft is in place, and after a crash the next export moves it back.
"""

import ctypes
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.runtime.manifest import CARD, KIND, MANIFEST, current_location, read_json
from store.db.files import delete, keep_access, locked, sync
from store.errors import UserError, comma_list
from store.wording import option

_IGNORED_FILES = {".DS_Store", "Thumbs.db"}
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.(partial|previous|exporting)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_target(folder: Path, overwrite: bool) -> None:
    """Raise if writing a bundle to `folder` would destroy something."""
    if not folder.exists():
        if not overwrite and current_location(folder) != folder:
            raise _already_a_bundle(folder)
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new folder for the bundle.")
    if folder.samefile(Path.cwd()):
        raise UserError(f"{folder} is the working directory. Name a new folder for the bundle.")
    if not {path.name for path in folder.iterdir()} - _IGNORED_FILES:
        return
    manifest, flag = raw_manifest(folder), option("overwrite", True)
    if manifest is None:
        raise UserError(f"{folder} has files and is not a bundle. Name a new or an empty folder.")
    if not overwrite:
        raise _already_a_bundle(folder)
    files = manifest.get("files")
    ours = {MANIFEST, CARD, *(files if isinstance(files, dict) else ())}
    present = {
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if (path.is_symlink() or not path.is_dir())
        and path.name not in _IGNORED_FILES
        and path.parent.name != "__pycache__"
    }
    if others := sorted(present - ours):
        raise UserError(
            f"{folder} also holds {comma_list(others)}, which {flag} would delete. Move them out, "
            "or name another folder."
        )


@contextmanager
def whole_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty draft folder, which replaces `folder` when the block succeeds."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder.parent)
    with _locked_draft(folder.with_name(f".{uuid.uuid4().hex}.partial")) as draft:
        draft.mkdir()
        yield draft
        for path in (*draft.rglob("*"), draft):
            sync(path)
        check_target(folder, overwrite)
        if not folder.exists():
            draft.rename(folder)
        else:
            keep_access(folder, draft)
            _replace(folder, draft)
        sync(folder.parent)


def raw_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the unvalidated `bundle.json` of any format, or None if the folder is no bundle."""
    try:
        found = read_json(folder / MANIFEST)
    except UserError:
        return None
    return found if isinstance(found, dict) and found.get("kind") == KIND else None


def _already_a_bundle(folder: Path) -> UserError:
    return UserError(
        f"{folder} is a bundle already. Add {option('overwrite', True)} to replace it, or name "
        "another folder."
    )


def _replace(folder: Path, draft: Path) -> None:
    if not _exchange(folder, draft):
        previous = draft.with_suffix(".previous")
        previous.mkdir()
        folder.rename(previous / folder.name)
        draft.rename(folder)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two paths atomically, on Linux or macOS. Returns whether that succeeded."""
    libc, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(first, second, _RENAME_EXCHANGE)


@contextmanager
def _locked_draft(draft: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Lock a draft, and clean up afterwards. The OS releases the lock of a killed process."""
    lock, previous = draft.with_suffix(".exporting"), draft.with_suffix(".previous")
    with locked(lock, on_wait):
        try:
            yield draft
        finally:
            for old in previous.glob("*"):
                if draft.exists() and not draft.with_name(old.name).exists():
                    old.rename(draft.with_name(old.name))
            for path in (draft, previous, lock):
                delete(path)


def _remove_abandoned(parent: Path) -> None:
    """Delete the drafts of killed exports. A running export holds its draft's lock."""

    def give_up() -> None:
        raise BlockingIOError

    found = (path for path in parent.glob(".*") if _DRAFT.fullmatch(path.name))
    for draft in {path.with_suffix(".partial") for path in found}:
        # Another user's draft may not be ours to delete.
        with suppress(OSError), _locked_draft(draft, on_wait=give_up):
            pass
