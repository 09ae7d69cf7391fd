"""Experiments: methods × repeated seeds × datasets, from one TOML file."""

__all__: list[str] = []
