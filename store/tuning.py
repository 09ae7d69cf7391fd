"""What a run's record says of its tuning. The record outlives the datasets that were tuned on."""

from typing import Any

from store.records import Dataset, Role, RunRecord


def given_as(run: RunRecord, dataset: Dataset) -> Role:
    """The option that takes a stored dataset. Only tuning makes validation data."""
    if dataset.role != "validation":
        return dataset.role
    role: Role = run.scoring["tuned_on"][dataset.fingerprint]["role"]
    return role


def tuned_settings(run: RunRecord) -> dict[str, Any]:
    """The built-in scores' settings that still have the value that tuning chose."""
    return {name: value for name, value in _chosen(run).items() if run.scoring[name] == value}


def changed_since_tuning(run: RunRecord) -> list[str]:
    """The tuned settings that have been given another value."""
    return [name for name, value in _chosen(run).items() if run.scoring[name] != value]


def _chosen(run: RunRecord) -> dict[str, Any]:
    by_score = run.scoring.get("tuned", {}).values()
    return {name: v for each in by_score for name, v in each.items() if name in run.scoring}
