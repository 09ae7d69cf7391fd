"""Build, register, store and run the networks that are the members of a run."""

__all__: list[str] = []
