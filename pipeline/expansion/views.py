"""The views of an image that members take."""

from pipeline.models.spec import View
from store.errors import UserError
from store.wording import option

_SHIFT = 16
"""A view moves the image by this fraction of its side: 2 px of 32, and 14 px of 224."""

# Opposite shifts follow one another, so that any even number of views is balanced.
_DIRECTIONS = ((1, 1), (-1, -1), (-1, 1), (1, -1), (0, 1), (0, -1), (1, 0), (-1, 0))


def views_of(shape: tuple[int, int], count: int, mirror: bool) -> list[View]:
    """The image, its mirror, and then shifted ones, of which every second is mirrored."""
    down, right = (max(1, side // _SHIFT) for side in shape)
    views = [View(), View(mirror=True)] if mirror else [View()]
    for turn in range(2 if mirror else 1):
        views += [
            View(down=y * down, right=x * right, mirror=mirror and (place + turn) % 2 == 1)
            for place, (y, x) in enumerate(_DIRECTIONS)
        ]
    if count > len(views):
        raise UserError(
            f"There are {len(views)} views{'' if mirror else ' without a mirror'}, so "
            f"{option('members')} can be {len(views)} at most."
        )
    return views[:count]
