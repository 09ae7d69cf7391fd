"""Counts of what a job does that costs time on a GPU. Unlike times, they hold on any machine."""

import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from pipeline.data.formats.images import EncodedImages
from tests.gpu import simulated


@dataclass
class Counts:
    """What happened in a `counting` block. The last three need the simulated device."""

    log: int
    """A file to which forked workers, too, append the name of each image that they decode."""
    pools: list[str] = field(default_factory=list)
    """For each pool of processes that decodes or checks images, the repr of its work."""
    decodes: Counter[str] = field(default_factory=Counter)
    """How often each image file was decoded, by its name."""
    convolutions: set = field(default_factory=set)
    """Pairs of thread and input shape. `cudnn.benchmark` searches once for each."""
    uploads: list = field(default_factory=list)
    """The thread and shape of each copy to the device."""
    waits: list = field(default_factory=list)
    """The thread and cause of each synchronising call."""

    def decoded_so_far(self):
        return os.pread(self.log, 1 << 24, 0).decode().splitlines()


@contextmanager
def counting():
    """Yield `Counts`, which are complete once the block ends."""
    decoded, start = EncodedImages._decoded, ProcessPoolExecutor.__init__

    def counted_decoding(source, indices, reduced):
        for index, picture in zip(indices, decoded(source, indices, reduced), strict=True):
            os.write(counts.log, f"{source.origin(int(index))}\n".encode())
            yield picture

    def counted_start(pool, *arguments, **keywords):
        counts.pools.append(repr((arguments, keywords)))
        start(pool, *arguments, **keywords)

    with (
        tempfile.TemporaryFile("a+b") as log,
        mock.patch.object(EncodedImages, "_decoded", counted_decoding),
        mock.patch.object(ProcessPoolExecutor, "__init__", counted_start),
    ):
        counts, before = Counts(log.fileno()), len(simulated.LOG)
        yield counts
        counts.decodes.update(counts.decoded_so_far())

    def logged(kind):
        return [(each.thread, each.detail) for each in simulated.LOG[before:] if each.kind == kind]

    counts.convolutions = set(logged("convolution"))
    counts.uploads, counts.waits = logged("upload"), logged("wait")
