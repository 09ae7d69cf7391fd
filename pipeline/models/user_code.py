"""Functions from the user's own files, loaded without putting their folder on `sys.path`.

That folder may hold a `store.py` or a `pipeline.py`, which must never shadow a package.
"""

import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from pipeline.models.dependencies import OWN_PACKAGES, files_read, is_installed, is_installed_file
from store.db.files import key, whole_file
from store.errors import UserError, unknown

MAX_DATA = 64 << 20
"""The bytes of data files that are copied with a user's code."""

_MANIFEST = "kept-data.json"
"""The hash of each data file that the code read, with the names of its copies beside the code."""


def is_reference(text: str) -> bool:
    """Whether text has the form FILE.py:FUNCTION, or is a FILE.py that lacks its function."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


class _Siblings:
    """Imports the modules that lie beside the user's file, unless they are installed too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.found: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = None if path else PathFinder.find_spec(name, [str(self.folder)])
        if spec is None or name in OWN_PACKAGES or name in sys.stdlib_module_names:
            return None
        specs = (each.find_spec(name, None) for each in sys.meta_path if each is not self)
        if other := next(filter(None, specs), None):
            places = (
                [other.origin] if other.origin else list(other.submodule_search_locations or ())
            )
            if any(map(is_installed_file, places)) or (other.origin and not spec.origin):
                return None
        self.found.add(name)
        if spec.origin and spec.origin.endswith(".py"):
            spec.loader = _FromSource(name, spec.origin)
        return spec


class _FromSource(SourceFileLoader):
    """Ignores cached bytecode, which outlives an edit made within the same second."""

    def get_code(self, fullname: str) -> Any:
        return compile(Path(self.path).read_bytes(), self.path, "exec")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class UserFunction:
    """A function in a user's file, and the files that loading and calling it have used."""

    path: Path
    name: str
    function: Callable[..., Any] = field(init=False)
    files: set[Path] = field(init=False)
    """Its own file, and the modules beside it that it imported."""
    data: dict[Path, str] = field(init=False, default_factory=dict)
    """The other files that it read, with a hash of each."""

    @classmethod
    def load(cls, reference: str) -> "UserFunction":
        """The function named by FILE.py:FUNCTION."""
        if reference.endswith(".py"):
            raise UserError(f"Name a function in {reference}, as in {reference}:FUNCTION.")
        path, _, name = reference.rpartition(":")
        return cls(Path(path).expanduser().resolve(), name)

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise UserError(f"There is no file {self.path}. Check the path.")
        self.files = {self.path}
        self._texts = {self.path: self.path.read_bytes()}
        self._kept_data = self._manifest()
        self._beside = {
            name
            for name in {each.partition(".")[0] for each in list(sys.modules)} - {"__main__"}
            if os.path.exists(self.path.parent / f"{name}.py")  # noqa: PTH110 (any name)
            or os.path.isdir(self.path.parent / name)  # noqa: PTH112
            if not is_installed(name) and _Siblings(self.path.parent).find_spec(name)
        }
        spec = importlib.util.spec_from_file_location(f"user_{key(str(self.path))}", self.path)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._running(f"Importing {self.path}"):
            # Compiled here, so that no cached bytecode is read or left in the user's folder.
            exec(compile(self._texts[self.path], self.path, "exec"), vars(module))
        public = {n: f for n, f in vars(module).items() if callable(f) and not n.startswith("__")}
        if self.name not in public:
            raise unknown(f"function of {self.path.name}", self.name, public)
        self.function = public[self.name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._running(f"{self.path.name}:{self.name}"):
            return self.function(*args, **kwargs)

    def _manifest(self) -> set[str] | None:
        """For a kept copy, the hash of each data file that the original read."""
        path = self.path.with_name(_MANIFEST)
        try:
            return set(json.loads(path.read_bytes())) if path.is_file() else None
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged. Give {self.path.name} again.") from error

    def sources(self) -> dict[str, bytes]:
        """The text of each module as it was run, by its path from the main file's folder."""
        folder = self.path.parent
        return {f.relative_to(folder).as_posix(): self._texts[f] for f in sorted(self.files)}

    @property
    def modules_digest(self) -> str:
        """A hash of the code alone, which is what store format 1 recorded."""
        return key(self.name, {name: text.hex() for name, text in self.sources().items()})

    @property
    def digest(self) -> str:
        """A hash of the code, and of the data files that it has read so far."""
        data = self._data_hashes()
        return key(self.modules_digest, data) if data else self.modules_digest

    def _data_hashes(self) -> list[str]:
        return sorted({*self.data.values(), *(self._kept_data or ())})

    @property
    def too_much_data(self) -> bool:
        return sum(path.stat().st_size for path in self.data if path.is_file()) > MAX_DATA

    def copy_to(self, folder: Path) -> str:
        """Copy the code and the data beside it under `folder`, and return the copy's reference.

        The copy refuses to run if it reads a file elsewhere that has changed since.
        """
        target, home = folder / self.digest, self.path.parent
        contents = self.sources()
        copies: dict[str, list[str]] = {checksum: [] for checksum in self._data_hashes()}
        if not self.too_much_data:
            for path in (path for path in self.data if path.is_relative_to(home)):
                name = path.relative_to(home).as_posix()
                contents[name] = path.read_bytes()
                copies[self.data[path]].append(name)
        if copies:
            contents[_MANIFEST] = json.dumps(copies).encode()
        for name, text in contents.items():
            with whole_file(target / name) as partial:
                partial.write_bytes(text)
        return f"{target / self.path.name}:{self.name}"

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Count the files that the block reads as this code's, such as in a network's forward."""
        with files_read() as read:
            yield
        for path in read - self.data.keys():
            checksum = _checksum(path)
            if self._kept_data is not None and checksum not in self._kept_data:
                raise UserError(
                    f"{self.path.name} reads {path}, which has changed since the run took "
                    "that code. Restore the file, or give the code again."
                )
            self.data[path] = checksum

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        siblings = _Siblings(self.path.parent)
        # The caller may have imported the same files, or other versions of them.
        hidden = {name: sys.modules[name] for name in _imported(self._beside)}
        for name in hidden:
            del sys.modules[name]
        sys.meta_path.insert(0, siblings)
        try:
            with self.watched():
                try:
                    yield
                except (Exception, SystemExit) as error:
                    raise UserError(f"{what} raised {type(error).__name__}: {error}") from error
        finally:
            sys.meta_path.remove(siblings)
            # Forgotten again, since another member's folder may have modules of the same names.
            for name in _imported(siblings.found):
                file = getattr(sys.modules.pop(name), "__file__", None)
                if file and Path(file).is_relative_to(self.path.parent):
                    self.files.add(Path(file))
                    self._texts.setdefault(Path(file), Path(file).read_bytes())
            sys.modules.update(hidden)


def _imported(packages: Collection[str]) -> list[str]:
    """The modules of some packages that this process has imported."""
    if not packages:
        return []  # the usual case, which is spared a pass over thousands of modules
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]
