"""Checks that a source's images reach a network as the run's preprocessing says."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from pipeline.data.pixel_range import range_problem
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Source
from store.errors import UserError, listed
from store.wording import Placeholder, command, option

_FEWEST_LEVELS, _MANY_LEVELS = 8, 64
"""Evenly spaced values show that tensors are quantised. Many of them show 8 bits, and no fewer."""

_COARSE = 8
"""Values that are this many grey levels apart may come from pictures of fewer bits."""

_OVERSHOOT = 32
"""How many grey levels past black or white the outer percentiles of resampled floats may lie."""

_IMAGES, _VALUES = 16, 8
"""How many of a source's images are examined, and how many values of a channel are kept."""

_RESAMPLING = 1.5
"""The mean difference in grey levels that two implementations of one resize stay under."""

PLACEHOLDERS = {
    "size": Placeholder("SIZE"),
    "mean": Placeholder("MEAN"),
    "std": Placeholder("STD"),
}


class ChannelSummary(BaseModel):
    """The values in one channel of some float tensors."""

    model_config = ConfigDict(frozen=True)

    low: float
    high: float
    """The extremes if `step` is known, and else the 1st and the 99th percentile."""
    values: tuple[float, ...]
    """A few of the distinct values."""
    step: float | None = None
    """The distance between neighbouring values, if they are evenly spaced as pixels are."""
    has_8_bits: bool = False
    """Whether there are so many of those that a step is one grey level."""
    measured: tuple[float, float] | None = None
    """The mean and std that map the dataset's own pictures to the tensors, if it shows those."""


class TensorSummary(BaseModel):
    """What a run keeps of a torch dataset, to compare it with a preprocessing at any later time."""

    model_config = ConfigDict(frozen=True)

    fingerprint: str
    channels: tuple[ChannelSummary, ...] = ()
    """Empty unless the dataset gives float tensors."""
    is_noise: bool = False
    """Neighbouring values are uncorrelated, so these are no normalised pictures."""
    same_crop: bool | None = None
    """Whether the transform resizes and crops as the run does. None if it hides its pictures."""
    contradicts: bool = False
    """The tensors are known not to fit the run's mean and std."""

    def fits(self, preprocess: Preprocess) -> bool:
        """Whether the tensors can be pictures that were normalised with this mean and std."""
        if self.contradicts or not self.channels:
            return not self.contradicts
        count = 1 if preprocess.grey else 3
        channels = [self.channels[n % len(self.channels)] for n in range(count)]
        steps = list(zip(channels, preprocess.mean, preprocess.std, strict=False))
        if all(each.measured for each in channels):
            return all(_is_as_measured(*each) for each in steps)
        if all(_has_whole_levels(*each) for each in steps):
            return all(_is_in_range(*each, slack=1) for each in steps)
        if any(
            each.has_8_bits or (each.step and each.step * std * 255 < _COARSE)
            for each, _, std in steps
        ):
            return False
        low, high = min(each.low for each in channels), max(each.high for each in channels)
        looks_raw = min(preprocess.mean) >= 0.1 and 0 <= low < high - 0.5 and high <= 1
        return not looks_raw and all(_is_in_range(*each, slack=_OVERSHOOT) for each in steps)

    def mismatch(self, name: str, preprocess: Preprocess) -> str:
        """A sentence that says that the tensors don't fit a preprocessing."""
        text = (
            f"The float tensors of {name} are not normalised with {option('mean', preprocess.mean)}"
            f" and {option('std', preprocess.std)}, as the run's files and bundles are."
        )
        measured = [each.measured for each in self.channels if each.measured]
        if measured and len(measured) == len(self.channels):
            mean, std = (
                tuple(round(x, 3) + 0.0 for x in each) for each in zip(*measured, strict=True)
            )
            return f"{text} Their transform has {option('mean', mean)} {option('std', std)}."
        return text


def _levels(values: Any, mean: float, std: float) -> NDArray[np.float64]:
    return (np.asarray(values, np.float64) * std + mean) * 255


def _has_whole_levels(channel: ChannelSummary, mean: float, std: float) -> bool:
    levels = _levels(channel.values, mean, std)
    is_dense = not channel.has_8_bits or (channel.step or 0) * std * 255 < 1.5
    # A quarter of a level allows for a mean and a std that were rounded to three places.
    return bool(is_dense and np.abs(levels - np.rint(levels)).max() < 0.25)


def _is_in_range(channel: ChannelSummary, mean: float, std: float, slack: float) -> bool:
    low, high = _levels([channel.low, channel.high], mean, std)
    return bool(low >= -slack and high <= 255 + slack)


def _is_as_measured(channel: ChannelSummary, mean: float, std: float) -> bool:
    assert channel.measured is not None
    ends = [channel.low, channel.high]
    return bool(np.abs(_levels(ends, mean, std) - _levels(ends, *channel.measured)).max() < 2)


def pixel_levels(values: NDArray[np.float32]) -> tuple[float, ...]:
    """The distinct values of a channel, if they are evenly spaced as 8-bit pixels are."""
    levels = np.unique(values).astype(np.float64)
    if not _FEWEST_LEVELS <= len(levels) <= 256:
        return ()
    steps = (levels - levels[0]) / np.diff(levels).min()
    is_even = steps[-1] < 255.5 and np.abs(steps - np.rint(steps)).max() < 0.1
    return tuple(levels.tolist()) if is_even else ()


