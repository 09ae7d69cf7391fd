"""The kinds and severities of corruption, and the names of the corrupted copies of `id`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from store.errors import unknown

CORRUPTIONS = {
    "noise": "Noise",
    "blur": "Blur",
    "jpeg": "JPEG",
    "brightness": "Brightness",
    "contrast": "Contrast",
    "pixelation": "Pixelation",
}
"""Display label of each corruption, by name."""
SEVERITIES = (1, 2, 3, 4, 5)

# The SQL view `corruptions` parses the same format.
_SOURCE = re.compile(rf"corrupt:({'|'.join(CORRUPTIONS)}):([1-5]):(.*)", re.DOTALL)


class Corruption(NamedTuple):
    """One kind of image corruption at one severity."""

    name: str
    severity: int

    @property
    def dataset(self) -> str:
        """Name of the corrupted copy of `id`, such as "id-blur-3"."""
        return f"id-{self.name}-{self.severity}"

    def source(self, original: str) -> str:
        """Return the SOURCE string of the corrupted copy of the SOURCE `original`."""
        return f"corrupt:{self.name}:{self.severity}:{original}"


def corruptions_named(names: Sequence[str]) -> list[Corruption]:
    """Expand corruption names, or "all", to every severity of each."""
    for name in names:
        if name not in (*CORRUPTIONS, "all"):
            raise unknown("corruption", name, [*CORRUPTIONS, "all"])
    chosen = [name for name in CORRUPTIONS if name in names or "all" in names]
    return [Corruption(name, severity) for name in chosen for severity in SEVERITIES]


def split_source(text: str) -> tuple[Corruption | None, str]:
    """Split a stored SOURCE into its corruption (None if it has none) and the original SOURCE."""
    if found := _SOURCE.fullmatch(text):
        return Corruption(found[1], int(found[2])), found[3]
    return None, text
