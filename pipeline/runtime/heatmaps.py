"""Re-exports `store.heatmaps`, whose source replaces this file in a bundle."""

from store.heatmaps import Heat, MapLayer, colour_key, draw, heatmap

__all__ = ["Heat", "MapLayer", "colour_key", "draw", "heatmap"]
