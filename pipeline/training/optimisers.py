"""Stochastic-gradient MCMC as a torch optimiser."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from pipeline.training.settings import TrainSettings


class SGHMC(Optimizer):
    """SGHMC (Chen et al., 2014) in the form of Zhang et al. (2020); friction 1 is SGLD.

        g = ∇ mean loss + wd·θ;   v ← (1 − α)v − ηg + √(2ηαT/N)·ε;   θ ← θ + v

    It samples exp(−N(mean loss + wd‖θ‖²/2)/T), so the prior's precision is N·wd/T. At a
    temperature of 0 it is SGD with momentum. A schedule sets each group's `lr` and `temperature`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        data_size: int,
        friction: float = 0.9,
        temperature: float = 1.0,
        weight_decay: float = 0.0,
        generator: torch.Generator | None = None,
    ) -> None:
        if not (lr >= 0 and 0 < friction <= 1 and temperature >= 0 and data_size >= 1):
            raise ValueError("Need lr ≥ 0, 0 < friction ≤ 1, temperature ≥ 0 and data_size ≥ 1.")
        defaults = {
            "lr": lr,
            "data_size": data_size,
            "friction": friction,
            "temperature": temperature,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)
        self.generator = generator

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                self._move(params, group)
        return loss

    def _move(self, params: list[Any], group: dict[str, Any]) -> None:
        for param in params:
            if "velocity" not in self.state[param]:
                self.state[param]["velocity"] = torch.zeros_like(param)
        velocities = [self.state[param]["velocity"] for param in params]
        lr, friction = group["lr"], group["friction"]
        torch._foreach_mul_(velocities, 1 - friction)
        torch._foreach_add_(velocities, [param.grad for param in params], alpha=-lr)
        if group["weight_decay"]:
            torch._foreach_add_(velocities, params, alpha=-lr * group["weight_decay"])
        if group["temperature"]:
            spread = math.sqrt(2 * lr * friction * group["temperature"] / group["data_size"])
            torch._foreach_add_(velocities, self._noise(velocities), alpha=spread)
        torch._foreach_add_(params, velocities)

    def _noise(self, like: list[Tensor]) -> list[Tensor]:
        """One draw for all tensors, laid out as each of them is, which the fused add needs."""
        sizes = [each.numel() for each in like]
        flat = like[0].new_empty(sum(sizes)).normal_(generator=self.generator)
        pairs = zip(flat.split(sizes), like, strict=True)
        return [part.as_strided(each.shape, each.stride()) for part, each in pairs]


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
