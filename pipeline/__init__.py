"""Out-of-distribution detection from Python. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    from store.errors import (
        DataWarning,
        DetectorWarning,
        PerformanceWarning,
        ResultWarning,
        StoreWarning,
        TrainingWarning,
        UserError,
    )
except (Exception, SystemExit) as error:  # a user's own store.py may raise anything
    from _ood_pipeline import shadowing

    raise ImportError(shadowing("store") or str(error)) from error

if TYPE_CHECKING:
    from pipeline.api.project import Project
    from pipeline.api.run import Run
    from pipeline.api.scorer import Scorer
    from pipeline.bundles.detector import Detector

__all__ = [
    "DataWarning",
    "Detector",
    "DetectorWarning",
    "PerformanceWarning",
    "Project",
    "ResultWarning",
    "Run",
    "Scorer",
    "StoreWarning",
    "TrainingWarning",
    "UserError",
]

# Imported on first use, since every command imports this package and most need no torch.
_MODULES = {
    "Detector": "pipeline.bundles.detector",
    "Project": "pipeline.api.project",
    "Run": "pipeline.api.run",
    "Scorer": "pipeline.api.scorer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
