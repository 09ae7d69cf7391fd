"""Matching a training request with an existing run, to resume it, grow it or refuse."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from pipeline.data.references import stored_ref
from pipeline.models.members import member_damage
from pipeline.runs import already_exists, member_hashes
from pipeline.training.checkpoints import has_unfinished_chain, has_weights
from pipeline.training.loop import uses_bfloat16
from pipeline.training.plan import TrainingPlan
from pipeline.training.settings import TrainSettings
from pipeline.versions import versions
from store.db.files import Files, key
from store.db.migrations.run_config_3 import former_training_key
from store.errors import UserError, comma_list
from store.records import RunRecord
from store.run_config import RunFindings
from store.wording import option

_MAIN_SETTINGS = ("method", "arch", "members", "epochs", "data")


def inherited_settings(run: RunRecord | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored run's settings, so that members can be added without repeating them."""
    if not run or not run.findings.inputs or given.get("method", run.method) != run.method:
        return {}
    settings = TrainSettings.of(run.settings).in_effect()
    # Validation does not affect the weights, so the training goes on if its images are gone.
    if text := settings.pop("validation", None):
        with suppress(UserError):
            if stored_ref(text):
                settings["validation"] = text
    # Drop what would contradict the request, so that the error is about the existing run instead.
    if given.get("frozen") and not settings.get("frozen"):
        settings.pop("pretrained", None)
    elif given.get("pretrained") and "frozen" not in given:
        settings.pop("frozen", None)
    return settings


def find_training(
    plan: TrainingPlan, files: Files, run: str, stored: RunRecord | None, replacing: bool
) -> tuple[TrainingPlan, Path]:
    """Return the plan with the input hashes that it was started with, and its checkpoints' folder.

    A stored run that we are `replacing` counts only if it has the plan's own hashes.
    """
    root, candidates = files.run_folder(run) / "training", _with_equal_inputs(plan)
    for each in candidates[:1] if replacing else candidates:
        if stored and _identity(stored) == each.identity:
            snapshot = Path(str(stored.members[0].weights))
            return each, root / snapshot.parent.parent.name
    for each in candidates:
        for name in (
            key(each.identity),
            former_training_key(each.identity, each.settings.at_default),
        ):
            # If the run is in the store, finished weights may belong to a run that it replaced,
            # so only an unfinished chain counts.
            if has_unfinished_chain(root / name) or (stored is None and has_weights(root / name)):
                return each, root / name
    return plan, root / key(plan.identity)


def _with_equal_inputs(plan: TrainingPlan) -> list[TrainingPlan]:
    """Return `plan`, then variants with the input hashes that an earlier run may have stored.

    The hashes differ if the parent run had fewer members, or if pretrained weights were renamed.
    """
    parents = member_hashes(plan.warm_start.parent) if plan.warm_start else [plan.inputs.init]
    networks = [plan.inputs.arch]
    if plan.pretrained and plan.pretrained.state_dict_digest:
        networks.append(plan.pretrained.state_dict_digest)
    return [
        replace(plan, inputs=replace(plan.inputs, init=parent, arch=network))
        for parent, network in product(parents, networks)
    ]


def _identity(run: RunRecord) -> dict[str, Any]:
    """Return a stored run's `TrainingPlan.identity`, which is empty if it was not trained."""
    inputs = run.findings.inputs
    return TrainSettings.of(run.settings).deciding | vars(inputs) if inputs else {}


def findings_of(plan: TrainingPlan, device: torch.device) -> RunFindings:
    """Return what is known about the data and the machine before training starts."""
    sources = plan.data.sources
    parent = plan.warm_start.parent if plan.warm_start and not plan.settings.frozen else None
    inherits_names = parent is not None and parent.findings.named_classes
    return RunFindings(
        versions=versions(),
        named_classes=plan.data.labelled.classes is not None or inherits_names,
        inputs=plan.inputs,
        fingerprints={name: source.fingerprint for name, source in sources.items()},
        samples=len(plan.data.labelled),
        skipped=tuple(origin for source in sources.values() for origin, _ in source.skipped),
        at_default=plan.settings.at_default,
        device=device.type,
        bfloat16=uses_bfloat16(plan.settings, device),
    )


def difference_from(run: RunRecord, plan: TrainingPlan, files: Files) -> str | None:
    """Say how an existing run differs from a plan, or return None if it can be continued."""
    if run.method != plan.settings.method:
        return f"with the method {run.method}"
    if any(member_damage(files, run.run, member) for member in run.members):
        return f"and its weights or its code are missing from {files.root}, or damaged"
    old, new = _identity(run), plan.identity
    for name in ("scaled_output", "frozen", "pretrained"):
        if old.get(name) != new.get(name):
            return f"trained with {option(name, name in old)}"
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        shown = TrainSettings.of(run.settings).model_dump(mode="json")
        stored = [
            f"other {name}" if name in vars(plan.inputs) else f"{name} = {shown[name]}"
            for name in changed
        ]
        return f"trained with {comma_list(stored)}"
    return f"with {len(run.members)} members" if plan.settings.members < len(run.members) else None


def conflict_error(
    files: Files, run: RunRecord, difference: str, inherited: Mapping[str, Any]
) -> UserError:
    """Return the error for an existing run whose settings differ from the requested ones.

    The message warns that overwriting the run would reset the `inherited` settings.
    """
    reset = comma_list(
        f"{name} = {inherited[name]}" for name in _MAIN_SETTINGS if name in inherited
    )
    caution = f" That keeps none of its settings, such as {reset}." if reset else ""
    return UserError(f"{already_exists(files, run, difference)}{caution}")
