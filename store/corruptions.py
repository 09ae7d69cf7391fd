"""The names of the corrupted copies of `id`, and how the store marks them."""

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
"""Each corruption's name, and that name in a title."""
SEVERITIES = (1, 2, 3, 4, 5)

# The view `corruptions` reads the same text.
_SOURCE = re.compile(rf"corrupt:({'|'.join(CORRUPTIONS)}):([1-5]):(.*)", re.DOTALL)


class Corruption(NamedTuple):
    """One way to degrade images, at one severity."""

    name: str
    severity: int

    @property
    def dataset(self) -> str:
        """The name of the dataset that it makes from `id`."""
        return f"id-{self.name}-{self.severity}"

    def source(self, original: str) -> str:
        """That dataset's stored text, from the text of the images that it is made from."""
        return f"corrupt:{self.name}:{self.severity}:{original}"


def corruptions_named(names: Sequence[str]) -> list[Corruption]:
    """Every severity of some corruptions, or of `all`."""
    for name in names:
        if name not in (*CORRUPTIONS, "all"):
            raise unknown("corruption", name, [*CORRUPTIONS, "all"])
    chosen = [name for name in CORRUPTIONS if name in names or "all" in names]
    return [Corruption(name, severity) for name in chosen for severity in SEVERITIES]


def split_source(text: str) -> tuple[Corruption | None, str]:
    """The corruption that a stored text names, if any, and the text of the original images."""
    if found := _SOURCE.fullmatch(text):
        return Corruption(found[1], int(found[2])), found[3]
    return None, text
