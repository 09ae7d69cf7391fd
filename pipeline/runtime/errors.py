"""Re-exports `store.errors`, whose source replaces this file in a bundle."""

from store.errors import (
    DataWarning,
    DetectorWarning,
    ResultWarning,
    UserError,
    comma_list,
    plural,
    visible,
)

__all__ = [
    "DataWarning",
    "DetectorWarning",
    "ResultWarning",
    "UserError",
    "comma_list",
    "plural",
    "visible",
]
