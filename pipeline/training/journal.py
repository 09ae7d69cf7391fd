"""A chain's finished work on disk, from which a killed training goes on."""

import io
import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from store.db.files import whole_file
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

    @property
    def finished(self) -> bool:
        return self._history.exists()

    def history(self) -> list[Epoch]:
        """The epochs that are safely on disk."""
        if self.finished:
            return [Epoch(**row) for row in json.loads(self._history.read_text(encoding="utf-8"))]
        if not self._state.exists():
            return []
        saved = torch.load(self._state, map_location="cpu", weights_only=True)
        return [Epoch(**row) for row in saved["history"]]

    def restore(self, learner: nn.Module, optimiser: Optimizer) -> list[Epoch]:
        """Go back to the end of the last saved epoch, if there is one."""
        if not self._state.exists():
            return []
        saved = torch.load(self._state, map_location="cpu", weights_only=True)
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
        with whole_file(self._state) as partial:
            partial.write_bytes(buffer.getbuffer())

    def finish(self, history: list[Epoch]) -> None:
        with whole_file(self._history) as partial:
            partial.write_text(json.dumps([asdict(epoch) for epoch in history]), encoding="utf-8")
        self.tidy()

    def tidy(self) -> None:
        """A finished chain needs no state to go on from."""
        if self.finished:
            self._state.unlink(missing_ok=True)

    def forget(self) -> None:
        """Have the chain trained again, since a draw that is wanted from it is gone."""
        self.tidy()
        self._history.unlink()
