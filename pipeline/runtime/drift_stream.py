"""A drift test for a stream of images that is valid however often it is read, and its state file.

It is a conformal test martingale (Vovk, 2021). Each new value is ranked among the calibration
values and all earlier ones of the stream. Without drift these relative ranks are independent and
uniform, whatever the luck of the calibration set, so no bet on them gains on average. By Ville's
inequality, a capital of 1 then ever grows to 100 with a probability of at most 1%.
"""

import io
import json
import math
import os
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .drift import DriftReference, DriftStatus, Observations, RepeatFilter
from .errors import UserError
from .two_sample import LEVEL
from .wording import option

MAX_REMEMBERED = 100_000
"""The most image hashes that are kept to recognise repeats."""

_MAX_CUTS = 1024
"""Ranks are counted between at most this many calibration values."""
_CELLS = 32
"""A bet is on an interval of relative ranks, whose ends are multiples of 1 / `_CELLS`."""
_STAKES = (0.05, 0.2, 0.5, 0.9)
_STAKE_AGAINST = 0.8
_SLOPES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
"""For bets on a slight shift of all ranks, which an interval would take longer to find."""
_STEPS_AT_ONCE = 256
_DESCRIBED = 1000
"""A change is described from at most this many of the latest images."""

_KIND, _FORMAT = "ood-pipeline stream state", 1
_MAX_STATE_BYTES = 4 * 2**20
_LOCK_SECONDS = 3


class Start(NamedTuple):
    """The moment at which a batch arrived."""

    image: int
    second: int


