"""Re-exports `store.stats.two_sample`, whose source replaces this file in a bundle."""

from store.stats.two_sample import LEVEL, Column, holm

__all__ = ["LEVEL", "Column", "holm"]
