"""Standard datasets by name, such as CIFAR-10 and SVHN, in torchvision's layout."""

import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.formats import Format
from pipeline.data.formats.arrays import ArrayImages, open_idx
from pipeline.data.formats.folders import open_folder
from pipeline.data.formats.images import ImageFiles
from pipeline.data.labels import labels_from_array, labels_from_names
from pipeline.data.options import NotFoundError, Options
from pipeline.data.source import Source
from pipeline.data.text_files import read_lines
from store.errors import UserError

_DIGITS = tuple("0123456789")
_GARMENTS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CLASS = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "dtd": "DTD",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "places365": "Places365",
}
_SPLITS = {
    **dict.fromkeys(("cifar10", "cifar100", "mnist", "fashion-mnist"), ("train", "test")),
    "svhn": ("train", "test", "extra"),
    "dtd": ("train", "val", "test", "all"),
    "places365": ("train", "val", "test"),
}


def _open_split(name: str, options: Options) -> Source:
    """Open one split of a dataset, downloading it first if needed and allowed."""
    split = options.split or ""
    try:
        found = _locate(name, options)
    except NotFoundError:
        if not options.download:
            raise
        with _failing(f"Cannot download {name}", "Check the network, or give a copy with ::root="):
            _torchvision(name, split, _root(options), small=True, download=True)
        found = _locate(name, options)
    if name in ("mnist", "fashion-mnist"):
        # Read here, since torchvision insists on all four files, unpacked, in its own layout.
        source = open_idx(found, Options())
        source.classes = (
            None if source.labels is None else _DIGITS if name == "mnist" else _GARMENTS
        )
        return source
    if name == "dtd":
        return _open_dtd(found, split)
    with _failing(f"Cannot read {name} in {found.parent}", "Delete it and add ::download=yes"):
        data = _torchvision(name, split, found.parent, small="256" in found.name, download=False)
    if name == "places365":
        return _open_places(data, found)
    layout, labels, classes = (
        ("nchw", data.labels, _DIGITS) if name == "svhn" else ("nhwc", data.targets, data.classes)
    )
    source = ArrayImages(data.data, f"{name}-{split}", layout)
    source.labels, source.classes = labels_from_array(
        np.asarray(labels), len(source), name, classes
    )
    return source


def _locate(name: str, options: Options) -> Path:
    """Find the file or folder of a split, without importing torchvision."""
    root, split = _root(options), options.split
    if name in ("mnist", "fashion-mnist"):
        file = f"{'train' if split == 'train' else 't10k'}-images-idx3-ubyte"
        folders = [root / _CLASS[name] / "raw", root / name, root]
        if options.root is None:
            folders[-1] = Path("/usr/share/datasets", name)  # where Debian's package puts it
        places = [folder / f"{file}{suffix}" for folder in folders for suffix in ("", ".gz")]
    elif name == "dtd":
        places = [root / folder / "images" for folder in ("dtd/dtd", "dtd")]
        if (root / "labels" / "test1.txt").exists():
            places.append(root / "images")
    elif name == "places365":
        pattern = "data_{}_standard" if split == "train" else f"{split}_{{}}"
        places = [root / pattern.format(size) for size in ("256", "large")]
    else:
        folder = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}.get(name)
        places = [root / (folder or f"{split}_32x32.mat")]
        places.append(root / name / places[0].name)
        if root.name == folder:
            places.append(root)
    if found := next((place for place in places if place.exists()), None):
        return found
    raise NotFoundError(
        places[0],
        f"There is no copy of {name} in {root}: {places[0].relative_to(root)} is missing. "
        "Give the folder that holds it with ::root=FOLDER, or add ::download=yes.",
    )


def _root(options: Options) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return options.root or Path(cache, "ood-pipeline", "datasets")


def _torchvision(name: str, split: str, root: Path, small: bool, download: bool) -> Any:
    from torchvision import datasets

    own: dict[str, dict[str, Any]] = {
        "svhn": {"split": split},
        "dtd": {},
        "places365": {"split": split.replace("train", "train-standard"), "small": small},
    }
    arguments = own.get(name, {"train": split == "train"})
    return getattr(datasets, _CLASS[name])(str(root), download=download, **arguments)


@contextmanager
def _failing(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, EOFError, tarfile.TarError) as error:
        cause = str(error).split(" You can ")[0].strip().rstrip(".")
        raise UserError(f"{what}: {cause}. {remedy}.") from error


def _open_dtd(images: Path, split: str) -> Source:
    if split == "all":
        return open_folder(images, Options())
    paths = [line for _, line in read_lines(images.parent / "labels" / f"{split}1.txt")]
    source = ImageFiles(images, paths)
    source.labels, source.classes = labels_from_names([path.split("/")[0] for path in paths])
    return source


def _open_places(data: Any, images: Path) -> Source:
    source = ImageFiles(
        images, [Path(path).relative_to(images).as_posix() for path, _ in data.imgs]
    )
    # `data.classes` is sorted by name, which need not be the order that the labels index.
    classes = sorted(data.class_to_idx, key=data.class_to_idx.get)
    labels = np.array([-1 if label is None else label for label in data.targets])
    source.labels, source.classes = labels_from_array(labels, len(source), str(images), classes)
    return source


def _check_split(name: str, options: Options) -> None:
    # No default: either one would let training and test data be mixed up unnoticed.
    if options.split not in _SPLITS[name]:
        raise UserError(
            f"{name} needs a split. Write {name}::split=NAME with one of: "
            f"{', '.join(_SPLITS[name])}."
        )


def _check_present(name: str, options: Options) -> None:
    if not options.download:
        _locate(name, options)


TORCHVISION = Format(
    "a torchvision data set",
    _open_split,
    built_ins=tuple(_SPLITS),
    options=("split", "root", "download"),
    check_options=_check_split,
    check_files=_check_present,
)