def summarise(source: Source, preprocess: Preprocess) -> TensorSummary | None:
    """Examine some images of a torch dataset. None for a source that no transform has touched."""
    fixed = source.fixed_inputs
    if fixed is None and source.original is None:
        return None
    rows = np.unique(np.linspace(0, len(source) - 1, _IMAGES).astype(np.int64))
    ours = _cropped_originals(source, rows.tolist(), preprocess)
    if fixed is None:
        theirs = np.stack([preprocess.crop(each) for each in source.pictures(rows)])
        same = None if ours is None else bool(np.abs(ours - theirs).mean() < _RESAMPLING)
        return TensorSummary(fingerprint=source.fingerprint, same_crop=same)
    inputs = source.inputs(rows, fixed.shape)
    assert inputs is not None
    channels, misfits = [], []
    for n, channel in enumerate(fixed.by_channel):
        values, measured = inputs[..., n].astype(np.float64), None
        if ours is not None:
            measured, misfit = _regressed(values, ours[..., n])
            misfits.append(misfit)
        distinct = np.array(channel.levels) if channel.levels else np.unique(values)
        low, high = np.percentile(values, [1, 99])
        channels.append(
            ChannelSummary(
                low=channel.low if channel.levels else low,
                high=channel.high if channel.levels else high,
                values=tuple(distinct[np.linspace(0, len(distinct) - 1, _VALUES).astype(int)]),
                step=float(np.diff(distinct).min()) if channel.levels else None,
                has_8_bits=len(channel.levels) >= _MANY_LEVELS,
                measured=measured,
            )
        )
    # Of white noise, the differences between neighbours have twice the variance.
    is_rough = np.diff(inputs, axis=2).var() > 1.6 * inputs.var((0, 1, 2)).mean() > 0
    return TensorSummary(
        fingerprint=source.fingerprint,
        channels=tuple(channels),
        is_noise=bool(is_rough and ours is None and not any(each.step for each in channels)),
        same_crop=max(misfits) < _RESAMPLING if misfits else None,
    )


def _cropped_originals(
    source: Source, rows: list[int], preprocess: Preprocess
) -> NDArray[np.float64] | None:
    """What the run makes of a dataset's pictures from before its transform, if it shows them."""
    crops = []
    for row in rows:
        if source.original is None or (picture := source.original(row)) is None:
            return None
        crops.append(preprocess.crop(picture))
    return np.stack(crops).astype(np.float64)


def _regressed(
    inputs: NDArray[np.float64], pixels: NDArray[np.float64]
) -> tuple[tuple[float, float] | None, float]:
    """The mean and std that map pixels to inputs, if any do, and the mean misfit in grey levels."""
    if inputs.std() == 0:
        return None, float(pixels.std())
    slope = np.mean((inputs - inputs.mean()) * pixels) / inputs.var()
    intercept = pixels.mean() - slope * inputs.mean()
    misfit = float(np.abs(slope * inputs + intercept - pixels).mean())
    is_exact = misfit < min(_RESAMPLING, pixels.std() / 20)
    return (float(intercept / 255), float(slope / 255)) if is_exact else None, misfit


def check_inputs(
    source: Source, preprocesses: Sequence[Preprocess], run: str | None = None
) -> list[str]:
    """Refuse a source that the networks of `run` would get wrongly, and return any warning."""
    check_shape(source, preprocesses)
    if source.fixed_inputs is not None:
        for each in dict.fromkeys(preprocesses):
            _check_normalisation(source, each)
        return []
    if unknown := unknown_settings(preprocesses):
        is_generated = source.inputs(np.zeros(1, np.int64), (1, 1)) is not None
        if not is_generated or "size" in unknown:
            raise unknown_preprocessing(f"The images of {source.name} need", unknown, run)
    problem = source.extent and range_problem(source.name, source.extent, source.in_memory)
    if problem and all(each.strict_range for each in preprocesses):
        raise UserError(problem)
    return [problem] if problem else []


def unknown_settings(preprocesses: Sequence[Preprocess]) -> list[str]:
    """Which of the size, the mean and the std some member lacks."""
    return [name for name in PLACEHOLDERS if any(name in each.unknown for each in preprocesses)]


def unknown_preprocessing(who_needs: str, unknown: Sequence[str], run: str | None) -> UserError:
    """The error for pictures that need settings which nothing has stated."""
    wanted = {name: PLACEHOLDERS[name] for name in unknown}
    remedy = " ".join(option(*each) for each in wanted.items())
    if run is not None:
        remedy = f"`{command('register', run, **wanted)}`, which keeps the run's results"
    example = (
        " The mean and std are of pixels from 0 to 1: they are 0 and 1 if the network was trained "
        "without normalisation."
    )
    return UserError(
        f"{who_needs} the preprocessing that the network was trained with, and nothing states its "
        f"{listed(unknown)}. Give it with {remedy}.{example if set(unknown) - {'size'} else ''}"
    )


def _check_normalisation(source: Source, preprocess: Preprocess) -> None:
    if {"mean", "std"} & set(preprocess.unknown):
        return
    summary = summarise(source, preprocess)
    if summary and not summary.is_noise and not summary.fits(preprocess):
        raise UserError(
            f"{summary.mismatch(source.name, preprocess)} Normalise them with the run's, give "
            "Pillow images or uint8, or make a run with the mean and std of your transform."
        )


def check_shape(source: Source, preprocesses: Sequence[Preprocess]) -> None:
    """Refuse float tensors of a size or with channels that a network does not take."""
    fixed = source.fixed_inputs
    if fixed is None:
        return
    given = f"The float tensors of {source.name} go to the network unchanged"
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
