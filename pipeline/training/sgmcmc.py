"""Stochastic-gradient MCMC as a torch optimiser."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT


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
