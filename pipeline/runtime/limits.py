"""Size limits for inputs. Each is checked from a header, before the data is read."""

from dataclasses import dataclass, fields
from typing import Self

from .errors import UserError
from .wording import option

MIB = 2**20
GIB = 2**30

MAX_PIXELS = 80_000_000
"""For one image or video frame: 240 MB as RGB, and below the size at which Pillow warns."""

MAX_IMAGE_BYTES = 512 * MIB
MAX_SAMPLES = 20_000_000
MAX_STREAMED = 1_000_000
"""The most samples read from an iterable without a length, which may be endless."""

MAX_TEXT_BYTES = 128 * MIB
MAX_CLASS_FILE_BYTES = 4 * MIB
MAX_CELLS = 20_000_000
MAX_LABEL_BYTES = 256 * MIB
MAX_NAMES_BYTES = 256 * MIB
MAX_ROW_GROUP_BYTES = 2 * GIB

MAX_UNPACKED_BYTES = 64 * GIB
"""For data unpacked into the temporary folder. Uncompressed arrays are mapped, at any size."""

MAX_EXPANSION = 200
"""The largest compression ratio allowed above `SMALL_BYTES`. Photos reach 2, and digits 10."""

SMALL_BYTES = 256 * MIB


@dataclass(frozen=True)
class ServerLimits:
    """What the server accepts. It answers 503 past `max_queue`, and 413 past the others."""

    max_body_mib: int = 32
    max_images: int = 64
    max_pixels: int = MAX_PIXELS
    max_queue: int = 64

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise UserError(f"{option(name)} is at least 1; not {value}.")
        if self.max_pixels > MAX_PIXELS:
            raise UserError(f"{option('max_pixels')} is at most {MAX_PIXELS}.")

    @classmethod
    def of(cls, options: object) -> Self:
        """Take the limits from parsed options that have the same names."""
        return cls(**{each.name: getattr(options, each.name) for each in fields(cls)})


SERVER_HOST, SERVER_PORT = "127.0.0.1", 8000
SERVER_HELP = {
    "host": "Address to listen on. The default admits only this machine.",
    "port": "Port to listen on. 0 picks a free one.",
    "max_body_mib": "Largest body of a request, in MiB.",
    "max_images": "Most images in a request.",
    "max_pixels": "Most pixels in an image.",
    "max_queue": "Most requests that are being read, waiting or being judged.",
}
"""The help of the options that `serve` and a bundle's script share."""


def in_units(size: int) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / MIB:,.1f} MiB"
