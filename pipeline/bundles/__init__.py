"""Bundles: a calibrated detector in one folder, which runs without the store.

`export` writes a bundle, `loading` opens it, and `detector` runs it on images.
"""

__all__: list[str] = []
