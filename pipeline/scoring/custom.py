"""The user's own scores: taking one in, and calling it with guards against unnoticed mistakes."""

import copy
import inspect
import json
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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
from pipeline.scores.registry import FIRST_RELEASE
from pipeline.scores.scorer import FeatureScorer
from pipeline.scores.settings import CustomScore, ScoreSettings, Value
from pipeline.scoring.custom_code import (
    Function,
    KeptFunction,
    keep_callable,
    keep_file,
    run_in_context,
    signature_of,
)
from store.display import average_name
from store.errors import StoreWarning, UserError, listed, unknown
from store.wording import NAME, Placeholder, option

FIT_INPUTS = ("features", "labels", "head")
"""What a `fit` method can ask for."""


def _is_function(code: Function) -> bool:
    return inspect.isroutine(code) or isinstance(code, partial)


def _method_signature(code: Function, name: str) -> inspect.Signature:
    method = getattr(code, name)
    signature = signature_of(method)
    if inspect.isclass(code) and inspect.isfunction(inspect.getattr_static(code, name, None)):
        return signature.replace(parameters=list(signature.parameters.values())[1:])
    return signature


def call_signature(code: Function) -> inspect.Signature:
    """The parameters with which a function, an object or a class's objects are called."""
    if not inspect.isclass(code):
        return signature_of(code)
    return _method_signature(code, "forward" if issubclass(code, nn.Module) else "__call__")


def required(signature: inspect.Signature) -> set[str]:
    """The parameters that have no default."""
    return {
        each.name
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def has_fit(code: Function) -> bool:
    """Whether it has a method of that name, whatever its parameters."""
    return not _is_function(code) and callable(getattr(code, "fit", None))


def fit_inputs(code: Function) -> list[str]:
    """What its `fit` method asks for. Empty if it has none that can be called."""
    if not has_fit(code):
        return []
    signature = _method_signature(code, "fit")
    if required(signature) - set(FIT_INPUTS) or "features" not in signature.parameters:
        return []
    return [name for name in signature.parameters if name in FIT_INPUTS]


def defaults_of(code: Function) -> dict[str, Value]:
    """Its settings: the defaults of a function or a class, or the attributes of an object."""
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


def setting_value(score: str, code: Function, name: str, given: Any) -> Value:
    """A value for one of a score's settings, of the kind of its default. Text is read as that."""
    defaults = defaults_of(code)
    if name not in defaults:
        remedy = "" if defaults else "It has none: a setting is a parameter with a default."
        raise unknown(f"setting of {score!r}", name, defaults, remedy)
    value = given.item() if isinstance(given, np.generic) else given
    if isinstance(value, str) and not isinstance(defaults[name], str):
        with suppress(ValueError):
            value = json.loads(value.lower()) if value.isalpha() else _number(value)
    finite = not isinstance(value, float) or math.isfinite(value)
    if not (isinstance(value, Value) and finite and _kind(value) == _kind(defaults[name])):
        kind = _kind(defaults[name])
        raise UserError(f"The setting {name!r} of {score!r} is {kind}, not {given!r}.")
    return value


def _number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def _kind(value: object) -> str | None:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "text" if isinstance(value, str) else None


def candidates_of(score: str, code: Function) -> dict[str, list[Value]]:
    """The values that tuning tries, from its attribute `candidates`."""
    given = getattr(code, "candidates", {})
    listing = (list, tuple, range, np.ndarray)
    if not isinstance(given, Mapping) or not all(isinstance(v, listing) for v in given.values()):
        raise UserError(f"The candidates of {score!r} must be like {{'power': [1, 2, 4]}}.")
    return {
        name: [setting_value(score, code, name, each) for each in values]
        for name, values in given.items()
    }


def configured(code: Function, values: Mapping[str, Value], fresh: bool) -> Function:
    """What to call, with these settings. With `fresh`, it may be changed without harm."""
    if inspect.isclass(code):
        return cast(Function, code(**values))
    if _is_function(code):
        return partial(code, **values)
    if not (values or fresh):
        return code
    made = copy.deepcopy(code)
    for name, value in values.items():
        setattr(made, name, value)
    return made


@dataclass(frozen=True)
class FittedObject:
    """A user's object after its `fit`. A bundle keeps its tensors and numbers."""

    score: Function

    def _asdict(self) -> dict[str, Any]:
        own = getattr(self.score, "__dict__", {})
        return {name: v for name, v in own.items() if isinstance(v, Tensor | int | float)}


def fit_arguments(wanted: list[str], fit: Fit, head: Head | None) -> dict[str, Any]:
    """The inputs of a `fit` method, as copies."""
    fit = fit.labelled if "labels" in wanted else fit
    arguments: dict[str, Any] = {"features": fit.bank.double()}
    if "labels" in wanted:
        arguments["labels"] = fit.bank_classes.long().clone()
    if head is not None:
        arguments["head"] = Head(head.weight.clone(), head.bias.clone())
    return arguments


@contextmanager
def repeatably() -> Iterator[None]:
    """Seed the global generators for a block, which may take gradients, and put them back."""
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


Given = str | os.PathLike[str] | Function
CustomScores = Given | Sequence[Given] | Mapping[str, Given] | None
"""Functions or [NAME=]FILE.py:FUNCTION texts: one, a list, or a dict by name."""


def add_custom_scores(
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
        score = _declared(
            name, _function_of(version), partial(run_in_context, version), {}, is_fitted
        )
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


CustomSettings = str | Sequence[str] | Mapping[str, Any] | None
"""SCORE.SETTING=VALUE texts, or a dict of values by SCORE.SETTING."""


def merge_custom_scores(
    old: Mapping[str, CustomScore], added: Mapping[str, CustomScore], progress: Progress
) -> dict[str, CustomScore]:
    """The scores of both. One that is given again unchanged keeps its settings."""
    scores = {**old, **added}
    for name in added.keys() & old.keys():
        if old[name].digest == added[name].digest:
            scores[name] = added[name].model_copy(update={"settings": old[name].settings})
        elif old[name].settings:
            progress.note(
                f"The score {name!r} has changed, so these go back to its defaults: "
                f"{listed(old[name].settings)}."
            )
    return scores


def with_custom_settings(
    scores: Mapping[str, CustomScore], given: CustomSettings, run_folder: Path
) -> dict[str, CustomScore]:
    """The scores with some new settings, each checked against its code."""
    changed = dict(scores)
    for whole, text in _pairs(given):
        name, _, setting = whole.rpartition(".")
        if not name or text is None:
            form = {Placeholder("SCORE.SETTING"): Placeholder("VALUE")}
            raise UserError(f"Give {option('custom_setting', form)}, not {whole!r}.")
        if name not in changed:
            raise unknown("custom score", name, changed)
        code = KeptFunction(name, changed[name], run_folder).function
        values = changed[name].settings | {setting: setting_value(name, code, setting, text)}
        changed[name] = changed[name].model_copy(update={"settings": values})
    return changed


def _pairs(given: CustomSettings) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), value) for name, value in given.items()]
    parts = [
        str(each).partition("=") for each in ([given] if isinstance(given, str) else given or [])
    ]
    return [(name, value if equals else None) for name, equals, value in parts]
