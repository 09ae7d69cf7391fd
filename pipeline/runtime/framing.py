"""Re-exports `store.framing`, whose source replaces this file in a bundle."""

from store.framing import Framing, Shape, Sides, as_shape

__all__ = ["Framing", "Shape", "Sides", "as_shape"]