class RankMartingale:
    """Bets that one quantity's ranks crowd into some interval, or avoid it, from some batch on.

    The capital is the mean over all bets, and a weighted sum over their starting times.

    Args:
        calibration: The quantity on the calibration images.
        noise: A random number for each, which breaks ties.
        is_ordered: Whether the values have a meaningful order, as scores do. The bets are then on
            their tails and on a shift, and otherwise on intervals anywhere.
    """

    STATE = ("counts", "log_capital", "log_best", "starts", "log_peak")

    def __init__(
        self, calibration: NDArray[Any], noise: NDArray[np.float64], is_ordered: bool
    ) -> None:
        size = len(calibration)
        ranks = np.linspace(0, size - 1, min(size, _MAX_CUTS)).round().astype(np.int64)
        # Complex numbers sort by their real part first.
        self._cuts = np.sort(calibration + 1j * noise)[ranks]
        self._log_payoffs = _log_payoffs(is_ordered)
        bets = self._log_payoffs.shape[1]
        # Without drift, a new value falls between two cuts with a probability in proportion to
        # these counts (a Pólya urn). So they replace the list of all values, and lose no validity.
        self.counts = np.diff(ranks, prepend=-1, append=size)
        self.log_capital = np.full(bets, -np.inf)
        # For each bet, the capital from its most successful starting time, and that `Start`.
        self.log_best = np.full(bets, -np.inf)
        self.starts = np.zeros((bets, 2), np.int64)
        self.log_peak = np.zeros(())

    def update(
        self, values: NDArray[Any], digests: NDArray[np.uint64], start: Start, goal: float
    ) -> Start | None:
        """Bet on a shuffled batch. If the capital reaches `goal`, return the likely start."""
        unspent = _unspent(start.image - 1 + len(values))
        log_weight = math.log(_unspent(start.image - 1) - unspent)
        self.log_capital = np.logaddexp(self.log_capital, log_weight)
        self.starts[self.log_best < log_weight] = start
        self.log_best = np.maximum(self.log_best, log_weight)
        gaps = self._cuts.searchsorted(values + 1j * _uniform(digests, 1))
        places = _uniform(digests, 2)
        for first in range(0, len(values), _STEPS_AT_ONCE):
            rows = slice(first, first + _STEPS_AT_ONCE)
            cells = (self._relative_ranks(gaps[rows], places[rows]) * _CELLS).astype(np.int64)
            gains = self._log_payoffs[cells.clip(max=_CELLS - 1)].cumsum(0)
            # 600 is far above any goal, and keeps the sum finite.
            capital = np.exp((self.log_capital + gains).clip(max=600)).mean(1) + unspent
            self.log_peak = np.maximum(self.log_peak, math.log(capital.max()))
            if capital.max() >= goal:
                winner = (self.log_best + gains[capital.argmax()]).argmax()
                return Start(*self.starts[winner].tolist())
            self.log_capital += gains[-1]
            self.log_best += gains[-1]
        return None

    def _relative_ranks(
        self, gaps: NDArray[np.int64], places: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Rank each value among all before it, from 0 to 1, at a random place within its gap."""
        earlier = np.tri(len(gaps), k=-1, dtype=np.bool_)
        below = (self.counts.cumsum() - self.counts)[gaps]
        below += (earlier & (gaps < gaps[:, None])).sum(1)
        alike = self.counts[gaps] + (earlier & (gaps == gaps[:, None])).sum(1)
        totals = self.counts.sum() + np.arange(len(gaps))
        np.add.at(self.counts, gaps, 1)
        return np.asarray((below + places * alike) / totals)


def _log_payoffs(is_ordered: bool) -> NDArray[np.float64]:
    """Return the log of each bet's factor for each cell of ranks. A bet's factors average 1."""
    payoffs = []
    if is_ordered:
        ramp = np.linspace(-1, 1, _CELLS)
        payoffs = [1 + sign * slope * ramp for slope in _SLOPES for sign in (-1, 1)]
    for parts in 2 ** np.arange(1, _CELLS.bit_length()):
        for part in (0, parts - 1) if is_ordered else range(parts):
            fair_odds = (np.arange(_CELLS) * parts // _CELLS == part) * parts - 1
            stakes = (*_STAKES, -_STAKE_AGAINST / (parts - 1))
            payoffs += [1 + stake * fair_odds for stake in stakes]
    return np.ascontiguousarray(np.log(payoffs).T)


def _unspent(images: int) -> float:
    """Return the share of the first capital that is kept for bets that start after `images`.

    It falls slowly, so that a late change costs little more evidence than an early one.
    """
    return 0.75 / (1 + math.log1p(images / 200)) if images else 1.0


def _uniform(keys: NDArray[np.uint64], salt: int) -> NDArray[np.float64]:
    """Hash integers to numbers in [0, 1) with SplitMix64, so that a stream needs no generator."""
    mixed = keys + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(((mixed ^ mixed >> np.uint64(31)) >> np.uint64(11)) / 2**53)


class DriftStream:
    """Tests the scores and the predicted classes of a stream. An alarm stays. Thread-safe."""

    def __init__(self, reference: DriftReference) -> None:
        self._reference, self._lock = reference, threading.Lock()
        self._repeats = RepeatFilter(reference.frame_distance, MAX_REMEMBERED)
        self._scores, self._predictions = np.empty(0), np.empty(0, np.int64)
        rows = np.arange(len(reference.scores), dtype=np.uint64)
        noise = _uniform(reference.scores.view(np.uint64) + rows, 0)
        self._tests = {
            name: RankMartingale(column.old, noise, is_ordered=not column.classes)
            for name, column in reference.columns(self._scores, self._predictions).items()
        }
        self._images = 0
        self._alarms: dict[str, tuple[Start, str]] = {}
        self.updates = 0
        """The number of calls of `update` on this object, which tells whether to save it."""

    def update(self, observations: Observations) -> None:
        """Add a batch, whose order plays no part except in recognising frames."""
        with self._lock:
            self.updates += 1
            counted = self._repeats.select(observations)
            if not len(counted):
                return
            start = Start(self._images + 1, int(time.time()))
            self._images += len(counted)
            self._scores = np.append(self._scores, counted["score"])[-_DESCRIBED:]
            self._predictions = np.append(self._predictions, counted["prediction"])[-_DESCRIBED:]
            # The tests' ranks depend on each other, so each gets its own share of the level.
            goal = len(self._tests) / LEVEL
            columns = self._reference.columns(counted["score"], counted["prediction"])
            for name, column in columns.items():
                if name not in self._alarms and (
                    since := self._tests[name].update(column.new, counted["digest"], start, goal)
                ):
                    self._alarms[name] = since, self._describe(name, since)

    def status(self) -> DriftStatus:
        """Return the result so far."""
        with self._lock:
            log_peak = max(float(each.log_peak) for each in self._tests.values())
            p_value = min(1.0, len(self._tests) * math.exp(-log_peak))
            if not self._alarms:
                return DriftStatus(p_value, self._images, {})
            first = min(since for since, _ in self._alarms.values())
            moved = {name: words for name, (_, words) in self._alarms.items()}
            since = datetime.fromtimestamp(first.second, UTC).isoformat()
            return DriftStatus(p_value, self._images, moved, since, first.image)

    def _describe(self, name: str, since: Start) -> str:
        rows = slice(since.image - 1 - self._images, None)
        return self._reference.columns(self._scores[rows], self._predictions[rows])[name].describe()

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the state, for `restore`."""
        with self._lock:
            arrays = {key: getattr(*place).copy() for key, place in self._array_places().items()}
            return arrays | {"progress": np.array(json.dumps([self._images, self._alarms]))}

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        """Continue from a state that a stream with the same reference gave."""
        for key, (owner, name) in self._array_places().items():
            setattr(owner, name, arrays[key])
        self._images, alarms = json.loads(str(arrays["progress"]))
        self._alarms = {name: (Start(*since), words) for name, (since, words) in alarms.items()}

    def _array_places(self) -> dict[str, tuple[object, str]]:
        """Map the name of each saved array to the object and the attribute that hold it."""
        places: dict[str, tuple[object, str]] = {
            "digests": (self._repeats, "digests"),
            "thumbnails": (self._repeats, "thumbnails"),
            "latest_scores": (self, "_scores"),
            "latest_predictions": (self, "_predictions"),
        }
        for name, test in self._tests.items():
            places |= {f"{name}_{field}": (test, field) for field in test.STATE}
        return places


class StateFile:
    """Keeps a stream in an .npz file of about 1 MB at most, which is replaced atomically.

    Args:
        path: The file. It is created if it is missing or empty.
        bundle: A hash that identifies the bundle.
    """

    def __init__(self, path: str | os.PathLike[str], bundle: str) -> None:
        self._path, self._bundle = Path(os.path.realpath(Path(path).expanduser())), bundle
        self._saving = threading.Lock()
        self._saved_updates: int | None = None

    @contextmanager
    def open(self, stream: DriftStream) -> Iterator[None]:
        """Lock the file and restore `stream` from it. Save the stream when the block ends."""
        if self._path.exists() and not self._path.is_file():
            raise self._refusal("is not a regular file.")
        with self._as_user_error():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            lock = self._beside(".lock").open("ab")
        with lock:
            with self._as_user_error():
                self._acquire(lock)
                if self._path.exists() and self._path.stat().st_size:
                    stream.restore(self._read())
            self.save(stream)  # fails now, and not after the work, if the folder is read-only
            yield
            self.save(stream)

    def save(self, stream: DriftStream) -> None:
        """Write the stream, if it has changed. Call it only within `open`."""
        header = np.array(json.dumps({"kind": _KIND, "format": _FORMAT, "bundle": self._bundle}))
        draft = self._beside(".partial")
        with self._saving, self._as_user_error():
            if (updates := stream.updates) == self._saved_updates:
                return
            arrays: dict[str, Any] = stream.to_arrays()
            with draft.open("wb") as file:
                np.savez(file, header=header, **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            self._saved_updates = updates

    def _read(self) -> dict[str, NDArray[Any]]:
        try:
            with self._path.open("rb") as file:
                arrays = _checked_arrays(file.read(_MAX_STATE_BYTES))
            header = json.loads(str(arrays["header"]))
            if header["kind"] != _KIND:
                raise ValueError(header["kind"])
        except PermissionError:
            raise
        except Exception as error:  # zipfile and NumPy raise almost every type on damaged data
            raise self._refusal("is damaged, or is not a drift state.") from error
        if header["format"] != _FORMAT:
            raise self._refusal("was written by another release of ood-pipeline.")
        if header["bundle"] != self._bundle:
            raise self._refusal("belongs to another bundle.")
        return arrays

    def _acquire(self, lock: IO[bytes]) -> None:
        """Wait briefly for the lock, which the system releases if its process is killed."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError, PermissionError):
                if sys.platform == "win32":
                    import msvcrt

                    msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
                else:
                    import fcntl

                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.02)
        raise UserError(
            f"The drift state {self._path} is in use by another process, such as a server. Stop "
            f"that one, or give {option('state')} another file."
        )

    @contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot keep the drift state in {self._path}: {error.strerror}. Give "
                f"{option('state')} a file in a folder that you can write to."
            ) from error

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"The state file {self._path} {cause} It was left unchanged. To start a new test, give "
            f"{option('state')} a new file."
        )

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)


def _checked_arrays(content: bytes) -> dict[str, NDArray[Any]]:
    """Read an .npz file after verifying its unpacked size and its checksums."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        unpacked = sum(each.file_size for each in archive.infolist())
        if unpacked > _MAX_STATE_BYTES or archive.testzip():
            raise ValueError("The archive is too large or damaged.")
    with np.load(io.BytesIO(content)) as file:
        return dict(file)
