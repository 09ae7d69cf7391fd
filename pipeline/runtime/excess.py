"""Re-exports `store.stats.excess`, whose source replaces this file in a bundle."""

from store.stats.excess import EXCESS_LEVEL, batch_p_value

__all__ = ["EXCESS_LEVEL", "batch_p_value"]
