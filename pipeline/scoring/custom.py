"""Custom scores: validate a user's function, class or object, and wrap it as a `Score`.

A score's *settings* are its parameters with defaults (for an object, its attributes). If it has a
`fit` method, it is fitted on the run's fit data. `custom_code` stores its code.
"""

import copy
import inspect
import json
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.data.spec import split_named
from pipeline.models.user_code import UserFunction, is_reference
from pipeline.progress import Progress
from pipeline.runs import check_name
from pipeline.scores.declaration import INPUTS, Fitted, Score
from pipeline.scores.fit import Fit, Head
from pipeline.scores.knn import DEFAULT_K
from pipeline.scores.registry import SCORES
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom_code import (
    Function,
    KeptFunction,
    keep_callable,
    keep_file,
    run_in_context,
    signature_of,
)
from store.display import average_name
from store.errors import StoreWarning, UserError, comma_list, unknown
from store.run_config import CustomScore, Value
from store.wording import NAME, Placeholder, option

_FIT_INPUTS = ("features", "labels", "head")
"""The parameters that a `fit` method may have."""


_Given = str | os.PathLike[str] | Function
CustomScores = _Given | Sequence[_Given] | Mapping[str, _Given] | None
"""Functions or [NAME=]FILE.py:FUNCTION texts: one, a list, or a dict by name."""


CustomSettings = str | Sequence[str] | Mapping[str, Any] | None
"""SCORE.SETTING=VALUE texts, or a dict of values by SCORE.SETTING."""


def add_custom_scores(
    given: CustomScores, head: Callable[[], Head], run_folder: Path, progress: Progress
) -> dict[str, CustomScore]:
    """Validate custom scores, store their code in the run's folder, and return them by name.

    `head` returns a linear head of the run's shape, from which test inputs are made.
    """
    if given is None:
        return {}
    if isinstance(given, Mapping):
        parsed = [_parse_score(each, str(name)) for name, each in given.items()]
    else:
        parsed = [
            _parse_score(each) for each in (given if isinstance(given, list | tuple) else [given])
        ]
    added = {}
    for name, code in parsed:
        if name in added:
            raise UserError(f"Two custom scores are named {name!r}. {_naming_hint(code)}")
        is_fitted = _is_fitted(name, _function_of(code), progress)
        trial, obstacle = _make_trial(name, is_fitted, head()), None
        if isinstance(code, UserFunction):
            kept = keep_file(code, trial, run_folder)
        else:
            kept, obstacle = keep_callable(name, code, trial, run_folder)
        added[name] = replace(kept, fitted=is_fitted)
        if obstacle:
            progress.warn(
                f"The score {name!r} cannot be stored, since {obstacle}. It works in this process; "
                "another one must give it again before it adds to the run.",
                StoreWarning,
            )
    return added


def load_custom(name: str, custom: CustomScore, run_folder: Path) -> Score:
    """Load a stored custom score."""
    kept = KeptFunction(name, custom, run_folder)
    return _as_score(name, kept.function, kept.run, custom.settings, custom.fitted)


def merge_custom_scores(
    old: Mapping[str, CustomScore], added: Mapping[str, CustomScore], progress: Progress
) -> dict[str, CustomScore]:
    """Merge new scores into the old. A score given again with the same code keeps its settings."""
    scores = {**old, **added}
    for name in added.keys() & old.keys():
        if old[name].digest == added[name].digest:
            scores[name] = replace(added[name], settings=old[name].settings)
        elif old[name].settings:
            progress.note(
                f"The score {name!r} has changed, so these go back to its defaults: "
                f"{comma_list(old[name].settings)}."
            )
    return scores


