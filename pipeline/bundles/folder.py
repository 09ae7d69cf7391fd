"""Putting a bundle's folder in place whole, and never over anything but a bundle."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.bundles.manifest import CARD, MANIFEST, raw_manifest
from store.db.files import delete, sync
from store.errors import UserError, listed

_LITTER = {".DS_Store", "Thumbs.db"}


def check_target(folder: Path, overwrite: bool) -> None:
    """Refuse a place where writing a bundle would destroy something."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new folder for the bundle.")
    if folder.samefile(Path.cwd()):
        raise UserError(f"{folder} is the working directory. Name a new folder for the bundle.")
    present = {path.name for path in folder.iterdir()} - _LITTER
    if not present:
        return
    manifest = raw_manifest(folder)
    if manifest is None:
        raise UserError(f"{folder} has files and is not a bundle. Name a new or an empty folder.")
    if not overwrite:
        raise UserError(f"{folder} is a bundle already. Add --overwrite, or name another folder.")
    if others := sorted(present - {MANIFEST, CARD, *(manifest.get("files") or ())}):
        raise UserError(
            f"{folder} also holds {listed(others)}, which --overwrite would delete. Move them "
            "out, or name another folder."
        )


@contextmanager
def whole_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` when the block ends."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{uuid.uuid4().hex}.partial")
    old = draft.with_suffix(".replaced")
    draft.mkdir()
    try:
        yield draft
        for path in (*draft.iterdir(), draft):
            sync(path)
        check_target(folder, overwrite)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        sync(folder.parent)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        delete(old)
        delete(draft)
