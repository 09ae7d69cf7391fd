"""The user's own scores: taking one in, and calling it with guards against unnoticed mistakes."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.spec import split_named
from pipeline.models.user_code import UserFunction, is_reference
from pipeline.progress import Progress
from pipeline.runs import check_name
from pipeline.scores.declaration import INPUTS, Fitted, Score
from pipeline.scores.fit import Fit, Head
from pipeline.scores.registry import FIRST_RELEASE
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import CustomScore, ScoreSettings, Value
from pipeline.scoring.custom_code import (
    Function,
    KeptFunction,
    keep_callable,
    keep_file,
    run_as,
)
from pipeline.scoring.custom_forms import (
    FIT_INPUTS,
    FittedObject,
    call_signature,
    configured,
    fit_arguments,
    fit_inputs,
    has_fit,
    repeatably,
    required,
)
from store.display import average_name
from store.errors import StoreWarning, UserError, listed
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
        is_fitted = _is_fitted(name, _function_of(code), progress)
        trial, obstacle = _trial(name, is_fitted, head()), None
        if isinstance(code, UserFunction):
            kept = keep_file(code, trial, run_folder)
        else:
            kept, obstacle = keep_callable(name, code, trial, run_folder)
        added[name] = kept.model_copy(update={"fitted": is_fitted})
        if obstacle:
            progress.warn(
                f"The score {name!r} cannot be stored, since {obstacle}. It works in this process; "
                "another one must give it again before it adds to the run.",
                StoreWarning,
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
    function = _function_of(code)
    parameters = call_signature(function).parameters
    unknown_inputs = required(call_signature(function)) - set(INPUTS["member"])
    if unknown_inputs or not {"logits", "features"} & set(parameters):
        raise UserError(
            f"{name}({', '.join(parameters)}) must take `logits` or `features`, and may take "
            f"{listed(INPUTS['member'][2:])}. Rename its parameters."
        )
    if inspect.isclass(function) and (lacking := required(inspect.signature(function))):
        raise UserError(f"The class {name} must have a default for {listed(sorted(lacking))}.")
    return name, code


def _is_fitted(name: str, function: Function, progress: Progress) -> bool:
    if fit_inputs(function):
        progress.note(f"The score {name!r} is fitted on the run's fit data, for each member.")
    elif has_fit(function):
        needs = f"must take `features`, and may take {listed(FIT_INPUTS[1:])}"
        if inspect.isclass(function):
            raise UserError(f"The score {name!r} would never be fitted: its `fit` method {needs}.")
        progress.note(
            f"The score {name!r} is taken as already fitted. To be called, `fit` {needs}."
        )
    return bool(fit_inputs(function))


def _trial(name: str, is_fitted: bool, head: Head) -> Callable[[Function], bool]:
    """Calls a version of a function on made-up inputs, and says whether that went well."""
    generator = torch.Generator().manual_seed(0)
    rows = max(64, 2 * len(head.bias)) if is_fitted else 8
    features = torch.rand(rows, head.weight.shape[1], generator=generator, dtype=torch.float64)
    scorer = FeatureScorer(features, torch.arange(rows) % len(head.bias), head)

    def trial(version: Function) -> bool:
        score = _declared(name, _function_of(version), partial(run_as, version), {}, is_fitted)
        # Real inputs may fare better, and a true fault is reported when they don't.
        with suppress(UserError):
            scorer.batch(head(features[:8]), features[:8])(score)
            return True
        return False

    return trial


def load_custom(name: str, custom: CustomScore, run_folder: Path) -> Score:
    """A stored score of the user's."""
    kept = KeptFunction(name, custom, run_folder)
    return _declared(name, kept.function, kept.run, custom.settings, custom.fitted)


def _declared(
    name: str,
    code: Function,
    within: Callable[[Callable[[], Any]], Any],
    values: Mapping[str, Value],
    is_fitted: bool,
) -> Score:
    """A user's code as a score. All of it runs through `within`."""

    def run(work: Callable[[], Any]) -> Any:
        try:
            return within(work)
        except UserError:
            raise
        except Exception as error:  # the user's own code may raise anything
            raise UserError(f"The score {name!r} raised {type(error).__name__}: {error}") from error

    def made() -> Any:
        return run(lambda: configured(code, values, fresh=is_fitted))

    inputs = [each for each in call_signature(code).parameters if each in INPUTS["member"]]
    if not is_fitted:
        own = cache(made)
        return _guarded(name, lambda **given: run(partial(own(), **given)), inputs, {})

    def fitting(fit: Fit, head: Head | None = None) -> FittedObject:
        arguments = fit_arguments(fit_inputs(code), fit, head)
        with repeatably():
            score = made()
            run(lambda: score.fit(**arguments))
        return FittedObject(score)

    def restored(**kept: Any) -> FittedObject:
        score = made()
        vars(score).update(kept)
        return FittedObject(score)

    def call(fitted: FittedObject, **given: Any) -> Any:
        return run(partial(fitted.score, **given))

    _take(fitting, ["fit", "head"] if "head" in fit_inputs(code) else ["fit"])
    step = Fitted(name="custom", function=fitting, state=restored, stored=False)
    return _guarded(name, call, inputs, {"fitted": step})


def _take(function: Function, names: Sequence[str]) -> None:
    """Have a function ask for just these inputs."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]


def _as_first_released(settings: ScoreSettings) -> ScoreSettings:
    """A user's score may compute with a setting that a built-in one now chooses by itself."""
    first = ScoreSettings()
    unset = {n: getattr(first, n) for n in first.declared if getattr(settings, n) is None}
    return settings.model_copy(update=unset)


def _guarded(name: str, code: Function, inputs: list[str], uses: dict[str, Fitted]) -> Score:
    checked = False

    def call(inputs: dict[str, Any], rows: slice) -> Tensor:
        # Copies, since the other scores use the same tensors.
        own = {n: v[rows].clone() if isinstance(v, Tensor) else v for n, v in inputs.items()}
        first = own["logits" if "logits" in own else "features"]
        result = code(**own)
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

    _take(function, [*inputs, *uses])
    return Score(name=name, function=function, level="member", label=name, uses=uses)
