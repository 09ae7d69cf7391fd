"""The drift test of one call of `detect`: of its batch alone, or of the stream that it adds to."""

import os
from functools import cached_property

import numpy as np

from .drift import NO_DRIFT_REFERENCE, OBSERVATION, DriftStatus, batch_drift, observe
from .drift_stream import DriftStream, StateFile
from .errors import UserError
from .verdicts import Judged, Verdicts


class DriftCheck:
    """Listens to verdicts. Call `finish` after the last one, and then read `status`.

    Args:
        verdicts: An iterator that has not started.
        state: The file of a stream to add the images to. It is checked now.
        required: Whether to refuse a bundle that has no drift test, even without `state`.
    """

    def __init__(
        self, verdicts: Verdicts, state: str | os.PathLike[str] | None, required: bool = False
    ) -> None:
        self._reference, self._state = verdicts.bundle.drift_reference, state
        self._identity = verdicts.bundle.manifest.identity
        self._observed = bytearray()
        if self._reference is None and (required or state is not None):
            raise UserError(NO_DRIFT_REFERENCE)
        if self._reference:
            verdicts.listeners.append(self._add)
        self._stream_status = self._extend_stream()

    def finish(self) -> None:
        """Add the images to the stream, if there is one. Only now does its file change."""
        self._stream_status = self._extend_stream()

    @cached_property
    def status(self) -> DriftStatus | None:
        """The result, or None if the bundle has no drift test."""
        if self._stream_status or self._reference is None:
            return self._stream_status
        return batch_drift(self._reference, np.frombuffer(self._observed, OBSERVATION))

    @property
    def drifted(self) -> bool:
        return self.status is not None and self.status.drifted

    def __str__(self) -> str:
        if self.status is None:
            return NO_DRIFT_REFERENCE
        if self._state is not None and self.drifted:
            return f"{self.status} This alarm stays until you delete {os.fspath(self._state)}."
        return str(self.status)

    def _add(self, judged: Judged) -> None:
        if judged.independent:
            score, prediction = judged.verdict.score, judged.verdict.prediction
            self._observed += observe(judged.pixels, judged.digest, score, prediction).tobytes()

    def _extend_stream(self) -> DriftStatus | None:
        """Hold the file only for the update, so that several processes can share a stream."""
        if self._state is None or self._reference is None:
            return None
        stream = DriftStream(self._reference)
        with StateFile(self._state, self._identity).open(stream):
            if self._observed:
                stream.update(np.frombuffer(self._observed, OBSERVATION))
        return stream.status()
