"""Review marks: which images a person has confirmed as OOD, or as normal.

They are the user's own work and cannot be recomputed, so they are kept apart from the store, in the
folder `NAME.review` beside the database `NAME`. A marks file is JSON, keyed by each image's pixel
digest. Marked images are copied beside it, since an inbox is soon emptied.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple, get_args

from store.db.files import Files, atomic_write, keep_access, key, locked
from store.db.reader import Store
from store.errors import UserError

Verdict = Literal["ood", "normal"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
SUFFIX = ".marks"

_FORMAT = 1
_FOLDER_SUFFIX = ".review"


@dataclass(frozen=True)
class Mark:
    """A verdict on one image, and where the image was when it was marked."""

    verdict: Verdict
    label: str | None
    """The class name of a normal image, if it is known."""
    dataset: str
    source: str
    """The SOURCE of its dataset."""
    name: str
    """Its name within that source."""
    group: str | None = None
    """Its video, or its value in a group column such as `patient_id`."""


class Place(NamedTuple):
    """A SOURCE, and the name of one of its samples."""

    source: str
    name: str


@dataclass(frozen=True)
class MarksFile:
    """One file of marks, which need not exist yet. Several processes may edit it at once."""

    path: Path

    @classmethod
    def of_run(cls, files: Files, run: str) -> "MarksFile":
        """Return the file that is named after a run."""
        stem = run if re.fullmatch("[a-z0-9][a-z0-9_-]{0,60}", run) else key(run)
        return cls(Path(f"{files.database}{_FOLDER_SUFFIX}", stem + SUFFIX))

    @property
    def database(self) -> Path:
        """The store that this file lies beside."""
        return Path(str(self.path.parent).removesuffix(_FOLDER_SUFFIX))

    @property
    def copies(self) -> Path:
        """The folder with the copies of the marked files."""
        return self.path.with_suffix(".images")

    def source(self, verdict: Verdict) -> str:
        """Return the SOURCE of the images with this verdict."""
        return f"{self.path}::mark={verdict}"

    def copy_path(self, digest: int) -> Path:
        """Return where the copy of an image's file is kept, if it has one."""
        return self.copies / f"{digest:016x}"

    def read(self) -> dict[int, Mark]:
        """Return the marks by pixel digest."""
        try:
            return _parse(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{self.path} is damaged, or is of a newer release, and was left untouched. "
                "Restore it from a backup, or delete it to start without marks."
            ) from error

    def check_writable(self) -> None:
        """Raise `UserError` if marks cannot be saved."""
        folder = self.path.parent if self.path.parent.exists() else self.path.parent.parent
        for path in filter(Path.exists, (folder, self.path)):
            # Check the mode bits too, since `os.access` always lets root write.
            if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
                raise UserError(
                    f"Marks cannot be saved, since {path} is read-only. Make it writable "
                    f"(`chmod u+w {shlex.quote(str(path))}`), or review a copy of the store."
                )

    @contextmanager
    def editing(self) -> Iterator[dict[int, Mark]]:
        """Yield the current marks under a lock, and replace the file with the edited ones."""
        self.check_writable()
        try:
            with locked(self.path.with_suffix(".lock")):
                before = self.read()
                marks = dict(before)
                yield marks
                self._write(marks)
                for digest in before.keys() - marks.keys():
                    self.copy_path(digest).unlink(missing_ok=True)
        except OSError as error:
            raise UserError(
                f"The marks were not saved in {self.path}: {error.strerror or error}."
            ) from error

    def keep_copy(self, digest: int, original: IO[bytes]) -> None:
        """Save the copy of a marked image. Call it while `editing`."""
        with atomic_write(self.copy_path(digest)) as partial, partial.open("wb") as copy:
            shutil.copyfileobj(original, copy)

    def _write(self, marks: dict[int, Mark]) -> None:
        images = {f"{digest:016x}": asdict(mark) for digest, mark in marks.items()}
        with atomic_write(self.path) as partial:
            partial.write_text(json.dumps({"format": _FORMAT, "images": images}, indent=1), "utf-8")
            if self.path.exists():
                keep_access(self.path, partial)


def scored_places(store: Store, digests: Collection[int]) -> dict[int, list[Place]]:
    """Return where the store's unlabelled datasets have these images now."""
    places: dict[int, list[Place]] = {digest: [] for digest in digests}
    if digests:
        for digest, source, name in store.rows(
            "SELECT digest, d.source, s.source FROM _store.samples_data s "
            "JOIN _store.datasets_data d USING (dataset_id) "
            f"WHERE role = 'unlabelled' AND digest IN ({', '.join(map(str, digests))})"
        ):
            places[digest].append(Place(source, name))
    return places


def _parse(content: dict[str, object]) -> dict[int, Mark]:
    images = content["images"]
    if content["format"] != _FORMAT or not isinstance(images, dict):
        raise ValueError("another format")
    marks = {int(digest, 16): Mark(**fields) for digest, fields in images.items()}
    for mark in marks.values():
        texts = (mark.dataset, mark.source, mark.name, mark.label or "", mark.group or "")
        if mark.verdict not in VERDICTS or not all(isinstance(each, str) for each in texts):
            raise ValueError("not a mark")
    return marks
