"""Putting a bundle's folder in place whole, and never over anything but a bundle."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.bundles.manifest import CARD, MANIFEST, raw_manifest
from store.db.files import delete, sync
from store.db.locks import locked
from store.errors import UserError, listed
from store.wording import option

_LITTER = {".DS_Store", "Thumbs.db"}
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.(partial|replaced|exporting)")


def check_target(folder: Path, overwrite: bool) -> None:
    """Refuse a place where writing a bundle would destroy something."""
    if not folder.exists():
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
        raise UserError(f"{folder} is a bundle already. Add {flag}, or name another folder.")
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


@contextmanager
def whole_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` when the block ends."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder.parent)
    with _drafting(folder.with_name(f".{uuid.uuid4().hex}.partial")) as draft:
        old = draft.with_suffix(".replaced")
        draft.mkdir()
        try:
            yield draft
            for path in (*draft.rglob("*"), draft):
                sync(path)
            check_target(folder, overwrite)
            if folder.exists():
                folder.rename(old)
            draft.rename(folder)
            sync(folder.parent)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


@contextmanager
def _drafting(draft: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Own a draft, and then delete what is left of it. The system frees a killed owner's lock."""
    lock = draft.with_suffix(".exporting")
    with locked(lock, on_wait):
        try:
            yield draft
        finally:
            for path in (draft.with_suffix(".replaced"), draft, lock):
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
