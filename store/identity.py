"""What identifies a run's settings. Every comparison of two runs' settings starts here.

A run's `config` and its `scoring` hold its settings, and beside them what was found while it ran.
"""

from collections.abc import Mapping
from typing import Any

_TRAINING_FACTS = frozenset({
    "inputs", "fingerprints", "seeds", "versions", "device", "bfloat16", "samples", "skipped",
    "named_classes",
})  # fmt: skip
_GROWING = frozenset({"members", "chains"})
_SCORING_FACTS = frozenset({"fit", "in_training"})


def training_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a trained run's config."""
    return {name: value for name, value in config.items() if name not in _TRAINING_FACTS}


def training_identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a chain's weights: neither how many chains there are nor where files lie."""
    settings = {n: v for n, v in training_settings(config).items() if n not in _GROWING}
    return settings | dict(config.get("inputs", {}))


def scoring_settings(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a run's scores, without what was found of its images."""
    return {name: value for name, value in scoring.items() if name not in _SCORING_FACTS}
