"""The software versions that are recorded with a result."""

import platform
from contextlib import suppress
from importlib import metadata

_PACKAGES = ("ood-pipeline", "torch", "torchvision", "numpy", "pillow", "duckdb", "timm")


def versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that can affect results."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
