"""Tuning the scores' hyperparameters on validation data."""

__all__: list[str] = []
