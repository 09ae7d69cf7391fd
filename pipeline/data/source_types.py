"""The types of source, told from a name or a suffix, and the options that each takes."""

import re
from enum import StrEnum
from pathlib import Path

from pipeline.data.decoding import READABLE_SUFFIXES
from store.errors import UserError
from store.stats.groups import VIDEO_SUFFIXES


class SeparateSources(list[str]):
    """The values of a repeated flag. Each is a dataset, even where all are single image files."""


class NotFoundError(UserError):
    """A source is well written, but its files are not there."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


class SourceType(StrEnum):
    """A type of source. The value is its name in messages."""

    FOLDER = "a folder"
    IMAGE = "an image file"
    NPZ = "an .npz archive"
    NPY = "an .npy array"
    IDX = "an IDX file"
    LIST = "a list file"
    MANIFEST = "a manifest"
    PARQUET = "a Parquet or Arrow file"
    VIDEO = "a video"
    TORCHVISION = "a torchvision data set"
    DIGITS = "the built-in digits"
    GENERATED = "a generated set"


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


_UNREADABLE = {
    **dict.fromkeys(
        _suffixes("3fr arw cr2 cr3 crw dng erf iiq mrw nef nrw orf pef raf rw2 sr2 srw x3f"),
        "a camera RAW file",
    ),
    **dict.fromkeys(_suffixes("dcm dicom ima"), "a DICOM file"),
    **dict.fromkeys(_suffixes("nii nii.gz mha nrrd"), "a medical volume"),
    **dict.fromkeys(_suffixes("svs ndpi mrxs czi nd2 lif lsm"), "a microscope's own format"),
    **dict.fromkeys(_suffixes("exr hdr fits"), "a high-dynamic-range image"),
    ".xcf": "a GIMP document",
    ".jxl": "a JPEG XL image",
}

IMAGE_SUFFIXES = READABLE_SUFFIXES | frozenset(_UNREADABLE)
"""Unreadable formats are included, so that their files are refused by name and not overlooked."""


def suffix_of(name: str) -> str:
    """A file name's extension in lower case, such as `.jpg` or `.nii.gz`. Empty if it has none."""
    match = re.search(r"\.[^./]+(?:\.gz)?$", name.lower())
    return match[0] if match else ""


def unreadable_format(name: str) -> str | None:
    """What a file is, such as "a DICOM file", if its suffix is of a format that is not decoded."""
    return _UNREADABLE.get(suffix_of(name))


_BY_SUFFIX = {
    **dict.fromkeys(IMAGE_SUFFIXES, SourceType.IMAGE),
    **dict.fromkeys(VIDEO_SUFFIXES, SourceType.VIDEO),
    **dict.fromkeys(_suffixes("txt lst list"), SourceType.LIST),
    **dict.fromkeys(_suffixes("csv tsv jsonl"), SourceType.MANIFEST),
    **dict.fromkeys(_suffixes("parquet pq arrow"), SourceType.PARQUET),
    ".npz": SourceType.NPZ,
    ".npy": SourceType.NPY,
}

SPLITS = {
    **dict.fromkeys(("cifar10", "cifar100", "mnist", "fashion-mnist"), ("train", "test")),
    "svhn": ("train", "test", "extra"),
    "dtd": ("train", "val", "test", "all"),
    "places365": ("train", "val", "test"),
}

BUILT_INS = {
    "digits": SourceType.DIGITS,
    **dict.fromkeys(
        ("gaussian", "rademacher", "blobs", "noise", "photo-patches"), SourceType.GENERATED
    ),
    **dict.fromkeys(SPLITS, SourceType.TORCHVISION),
}

_SHARED = ("classes", "exclude", "sample", "part", "seed", "group", "labels", "rows", "only")
_OF_FILES = ("range", "bits", "together", "cut-groups")
_OWN = {
    SourceType.FOLDER: ("media", "every", "split", "column", "label-column", "keep-masks"),
    SourceType.NPZ: ("layout", "key"),
    SourceType.NPY: ("layout",),
    SourceType.IDX: ("layout",),
    SourceType.LIST: ("root", "split", "column", "label-column"),
    SourceType.MANIFEST: ("root", "split", "column", "label-column"),
    SourceType.PARQUET: ("column", "label-column"),
    SourceType.VIDEO: ("every",),
    SourceType.TORCHVISION: ("split", "root", "download"),
    SourceType.GENERATED: ("count",),
}


def options_of(kind: SourceType) -> tuple[str, ...]:
    """The names of the options that a type of source takes."""
    return _SHARED + (() if kind in BUILT_INS.values() else _OF_FILES) + _OWN.get(kind, ())


def type_of(path: Path) -> SourceType:
    """The type of an existing file or folder."""
    if path.is_dir():
        return SourceType.FOLDER
    if not path.is_file():
        raise UserError(f"{path} is a broken link, a pipe or a device. Give a file or a folder.")
    if kind := _BY_SUFFIX.get(path.suffix.lower()):
        return kind
    if re.search(r"[-._](idx\d?|ubyte)(\.gz)?$", path.name.lower()):
        return SourceType.IDX
    raise UserError(
        f"Cannot tell from its name what {path} holds. A source is a folder, an image, a video, "
        "or an .npz, .npy, .txt, .csv, .tsv, .jsonl, .parquet, .arrow or IDX (*-ubyte, *.idx) "
        "file. Unpack an archive first."
    )
