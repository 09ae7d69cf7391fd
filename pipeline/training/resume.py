"""What a trained run's config records, and whether a new training is that run's own."""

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
from pipeline.progress import Progress
from pipeline.runs import already_exists, member_hashes
from pipeline.training.checkpoints import has_unfinished_chain, has_weights
from pipeline.training.loop import mixed_precision
from pipeline.training.plan import TrainingPlan, TrainOptions, plan_training
from pipeline.training.settings import NEWER_DEFAULTS
from pipeline.versions import versions
from store.db.files import Files, key
from store.db.reader import find_run
from store.errors import UserError, listed
from store.identity import ADDED_LATER, training_identity, training_settings
from store.records import RunRecord
from store.wording import option

_MAIN = ("method", "arch", "members", "epochs", "data")


def stored_settings(run: RunRecord | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Training a run again starts from its own settings, so that `members` alone grows it."""
    if not run or "inputs" not in run.config or given.get("method", run.method) != run.method:
        return {}
    settings = training_settings(run.config)
    if run.method == "bayes-oe":
        settings.setdefault("scaled_output", ADDED_LATER["scaled_output"])
    # It is no part of the training, which therefore goes on without it where it is gone.
    if text := settings.pop("validation", None):
        with suppress(UserError):
            if stored_ref(text):
                settings["validation"] = text
    if given.get("frozen") and not settings.get("frozen"):
        # Else it would contradict the request, which is to be refused for the run that exists.
        settings.pop("pretrained", None)
    elif given.get("pretrained") and "frozen" not in given:
        settings.pop("frozen", None)
    return settings


def training_folder(files: Files, run: str, recipe: TrainingPlan) -> Path:
    """Where a training's chains lie. Its name is the hash of all that decides their weights."""
    return files.run_folder(run) / "training" / key(recipe.identity)


def as_begun(
    recipe: TrainingPlan,
    given: Mapping[str, Any],
    files: Files,
    run: str,
    stored: RunRecord | None,
    replaced: bool,
) -> TrainingPlan:
    """The recipe that the same request stood for when the run was begun.

    A stored run that is being `replaced` has no say, unless it is today's recipe anyway.
    """
    return _begun(recipe, given, files, run, stored, replaced) or recipe


def was_begun_as(wanted: TrainOptions, run: str, files: Files) -> bool:
    """Whether the store holds this very training under that name, finished or not."""
    if not files.run_folder(run).exists():
        return False
    recipe, stored = plan_training(wanted, files, Progress()), find_run(files.database, run)
    return _begun(recipe, wanted.settings, files, run, stored, replaced=False) is not None


def _begun(
    recipe: TrainingPlan,
    given: Mapping[str, Any],
    files: Files,
    run: str,
    stored: RunRecord | None,
    replaced: bool,
) -> TrainingPlan | None:
    readings = list(_readings(recipe, given))
    for each in readings[:1] if replaced else readings:
        if stored and training_identity(stored.config) == each.identity:
            return each
    for each in readings:
        folder = training_folder(files, run, each)
        # Beside a stored run, finished weights may be the remains of one that it replaced.
        if has_unfinished_chain(folder) or (stored is None and has_weights(folder)):
            return each
    return None


def _readings(recipe: TrainingPlan, given: Mapping[str, Any]) -> Iterator[TrainingPlan]:
    """Today's recipe, and then what the same request may have stood for earlier.

    bayes-oe was unscaled, the parent had fewer members, or the network was hashed otherwise.
    """
    forms = [recipe]
    if recipe.settings.scaled_output and "scaled_output" not in given:
        forms.append(recipe.unscaled(given))
    parents = member_hashes(recipe.start.parent) if recipe.start else [recipe.inputs["init"]]
    codes = [recipe.inputs["arch"]]
    if isinstance(recipe.architecture, FileArchitecture):
        codes.append(recipe.architecture.code.modules_digest)
    if recipe.transfer and recipe.transfer.state_dict_digest:
        codes.append(recipe.transfer.state_dict_digest)
    for form, parent, code in product(forms, parents, codes):
        yield replace(form, inputs={**form.inputs, "init": parent, "arch": code})


def config_of(recipe: TrainingPlan, device: torch.device) -> dict[str, Any]:
    """The settings in effect, and the facts of the data and the machine."""
    sources = recipe.data.sources
    parent = recipe.start.parent if recipe.start and not recipe.settings.frozen else None
    inherits_names = parent and parent.config.get("named_classes")
    return recipe.settings.in_effect() | {
        "inputs": dict(recipe.inputs),
        "fingerprints": {name: source.fingerprint for name, source in sources.items()},
        "versions": versions(),
        "device": device.type,
        "bfloat16": mixed_precision(recipe.settings, device),
        "samples": len(recipe.data.labelled),
        "named_classes": recipe.data.labelled.classes is not None or bool(inherits_names),
        "skipped": [origin for source in sources.values() for origin, _ in source.skipped],
    }


def difference_from(run: RunRecord, config: Mapping[str, Any], files: Files) -> str | None:
    """Why an existing run is not this very training, perhaps with fewer members."""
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


def refusal(files: Files, run: RunRecord, difference: str, inherited: Collection[str]) -> UserError:
    """The error for other settings. Its remedy, overwriting, drops the `inherited` ones too."""
    reset = listed(f"{name} = {run.config[name]}" for name in _MAIN if name in inherited)
    caution = f" That keeps none of its settings, such as {reset}." if reset else ""
    return UserError(f"{already_exists(files, run, difference)}{caution}")
