"""The optimisers, the SGHMC sampler, and the schedule of learning rate and temperature."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from pipeline.training.settings import TrainSettings

_WARM_UP = 0.1
"""The fraction of the epochs over which AdamW's learning rate rises."""
_NEW_HEAD_RATE = 10.0
"""A new head's learning rate, as a multiple of that of the pretrained layers."""


def make_optimiser(
    body: nn.Module,
    objective: nn.Module,
    settings: TrainSettings,
    data_size: int,
    noise: torch.Generator,
    head: str | None = None,
) -> Optimizer:
    """Return the optimiser or sampler of the training method.

    Each parameter group has a `rate`, by which the loop multiplies the scheduled learning rate.
    """
    by_rate: dict[float, list[nn.Parameter]] = {}
    for name, param in body.named_parameters():
        is_new = settings.pretrained and name.startswith(f"{head}.")
        if param.requires_grad:
            by_rate.setdefault(_NEW_HEAD_RATE if is_new else 1.0, []).append(param)
    groups = [
        {"params": weights, "rate": rate, "weight_decay": settings.weight_decay}
        for rate, weights in by_rate.items()
    ]
    if of_loss := list(objective.parameters()):
        # The curation bias has a flat prior: weight decay would pull it to 0, which is much worse.
        groups.append({"params": of_loss, "rate": settings.undef_bias_rate, "weight_decay": 0.0})
    if settings.samples_posterior:
        return SGHMC(groups, settings.learning_rate, data_size, settings.friction, generator=noise)
    if settings.optimiser == "adamw":
        return torch.optim.AdamW(groups, settings.learning_rate, foreach=True)
    nesterov = settings.nesterov and settings.momentum > 0
    return torch.optim.SGD(
        groups, settings.learning_rate, settings.momentum, nesterov=nesterov, foreach=True
    )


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
                self._update(params, group)
        return loss

    def _update(self, params: list[Any], group: dict[str, Any]) -> None:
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
            std = math.sqrt(2 * lr * friction * group["temperature"] / group["data_size"])
            torch._foreach_add_(velocities, self._noise(velocities), alpha=std)
        torch._foreach_add_(params, velocities)

    def _noise(self, like: list[Tensor]) -> list[Tensor]:
        """Sample Gaussian noise in one call, with the strides that the fused add needs."""
        sizes = [each.numel() for each in like]
        flat = like[0].new_empty(sum(sizes)).normal_(generator=self.generator)
        pairs = zip(flat.split(sizes), like, strict=True)
        return [part.as_strided(each.shape, each.stride()) for part, each in pairs]


class Snapshot(NamedTuple):
    """Identifies the weights of a chain at the end of an epoch. Both count from 1."""

    chain: int
    epoch: int


class Schedule:
    """The learning rate and temperature of each epoch, and the epochs that become members.

    SGD and AdamW follow one cosine or stepped decay. A sampler follows cosine cycles (Zhang et al.,
    2020).
    """

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        sampling = settings.samples_posterior
        cycles = settings.cycles if sampling else 1
        self._cycle_ends = [settings.epochs * cycle // cycles for cycle in range(cycles + 1)]
        self._per_cycle = settings.samples_per_cycle if sampling else 1
        self._chains = settings.chains if sampling else settings.members

    def _cycle(self, epoch: int) -> tuple[int, int]:
        """Return the last epoch of the previous cycle, and the last of this epoch's cycle."""
        end = next(index for index, last in enumerate(self._cycle_ends) if epoch <= last)
        return self._cycle_ends[end - 1], self._cycle_ends[end]

    def learning_rate(self, epoch: int, fraction: float) -> float:
        """Return the learning rate at a fraction of the way through an epoch."""
        first = self._settings.learning_rate
        if self._settings.optimiser == "adamw" and not self._settings.samples_posterior:
            risen = (epoch - 1 + fraction) / (_WARM_UP * self._settings.epochs)
            first *= min(1, max(0.1, risen))
        if not self._settings.samples_posterior and self._settings.schedule == "steps":
            return first * 0.1 ** sum(epoch > milestone for milestone in self._settings.milestones)
        before, last = self._cycle(epoch)
        return (
            first / 2 * (1 + math.cos(math.pi * (epoch - 1 - before + fraction) / (last - before)))
        )

    def temperature(self, epoch: int) -> float:
        """Return the sampler's temperature in the last epochs of a cycle, and 0 before them."""
        noisy = self._cycle(epoch)[1] - epoch < self._settings.noise_epochs
        return self._settings.temperature if noisy else 0.0

    def saves_snapshot(self, epoch: int) -> bool:
        """Whether the weights at the end of this epoch can become a member."""
        return self._cycle(epoch)[1] - epoch < self._per_cycle

    def members(self, existing: Sequence[Snapshot] = ()) -> list[Snapshot]:
        """Return the snapshots that become members: the `existing` ones, then new ones in order.

        If there are more snapshots than members, the latest are taken, spread over chains and
        cycles, since those differ more than neighbouring epochs do.
        """
        ranked = [
            Snapshot(chain, end - back)
            for back in range(self._per_cycle)
            for end in reversed(self._cycle_ends[1:])
            for chain in range(1, self._chains + 1)
        ]
        new = [snapshot for snapshot in ranked if snapshot not in existing]
        return [*existing, *sorted(new[: self._settings.members - len(existing)])]
