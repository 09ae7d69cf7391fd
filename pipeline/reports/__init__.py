"""Tables for terminals, scripts and papers. Nothing here imports torch."""

__all__: list[str] = []
