"""A chain's checkpoints, from which an interrupted training resumes."""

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
    raise_as_damaged,
    read_checked,
    read_json,
    write_checked,
    write_json,
)
from store.errors import UserError
from store.records import Epoch


def has_unfinished_chain(folder: Path) -> bool:
    """Whether a training's folder holds a chain that was interrupted after saving an epoch."""
    return any(folder.glob("chain-*/state.pt"))


def has_weights(folder: Path) -> bool:
    """Whether a training's folder holds any snapshot."""
    return any(folder.glob("chain-*/*.safetensors"))


class ChainCheckpoints:
    """The folder of one chain.

    It holds the snapshots of the weights that can become members. While the chain trains, it also
    holds the model and optimiser state of the last epoch, which the history replaces at the end.
    """

    def __init__(self, folder: Path, chain: int) -> None:
        self.chain = chain
        self._folder = folder / f"chain-{chain:03d}"
        self._state = self._folder / "state.pt"
        self._history = self._folder / "history.json"

    def weights(self, epoch: int) -> Path:
        """Return the path of an epoch's snapshot."""
        return self._folder / f"epoch-{epoch:04d}.safetensors"

    def save_snapshot(self, weights: Weights, epoch: int) -> None:
        """Write a snapshot, with its hash in a second file, as safetensors allows no trailer."""
        write_json(self.weights(epoch).with_suffix(".json"), weights_digest(weights))
        save_weights(weights, self.weights(epoch))

    def has_snapshot(self, epoch: int) -> bool:
        """Whether a snapshot exists and is undamaged."""
        digest_file = self.weights(epoch).with_suffix(".json")
        try:
            found = weights_digest(read_checkpoint(self.weights(epoch)))
            return bool(read_json(digest_file) == found)
        except UserError:
            return False

    def is_intact(self, snapshot_epochs: Iterable[int]) -> bool:
        """Whether the history and the snapshots of all completed epochs are undamaged."""
        if not is_intact(self.history):
            return False
        reached = len(self.history())
        return all(self.has_snapshot(epoch) for epoch in snapshot_epochs if epoch <= reached)

    @property
    def finished(self) -> bool:
        return self._history.exists()

    def history(self) -> list[Epoch]:
        """Return the epochs that have been saved."""
        if self.finished:
            with raise_as_damaged(self._history):
                return [Epoch(**row) for row in read_json(self._history)]
        if not self._state.exists():
            return []
        return [Epoch(**row) for row in self._read_state()["history"]]

    def _read_state(self) -> Any:
        with raise_as_damaged(self._state):
            content = io.BytesIO(read_checked(self._state))
            return torch.load(content, map_location="cpu", weights_only=True)

    def restore(self, model: nn.Module, optimiser: Optimizer) -> list[Epoch]:
        """Load the last saved state, if any, and return the epochs up to it."""
        if not self._state.exists():
            return []
        saved = self._read_state()
        if saved["learner"].keys() != model.state_dict().keys():
            return []  # a library upgrade has renamed the parameters, so the state is unusable
        model.load_state_dict(saved["learner"])
        optimiser.load_state_dict(saved["optimiser"])
        return [Epoch(**row) for row in saved["history"]]

    def save(self, model: nn.Module, optimiser: Optimizer, history: list[Epoch]) -> None:
        """Save the state from which the next epoch resumes."""
        state = {
            "learner": model.state_dict(),
            "optimiser": optimiser.state_dict(),
            "history": [asdict(epoch) for epoch in history],
        }
        # Through memory, since torch's own writer reports a full disk as a RuntimeError.
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_checked(self._state, buffer.getbuffer())

    def finish(self, history: list[Epoch]) -> None:
        """Save the complete history, which marks the chain as finished."""
        write_json(self._history, [asdict(epoch) for epoch in history])
        self.drop_state_if_finished()

    def drop_state_if_finished(self) -> None:
        """Delete the state of a finished chain, which will not resume."""
        if self.finished:
            self._state.unlink(missing_ok=True)

    def reset(self) -> None:
        """Discard the chain's progress, so that it is trained again."""
        self._state.unlink(missing_ok=True)
        self._history.unlink(missing_ok=True)
