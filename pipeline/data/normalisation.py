"""Checking that a source's images or tensors match a run's size, mean and std."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Source
from pipeline.runtime.pixel_range import range_problem
from store.errors import UserError, comma_list
from store.wording import Placeholder, command, option

_MIN_LEVELS, _MANY_LEVELS = 8, 64
"""Distinct values needed to detect quantised tensors, and to conclude that they have 8 bits."""
_COARSE = 8
"""Values this many grey levels apart may come from images of fewer than 8 bits."""
_OVERSHOOT = 32
"""How many grey levels past black or white the outer percentiles of resized floats may be."""
_IMAGES, _VALUES = 16, 8
"""How many images are sampled, and how many distinct values are stored for each channel."""
_RESIZE_TOLERANCE = 1.5
"""Two implementations of the same resize differ by less than this many grey levels on average."""
PLACEHOLDERS = {
    "size": Placeholder("SIZE"),
    "mean": Placeholder("MEAN"),
    "std": Placeholder("STD"),
}


def check_inputs(
    source: Source, preprocesses: Sequence[Preprocess], run: str | None = None
) -> list[str]:
    """Raise if the source does not match the preprocessing of `run`. Return any warnings."""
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


def check_shape(source: Source, preprocesses: Sequence[Preprocess]) -> None:
    """Raise if float tensors have a size or number of channels that a network does not take."""
    fixed = source.fixed_inputs
    if fixed is None:
        return
    given = f"The float tensors of {source.name} go to the network unchanged"
    for each in preprocesses:
        if fixed.shape != each.shape:
            actual, expected = ("{}x{}".format(*shape) for shape in (fixed.shape, each.shape))
            raise UserError(
                f"{given}, but they are {actual} and the run takes {expected}. Resize them, give "
                f"Pillow images or uint8, or make the run with their {option('size')}."
            )
        if each.grey and fixed.channels == 3:
            raise UserError(
                f"{given}, but they have 3 channels and the run takes 1. Make them grey, or "
                "give Pillow images or uint8."
            )


def unknown_settings(preprocesses: Sequence[Preprocess]) -> list[str]:
    """Which of size, mean and std are unknown for at least one member."""
    return [name for name in PLACEHOLDERS if any(name in each.unknown for each in preprocesses)]


def unknown_preprocessing(who_needs: str, unknown: Sequence[str], run: str | None) -> UserError:
    """The error for images that cannot be preprocessed because settings are unknown."""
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
        f"{comma_list(unknown)}. Give it with {remedy}.{example if set(unknown) - {'size'} else ''}"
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


# Statistics of float tensors


class ChannelSummary(BaseModel):
    """Statistics of one channel of a dataset's float tensors."""

    model_config = ConfigDict(frozen=True)

    low: float
    high: float
    """The min and max if `step` is known, and otherwise the 1st and 99th percentiles."""
    values: tuple[float, ...]
    """A few of the distinct values."""
    step: float | None = None
    """The spacing of the values, if they are evenly spaced as pixel values are."""
    has_8_bits: bool = False
    """Whether there are enough distinct values for `step` to be one grey level."""
    measured: tuple[float, float] | None = None
    """The mean and std fitted from the images before the transform, if those are available."""


class TensorSummary(BaseModel):
    """Statistics of a torch dataset, stored so that a preprocessing can be checked later."""

    model_config = ConfigDict(frozen=True)

    fingerprint: str
    channels: tuple[ChannelSummary, ...] = ()
    """Empty unless the dataset gives float tensors."""
    is_noise: bool = False
    """Neighbouring values are uncorrelated, so the tensors are not normalised images."""
    same_crop: bool | None = None
    """Whether the transform resizes and crops as the run does. None if that cannot be checked."""
    contradicts: bool = False
    """The tensors are known not to fit the run's mean and std."""

    def fits(self, preprocess: Preprocess) -> bool:
        """Whether the tensors could be images normalised with this mean and std."""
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
        """The message for tensors that don't fit `preprocess`."""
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


