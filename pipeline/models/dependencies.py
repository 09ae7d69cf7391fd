"""What a user's code needs that another process may lack: its own modules and files."""

import builtins
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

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
