"""Which keys of a run's `config` and `scoring` are hashed, and compared between runs.

Both dicts mix settings with facts recorded during the run. The two tables below say what each key
is used for. A key that they don't list is used for everything, so a new setting needs no entry.
Hashes of these identities are stored, so a key's entry must not change once it is released.
"""

from collections.abc import Mapping
from enum import Flag, auto
from typing import Any


class _Use(Flag):
    """What a key of a run's `config` or `scoring` is used for."""

    NOTHING = 0
    SETTING = auto()
    """The user sets it, and an experiment's file can."""
    RESULT = auto()
    """It goes into the hash of a chain's weights, or of a dataset's scores."""
    POOLING = auto()
    """Runs that differ in it are not pooled as repeats of one another."""
    ALL = SETTING | RESULT | POOLING


_CONFIG = {
    "members": _Use.SETTING | _Use.POOLING,
    "chains": _Use.SETTING | _Use.POOLING,
    "seed": _Use.SETTING | _Use.RESULT,
    # These are locations. The content's hash, under `inputs`, is used instead.
    "data": _Use.SETTING,
    "outliers": _Use.SETTING,
    "arch": _Use.SETTING,
    "init": _Use.SETTING,
    "inputs": _Use.NOTHING,
    "validation": _Use.SETTING,
    "penalty": _Use.NOTHING,
    "fingerprints": _Use.POOLING,
    "bfloat16": _Use.POOLING,
    "samples": _Use.POOLING,
    "skipped": _Use.POOLING,
    "named_classes": _Use.POOLING,
    "ancestors": _Use.NOTHING,
    "seeds": _Use.NOTHING,
    "unlisted": _Use.NOTHING,
    "versions": _Use.NOTHING,
    "device": _Use.NOTHING,
}
_SCORING = {
    "use_fit": _Use.SETTING | _Use.POOLING,
    "custom": _Use.RESULT | _Use.POOLING,
    "from_probabilities": _Use.RESULT | _Use.POOLING,
    "versions": _Use.RESULT | _Use.POOLING,
    "nested_subsets": _Use.RESULT,
    "fit": _Use.NOTHING,
    "in_training": _Use.NOTHING,
    "tuned_on": _Use.NOTHING,
    "tuned": _Use.NOTHING,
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

Runs record them even at that value, so it is dropped before hashing. This table is closed: a newer
setting is not recorded at its default.
"""


def _keys_for(
    values: Mapping[str, Any], table: Mapping[str, _Use], purpose: _Use
) -> dict[str, Any]:
    return {name: value for name, value in values.items() if purpose in table.get(name, _Use.ALL)}


def _without_later_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in config.items() if (name, value) not in ADDED_LATER.items()
    }


def training_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a trained run's config, without the recorded facts."""
    return _keys_for(config, _CONFIG, _Use.SETTING)


def training_identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that decides a chain's weights: not the number of chains, nor file paths."""
    settings = _keys_for(_without_later_defaults(config), _CONFIG, _Use.RESULT)
    return settings | dict(config.get("inputs", {}))


def training_of_repeats(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what repeats of a training must share. Their seeds and `init` runs may differ."""
    inputs = {name: value for name, value in config.get("inputs", {}).items() if name != "init"}
    return _keys_for(_without_later_defaults(config), _CONFIG, _Use.POOLING) | inputs


def scoring_settings(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a run's scores, without the facts recorded about its images."""
    return _keys_for(scoring, _SCORING, _Use.POOLING)


def scoring_identity(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that go into the hash of a dataset's scores."""
    return _keys_for(scoring, _SCORING, _Use.RESULT)


def scoring_in_files(scoring: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scoring settings that an experiment's file can set."""
    return _keys_for(scoring, _SCORING, _Use.SETTING)
