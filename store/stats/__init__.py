"""Statistics over arrays of scores, in NumPy and SciPy alone."""

__all__: list[str] = []
