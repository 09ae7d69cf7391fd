"""The drift test of one call of `detect`: of its batch alone, or of the stream that it adds to."""

import os
from functools import cached_property

from .drift import NO_DRIFT_REFERENCE, DriftStatus, Observations, batch_drift
from .drift_stream import DriftStream, StateFile
from .errors import UserError
from .verdicts import Verdicts


class DriftCheck:
    """Call `finish` after the last verdict, and then read `status`.

    Args:
        verdicts: An iterator that has not started.
        state: The file of a stream to add the images to. It is checked now.
        required: Whether to refuse a bundle that has no drift test, even without `state`.
    """

    def __init__(
        self, verdicts: Verdicts, state: str | os.PathLike[str] | None, required: bool = False
    ) -> None:
        self._verdicts, self._state = verdicts, state
        self._reference = verdicts.bundle.drift_reference
        if self._reference is None and (required or state is not None):
            raise UserError(NO_DRIFT_REFERENCE)
        self._stream_status = self._extend_stream(None)

    def finish(self) -> None:
        """Add the images to the stream, if there is one. Only now does its file change."""
        self._stream_status = self._extend_stream(self._verdicts.observations)

    @cached_property
    def status(self) -> DriftStatus | None:
        """The result, or None if the bundle has no drift test."""
        if self._stream_status or self._reference is None:
            return self._stream_status
        return batch_drift(self._reference, self._verdicts.independent)

    @property
    def drifted(self) -> bool:
        return self.status is not None and self.status.drifted

    def __str__(self) -> str:
        if self.status is None:
            return NO_DRIFT_REFERENCE
        if self._state is not None and self.drifted:
            return f"{self.status} This alarm stays until you delete {os.fspath(self._state)}."
        return str(self.status)

    def _extend_stream(self, observations: Observations | None) -> DriftStatus | None:
        """Hold the file only for the update, so that several processes can share a stream."""
        if self._state is None or self._reference is None:
            return None
        stream = DriftStream(self._reference)
        with StateFile(self._state, self._verdicts.bundle.manifest.identity).open(stream):
            if observations is not None:
                stream.update(observations)
        return stream.status()
