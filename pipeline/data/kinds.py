"""The kinds of source, told from a name or a suffix, and the options that each takes."""

import re
from enum import StrEnum
from pathlib import Path

from store.errors import UserError


class NotFoundError(UserError):
    """A source is well written, but its files are not there."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


class Kind(StrEnum):
    """A kind of source. The value is its name in messages."""

    FOLDER = "a folder"
    IMAGE = "an image file"
    NPZ = "an .npz archive"
    NPY = "an .npy array"
    IDX = "an IDX file"
    LIST = "a list file"
    MANIFEST = "a manifest"
    PARQUET = "a Parquet file"
    VIDEO = "a video"
    TORCHVISION = "a torchvision data set"
    DIGITS = "the built-in digits"
    GENERATED = "a generated set"


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


# The last four are pictures that Pillow cannot decode. They are listed so that a folder that
# holds them is refused by name, and not scored without them.
IMAGE_SUFFIXES = _suffixes(
    "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif tga heic heif jxl dcm"
)
VIDEO_SUFFIXES = _suffixes("mp4 m4v mov avi mkv webm mpg mpeg wmv flv ogv mts m2ts 3gp")

_BY_SUFFIX = {
    **dict.fromkeys(IMAGE_SUFFIXES, Kind.IMAGE),
    **dict.fromkeys(VIDEO_SUFFIXES, Kind.VIDEO),
    **dict.fromkeys(_suffixes("txt lst list"), Kind.LIST),
    **dict.fromkeys(_suffixes("csv tsv"), Kind.MANIFEST),
    **dict.fromkeys(_suffixes("parquet pq"), Kind.PARQUET),
    ".npz": Kind.NPZ,
    ".npy": Kind.NPY,
}

SPLITS = {
    **dict.fromkeys(("cifar10", "cifar100", "mnist", "fashion-mnist"), ("train", "test")),
    "svhn": ("train", "test", "extra"),
    "dtd": ("train", "val", "test", "all"),
    "places365": ("train", "val", "test"),
}

BUILT_INS = {
    "digits": Kind.DIGITS,
    **dict.fromkeys(("gaussian", "rademacher", "blobs", "noise", "photo-patches"), Kind.GENERATED),
    **dict.fromkeys(SPLITS, Kind.TORCHVISION),
}

_SHARED = ("classes", "exclude", "sample", "part", "seed", "group", "labels")
_OWN = {
    Kind.FOLDER: ("media", "every", "split", "column", "label-column"),
    Kind.NPZ: ("layout", "key"),
    Kind.NPY: ("layout",),
    Kind.IDX: ("layout",),
    Kind.LIST: ("root", "split", "column", "label-column"),
    Kind.MANIFEST: ("root", "split", "column", "label-column"),
    Kind.PARQUET: ("column", "label-column"),
    Kind.VIDEO: ("every",),
    Kind.TORCHVISION: ("split", "root", "download"),
    Kind.GENERATED: ("count",),
}


def options_of(kind: Kind) -> tuple[str, ...]:
    """The names of the options that a kind of source takes."""
    return _SHARED + _OWN.get(kind, ())


def kind_of(path: Path) -> Kind:
    """The kind of an existing file or folder."""
    if path.is_dir():
        return Kind.FOLDER
    if not path.is_file():
        raise UserError(f"{path} is a broken link, a pipe or a device. Give a file or a folder.")
    if kind := _BY_SUFFIX.get(path.suffix.lower()):
        return kind
    if re.search(r"[-._](idx\d?|ubyte)(\.gz)?$", path.name.lower()):
        return Kind.IDX
    raise UserError(
        f"Cannot tell from its name what {path} holds. A source is a folder, an image, a video, "
        "or an .npz, .npy, .txt, .csv, .tsv, .parquet or IDX (*-ubyte, *.idx) file. "
        "Unpack an archive first."
    )
