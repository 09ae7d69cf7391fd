"""Functions from the user's own files, loaded without putting their folder on `sys.path`.

That folder may hold a `store.py` or a `pipeline.py`, which must never shadow a package.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from store.db.files import key, whole_file
from store.errors import UserError, unknown


def is_reference(text: str) -> bool:
    """Whether text has the form FILE.py:FUNCTION, or is a FILE.py that lacks its function."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


class _Siblings:
    """The last resort for imports: the modules that lie beside the user's file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.found: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = None if path else PathFinder.find_spec(name, [str(self.folder)])
        if spec:
            self.found.add(name)
        return spec


@dataclass
class UserFunction:
    """A function in a user's file, and the files that loading and calling it imported."""

    path: Path
    name: str
    function: Callable[..., Any] = field(init=False)
    files: set[Path] = field(init=False)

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
        spec = importlib.util.spec_from_file_location(f"user_{key(str(self.path))}", self.path)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._running(f"Importing {self.path}"):
            # Compiled here, so that no cached bytecode is read or left in the user's folder.
            exec(compile(self.path.read_bytes(), self.path, "exec"), vars(module))
        public = {n: f for n, f in vars(module).items() if callable(f) and not n.startswith("__")}
        if self.name not in public:
            raise unknown(f"function of {self.path.name}", self.name, public)
        self.function = public[self.name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._running(f"{self.path.name}:{self.name}"):
            return self.function(*args, **kwargs)

    def sources(self) -> dict[str, bytes]:
        """The text of each file, by its path from the main file's folder."""
        folder = self.path.parent
        return {f.relative_to(folder).as_posix(): f.read_bytes() for f in sorted(self.files)}

    @property
    def digest(self) -> str:
        return key(self.name, {name: text.hex() for name, text in self.sources().items()})

    def copy_to(self, folder: Path) -> str:
        """Copy the files under `folder`, and return the copy's reference."""
        target = folder / self.digest
        for name, text in self.sources().items():
            with whole_file(target / name) as partial:
                partial.write_bytes(text)
        return f"{target / self.path.name}:{self.name}"

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        siblings = _Siblings(self.path.parent)
        sys.meta_path.append(siblings)
        try:
            yield
        except (Exception, SystemExit) as error:
            raise UserError(f"{what} raised {type(error).__name__}: {error}") from error
        finally:
            sys.meta_path.remove(siblings)
            # Forgotten again, since another member's folder may have modules of the same names.
            for name in [n for n in sys.modules if n.partition(".")[0] in siblings.found]:
                if file := getattr(sys.modules.pop(name), "__file__", None):
                    self.files.add(Path(file))
