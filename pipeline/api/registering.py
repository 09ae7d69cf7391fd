"""Making a run of networks that the user has."""

import numbers
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, ProjectBase
from store.errors import UserError, counted
from store.wording import NAME, SOURCE, command, option

if TYPE_CHECKING:
    from torch import nn

    from pipeline.api.run import Run

Size = int | str | tuple[int, int]
Channels = float | str | Sequence[float]
Outputs = str | Sequence[int]


class Registering(ProjectBase):
    """Making a run of networks that the user has."""

    def register(
        self,
        run: str,
        model: "str | nn.Module | Sequence[str | nn.Module] | None" = None,
        *,
        classes: Sequence[str] | PathLike | None = None,
        size: Size | list[Size] | None = None,
        resize: Size | list[Size] | None = None,
        mean: Channels | Sequence[Channels] | None = None,
        std: Channels | Sequence[Channels] | None = None,
        interpolation: str | Sequence[str] | None = None,
        squash: bool = False,
        outputs: Outputs | Sequence[Outputs] | None = None,
        head: str | Sequence[str | None] | None = None,
        logits: str | int | Sequence[str | int | None] | None = None,
        weights: str | Sequence[str | None] | None = None,
        overwrite: bool = False,
    ) -> "Run":
        """Make a run of live modules, of your own checkpoints, or of pretrained networks.

        The store gets a copy of each network, and your modules stay as they are. The same call
        again changes nothing, and more models after the same ones add members. From `size` to
        `weights`, an argument is one value for all members, or a list with one for each.

        Pictures need the `size`, `mean` and `std` that the network was trained with, unless its
        library states them. Float tensors need none. Without `model`, the call gives those to a
        run that lacks them, and the run keeps its results.

        Args:
            run: The run's name.
            model: A live `nn.Module` or a text ARCH[=CHECKPOINT], or a list of them.
            classes: The class names in the outputs' order, or a file of them.
            size: The input's side in pixels, or a tuple of its height and width.
            resize: The short side before the centre crop. Default: `size`, if that is given.
            mean: The normalisation's mean, of pixels from 0 to 1: one number, or three for RGB.
            std: The normalisation's standard deviation, in the same form.
            interpolation: "bilinear", "bicubic", "lanczos" or "nearest".
            squash: Resize to exactly `resize`, instead of keeping the aspect ratio.
            outputs: The outputs that count, from 0, such as `range(200)` or "0-199".
            head: The layer whose input is the features. Default: the one that gives the logits.
            logits: The key or position of the logits, for a network with several outputs.
            weights: Which of a checkpoint's sets of weights to take, such as "ema".
            overwrite: Replace a different run of this name, and its results.

        Returns:
            The run.

        Example:
            ```python
            run = project.register(
                "pets", [net1, net2], classes=["cat", "dog"], size=32, mean=0.5, std=0.25
            )
            ```
        """
        from pipeline.data.classes import class_names_of
        from pipeline.data.normalisation import PLACEHOLDERS, unknown_settings
        from pipeline.device import own_torch_settings
        from pipeline.models.members import member_spec
        from pipeline.models.registration import (
            Model,
            RegisterJob,
            register_run,
            state_preprocessing,
        )

        networks = [] if model is None else _networks(model)
        count = len(networks) or 1
        each_too = f", or once for each of the {count} members" if count > 1 else ""

        def each(name: str, value: Any, is_one: Callable[[Any], bool] = _is_scalar) -> list[Any]:
            values = [_plain(value)] if is_one(_plain(value)) else list(map(_plain, value))
            if len(values) not in (1, count):
                raise UserError(f"Give {option(name)} once{each_too}.")
            return values * (count // len(values))

        steps = {
            "size": [_sides("size", one) for one in each("size", size, _is_size)],
            "resize": [_sides("resize", one) for one in each("resize", resize, _is_size)],
            "mean": each("mean", mean, _is_channels),
            "std": each("std", std, _is_channels),
            "interpolation": each("interpolation", interpolation),
            "squash": each("squash", squash or None),
        }
        given = [{k: v[n] for k, v in steps.items() if v[n] is not None} for n in range(count)]
        of_models = (classes, outputs, head, logits, weights, overwrite or None)
        if model is None and (not given[0] or any(each is not None for each in of_models)):
            raise UserError(f"Give the networks of the run with {option('model')}.")
        heads, kept = each("head", head), each("outputs", outputs, _is_outputs)
        places, sets = each("logits", logits), each("weights", weights)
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
        names = None if classes is None else class_names_of(classes)
        with own_torch_settings():
            if models:
                job = RegisterJob(run, models, names, overwrite)
                made = register_run(job, self._files, self._progress)
            else:
                made = state_preprocessing(run, given[0], self._files, self._progress)
        step = command("score", run, id=SOURCE, ood=SOURCE)
        if unknown := unknown_settings([member_spec(each).preprocess for each in made.members]):
            step = command("register", run, **{name: PLACEHOLDERS[name] for name in unknown})
        if member_spec(made.members[0]).varies:
            step = command("expand", run, NAME, by="dropout")
        self._progress.note(
            f"The run {run!r} has {counted(len(made.members), 'member')} and "
            f"{len(made.class_names)} classes. Next: {step}"
        )
        return self[run]


def _networks(model: Any) -> list[tuple[Any, Any]]:
    """Each model's ARCH or module, and its checkpoint."""
    from torch import nn

    from pipeline.models.registration import split_model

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


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists."""
    return value.squeeze().tolist() if hasattr(value, "squeeze") else value


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple | range)


def _all_numbers(values: Any) -> bool:
    return all(isinstance(each, numbers.Real) for each in values)


def _is_size(value: Any) -> bool:
    return _is_scalar(value) or (isinstance(value, tuple) and _all_numbers(value))


def _is_channels(value: Any) -> bool:
    return _is_scalar(value) or (len(value) == 3 and _all_numbers(map(_plain, value)))


def _is_outputs(value: Any) -> bool:
    return _is_scalar(value) or _all_numbers(value)


def _sides(name: str, value: Any) -> Any:
    from pipeline.data.preprocess import parse_sides

    try:
        return None if value is None else parse_sides(value)
    except ValueError as error:
        raise UserError(f"{option(name)} cannot be {value!r}. {error}.") from error


def _outputs(given: Any) -> tuple[int, ...]:
    """Output numbers from a list, or from ranges such as 0-199,250, in the order given."""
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
