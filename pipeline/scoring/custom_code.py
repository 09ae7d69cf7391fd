"""Keeping a custom score's code with its run, so that every dataset gets the very same score."""

import copy
import hashlib
import inspect
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.models.architectures.user import PickledArchitecture
from pipeline.models.kept_code import is_code_intact
from pipeline.models.structure import STRUCTURE_SUFFIX, save_structure, structure_of, why_unstorable
from pipeline.models.user_code import UserFunction, files_read
from pipeline.scores.settings import CustomScore
from store.db.files import DamagedFileError, key, read_json, write_json
from store.errors import UserError
from store.wording import option

Function = Callable[..., Any]
Trial = Callable[[Function], bool]


def signature_of(function: Function) -> inspect.Signature:
    """A function's parameters; for a module, those of its `forward`."""
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):  # some built-in functions have none to show
        return inspect.Signature()


def run_as(code: Function, work: Callable[[], Any]) -> Any:
    """Do some work as a score's code: that of a file finds its modules, and its reads are seen."""
    if not isinstance(code, UserFunction):
        return work()
    # The copy shares the lists of the files that were used.
    stand_in = copy.copy(code)
    stand_in.function = work
    return stand_in()


class Holder(nn.Module):
    """A function as a module, to be stored as live networks are. Stored scores name this class."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        # In a tuple, so that a function that is itself a module is stored with its weights.
        self.held = (function,)


class _Pins:
    """The files outside its run's folder that a score has read, each with its hash at the time."""

    def __init__(self, run_folder: Path, digest: str) -> None:
        self._path = run_folder / "code" / f"{digest}.reads.json"
        self._hashes: dict[str, str | None] = {}
        self.damaged = False
        try:
            self._hashes = read_json(self._path)
        except DamagedFileError:
            self.damaged = self._path.exists()

    def hold(self) -> bool:
        same = (_checksum(Path(path)) == known for path, known in self._hashes.items())
        return not self.damaged and all(same)

    def changed(self, paths: Iterable[Path]) -> list[str]:
        """Those of some files that have changed. The ones that are new are pinned."""
        now = {str(path): _checksum(path) for path in paths}
        if now.keys() - self._hashes.keys():
            self._hashes = now | self._hashes
            with suppress(OSError):  # a read-only store gains no datasets
                write_json(self._path, self._hashes)
        return [path for path in now if now[path] != self._hashes[path]]


def _checksum(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _revised(digest: str, run_folder: Path) -> str:
    """The same code is another score once a file that it reads has changed."""
    revised, revision = digest, 0
    while not _Pins(run_folder, revised).hold():
        revision += 1
        revised = f"{digest}-{revision}"
    return revised


def keep_file(code: UserFunction, trial: Trial, run_folder: Path) -> CustomScore:
    """Copy a score into the run's folder, with the modules and data that it uses in a trial."""
    as_loaded, worked = code.modules_digest, trial(code)
    copy = code.copy_to(run_folder / "code")
    with suppress(UserError):
        if trial(UserFunction.load(copy)) or not worked:
            function = Path(copy).relative_to(run_folder).as_posix()
            return CustomScore(function=function, digest=_revised(code.digest, run_folder))
    # It needs more than can be copied, so the original serves for as long as it is unchanged.
    return CustomScore(function=f"{code.path}:{code.name}", digest=_revised(as_loaded, run_folder))


def keep_callable(
    name: str, function: Function, trial: Trial, run_folder: Path
) -> tuple[CustomScore, str | None]:
    """Store a function as it is now. Also gives the reason if only this process can run it."""
    try:
        structure = structure_of(Holder(function))
        obstacle = why_unstorable(structure, lambda holder: trial(_held(holder)))
    except Exception as error:  # pickling runs the user's own code
        raise UserError(
            f"The score {name!r} cannot be copied ({type(error).__name__}: {error}). "
            "Put it in a file, and give FILE.py:FUNCTION."
        ) from error
    # What could not be pickled is not in the bytes, and may be all that tells two scores apart.
    unique = uuid.uuid4().hex if structure.held else None
    digest = key(hashlib.sha256(structure.pickled).hexdigest(), unique)
    path = Path("code", digest + STRUCTURE_SUFFIX)
    save_structure(structure, name, obstacle, run_folder / path)
    return CustomScore(function=path.as_posix(), digest=_revised(digest, run_folder)), obstacle


def _held(holder: nn.Module) -> Function:
    assert isinstance(holder, Holder)
    return holder.held[0]


def custom_damage(name: str, custom: CustomScore, run_folder: Path) -> str | None:
    """What is wrong with the files that a run keeps of a custom score, with the remedy."""
    is_kept = not Path(custom.function).is_absolute()
    if is_kept and not is_code_intact(run_folder, custom.function):
        return _refusal(name, f"has missing or damaged code: {run_folder / custom.function}")
    if _Pins(run_folder, custom.digest).damaged:
        return _refusal(name, "has a damaged list of the files that it reads")
    return None


def _refusal(name: str, cause: str) -> str:
    return (
        f"The custom score {name!r} {cause}. Give it again with "
        f"{option('custom_score')}, which scores every dataset with it, or remove it: "
        f"`rescore` with {option('drop_score', name)}."
    )


class KeptFunction:
    """A run's custom score. It refuses to run if its code, or a file that it reads, has changed."""

    def __init__(self, name: str, custom: CustomScore, run_folder: Path) -> None:
        if damage := custom_damage(name, custom, run_folder):
            raise UserError(damage)
        self._name, self._folder = name, run_folder
        self._pins = _Pins(run_folder, custom.digest)
        self._seen: set[Path] = set()
        self._code: Function
        path = run_folder / custom.function
        if path.suffix == STRUCTURE_SUFFIX:
            try:
                self._code = self.function = _held(PickledArchitecture(path).build(None))
            except UserError as error:
                raise self._refusal("is a Python function that this process cannot load") from error
            return
        try:
            with files_read() as read:
                code = self._code = UserFunction.load(str(path))
        except UserError as error:
            raise self._refusal(f"cannot be loaded ({str(error).rstrip('.')})") from error
        self.function = code.function
        original = Path(custom.function).is_absolute()
        if original and code.modules_digest != custom.digest.partition("-")[0]:
            raise self._refusal(f"is in {code.path}, which has changed")
        self._check(read)

    def run(self, work: Callable[[], Any]) -> Any:
        """Do some work with `function`."""
        with files_read() as read:
            result = run_as(self._code, work)
        if isinstance(self._code, UserFunction):
            read |= self._code.files
        self._check(read)
        return result

    def _check(self, read: set[Path]) -> None:
        new = {path for path in read - self._seen if not path.is_relative_to(self._folder)}
        self._seen |= read
        if changed := self._pins.changed(new):
            raise self._refusal(f"reads {changed[0]}, which has changed")

    def _refusal(self, cause: str) -> UserError:
        return UserError(_refusal(self._name, cause))
