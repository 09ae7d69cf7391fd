"""The versions that a result was made with."""

import platform
from contextlib import suppress
from importlib import metadata

_PACKAGES = ("ood-pipeline", "torch", "torchvision", "numpy", "pillow", "duckdb", "timm")


def versions() -> dict[str, str]:
    """Python's version, and that of each installed package that can move a number."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
