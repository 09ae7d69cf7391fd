"""A chain's finished work on disk, from which a killed training goes on."""

import io
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pipeline.models.checkpoints import Weights, read_checkpoint, save_weights, weights_digest
from store.db.files import (
    is_intact,
    parsing,
    read_checked,
    read_json,
    write_checked,
    write_json,
)
from store.errors import UserError
from store.records import Epoch


def has_unfinished_chain(folder: Path) -> bool:
    """Whether a training's folder holds a chain that has saved an epoch, but not its last."""
    return any(folder.glob("chain-*/state.pt"))


def has_weights(folder: Path) -> bool:
    """Whether a training's folder holds any draw."""
    return any(folder.glob("chain-*/*.safetensors"))


class ChainJournal:
    """The folder of one chain: its draws, and either its last state or its whole history."""

    def __init__(self, folder: Path, chain: int) -> None:
        self.chain = chain
        self._folder = folder / f"chain-{chain:03d}"
        self._state = self._folder / "state.pt"
        self._history = self._folder / "history.json"

    def weights(self, epoch: int) -> Path:
        return self._folder / f"epoch-{epoch:04d}.safetensors"

    def save_draw(self, weights: Weights, epoch: int) -> None:
        """Write a draw. Its hash lies beside it, since safetensors allows no ending."""
        write_json(self.weights(epoch).with_suffix(".json"), weights_digest(weights))
        save_weights(weights, self.weights(epoch))

    def has_draw(self, epoch: int) -> bool:
        """Whether a draw is on disk, and whole. Those of store format 1 have no hash."""
        known = self.weights(epoch).with_suffix(".json")
        try:
            found = weights_digest(read_checkpoint(self.weights(epoch)))
            return not known.exists() or read_json(known) == found
        except UserError:
            return False

    def is_whole(self, draws: Iterable[int]) -> bool:
        """Whether its history or state can be read, and so can those draws that it has reached."""
        if not is_intact(self.history):
            return False
        reached = len(self.history())
        return all(self.has_draw(epoch) for epoch in draws if epoch <= reached)

    @property
    def finished(self) -> bool:
        return self._history.exists()

    def history(self) -> list[Epoch]:
        """The epochs that are safely on disk."""
        if self.finished:
            with parsing(self._history):
                return [Epoch(**row) for row in read_json(self._history)]
        if not self._state.exists():
            return []
        return [Epoch(**row) for row in self._saved()["history"]]

    def _saved(self) -> Any:
        with parsing(self._state):
            content = io.BytesIO(read_checked(self._state))
            return torch.load(content, map_location="cpu", weights_only=True)

    def restore(self, learner: nn.Module, optimiser: Optimizer) -> list[Epoch]:
        """Go back to the end of the last saved epoch, if there is one."""
        if not self._state.exists():
            return []
        saved = self._saved()
        if saved["learner"].keys() != learner.state_dict().keys():
            return []  # its library has renamed the parameters, which the optimiser's state follows
        learner.load_state_dict(saved["learner"])
        optimiser.load_state_dict(saved["optimiser"])
        return [Epoch(**row) for row in saved["history"]]

    def save(self, learner: nn.Module, optimiser: Optimizer, history: list[Epoch]) -> None:
        state = {
            "learner": learner.state_dict(),
            "optimiser": optimiser.state_dict(),
            "history": [asdict(epoch) for epoch in history],
        }
        # Through memory, since torch's own writer reports a full disk as a RuntimeError.
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_checked(self._state, buffer.getbuffer())

    def finish(self, history: list[Epoch]) -> None:
        write_json(self._history, [asdict(epoch) for epoch in history])
        self.tidy()

    def tidy(self) -> None:
        """A finished chain needs no state to go on from."""
        if self.finished:
            self._state.unlink(missing_ok=True)

    def forget(self) -> None:
        """Have the chain trained again, since something that is wanted from it is lost."""
        self._state.unlink(missing_ok=True)
        self._history.unlink(missing_ok=True)
