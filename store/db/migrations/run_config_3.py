"""The part of the migration to format 3 that rewrites `runs.config` and `runs.scoring`.

What an older run left implicit, or meant by a score's version, becomes an ordinary setting.
"""

import hashlib
import itertools
import json
import math
import random
from collections.abc import Collection, Mapping
from typing import Any

from duckdb import DuckDBPyConnection

Json = dict[str, Any]

_DEFAULTS_OF_FORMAT_1 = {
    "method": "ensemble", "epochs": 20, "batch_size": 128, "learning_rate": 0.1,
    "weight_decay": 5e-4, "momentum": 0.9, "nesterov": True, "schedule": "cosine", "milestones": [],
    "dropout": 0.0, "precision": "auto", "outlier_batch_size": 128, "outlier_weight": 0.0,
    "annotators": 10, "undef_bias": 0.0, "undef_bias_rate": 1.0, "cycles": 1,
    "samples_per_cycle": 1, "noise_epochs": 1, "temperature": 0.0, "friction": 0.9,
}  # fmt: skip
_DEFAULTS = _DEFAULTS_OF_FORMAT_1 | {
    "scaled_output": False, "pretrained": False, "frozen": False, "squash": False,
    "optimiser": "sgd", "outlier_jitter": 0.0,
}  # fmt: skip

_SCORES_OF_FORMAT_1 = (
    "msp", "entropy", "energy", "max_logit", "gen", "undef_logit", "knn", "mahalanobis",
    "mahalanobis_norm", "rmds", "rmds_norm", "vim", "react", "scale", "fdbd", "nci", "ens_msp",
    "ens_entropy", "mutual_information", "ens_undef_logit",
)  # fmt: skip
_VERSIONS = {"knn": 2, "mahalanobis": 2, "mahalanobis_norm": 2, "rmds": 2, "rmds_norm": 2, "vim": 3}
"""The versions in format 3, where they are above 1. With settings, they give the earlier values."""


def upgrade(connection: DuckDBPyConnection) -> None:
    """Rewrite the settings of every run."""
    for run_id, config, scoring, members in connection.execute(
        "SELECT run_id, config, scoring, (SELECT count(*) FROM _store.members_data m "
        "WHERE m.run_id = r.run_id) FROM _store.runs_data r"
    ).fetchall():
        texts = _config(json.loads(config)), _scoring(json.loads(scoring), members)
        connection.execute(
            "UPDATE _store.runs_data SET config = ?, scoring = ? WHERE run_id = ?",
            [*map(json.dumps, texts), run_id],
        )


def with_score_settings(scoring: Mapping[str, Any]) -> Json:
    """Return score settings under which format 3's scores give the values of the stored ones."""
    versions = scoring.get("versions") or dict.fromkeys(_SCORES_OF_FORMAT_1, 1)
    return {
        **scoring,
        "versions": {name: _VERSIONS.get(name, version) for name, version in versions.items()},
        "small_sample_correction": versions["mahalanobis"] > 1,
        "vim_cutoff": 0.0,
    }


def former_training_key(identity: Mapping[str, Any], at_default: Collection[str]) -> str:
    """Return the name that formats 1 and 2 gave to the folder of a training's checkpoints.

    An interrupted training has no row to migrate, and can be found only by this hash.
    """
    hashed = {name: value for name, value in _DEFAULTS_OF_FORMAT_1.items() if name in at_default}
    text = json.dumps([{**identity, **hashed}], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _config(config: Json) -> Json:
    config.pop("ancestors", None)  # which `seen_images` has put in a table
    if "inputs" not in config:  # it was not trained here
        return config
    if config["method"] == "bayes-oe":
        config.setdefault("scaled_output", False)
    return config | {"at_default": [n for n, v in config.items() if (n, v) in _DEFAULTS.items()]}


def _scoring(old: Json, members: int) -> Json:
    if not old:
        return old
    new = with_score_settings(old)
    new.pop("in_training", None)
    new["pinned"] = {"vim_cutoff": 0.0}
    if not new["small_sample_correction"]:
        new["pinned"]["small_sample_correction"] = False
        if new["knn_k"] == 50:  # the default, which did not yet adapt to small classes
            new["pinned"]["knn_k"] = 50
    if not new.pop("nested_subsets", False) and members > 5:
        new["subsets"] = _subsets_of_format_1(members)
    return new


def _subsets_of_format_1(members: int) -> list[tuple[int, ...]]:
    """Return the ablation's member subsets, which were sampled for each size on its own."""
    everyone, generator = range(1, members + 1), random.Random(0)
    chosen: list[tuple[int, ...]] = []
    for size in everyone:
        if size == 1 or math.comb(members, size) <= 10:
            chosen += itertools.combinations(everyone, size)
            continue
        sample: set[tuple[int, ...]] = set()
        while len(sample) < 10:
            sample.add(tuple(sorted(sorted(everyone, key=lambda _: generator.random())[:size])))
        chosen += sorted(sample)
    return chosen
