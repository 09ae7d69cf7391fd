"""Engines: fast ways to run a network, each verified against the original network."""

__all__: list[str] = []
