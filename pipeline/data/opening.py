"""The former home of `open_source`, until every importer has switched to `reader`."""

from pipeline.data.reader import open_source

__all__ = ["open_source"]
