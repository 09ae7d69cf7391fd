"""One file a command. Heavy imports stay inside the functions, so that --help is quick."""

__all__: list[str] = []
