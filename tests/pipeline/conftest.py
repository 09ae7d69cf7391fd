import pytest

from pipeline.scoring.inference import BatchedPredictor


@pytest.fixture
def seen(monkeypatch):
    """The sizes of the batches that went through a network."""
    sizes, call = [], BatchedPredictor.__call__

    def counted(self, pixels):
        sizes.append(len(pixels))
        return call(self, pixels)

    monkeypatch.setattr(BatchedPredictor, "__call__", counted)
    return sizes