def with_custom_settings(
    scores: Mapping[str, CustomScore], given: CustomSettings, run_folder: Path
) -> dict[str, CustomScore]:
    """Return the scores with the given settings applied, after validating them."""
    changed = dict(scores)
    for full_name, text in _setting_pairs(given):
        name, _, setting = full_name.rpartition(".")
        if not name or text is None:
            form = {Placeholder("SCORE.SETTING"): Placeholder("VALUE")}
            raise UserError(f"Give {option('custom_setting', form)}, not {full_name!r}.")
        if name not in changed:
            raise unknown("custom score", name, changed)
        code = KeptFunction(name, changed[name], run_folder).function
        values = changed[name].settings | {setting: _parse_setting(name, code, setting, text)}
        changed[name] = replace(changed[name], settings=values)
    return changed


def defaults_of(code: Function) -> dict[str, Value]:
    """Return a score's settings: a function's or class's defaults, or an object's attributes."""
    if _is_function(code) or inspect.isclass(code):
        signature = inspect.signature(code) if inspect.isclass(code) else signature_of(code)
        found = {name: each.default for name, each in signature.parameters.items()}
    else:
        found = {**vars(type(code)), **getattr(code, "__dict__", {})}
    hidden = (*INPUTS["member"], "training")
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, Value) and name not in hidden and not name.startswith("_")
    }


def candidates_of(score: str, code: Function) -> dict[str, list[Value]]:
    """Return the values that tuning tries for each setting, from the attribute `candidates`."""
    given = getattr(code, "candidates", {})
    listing = (list, tuple, range, np.ndarray)
    if not isinstance(given, Mapping) or not all(isinstance(v, listing) for v in given.values()):
        raise UserError(f"The candidates of {score!r} must be like {{'power': [1, 2, 4]}}.")
    return {
        name: [_parse_setting(score, code, name, each) for each in values]
        for name, values in given.items()
    }


def _parse_score(given: Any, name: str | None = None) -> tuple[str, Function]:
    code: Function
    if isinstance(given, str | os.PathLike):
        own, file = split_named(os.fspath(given), _load_reference)
        name, code = (own or file.name) if name is None else name, file
    elif callable(given):
        code = given
        if name is None:
            name = str(getattr(getattr(given, "func", given), "__name__", type(given).__name__))
        if name == "<lambda>":
            raise UserError(f"A lambda has no name to give its score. {_naming_hint(code)}")
    else:
        raise UserError(f"A custom score is a function or FILE.py:FUNCTION, not {given!r}.")
    check_name("score", name)
    # Analyses know the default scores of logits by name. Other built-in scores can be replaced.
    is_reserved = name in SCORES and "features" not in SCORES[name].needs
    if is_reserved or name.startswith(average_name("")):
        raise UserError(f"The name {name!r} is a built-in score's. {_naming_hint(code)}")
    function = _function_of(code)
    parameters = _call_signature(function).parameters
    unknown_inputs = _required_parameters(_call_signature(function)) - set(INPUTS["member"])
    if unknown_inputs or not {"logits", "features"} & set(parameters):
        raise UserError(
            f"{name}({', '.join(parameters)}) must take `logits` or `features`, and may take "
            f"{comma_list(INPUTS['member'][2:])}. Rename its parameters."
        )
    if inspect.isclass(function) and (lacking := _required_parameters(inspect.signature(function))):
        raise UserError(f"The class {name} must have a default for {comma_list(sorted(lacking))}.")
    return name, code


def _load_reference(reference: str) -> UserFunction:
    if not is_reference(reference):
        raise UserError(f"A custom score is [NAME=]FILE.py:FUNCTION, not {reference!r}.")
    return UserFunction.load(reference)


def _function_of(code: Function) -> Function:
    return code.function if isinstance(code, UserFunction) else code


def _naming_hint(code: Function) -> str:
    what = f"{code.path}:{code.name}" if isinstance(code, UserFunction) else Placeholder("FUNCTION")
    return f"Name it, as in {option('custom_score', {NAME: what})}."


