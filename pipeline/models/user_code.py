"""Load a function from a user's FILE.py, track the files that it uses, and copy them.

The file's folder is never put on `sys.path`: it may hold a `store.py` or a `pipeline.py`, which
must not shadow our packages. Modules beside the file are imported by a temporary finder instead.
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

from store.db.files import atomic_write, file_checksum, key
from store.errors import UserError, unknown

_OWN_PACKAGES = ("pipeline", "store")

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_READS: ContextVar[tuple[set[str], ...]] = ContextVar("reads", default=())


_MAX_DATA_BYTES = 64 << 20
"""Size limit for the data files that are copied with a user's code."""

_MANIFEST = "kept-data.json"
"""File beside a copy that maps the hash of each data file to the names of its copies."""


def is_reference(text: str) -> bool:
    """Whether `text` has the form FILE.py:FUNCTION, or just FILE.py."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


@dataclass
class UserFunction:
    """A function loaded from a user's file, with a record of the files that it has used."""

    path: Path
    name: str
    function: Callable[..., Any] = field(init=False)
    files: set[Path] = field(init=False)
    """Its own file, and the modules beside it that it imported."""
    data: dict[Path, str] = field(init=False, default_factory=dict)
    """The data files that it has read, with the hash of each."""

    @classmethod
    def load(cls, reference: str) -> "UserFunction":
        """Load the function named by FILE.py:FUNCTION."""
        if reference.endswith(".py"):
            raise UserError(f"Name a function in {reference}, as in {reference}:FUNCTION.")
        path, _, name = reference.rpartition(":")
        return cls(Path(path).expanduser().resolve(), name)

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise UserError(f"There is no file {self.path}. Check the path.")
        self.files = {self.path}
        self._texts = {self.path: self.path.read_bytes()}
        self._kept_data = self._read_manifest()
        self._sibling_names = {
            name
            for name in {each.name.removesuffix(".py") for each in self.path.parent.glob("*")}
            if name in sys.modules and name.isidentifier() and name != "__main__"
            if not is_installed(name) and _SiblingFinder(self.path.parent).find_spec(name)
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
        return self.run(lambda: self.function(*args, **kwargs))

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work` with this file's sibling modules importable and its reads recorded."""
        with self._running(f"{self.path.name}:{self.name}"):
            return work()

    def _read_manifest(self) -> set[str] | None:
        """If this is a copy, return the hashes of the data files that the original read."""
        path = self.path.with_name(_MANIFEST)
        try:
            return set(json.loads(path.read_bytes())) if path.is_file() else None
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged. Give {self.path.name} again.") from error

    def sources(self) -> dict[str, bytes]:
        """Return each module's source as it was run, by path from the main file's folder."""
        folder = self.path.parent
        return {f.relative_to(folder).as_posix(): self._texts[f] for f in sorted(self.files)}

    @property
    def modules_digest(self) -> str:
        """Hash of the source code alone, which is known before the code has run."""
        return _modules_digest(self.name, self.sources())

    @property
    def digest(self) -> str:
        """Hash of the source code and of the data files that it has read so far."""
        return _full_digest(self.modules_digest, self._data_hashes())

    def _data_hashes(self) -> list[str]:
        return sorted({*self.data.values(), *(self._kept_data or ())})

    @property
    def too_much_data(self) -> bool:
        return sum(path.stat().st_size for path in self.data if path.is_file()) > _MAX_DATA_BYTES

    def copy_to(self, folder: Path) -> str:
        """Copy the code and its data files into `folder`, and return the copy's FILE.py:FUNCTION.

        Data files outside the code's folder are only hashed: the copy refuses to run if they
        change.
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
            with atomic_write(target / name) as partial:
                partial.write_bytes(text)
        return f"{target / self.path.name}:{self.name}"

    @contextmanager
    def recording_reads(self) -> Iterator[None]:
        """Add the files that the block reads to `data`."""
        with files_read() as read:
            yield
        for path in read - self.data.keys():
            checksum = file_checksum(path)
            if self._kept_data is not None and checksum not in self._kept_data:
                raise UserError(
                    f"{self.path.name} reads {path}, which has changed since the run took "
                    "that code. Restore the file, or give the code again."
                )
            self.data[path] = checksum

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        """Run the user's code: sibling imports work, and errors become UserError."""
        siblings = _SiblingFinder(self.path.parent)
        # Hide the caller's own imports of these files, which may be other versions.
        hidden = {name: sys.modules[name] for name in _imported_modules(self._sibling_names)}
        for name in hidden:
            del sys.modules[name]
        sys.meta_path.insert(0, siblings)
        try:
            with self.recording_reads():
                try:
                    yield
                except (Exception, SystemExit) as error:
                    raise UserError(f"{what} raised {type(error).__name__}: {error}") from error
        finally:
            sys.meta_path.remove(siblings)
            # Unload them, since another member's folder may have modules with the same names.
            for name in _imported_modules(siblings.found):
                file = getattr(sys.modules.pop(name), "__file__", None)
                if file and Path(file).is_relative_to(self.path.parent):
                    self.files.add(Path(file))
                    self._texts.setdefault(Path(file), Path(file).read_bytes())
            sys.modules.update(hidden)


def is_copy_intact(reference: Path) -> bool:
    """Check a copied FILE.py:FUNCTION against its digest, which is its folder's name."""
    folder, function = reference.parent, reference.name.rpartition(":")[2]
    manifest = folder / _MANIFEST
    try:
        copies = dict(json.loads(manifest.read_bytes())) if manifest.exists() else {}
        for checksum, names in copies.items():
            if any(file_checksum(folder / name) != checksum for name in names):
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
    return any(
        _full_digest(_modules_digest(function, modules), data_hashes) == folder.name
        for modules in (texts, imported)
    )


def is_installed(module: str) -> bool:
    """Whether an imported module is installed, so that other processes can import it too."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in _OWN_PACKAGES:
        return True
    found = getattr(sys.modules.get(package), "__dict__", {})
    places = [found["__file__"]] if found.get("__file__") else list(found.get("__path__", ()))
    return any(map(_is_installed_file, places))


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collect the data files that the block opens for reading. The set is filled on exit."""
    _install_audit_hook()
    opened: set[str] = set()
    files: set[Path] = set()
    token = _READS.set((*_READS.get(), opened))
    try:
        yield files
    finally:
        _READS.reset(token)
        files.update(Path(path) for path in opened if _is_data_file(path))


@contextmanager
def modules_imported() -> Iterator[set[str]]:
    """Collect the names of the modules that the block imports and that are not installed."""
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


@cache
def _is_installed_file(path: str) -> bool:
    """Whether a file is part of Python, of an installed package or of this one."""
    ours = [str(Path(__file__).parents[2] / name) for name in _OWN_PACKAGES]
    file = Path(path)
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or any(
        file.is_relative_to(folder) for folder in (sysconfig.get_path("stdlib"), *ours)
    )


@cache
def _install_audit_hook() -> None:
    """Install the hook behind `files_read`, once: Python cannot remove an audit hook."""

    def record(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (watchers := _READS.get()):
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                for paths in watchers:
                    paths.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100 (keeps links)

    sys.addaudithook(record)


def _is_data_file(path: str) -> bool:
    file, home = Path(path), Path.home()
    # Libraries keep their downloads and settings in hidden folders such as ~/.cache.
    if file.is_relative_to(home) and str(file.relative_to(home)).startswith("."):
        return False
    if (
        file.suffix in (".py", ".pyc")
        or path.startswith(_SYSTEM_FOLDERS)
        or _is_installed_file(path)
    ):
        return False
    return file.is_file()


class _SiblingFinder:
    """Import finder for the modules beside the user's file. Installed modules take priority."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.found: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = None if path else PathFinder.find_spec(name, [str(self.folder)])
        if spec is None or name in _OWN_PACKAGES or name in sys.stdlib_module_names:
            return None
        specs = (each.find_spec(name, None) for each in sys.meta_path if each is not self)
        if other := next(filter(None, specs), None):
            places = (
                [other.origin] if other.origin else list(other.submodule_search_locations or ())
            )
            if any(map(_is_installed_file, places)) or (other.origin and not spec.origin):
                return None
        self.found.add(name)
        if spec.origin and spec.origin.endswith(".py"):
            spec.loader = _UncachedLoader(name, spec.origin)
        return spec


class _UncachedLoader(SourceFileLoader):
    """Loader that ignores cached bytecode, which is stale after an edit in the same second."""

    def get_code(self, fullname: str) -> Any:
        return compile(Path(self.path).read_bytes(), self.path, "exec")


def _imported_modules(packages: Collection[str]) -> list[str]:
    """Return the names in `sys.modules` that belong to these top-level packages."""
    if not packages:
        return []  # the usual case: skip scanning thousands of modules
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def _modules_digest(function: str, sources: dict[str, bytes]) -> str:
    return key(function, {name: text.hex() for name, text in sources.items()})


def _full_digest(modules_digest: str, data_hashes: list[str]) -> str:
    return key(modules_digest, data_hashes) if data_hashes else modules_digest
