"""Atomic writing of the files that a user asks for, such as reports and figures."""

import errno
import os
import re
import sys
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from store.db.files import keep_access, key, sync
from store.errors import UserError
from store.spreadsheet import to_csv

if TYPE_CHECKING:
    from store.figures.chart import Chart


_FIGURE_FORMATS = ("svg", "pdf")


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write some files, making their folders. None is replaced until all have been written.

    A symbolic link stays a link, and a replaced file keeps its mode and owner. Pipes, devices and
    open descriptors such as /dev/stdout cannot be replaced, and are written directly.
    """
    drafts: dict[Path, Path] = {}
    try:
        with ExitStack() as cleanup:
            for path, content in contents.items():
                if (stream := _stream(path)) is not None:
                    sys.stdout.flush()
                    with open(stream, "wb", closefd=stream is path) as file:
                        file.write(content)
                    continue
                drafts[path] = _new_draft(path.resolve(), cleanup)
                drafts[path].write_bytes(content)
                sync(drafts[path])
            for path, draft in drafts.items():
                draft.replace(path.resolve())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    """Write a UTF-8 file, and return its path."""
    file = Path(path).expanduser()
    write_files({file: text.encode()})
    return file


def file_stem(owner: str, figure: str) -> str:
    """Return a figure's file name, made safe for paths and unique to the run."""
    safe = re.sub(r"[^a-z0-9_]+", "-", owner.lower()).strip("-")[:60]
    return f"{safe}-{figure}" if safe == owner else f"{safe or 'run'}-{key(owner)[:6]}-{figure}"


def write_figures(charts: "Mapping[str, Chart]", folder: Path) -> list[Path]:
    """Write each chart in each of `_FIGURE_FORMATS`, and its data as CSV."""
    from store.figures.chart import render_files

    wanted = {f"{stem}.{form}": (c, form) for stem, c in charts.items() for form in _FIGURE_FORMATS}
    contents = dict(zip(wanted, render_files(list(wanted.values())), strict=True))
    contents |= {f"{stem}.csv": to_csv(c.header, c.rows()).encode() for stem, c in charts.items()}
    write_files({folder / name: content for name, content in contents.items()})
    return [folder / name for name in sorted(contents)]


def _stream(path: Path) -> int | Path | None:
    """Return what to open if the path is a file descriptor, pipe or device, and else None."""
    try:
        path.stat()
    except FileNotFoundError:
        return None
    step = path
    while step.parent.resolve() != Path("/dev/fd").resolve():
        if not step.is_symlink():
            return None if step.is_file() else path
        step = step.parent / step.readlink()
    return int(step.name)


def _new_draft(target: Path, cleanup: ExitStack) -> Path:
    """Create an empty temporary file beside the target, with the target's permissions."""
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    draft.touch()
    cleanup.callback(draft.unlink, missing_ok=True)
    if target.exists():
        keep_access(target, draft)
    return draft
