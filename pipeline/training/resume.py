"""Matching a training request with an existing run, to resume it, grow it or refuse."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from pipeline.data.references import stored_ref
from pipeline.models.architectures.user import FileArchitecture
from pipeline.models.members import member_damage
from pipeline.runs import already_exists, member_hashes
from pipeline.training.checkpoints import has_unfinished_chain, has_weights
from pipeline.training.loop import uses_bfloat16
from pipeline.training.plan import TrainingPlan
from pipeline.training.settings import NEWER_DEFAULTS
from pipeline.versions import versions
from store.db.files import Files, key
from store.errors import UserError, listed
from store.identity import ADDED_LATER, training_identity, training_settings
from store.records import RunRecord
from store.wording import option

_MAIN_SETTINGS = ("method", "arch", "members", "epochs", "data")


def inherited_settings(run: RunRecord | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored run's settings, so that giving only `members` is enough to grow it."""
    if not run or "inputs" not in run.config or given.get("method", run.method) != run.method:
        return {}
    settings = training_settings(run.config)
    if run.method == "bayes-oe":
        settings.setdefault("scaled_output", False)  # runs of store format 1 don't record it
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


def training_folder(files: Files, run: str, plan: TrainingPlan) -> Path:
    """Return the folder of a plan's checkpoints, which is named by the hash of its identity."""
    return files.run_folder(run) / "training" / key(plan.identity)


def plan_to_resume(
    plan: TrainingPlan,
    given: Mapping[str, Any],
    files: Files,
    run: str,
    stored: RunRecord | None,
    replacing: bool,
) -> TrainingPlan:
    """Return the equivalent plan under which the run was started, or `plan` if there is none.

    A stored run that we are `replacing` counts only if it matches `plan` itself.
    """
    candidates = list(_equivalent_plans(plan, given))
    for each in candidates[:1] if replacing else candidates:
        if stored and training_identity(stored.config) == each.identity:
            return each
    for each in candidates:
        folder = training_folder(files, run, each)
        # If the run is in the store, finished weights may belong to an older run that it replaced,
        # so only an unfinished chain counts.
        if has_unfinished_chain(folder) or (stored is None and has_weights(folder)):
            return each
    return plan


def make_config(plan: TrainingPlan, device: torch.device) -> dict[str, Any]:
    """Return the run's `config`: the settings in effect, and facts about the data and machine."""
    sources = plan.data.sources
    parent = plan.warm_start.parent if plan.warm_start and not plan.settings.frozen else None
    inherits_names = parent and parent.config.get("named_classes")
    return plan.settings.in_effect() | {
        "inputs": dict(plan.inputs),
        "fingerprints": {name: source.fingerprint for name, source in sources.items()},
        "versions": versions(),
        "device": device.type,
        "bfloat16": uses_bfloat16(plan.settings, device),
        "samples": len(plan.data.labelled),
        "named_classes": plan.data.labelled.classes is not None or bool(inherits_names),
        "skipped": [origin for source in sources.values() for origin, _ in source.skipped],
    }


def difference_from(run: RunRecord, config: Mapping[str, Any], files: Files) -> str | None:
    """Say how an existing run differs from `config`, or return None if it can be continued."""
    if run.method != config["method"]:
        return f"with the method {run.method}"
    if any(member_damage(files, run.run, member) for member in run.members):
        return f"and its weights or its code are missing from {files.root}, or damaged"
    old, new = training_identity(run.config), training_identity(config)
    for name in ("scaled_output", "frozen", "pretrained"):
        if old.get(name) != new.get(name):
            return f"trained with {option(name, name in old)}"
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        shown = ADDED_LATER | NEWER_DEFAULTS | old
        stored = [
            f"other {name}" if name in config["inputs"] else f"{name} = {shown.get(name)}"
            for name in changed
        ]
        return f"trained with {listed(stored)}"
    return f"with {len(run.members)} members" if config["members"] < len(run.members) else None


def conflict_error(
    files: Files, run: RunRecord, difference: str, inherited: Collection[str]
) -> UserError:
    """Return the error for a run with other settings. Overwriting would reset `inherited` ones."""
    reset = listed(f"{name} = {run.config[name]}" for name in _MAIN_SETTINGS if name in inherited)
    caution = f" That keeps none of its settings, such as {reset}." if reset else ""
    return UserError(f"{already_exists(files, run, difference)}{caution}")


def _equivalent_plans(plan: TrainingPlan, given: Mapping[str, Any]) -> Iterator[TrainingPlan]:
    """Yield `plan`, and then the other plans under which the same request may have started.

    bayes-oe may have started unscaled, the parent may have had fewer members, and the network may
    be stored under another of its hashes.
    """
    forms = [plan]
    if plan.settings.scaled_output and "scaled_output" not in given:
        forms.append(plan.unscaled(given))
    parent_hashes = (
        member_hashes(plan.warm_start.parent) if plan.warm_start else [plan.inputs["init"]]
    )
    arch_hashes = [plan.inputs["arch"]]
    if isinstance(plan.architecture, FileArchitecture):
        arch_hashes.append(plan.architecture.code.modules_digest)
    if plan.pretrained and plan.pretrained.state_dict_digest:
        arch_hashes.append(plan.pretrained.state_dict_digest)
    for form, parent, arch_hash in product(forms, parent_hashes, arch_hashes):
        yield replace(form, inputs={**form.inputs, "init": parent, "arch": arch_hash})
