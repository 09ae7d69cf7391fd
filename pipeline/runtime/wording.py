"""Re-exports `store.wording`, whose source replaces this file in a bundle."""

from store.wording import Flags, command, option, use_wording

__all__ = ["Flags", "command", "option", "use_wording"]
