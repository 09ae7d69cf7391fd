"""The old home of `pipeline.commands.printing`, until its users have switched."""

from pipeline.commands.printing import RowFormat, write_rows

__all__ = ["RowFormat", "write_rows"]
