"""Results that were computed elsewhere."""

__all__: list[str] = []
