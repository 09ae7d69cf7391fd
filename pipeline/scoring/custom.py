"""Scores from the user's own files."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.spec import split_named
from pipeline.models.user_code import UserFunction, is_reference
from pipeline.progress import Progress
from pipeline.runs import check_name
from pipeline.scores.declaration import INPUTS, Score
from pipeline.scores.registry import FIRST_RELEASE
from pipeline.scores.settings import CustomScore
from store.display import average_name
from store.errors import UserError, listed
from store.records import RunRecord

CustomScores = str | Sequence[str] | None


def _load(reference: str) -> UserFunction:
    if not is_reference(reference):
        raise UserError(f"A custom score is [NAME=]FILE.py:FUNCTION, not {reference!r}.")
    return UserFunction.load(reference)


def parse_custom(text: str) -> tuple[str, UserFunction]:
    """A score's name and its checked function, from [NAME=]FILE.py:FUNCTION."""
    name, code = split_named(text, _load)
    name = name or code.name
    check_name("score", name)
    if name in FIRST_RELEASE or name.startswith(average_name("")):
        raise UserError(f"The name {name!r} is a built-in score's. Give NAME={text} another.")
    parameters = inspect.signature(code.function).parameters
    required = [n for n, each in parameters.items() if each.default is inspect.Parameter.empty]
    if set(required) - set(INPUTS["member"]) or not {"logits", "features"} & set(parameters):
        raise UserError(
            f"{code.name}({', '.join(parameters)}) must take `logits` or `features`, and may take "
            f"{listed(INPUTS['member'][2:])}. Rename its parameters."
        )
    return name, code


def keep_custom(code: UserFunction, run_folder: Path) -> CustomScore:
    """Copy a score into the run's folder, so that later datasets get the very same one."""
    copy = code.copy_to(run_folder / "code")
    try:
        UserFunction.load(copy)
    except UserError:
        # It needs more than its modules, such as a file of numbers, so the original serves.
        return CustomScore(function=f"{code.path}:{code.name}", digest=code.digest)
    return CustomScore(function=Path(copy).relative_to(run_folder).as_posix(), digest=code.digest)


def load_custom(name: str, custom: CustomScore, run_folder: Path) -> Score:
    """A stored score of the user's, guarded against the mistakes that would pass unnoticed."""
    code = UserFunction.load(str(run_folder / custom.function))
    if code.digest != custom.digest and Path(custom.function).is_absolute():
        raise UserError(f"{code.path} has changed. Give it with --custom-score again.")
    checked = False

    def call(inputs: dict[str, Any], rows: slice) -> Tensor:
        # Copies, since the other scores use the same tensors.
        own = {n: v[rows].clone() if isinstance(v, Tensor) else v for n, v in inputs.items()}
        first = own.get("logits", own.get("features"))
        result = code(**own)
        try:
            values = torch.as_tensor(result, dtype=torch.float64, device=first.device)  # type: ignore[union-attr]
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"The score {name!r} must return a tensor or an array.") from error
        if values.shape != first.shape[:1]:  # type: ignore[union-attr]
            raise UserError(
                f"The score {name!r} must return one value a sample, and returned the shape "
                f"{tuple(values.shape)}. Reduce over the last axis."
            )
        return values.detach()

    def function(**inputs: Any) -> Tensor:
        nonlocal checked
        values = call(inputs, slice(None))
        if not checked and len(values) > 2:
            checked = True
            alone, scale = call(inputs, slice(2)), float(values.abs().nan_to_num(0, 0).max())
            if not torch.allclose(alone, values[:2], 1e-4, 1e-6 * scale, equal_nan=True):
                raise UserError(
                    f"The score {name!r} of a sample depends on the other samples in its batch, "
                    "or on chance. Compute each row from that row alone."
                )
        return values

    function.__signature__ = inspect.signature(code.function)  # type: ignore[attr-defined]
    return Score(name=name, function=function, level="member", label=name)


def added_scores(
    given: CustomScores, run: RunRecord, run_folder: Path, progress: Progress
) -> dict[str, CustomScore]:
    """The user's scores by name, checked and kept in the run's folder."""
    parsed = [parse_custom(text) for text in ([given] if isinstance(given, str) else given or [])]
    return {name: keep_custom(code, run_folder) for name, code in parsed}
