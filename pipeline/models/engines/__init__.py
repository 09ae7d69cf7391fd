"""Engines: ways to run one network fast on a device, each checked against the network itself."""

__all__: list[str] = []
