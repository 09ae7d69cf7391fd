"""The scores' maths and declarations. Nothing here reads or writes a file."""

__all__: list[str] = []