def _is_fitted(name: str, function: Function, progress: Progress) -> bool:
    if _fit_inputs(function):
        progress.note(f"The score {name!r} is fitted on the run's fit data, for each member.")
    elif _has_fit(function):
        needs = f"must take `features`, and may take {comma_list(_FIT_INPUTS[1:])}"
        if inspect.isclass(function):
            raise UserError(f"The score {name!r} would never be fitted: its `fit` method {needs}.")
        progress.note(
            f"The score {name!r} is taken as already fitted. To be called, `fit` {needs}."
        )
    return bool(_fit_inputs(function))


def _make_trial(name: str, is_fitted: bool, head: Head) -> Callable[[Function], bool]:
    """Return a function that calls a score on synthetic inputs and says whether that worked."""
    generator = torch.Generator().manual_seed(0)
    rows = max(64, 2 * len(head.bias)) if is_fitted else 8
    features = torch.rand(rows, head.weight.shape[1], generator=generator, dtype=torch.float64)
    scorer = FeatureScorer(features, torch.arange(rows) % len(head.bias), head)

    def trial(version: Function) -> bool:
        score = _as_score(
            name, _function_of(version), partial(run_in_context, version), {}, is_fitted
        )
        # Synthetic inputs may not suit it. A real fault is reported on real inputs.
        with suppress(UserError):
            scorer.batch(head(features[:8]), features[:8])(score)
            return True
        return False

    return trial


def _as_score(
    name: str,
    code: Function,
    within: Callable[[Callable[[], Any]], Any],
    values: Mapping[str, Value],
    is_fitted: bool,
) -> Score:
    """Wrap a user's code as a `Score`. Every call into that code goes through `within`."""

    def run(work: Callable[[], Any]) -> Any:
        try:
            return within(work)
        except UserError:
            raise
        except Exception as error:  # the user's own code may raise anything
            raise UserError(f"The score {name!r} raised {type(error).__name__}: {error}") from error

    def instance() -> Any:
        return run(lambda: _with_settings(code, values, fresh=is_fitted))

    inputs = [each for each in _call_signature(code).parameters if each in INPUTS["member"]]
    if not is_fitted:
        own = cache(instance)
        return _validated_score(name, lambda **given: run(partial(own(), **given)), inputs, {})

    def fitting(fit: Fit, head: Head | None = None) -> _FittedObject:
        arguments = _fit_arguments(_fit_inputs(code), fit, head)
        with _seeded():
            score = instance()
            run(lambda: score.fit(**arguments))
        return _FittedObject(score)

    def restored(**kept: Any) -> _FittedObject:
        score = instance()
        vars(score).update(kept)
        return _FittedObject(score)

    def call(fitted: _FittedObject, **given: Any) -> Any:
        return run(partial(fitted.score, **given))

    _set_signature(fitting, ["fit", "head"] if "head" in _fit_inputs(code) else ["fit"])
    step = Fitted(name="custom", function=fitting, state=restored, stored=False)
    return _validated_score(name, call, inputs, {"fitted": step})


def _validated_score(
    name: str, code: Function, inputs: list[str], uses: dict[str, Fitted]
) -> Score:
    """Wrap `code` so that it must return one value per sample, independent of the batch."""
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
            inputs["settings"] = _with_fixed_k(inputs["settings"])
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

    _set_signature(function, [*inputs, *uses])
    return Score(name=name, function=function, level="member", label=name, uses=uses)


def _is_function(code: Function) -> bool:
    return inspect.isroutine(code) or isinstance(code, partial)


def _method_signature(code: Function, name: str) -> inspect.Signature:
    method = getattr(code, name)
    signature = signature_of(method)
    if inspect.isclass(code) and inspect.isfunction(inspect.getattr_static(code, name, None)):
        return signature.replace(parameters=list(signature.parameters.values())[1:])
    return signature


