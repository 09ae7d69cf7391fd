"""The command line, and everything that needs torch. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from store.errors import UserError

if TYPE_CHECKING:
    from pipeline.bundles.detector import Detector

__all__ = ["Detector", "UserError"]


def __getattr__(name: str) -> Any:
    # Lazily, since every command imports this package and most need no torch.
    if name == "Detector":
        from pipeline.bundles.detector import Detector

        return Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
