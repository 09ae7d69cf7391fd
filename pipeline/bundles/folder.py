"""Putting a bundle's folder in place whole, and never over anything but a bundle.

A new bundle is written as a draft beside its folder, and the two are exchanged in one step. Where
the file system cannot do that, as NFS cannot, the old bundle first moves to a `.previous` folder.
Until the draft is in place, readers find it there, and after a kill the next export moves it back.
"""

import ctypes
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pipeline.bundles.manifest import CARD, MANIFEST, raw_manifest
from store.db.files import delete, keep_access, locked, sync
from store.db.schema import file_version
from store.errors import UserError, listed
from store.wording import option

_LITTER = {".DS_Store", "Thumbs.db"}
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.(partial|previous|exporting)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

Loaded = TypeVar("Loaded")


def check_target(folder: Path, overwrite: bool) -> None:
    """Refuse a place where writing a bundle would destroy something."""
    if not folder.exists():
        if not overwrite and _located(folder) != folder:
            raise _is_a_bundle(folder)
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new folder for the bundle.")
    if folder.samefile(Path.cwd()):
        raise UserError(f"{folder} is the working directory. Name a new folder for the bundle.")
    if not {path.name for path in folder.iterdir()} - _LITTER:
        return
    manifest, flag = raw_manifest(folder), option("overwrite", True)
    if manifest is None:
        raise UserError(f"{folder} has files and is not a bundle. Name a new or an empty folder.")
    if not overwrite:
        raise _is_a_bundle(folder)
    files = manifest.get("files")
    ours = {MANIFEST, CARD, *(files if isinstance(files, dict) else ())}
    present = {
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if (path.is_symlink() or not path.is_dir())
        and path.name not in _LITTER
        and path.parent.name != "__pycache__"
    }
    if others := sorted(present - ours):
        raise UserError(
            f"{folder} also holds {listed(others)}, which {flag} would delete. Move them out, or "
            "name another folder."
        )


def _is_a_bundle(folder: Path) -> UserError:
    return UserError(
        f"{folder} is a bundle already. Add {option('overwrite', True)} to replace it, or name "
        "another folder."
    )


def read_whole(folder: Path, load: Callable[[Path], Loaded]) -> Loaded:
    """Load one version of a bundle: if an export replaces it meanwhile, load it again."""

    def version() -> tuple[Path, object]:
        place = _located(folder)
        return place, file_version(place / MANIFEST)

    while True:
        before = version()
        try:
            loaded = load(before[0])
        except Exception:  # files of two versions can fail in any way
            if version() == before:
                raise
            continue
        if version() == before:
            return loaded


def _located(folder: Path) -> Path:
    """The folder, or where an export that is still to replace it has moved it."""
    if not folder.exists():
        target = folder.resolve()
        for previous in target.parent.glob(".*.previous"):
            if (previous / target.name).exists() and previous.with_suffix(".partial").exists():
                return previous / target.name
    return folder


@contextmanager
def whole_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` when the block ends."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder.parent)
    with _drafting(folder.with_name(f".{uuid.uuid4().hex}.partial")) as draft:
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


def _replace(folder: Path, draft: Path) -> None:
    if not _exchange(folder, draft):
        previous = draft.with_suffix(".previous")
        previous.mkdir()
        folder.rename(previous / folder.name)
        draft.rename(folder)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two paths atomically, as Linux and macOS can. False if that was not done."""
    libc, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(first, second, _RENAME_EXCHANGE)


@contextmanager
def _drafting(draft: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Own a draft, and then clear up after it. The system frees a killed owner's lock."""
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
        with suppress(OSError), _drafting(draft, on_wait=give_up):
            pass
