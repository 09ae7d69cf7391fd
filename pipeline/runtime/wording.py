"""Re-exports `store.wording`, whose source replaces this file in a bundle."""

from store.wording import Flags, option, use_wording

__all__ = ["Flags", "option", "use_wording"]
