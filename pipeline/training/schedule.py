"""When the step size falls, when noise is on, and which epochs become members."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.training.settings import TrainSettings

_WARM_UP = 0.1
"""The share of a training over which AdamW's step size rises."""


class Draw(NamedTuple):
    """The weights of a chain at the end of an epoch. Both count from 1."""

    chain: int
    epoch: int


class Schedule:
    """One cosine or stepped descent for SGD; cosine cycles for a sampler (Zhang et al., 2020)."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        sampling = settings.samples_posterior
        cycles = settings.cycles if sampling else 1
        self._ends = [settings.epochs * cycle // cycles for cycle in range(cycles + 1)]
        self._per_cycle = settings.samples_per_cycle if sampling else 1
        self._chains = settings.chains if sampling else settings.members

    def _cycle(self, epoch: int) -> tuple[int, int]:
        """The last epoch before this one's cycle, and the last in it."""
        end = next(index for index, last in enumerate(self._ends) if epoch <= last)
        return self._ends[end - 1], self._ends[end]

    def learning_rate(self, epoch: int, through: float) -> float:
        """The step size at a fraction of the way through an epoch."""
        first = self._settings.learning_rate
        if self._settings.optimiser == "adamw" and not self._settings.samples_posterior:
            risen = (epoch - 1 + through) / (_WARM_UP * self._settings.epochs)
            first *= min(1, max(0.1, risen))
        if not self._settings.samples_posterior and self._settings.schedule == "steps":
            return first * 0.1 ** sum(epoch > milestone for milestone in self._settings.milestones)
        before, last = self._cycle(epoch)
        return (
            first / 2 * (1 + math.cos(math.pi * (epoch - 1 - before + through) / (last - before)))
        )

    def temperature(self, epoch: int) -> float:
        """0 while a cycle explores, and the sampler's temperature in its last epochs."""
        noisy = self._cycle(epoch)[1] - epoch < self._settings.noise_epochs
        return self._settings.temperature if noisy else 0.0

    def gives_draw(self, epoch: int) -> bool:
        return self._cycle(epoch)[1] - epoch < self._per_cycle

    def members(self, kept: Sequence[Draw] = ()) -> list[Draw]:
        """The draws that make the members: those already `kept`, then new ones in order of time.

        Where fewer are wanted than there are, they spread over chains and cycles, which differ
        more than neighbouring epochs do, and the latest come first.
        """
        ranked = [
            Draw(chain, end - back)
            for back in range(self._per_cycle)
            for end in reversed(self._ends[1:])
            for chain in range(1, self._chains + 1)
        ]
        new = [draw for draw in ranked if draw not in kept]
        return [*kept, *sorted(new[: self._settings.members - len(kept)])]