def _call_signature(code: Function) -> inspect.Signature:
    """Return the signature for calling a function, an object, or an instance of a class."""
    if not inspect.isclass(code):
        return signature_of(code)
    return _method_signature(code, "forward" if issubclass(code, nn.Module) else "__call__")


def _required_parameters(signature: inspect.Signature) -> set[str]:
    """Return the names of the parameters that have no default."""
    return {
        each.name
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def _has_fit(code: Function) -> bool:
    """Whether it has a `fit` method, with any parameters."""
    return not _is_function(code) and callable(getattr(code, "fit", None))


def _fit_inputs(code: Function) -> list[str]:
    """Return the inputs that its `fit` method takes, or [] if we cannot call one."""
    if not _has_fit(code):
        return []
    signature = _method_signature(code, "fit")
    if _required_parameters(signature) - set(_FIT_INPUTS) or "features" not in signature.parameters:
        return []
    return [name for name in signature.parameters if name in _FIT_INPUTS]


def _parse_setting(score: str, code: Function, name: str, given: Any) -> Value:
    """Convert a value or its text to the type of the setting's default."""
    defaults = defaults_of(code)
    if name not in defaults:
        remedy = "" if defaults else "It has none: a setting is a parameter with a default."
        raise unknown(f"setting of {score!r}", name, defaults, remedy)
    value = given.item() if isinstance(given, np.generic) else given
    if isinstance(value, str) and not isinstance(defaults[name], str):
        with suppress(ValueError):
            value = json.loads(value.lower()) if value.isalpha() else _parse_number(value)
    finite = not isinstance(value, float) or math.isfinite(value)
    if not (
        isinstance(value, Value) and finite and _type_name(value) == _type_name(defaults[name])
    ):
        kind = _type_name(defaults[name])
        raise UserError(f"The setting {name!r} of {score!r} is {kind}, not {given!r}.")
    return value


def _parse_number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def _type_name(value: object) -> str | None:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "text" if isinstance(value, str) else None


def _with_settings(code: Function, values: Mapping[str, Value], fresh: bool) -> Function:
    """Return the callable with these settings applied. `fresh` forces a copy of an object."""
    if inspect.isclass(code):
        return cast(Function, code(**values))
    if _is_function(code):
        return partial(code, **values)
    if not (values or fresh):
        return code
    instance = copy.deepcopy(code)
    for name, value in values.items():
        setattr(instance, name, value)
    return instance


@dataclass(frozen=True)
class _FittedObject:
    """A user's object after `fit`. A bundle stores its tensor and number attributes."""

    score: Function

    def _asdict(self) -> dict[str, Any]:
        own = getattr(self.score, "__dict__", {})
        return {name: v for name, v in own.items() if isinstance(v, Tensor | int | float)}


def _fit_arguments(wanted: list[str], fit: Fit, head: Head | None) -> dict[str, Any]:
    """Return copies of the inputs that a `fit` method takes."""
    fit = fit.labelled if "labels" in wanted else fit
    arguments: dict[str, Any] = {"features": fit.bank.double()}
    if "labels" in wanted:
        arguments["labels"] = fit.bank_classes.long().clone()
    if head is not None:
        arguments["head"] = Head(head.weight.clone(), head.bias.clone())
    return arguments


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed all global generators and enable gradients for the block, then restore them."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002 (the user's code may use it)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


def _set_signature(function: Function, names: Sequence[str]) -> None:
    """Give a function exactly these keyword parameters, which select the inputs that it gets."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]


def _with_fixed_k(settings: ScoreSettings) -> ScoreSettings:
    """Give a custom score kNN's usual k, where kNN itself would choose one from the fit data."""
    return settings.model_copy(update={"knn_k": settings.knn_k or DEFAULT_K})


def _setting_pairs(given: CustomSettings) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), value) for name, value in given.items()]
    parts = [
        str(each).partition("=") for each in ([given] if isinstance(given, str) else given or [])
    ]
    return [(name, value if equals else None) for name, equals, value in parts]
