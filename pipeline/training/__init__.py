"""The training loop and its methods."""

__all__: list[str] = []
