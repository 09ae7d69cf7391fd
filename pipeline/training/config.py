"""What a trained run's config records, and whether a new training is that run's own."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from pipeline.runs import already_exists
from pipeline.training.learner import mixed_precision
from pipeline.training.recipe import Recipe, identity
from pipeline.versions import versions
from store.db.files import Files
from store.errors import UserError, listed
from store.records import RunRecord

_FACTS = (
    "inputs",
    "fingerprints",
    "seeds",
    "versions",
    "device",
    "bfloat16",
    "samples",
    "skipped",
    "named_classes",
)
"""What a trained run's config holds beside its settings."""
_MAIN = ("method", "arch", "members", "epochs", "data")


def stored_settings(run: RunRecord | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Training a run again starts from its own settings, so that --members alone grows it."""
    if not run or "inputs" not in run.config or given.get("method", run.method) != run.method:
        return {}
    return {name: value for name, value in run.config.items() if name not in _FACTS}


def config_of(recipe: Recipe, device: torch.device) -> dict[str, Any]:
    """The settings in effect, and the facts of the data and the machine."""
    sources = {"data": recipe.data} | ({"outliers": recipe.outliers} if recipe.outliers else {})
    return recipe.settings.in_effect() | {
        "inputs": recipe.inputs,
        "fingerprints": {name: source.fingerprint for name, source in sources.items()},
        "versions": versions(),
        "device": device.type,
        "bfloat16": mixed_precision(recipe.settings, device),
        "samples": len(recipe.data),
        "named_classes": recipe.data.classes is not None
        or bool(recipe.start and recipe.start.config.get("named_classes")),
        "skipped": [origin for source in sources.values() for origin, _ in source.skipped],
    }


def difference_from(run: RunRecord, config: Mapping[str, Any], files: Files) -> str | None:
    """Why an existing run is not this very training, perhaps with fewer members."""
    if run.method != config["method"]:
        return f"with the method {run.method}"
    if not all((files.root / str(member.weights)).is_file() for member in run.members):
        return f"and its weights are missing from {files.root}"
    old, new = (
        identity({n: v for n, v in each.items() if n not in _FACTS}, each.get("inputs", {}))
        for each in (run.config, config)
    )
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        stored = [
            f"other {name}" if name in config["inputs"] else f"{name} = {old.get(name)}"
            for name in changed
        ]
        return f"trained with {listed(stored)}"
    return f"with {len(run.members)} members" if config["members"] < len(run.members) else None


def refusal(run: RunRecord, difference: str, inherited: Collection[str]) -> UserError:
    """The error for other settings. Its remedy, --overwrite, drops the `inherited` ones too."""
    reset = listed(f"{name} = {run.config[name]}" for name in _MAIN if name in inherited)
    caution = f" That keeps none of its settings, such as {reset}." if reset else ""
    return UserError(f"{already_exists(run, difference)}{caution}")
