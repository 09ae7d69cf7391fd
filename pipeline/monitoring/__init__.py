"""Looking at new data: whether it has drifted, and where it lies among the features."""

__all__: list[str] = []