def summarise(source: Source, preprocess: Preprocess) -> TensorSummary | None:
    """Compute statistics from a few samples of a torch dataset. None for other sources."""
    fixed = source.fixed_inputs
    if fixed is None and source.original is None:
        return None
    rows = np.unique(np.linspace(0, len(source) - 1, _IMAGES).astype(np.int64))
    expected = _cropped_originals(source, rows.tolist(), preprocess)
    if fixed is None:
        actual = np.stack([preprocess.crop(each) for each in source.pictures(rows)])
        same = (
            None if expected is None else bool(np.abs(expected - actual).mean() < _RESIZE_TOLERANCE)
        )
        return TensorSummary(fingerprint=source.fingerprint, same_crop=same)
    inputs = source.inputs(rows, fixed.shape)
    assert inputs is not None
    channels, residuals = [], []
    for n, channel in enumerate(fixed.by_channel):
        values, measured = inputs[..., n].astype(np.float64), None
        if expected is not None:
            measured, residual = _fit_normalisation(values, expected[..., n])
            residuals.append(residual)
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
        is_noise=bool(is_rough and expected is None and not any(each.step for each in channels)),
        same_crop=max(residuals) < _RESIZE_TOLERANCE if residuals else None,
    )


def pixel_levels(values: NDArray[np.float32]) -> tuple[float, ...]:
    """The distinct values of a channel, if they are evenly spaced as 8-bit pixels are."""
    levels = np.unique(values).astype(np.float64)
    if not _MIN_LEVELS <= len(levels) <= 256:
        return ()
    steps = (levels - levels[0]) / np.diff(levels).min()
    is_even = steps[-1] < 255.5 and np.abs(steps - np.rint(steps)).max() < 0.1
    return tuple(levels.tolist()) if is_even else ()


def _grey_levels(values: Any, mean: float, std: float) -> NDArray[np.float64]:
    return (np.asarray(values, np.float64) * std + mean) * 255


def _has_whole_levels(channel: ChannelSummary, mean: float, std: float) -> bool:
    levels = _grey_levels(channel.values, mean, std)
    is_dense = not channel.has_8_bits or (channel.step or 0) * std * 255 < 1.5
    # A quarter of a level allows for a mean and a std that were rounded to three places.
    return bool(is_dense and np.abs(levels - np.rint(levels)).max() < 0.25)


def _is_in_range(channel: ChannelSummary, mean: float, std: float, slack: float) -> bool:
    low, high = _grey_levels([channel.low, channel.high], mean, std)
    return bool(low >= -slack and high <= 255 + slack)


def _is_as_measured(channel: ChannelSummary, mean: float, std: float) -> bool:
    assert channel.measured is not None
    ends = [channel.low, channel.high]
    return bool(
        np.abs(_grey_levels(ends, mean, std) - _grey_levels(ends, *channel.measured)).max() < 2
    )


def _cropped_originals(
    source: Source, rows: list[int], preprocess: Preprocess
) -> NDArray[np.float64] | None:
    """Apply the run's crop to a dataset's untransformed images. None if they are unavailable."""
    crops = []
    for row in rows:
        if source.original is None or (picture := source.original(row)) is None:
            return None
        crops.append(preprocess.crop(picture))
    return np.stack(crops).astype(np.float64)


def _fit_normalisation(
    inputs: NDArray[np.float64], pixels: NDArray[np.float64]
) -> tuple[tuple[float, float] | None, float]:
    """Regress pixels on inputs. Return (mean, std) if the fit is exact, and the mean residual."""
    if inputs.std() == 0:
        return None, float(pixels.std())
    slope = np.mean((inputs - inputs.mean()) * pixels) / inputs.var()
    intercept = pixels.mean() - slope * inputs.mean()
    residual = float(np.abs(slope * inputs + intercept - pixels).mean())
    is_exact = residual < min(_RESIZE_TOLERANCE, pixels.std() / 20)
    return (float(intercept / 255), float(slope / 255)) if is_exact else None, residual
