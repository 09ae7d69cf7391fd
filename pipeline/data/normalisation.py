"""Whether float tensors can be 8-bit pixels under a run's mean and std."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Channel, FixedInputs, Source
from store.errors import UserError
from store.wording import option

_FEWEST_LEVELS = 64
"""Fewer evenly spaced values may come from pictures of fewer bits."""

_OVERSHOOT = 64
"""How many grey levels past black or white a bicubic resizing of floats can leave a value."""


def pixel_levels(values: NDArray[np.float32]) -> tuple[float, ...]:
    """The distinct values of a channel, if they are evenly spaced as 8-bit pixels are."""
    levels = np.unique(values).astype(np.float64)
    if not _FEWEST_LEVELS <= len(levels) <= 256:
        return ()
    steps = (levels - levels[0]) / np.diff(levels).min()
    is_even = steps[-1] < 255.5 and np.abs(steps - np.rint(steps)).max() < 0.1
    return tuple(levels.tolist()) if is_even else ()


def looks_raw(fixed: FixedInputs, preprocesses: Sequence[Preprocess]) -> bool:
    """Whether the tensors run from 0 to 1 or to 255, where the run's inputs would not."""
    centred = all(min(each.mean) >= 0.1 for each in preprocesses)
    return fixed.low >= 0 and (fixed.high > 100 or (centred and fixed.high <= 1))


def is_normalised_otherwise(fixed: FixedInputs, preprocesses: Sequence[Preprocess]) -> bool:
    """Whether the values show that none of these preprocessings made the tensors."""
    return looks_raw(fixed, preprocesses) or not any(_fits(fixed, each) for each in preprocesses)


def _fits(fixed: FixedInputs, preprocess: Preprocess) -> bool:
    count = 1 if preprocess.grey else 3
    return all(
        _channel_fits(fixed.by_channel[n % fixed.channels], preprocess.mean[n], preprocess.std[n])
        for n in range(count)
    )


def _channel_fits(channel: Channel, mean: float, std: float) -> bool:
    low, high, *levels = (np.array([channel.low, channel.high, *channel.levels]) * std + mean) * 255
    slack = 1 if levels else _OVERSHOOT
    # A quarter of a level allows for a mean and a std that were rounded to three places.
    is_whole = np.abs(levels - np.rint(levels)).max(initial=0) < 0.25
    return bool(is_whole and low >= -slack and high <= 255 + slack)


def check_inputs(source: Source, preprocesses: Sequence[Preprocess]) -> list[str]:
    """Refuse float tensors that a network cannot take, and warn of another normalisation."""
    check_shape(source, preprocesses)
    fixed = source.fixed_inputs
    if fixed is None or not is_normalised_otherwise(fixed, preprocesses):
        return []
    span = f"from {fixed.low:.3g} to {fixed.high:.3g}"
    if looks_raw(fixed, preprocesses):
        return [
            f"{_as_they_stand(source)}, but they run {span}, as pixels do before "
            "the run's normalisation. Normalise them, or give Pillow images or uint8."
        ]
    first = preprocesses[0]
    return [
        f"{_as_they_stand(source)}, but their values ({span}) are not those of 8-bit pixels under "
        f"the run's {option('mean', first.mean)} and {option('std', first.std)}. Files, generated "
        "sets, thumbnails and an exported bundle go by the run's. Normalise them with those, or "
        "make the run with the mean and std of your transform."
    ]


def _as_they_stand(source: Source) -> str:
    return f"The float tensors of {source.name} are the network's input as they stand"


def check_shape(source: Source, preprocesses: Sequence[Preprocess]) -> None:
    """Refuse float tensors of a size or with channels that a network does not take."""
    fixed, given = source.fixed_inputs, _as_they_stand(source)
    if fixed is None:
        return
    for each in preprocesses:
        if fixed.shape != each.shape:
            ours, theirs = ("{}x{}".format(*shape) for shape in (fixed.shape, each.shape))
            raise UserError(
                f"{given}, but they are {ours} and the run takes {theirs}. Resize them, give "
                f"Pillow images or uint8, or make the run with their {option('size')}."
            )
        if each.grey and fixed.channels == 3:
            raise UserError(
                f"{given}, but they have 3 channels and the run takes 1. Make them grey, or "
                "give Pillow images or uint8."
            )
