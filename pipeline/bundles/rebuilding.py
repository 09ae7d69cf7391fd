"""Putting a detector together again from its parts, where torch cannot run its program."""

from pipeline.bundles.edits import AsExported
from pipeline.bundles.manifest import Record


class Rebuild(Record):
    """`rebuild.json`."""

    exported: AsExported
