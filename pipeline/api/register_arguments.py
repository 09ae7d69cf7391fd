"""Parses the request for `register`, whose settings are given once or once per member."""

import numbers
import os
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from pipeline.api.project_requests import RegisterRequest
from pipeline.data.preprocess import parse_sides
from pipeline.models.candidates import Model, split_model
from store.errors import UserError
from store.wording import option


def parse_models(request: RegisterRequest) -> tuple[list[Model], dict[str, Any]]:
    """Return the models, if any were given, and the first member's preprocessing settings."""
    networks = [] if request.model is None else _networks(request.model)
    count = len(networks) or 1
    each_too = f", or once for each of the {count} members" if count > 1 else ""

    def each(name: str, value: Any, is_one: Callable[[Any], bool] = _is_scalar) -> list[Any]:
        values = [_to_list(value)] if is_one(_to_list(value)) else list(map(_to_list, value))
        if len(values) not in (1, count):
            raise UserError(f"Give {option(name)} once{each_too}.")
        return values * (count // len(values))

    steps = {
        "size": [_sides("size", one) for one in each("size", request.size, _is_size)],
        "resize": [_sides("resize", one) for one in each("resize", request.resize, _is_size)],
        "mean": each("mean", request.mean, _is_channels),
        "std": each("std", request.std, _is_channels),
        "interpolation": each("interpolation", request.interpolation),
        "squash": each("squash", request.squash or None),
    }
    given = [{k: v[n] for k, v in steps.items() if v[n] is not None} for n in range(count)]
    needs_model = (
        request.classes,
        request.outputs,
        request.head,
        request.logits,
        request.weights,
        request.overwrite or None,
    )
    if request.model is None and (not given[0] or any(each is not None for each in needs_model)):
        raise UserError(f"Give the networks of the run with {option('model')}.")
    heads, kept = each("head", request.head), each("outputs", request.outputs, _is_outputs)
    places, sets = each("logits", request.logits), each("weights", request.weights)
    models = [
        Model(
            network,
            checkpoint,
            given[n],
            head=heads[n] or None,
            keep=None if kept[n] is None else _outputs(kept[n]),
            logits=None if places[n] in (None, "") else str(places[n]),
            weights=sets[n] or None,
        )
        for n, (network, checkpoint) in enumerate(networks)
    ]
    return models, given[0]


def _networks(model: Any) -> list[tuple[Any, Any]]:
    """Split each model into its ARCH or module, and its checkpoint."""
    models = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    if not models:
        raise UserError(f"{option('model')} is empty. Give at least one network.")
    for each in models:
        if not isinstance(each, str | os.PathLike | nn.Module):
            raise UserError(
                "A model is a torch.nn.Module or a text ARCH[=CHECKPOINT], not "
                f"{'a class' if isinstance(each, type) else type(each).__name__}. Build the "
                "network, load its weights, and give that."
            )
    return [(m, None) if isinstance(m, nn.Module) else split_model(os.fspath(m)) for m in models]


def _to_list(value: Any) -> Any:
    """Convert an array or a tensor to a list."""
    return value.squeeze().tolist() if hasattr(value, "squeeze") else value


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple | range)


def _all_numbers(values: Any) -> bool:
    return all(isinstance(each, numbers.Real) for each in values)


def _is_size(value: Any) -> bool:
    return _is_scalar(value) or (isinstance(value, tuple) and _all_numbers(value))


def _is_channels(value: Any) -> bool:
    return _is_scalar(value) or (len(value) == 3 and _all_numbers(map(_to_list, value)))


def _is_outputs(value: Any) -> bool:
    return _is_scalar(value) or _all_numbers(value)


def _sides(name: str, value: Any) -> Any:
    try:
        return None if value is None else parse_sides(value)
    except ValueError as error:
        raise UserError(f"{option(name)} cannot be {value!r}. {error}.") from error


def _outputs(given: Any) -> tuple[int, ...]:
    """Parse output indices from a list, or from ranges such as 0-199,250. Order is kept."""
    kept: list[int] = []
    for part in str(given).split(",") if _is_scalar(given) else map(str, given):
        found = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UserError(
                f"{option('outputs')} takes numbers and ranges, as in 0-199,250; not {part!r}."
            )
        kept += range(int(found[1]), int(found[2] or found[1]) + 1)
    if len(set(kept)) != len(kept) or len(kept) < 2:
        raise UserError(f"{option('outputs', given)} must name at least two outputs, each once.")
    return tuple(kept)
