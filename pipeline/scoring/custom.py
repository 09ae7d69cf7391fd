"""The user's own scores: taking one in, and calling it with guards against unnoticed mistakes."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.spec import split_named
from pipeline.models.user_code import UserFunction, is_reference
from pipeline.progress import Progress
from pipeline.runs import check_name
from pipeline.scores.declaration import INPUTS, Score
from pipeline.scores.fit import Head
from pipeline.scores.registry import FIRST_RELEASE
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import CustomScore, ScoreSettings
from pipeline.scoring.custom_code import (
    Function,
    KeptFunction,
    keep_callable,
    keep_file,
    signature_of,
)
from store.display import average_name
from store.errors import UserError, listed
from store.wording import NAME, Placeholder, option

Given = str | os.PathLike[str] | Function
CustomScores = Given | Sequence[Given] | Mapping[str, Given] | None
"""Functions or [NAME=]FILE.py:FUNCTION texts: one, a list, or a dict by name."""


def added_scores(
    given: CustomScores, head: Callable[[], Head], run_folder: Path, progress: Progress
) -> dict[str, CustomScore]:
    """The user's scores by name, checked and kept in the run's folder.

    `head` gives a last layer of the run's shape, for made-up inputs to try them on.
    """
    if given is None:
        return {}
    if isinstance(given, Mapping):
        parsed = [_parse(each, str(name)) for name, each in given.items()]
    else:
        parsed = [_parse(each) for each in (given if isinstance(given, list | tuple) else [given])]
    added = {}
    for name, code in parsed:
        if name in added:
            raise UserError(f"Two custom scores are named {name!r}. {_naming(code)}")
        trial = _trial(name, _function_of(code), head())
        if isinstance(code, UserFunction):
            added[name] = keep_file(code, trial, run_folder)
            continue
        added[name], obstacle = keep_callable(name, code, trial, run_folder)
        if obstacle:
            progress.warn(
                f"The score {name!r} cannot be stored, since {obstacle}. It works in this process; "
                "another one must give it again before it adds to the run."
            )
    return added


def _load(reference: str) -> UserFunction:
    if not is_reference(reference):
        raise UserError(f"A custom score is [NAME=]FILE.py:FUNCTION, not {reference!r}.")
    return UserFunction.load(reference)


def _function_of(code: Function) -> Function:
    return code.function if isinstance(code, UserFunction) else code


def _naming(code: Function) -> str:
    what = f"{code.path}:{code.name}" if isinstance(code, UserFunction) else Placeholder("FUNCTION")
    return f"Name it, as in {option('custom_score', {NAME: what})}."


def _parse(given: Any, name: str | None = None) -> tuple[str, Function]:
    code: Function
    if isinstance(given, str | os.PathLike):
        own, file = split_named(os.fspath(given), _load)
        name, code = (own or file.name) if name is None else name, file
    elif callable(given):
        code = given
        if name is None:
            name = str(getattr(getattr(given, "func", given), "__name__", type(given).__name__))
        if name == "<lambda>":
            raise UserError(f"A lambda has no name to give its score. {_naming(code)}")
    else:
        raise UserError(f"A custom score is a function or FILE.py:FUNCTION, not {given!r}.")
    check_name("score", name)
    # A later built-in's name stays free, so that what worked before it came goes on working.
    if name in FIRST_RELEASE or name.startswith(average_name("")):
        raise UserError(f"The name {name!r} is a built-in score's. {_naming(code)}")
    parameters = signature_of(_function_of(code)).parameters
    required = {
        each.name
        for each in parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    if required - set(INPUTS["member"]) or not {"logits", "features"} & set(parameters):
        raise UserError(
            f"{name}({', '.join(parameters)}) must take `logits` or `features`, and may take "
            f"{listed(INPUTS['member'][2:])}. Rename its parameters."
        )
    return name, code


def _trial(name: str, function: Function, head: Head) -> Callable[[Function], bool]:
    """Calls a version of a function on made-up inputs, and says whether that went well."""
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(8, head.weight.shape[1], generator=generator, dtype=torch.float64)
    scorer = FeatureScorer(features, torch.arange(8) % len(head.bias), head)

    def trial(version: Function) -> bool:
        score = _guarded(name, version, signature_of(function))
        # Real inputs may fare better, and a true fault is reported when they don't.
        with suppress(UserError):
            scorer.batch(head(features), features)(score)
            return True
        return False

    return trial


def load_custom(name: str, custom: CustomScore, run_folder: Path) -> Score:
    """A stored score of the user's."""
    kept = KeptFunction(name, custom, run_folder)
    return _guarded(name, kept, signature_of(kept.function))


def _as_first_released(settings: ScoreSettings) -> ScoreSettings:
    """A user's score may compute with a setting that a built-in one now chooses by itself."""
    first = ScoreSettings()
    unset = {n: getattr(first, n) for n in first.declared if getattr(settings, n) is None}
    return settings.model_copy(update=unset)


def _guarded(name: str, code: Function, signature: inspect.Signature) -> Score:
    checked = False

    def call(inputs: dict[str, Any], rows: slice) -> Tensor:
        # Copies, since the other scores use the same tensors.
        own = {n: v[rows].clone() if isinstance(v, Tensor) else v for n, v in inputs.items()}
        first = own["logits" if "logits" in own else "features"]
        try:
            result = code(**own)
        except UserError:
            raise
        except Exception as error:  # the user's own code may raise anything
            raise UserError(f"The score {name!r} raised {type(error).__name__}: {error}") from error
        try:
            values = torch.as_tensor(result, dtype=torch.float64, device=first.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"The score {name!r} must return a tensor or an array.") from error
        if values.shape != first.shape[:1]:
            raise UserError(
                f"The score {name!r} must return one value a sample, and returned the shape "
                f"{tuple(values.shape)}. Reduce over the last axis."
            )
        return values.detach()

    def function(**inputs: Any) -> Tensor:
        nonlocal checked
        if "settings" in inputs:
            inputs["settings"] = _as_first_released(inputs["settings"])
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

    function.__signature__ = signature  # type: ignore[attr-defined]
    return Score(name=name, function=function, level="member", label=name)
