"""Size limits for inputs. Each is checked from a header, before the data is read."""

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


def in_units(size: int) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / MIB:,.1f} MiB"
