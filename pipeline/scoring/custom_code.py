"""Store a custom score's code with its run, so that all datasets get the same score."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.models.kept_code import PinnedFiles, is_code_intact, keep_source, keep_structure
from pipeline.models.structure import (
    STRUCTURE_SUFFIX,
    load_structure,
    structure_digest,
    structure_of,
    why_unstorable,
)
from pipeline.models.user_code import UserFunction, files_read
from store.errors import UserError
from store.run_config import CustomScore
from store.wording import option

Function = Callable[..., Any]
Trial = Callable[[Function], bool]
"""Calls a score on synthetic inputs, and returns whether that worked."""


def keep_file(code: UserFunction, trial: Trial, run_folder: Path) -> CustomScore:
    """Copy a FILE.py score into the run's folder, with the modules and data that `trial` uses."""
    as_loaded, worked = code.modules_digest, trial(code)
    copy = keep_source(code, lambda each: trial(UserFunction.load(each)) or not worked, run_folder)
    if copy:
        return CustomScore(function=copy, digest=_with_revision(code.digest, run_folder))
    # The copy doesn't work, so use the original file for as long as it is unchanged.
    return CustomScore(
        function=f"{code.path}:{code.name}", digest=_with_revision(as_loaded, run_folder)
    )


def keep_callable(
    name: str, function: Function, trial: Trial, run_folder: Path
) -> tuple[CustomScore, str | None]:
    """Pickle a live score into the run's folder. Also return why it is unstorable, if it is."""
    try:
        structure = structure_of(Holder(function))
        obstacle = why_unstorable(structure, lambda holder: trial(_function_in(holder)))
    except Exception as error:  # pickling runs the user's own code
        raise UserError(
            f"The score {name!r} cannot be copied ({type(error).__name__}: {error}). "
            "Put it in a file, and give FILE.py:FUNCTION."
        ) from error
    digest = structure_digest(structure)
    path = keep_structure(structure, name, obstacle, digest, run_folder)
    return CustomScore(function=path, digest=_with_revision(digest, run_folder)), obstacle


class KeptFunction:
    """A stored custom score. It refuses to run if its code or a file that it reads has changed."""

    def __init__(self, name: str, custom: CustomScore, run_folder: Path) -> None:
        if damage := custom_damage(name, custom, run_folder):
            raise UserError(damage)
        self._name, self._folder = name, run_folder
        self._pins = PinnedFiles(run_folder, custom.digest)
        self._seen: set[Path] = set()
        self._code: Function
        path = run_folder / custom.function
        if path.suffix == STRUCTURE_SUFFIX:
            try:
                _, structure = load_structure(path)
                self._code = self.function = _function_in(structure.build())
            except Exception as error:  # unpickling runs the user's own code
                raise self._error("is a Python function that this process cannot load") from error
            return
        try:
            with files_read() as read:
                code = self._code = UserFunction.load(str(path))
        except UserError as error:
            raise self._error(f"cannot be loaded ({str(error).rstrip('.')})") from error
        self.function = code.function
        original = Path(custom.function).is_absolute()
        if original and code.modules_digest != custom.digest.partition("-")[0]:
            raise self._error(f"is in {code.path}, which has changed")
        self._check_reads(read)

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work`, which uses `function`, and verify the files that it read."""
        with files_read() as read:
            result = run_in_context(self._code, work)
        if isinstance(self._code, UserFunction):
            read |= self._code.files
        self._check_reads(read)
        return result

    def _check_reads(self, read: set[Path]) -> None:
        new = {path for path in read - self._seen if not path.is_relative_to(self._folder)}
        self._seen |= read
        if changed := self._pins.check(new):
            raise self._error(f"reads {changed[0]}, which has changed")

    def _error(self, cause: str) -> UserError:
        return UserError(_damage_message(self._name, cause))


def custom_damage(name: str, custom: CustomScore, run_folder: Path) -> str | None:
    """Return an error message if a custom score's kept files are damaged, else None."""
    is_kept = not Path(custom.function).is_absolute()
    if is_kept and not is_code_intact(run_folder, custom.function):
        return _damage_message(name, f"has missing or damaged code: {run_folder / custom.function}")
    if PinnedFiles(run_folder, custom.digest).damaged:
        return _damage_message(name, "has a damaged list of the files that it reads")
    return None


def signature_of(function: Function) -> inspect.Signature:
    """Return a callable's signature; for a module, that of its `forward`."""
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):  # some built-in functions have none to show
        return inspect.Signature()


def run_in_context(code: Function, work: Callable[[], Any]) -> Any:
    """Call `work`. If `code` comes from a FILE.py, its sibling modules are importable meanwhile."""
    return code.run(work) if isinstance(code, UserFunction) else work()


class Holder(nn.Module):
    """Wraps a function in a module, so that it is stored like a live network.

    Stored pickles refer to this class by name: never move or rename it.
    """

    def __init__(self, function: Function) -> None:
        super().__init__()
        # In a tuple, so that a function that is itself a module is stored with its weights.
        self.held = (function,)


def _with_revision(digest: str, run_folder: Path) -> str:
    """Append a revision number to the digest if a file that the code reads has changed."""
    revised, revision = digest, 0
    while not PinnedFiles(run_folder, revised).all_unchanged():
        revision += 1
        revised = f"{digest}-{revision}"
    return revised


def _function_in(holder: nn.Module) -> Function:
    assert isinstance(holder, Holder)
    return holder.held[0]


def _damage_message(name: str, cause: str) -> str:
    return (
        f"The custom score {name!r} {cause}. Give it again with "
        f"{option('custom_score')}, which scores every dataset with it, or remove it: "
        f"`rescore` with {option('drop_score', name)}."
    )
