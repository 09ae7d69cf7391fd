"""The commands of the CLI. They parse flags, call `Project` or `Run`, and print the result."""

__all__: list[str] = []
