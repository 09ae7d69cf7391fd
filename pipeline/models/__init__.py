"""Architectures, checkpoints and networks ready to run."""

__all__: list[str] = []
