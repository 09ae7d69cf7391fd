"""The drift test of one call of `detect`: of its batch alone, or of the stream that it adds to."""

import os
from functools import cached_property

from .bundle import Bundle
from .drift import NO_DRIFT_REFERENCE, DriftStatus, Observations, batch_drift
from .drift_stream import DriftStream, StateFile
from .errors import UserError
from .verdicts import Verdicts


class DriftCheck:
    """Make it before the first verdict, call `finish` after the last, and then read `status`.

    Args:
        bundle: The detector. It is not kept, so that a result can be pickled.
        state: The file of a stream to add the images to. It is checked now.
        required: Whether to refuse a bundle that has no drift test, even without `state`.
    """

    def __init__(
        self, bundle: Bundle, state: str | os.PathLike[str] | None, required: bool = False
    ) -> None:
        self._reference, self._state = bundle.drift_reference, state
        self._identity = bundle.manifest.identity
        if self._reference is None and (required or state is not None):
            raise UserError(NO_DRIFT_REFERENCE)
        self._stream_status = self._extend_stream(None)

    def finish(self, verdicts: Verdicts) -> None:
        """Add the images to the stream, if there is one. Only now does its file change."""
        self._batch = verdicts.independent
        self._stream_status = self._extend_stream(verdicts.observations)

    @cached_property
    def status(self) -> DriftStatus | None:
        """The result, or None if the bundle has no drift test."""
        if self._stream_status or self._reference is None:
            return self._stream_status
        return batch_drift(self._reference, self._batch)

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
        with StateFile(self._state, self._identity).open(stream):
            if observations is not None:
                stream.update(observations)
        return stream.status()
