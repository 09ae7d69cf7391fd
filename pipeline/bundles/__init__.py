"""Bundles: a calibrated detector in one folder, which needs neither the store nor user code."""

__all__: list[str] = []
