"""What identifies a run's settings. Every comparison of two runs' settings starts here.

A run's `config` and its `scoring` hold its settings, and beside them what was found while it ran.
The two tables below say what each key counts for. A key that they don't list counts for all.
Hashes of these identities are stored, so a key's entry must not change once it is released.
"""

from collections.abc import Mapping
from enum import Flag, auto
from typing import Any


class Counts(Flag):
    """What a key of a run's `config` or `scoring` counts for."""

    NOTHING = 0
    SETTING = auto()
    """The user sets it, and an experiment's file can."""
    RESULT = auto()
    """Its value is hashed into what identifies a chain's weights, or a dataset's scores."""
    POOLING = auto()
    """Runs that differ in it are no repeats of one another."""
    ALL = SETTING | RESULT | POOLING


_CONFIG = {
    "members": Counts.SETTING | Counts.POOLING,
    "chains": Counts.SETTING | Counts.POOLING,
    "seed": Counts.SETTING | Counts.RESULT,
    # These say where something lies. Its hash under `inputs` counts in their place.
    "data": Counts.SETTING,
    "outliers": Counts.SETTING,
    "arch": Counts.SETTING,
    "init": Counts.SETTING,
    "inputs": Counts.NOTHING,
    "validation": Counts.SETTING,
    "penalty": Counts.NOTHING,
    "fingerprints": Counts.POOLING,
    "bfloat16": Counts.POOLING,
    "samples": Counts.POOLING,
    "skipped": Counts.POOLING,
    "named_classes": Counts.POOLING,
    "ancestors": Counts.NOTHING,
    "seeds": Counts.NOTHING,
    "unlisted": Counts.NOTHING,
    "versions": Counts.NOTHING,
    "device": Counts.NOTHING,
}
_SCORING = {
    "use_fit": Counts.SETTING | Counts.POOLING,
    "custom": Counts.RESULT | Counts.POOLING,
    "from_probabilities": Counts.RESULT | Counts.POOLING,
    "versions": Counts.RESULT | Counts.POOLING,
    "nested_subsets": Counts.RESULT,
    "fit": Counts.NOTHING,
    "in_training": Counts.NOTHING,
    "tuned_on": Counts.NOTHING,
    "tuned": Counts.NOTHING,
}

ADDED_LATER = {
    "scaled_output": False,
    "pretrained": False,
    "frozen": False,
    "squash": False,
    "optimiser": "sgd",
    "outlier_jitter": 0.0,
}
"""Training settings that older runs lack, with the value that those runs were trained with.

At that value a setting is left out of every identity, which therefore stays what it was.
"""


def _counting(
    values: Mapping[str, Any], table: Mapping[str, Counts], purpose: Counts
) -> dict[str, Any]:
    return {name: value for name, value in values.items() if purpose in table.get(name, Counts.ALL)}


def _without_later_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in config.items() if (name, value) not in ADDED_LATER.items()
    }


def training_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a trained run's config."""
    return _counting(config, _CONFIG, Counts.SETTING)


def training_identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a chain's weights: neither how many chains there are nor where files lie."""
    settings = _counting(_without_later_defaults(config), _CONFIG, Counts.RESULT)
    return settings | dict(config.get("inputs", {}))


def training_of_repeats(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the repeats of a training share. Each has a seed, and a warm start, of its own."""
    inputs = {name: value for name, value in config.get("inputs", {}).items() if name != "init"}
    return _counting(_without_later_defaults(config), _CONFIG, Counts.POOLING) | inputs


def scoring_settings(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a run's scores, without what was found of its images."""
    return _counting(scoring, _SCORING, Counts.POOLING)


def scoring_identity(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that go into the hash of a dataset's scores."""
    return _counting(scoring, _SCORING, Counts.RESULT)


def scoring_in_files(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that an experiment's file can hold: plain values that the user chooses."""
    return _counting(scoring, _SCORING, Counts.SETTING)
