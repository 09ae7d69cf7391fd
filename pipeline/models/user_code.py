"""Functions from the user's own files, loaded without putting their folder on `sys.path`.

That folder may hold a `store.py` or a `pipeline.py`, which must never shadow a package.
"""

import builtins
import hashlib
import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from store.db.files import key, whole_file
from store.errors import UserError, unknown

OWN_PACKAGES = ("pipeline", "store")

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_READS: ContextVar[tuple[set[str], ...]] = ContextVar("reads", default=())


def is_installed_file(path: str) -> bool:
    """Whether a file is part of Python, of an installed package or of this one."""
    ours = [str(Path(__file__).parents[2] / name) for name in OWN_PACKAGES]
    file = Path(path)
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or any(
        file.is_relative_to(folder) for folder in (sysconfig.get_path("stdlib"), *ours)
    )


def is_installed(module: str) -> bool:
    """Whether any process of this environment can import a module that this one has imported."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in OWN_PACKAGES:
        return True
    found = getattr(sys.modules.get(package), "__dict__", {})
    places = [found["__file__"]] if found.get("__file__") else list(found.get("__path__", ()))
    return any(map(is_installed_file, places))


@cache
def _start_watching() -> None:
    """Python cannot remove an audit hook, so one serves the whole process."""

    def record(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (watchers := _READS.get()):
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                for paths in watchers:
                    paths.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100 (keeps links)

    sys.addaudithook(record)


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """The data files that the block opens for reading. The set is filled when the block ends."""
    _start_watching()
    opened: set[str] = set()
    files: set[Path] = set()
    token = _READS.set((*_READS.get(), opened))
    try:
        yield files
    finally:
        _READS.reset(token)
        files.update(Path(path) for path in opened if _is_users_data(path))


def _is_users_data(path: str) -> bool:
    file, home = Path(path), Path.home()
    # Libraries keep their downloads and settings in hidden folders such as ~/.cache.
    if file.is_relative_to(home) and str(file.relative_to(home)).startswith("."):
        return False
    if file.suffix in (".py", ".pyc") or path.startswith(_SYSTEM) or is_installed_file(path):
        return False
    return file.is_file()


@contextmanager
def modules_imported() -> Iterator[set[str]]:
    """The modules that the block imports and that are not installed."""
    names: set[str] = set()
    original = builtins.__import__

    def recording(name: str, *arguments: Any, **options: Any) -> Any:
        module = original(name, *arguments, **options)
        if not is_installed(module.__name__):
            names.add(module.__name__)
        return module

    builtins.__import__ = recording
    try:
        yield names
    finally:
        builtins.__import__ = original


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


def is_copy_intact(reference: Path) -> bool:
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
