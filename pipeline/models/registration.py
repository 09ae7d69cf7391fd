"""Making a run of checkpoints that the user already has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from pipeline.data.classes import numbered
from pipeline.data.preprocess import Preprocess
from pipeline.models.architectures import RESCALING, Architecture, find_architecture
from pipeline.models.checkpoints import (
    Weights,
    count_outputs,
    load_strictly,
    read_checkpoint,
    save_weights,
    weights_of,
)
from pipeline.models.members import count_parameters, keep_code, member_digest
from pipeline.models.network import Network, NetworkSpec, examine, probe_images, takes_grey
from pipeline.progress import Progress
from pipeline.runs import already_exists, check_name, owning, publishing
from pipeline.settings import validated
from pipeline.versions import versions
from store.db.files import Files
from store.db.reader import find_run
from store.errors import UserError, listed
from store.records import Member, RunRecord


@dataclass(frozen=True)
class Model:
    """One member, as the user gave it."""

    text: str
    """ARCH or ARCH=CHECKPOINT."""
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    head: str | None = None
    keep: tuple[int, ...] | None = None

    def parts(self) -> tuple[str, Path | None]:
        """Paths may hold `=`, but the name of a function or a network never does."""
        found = re.fullmatch(r"(.*?\.py:\w+)(?:=(.*))?", self.text, re.DOTALL)
        arch, checkpoint = found.groups() if found else (*self.text.split("=", 1), None)[:2]
        return str(arch), None if checkpoint is None else Path(checkpoint).expanduser()


def parse_outputs(text: str) -> tuple[int, ...]:
    """Output numbers from ranges such as 0-199,250, in the order given."""
    kept: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UserError(f"--outputs takes numbers and ranges, as in 0-199,250; not {part!r}.")
        kept += range(int(found[1]), int(found[2] or found[1]) + 1)
    if len(set(kept)) != len(kept) or len(kept) < 2:
        raise UserError(f"--outputs {text} must name at least two outputs, each once.")
    return tuple(kept)


@dataclass(frozen=True)
class _Loaded:
    architecture: Architecture
    spec: NetworkSpec
    weights: Weights
    classes: int
    member: Member


def register_run(
    name: str,
    models: Sequence[Model],
    class_names: Sequence[str] | None,
    files: Files,
    progress: Progress,
    overwrite: bool = False,
) -> RunRecord:
    """Check every model, copy its weights beside the store, and publish the run."""
    check_name("run", name)
    find_run(files.database, name)
    loaded = [_load(number, model, progress) for number, model in enumerate(models, start=1)]
    classes = _class_names(models, loaded, class_names)
    digests = [each.member.digest for each in loaded]
    for number, digest in enumerate(digests, start=1):
        if (first := digests.index(digest) + 1) < number:
            progress.warn(f"Members {first} and {number} are identical, and add no diversity.")
    with owning(files, name, progress):
        existing = find_run(files.database, name)
        grows = existing is not None and not overwrite
        if existing is not None and grows:
            had = [member.digest for member in existing.members]
            renamed = class_names is not None and list(existing.class_names) != classes
            if existing.method != "registered" or had != digests[: len(had)] or renamed:
                raise already_exists(existing, "with other members, preprocessing or classes")
            if len(had) == len(digests):
                return existing
        members = [_kept(each, files, name) for each in loaded]
        config: dict[str, Any] = {
            "models": [model.text for model in models],
            "versions": versions(),
        }
        kept = existing.config if existing is not None and grows else {}
        config["named_classes"] = class_names is not None or bool(kept.get("named_classes"))
        run = RunRecord(name, "registered", classes, members, config)
        if existing is not None and grows:
            members[: len(existing.members)] = existing.members
            run = replace(existing, members=members, config=config)
        with publishing(files, name) as writer:
            if existing is not None and overwrite:
                writer.remove_run(name)
            writer.put_run(run)
    return run


def _load(number: int, model: Model, progress: Progress) -> _Loaded:
    arch, checkpoint = model.parts()
    weights = None if checkpoint is None else read_checkpoint(checkpoint)
    architecture, outputs = find_architecture(arch), None
    if weights is None:
        body = architecture.pretrained()
    else:
        outputs = count_outputs(architecture, weights)
        body = architecture.build(outputs)
        load_strictly(body, weights, f"{checkpoint}, as {arch},")
    usual, given = architecture.preprocess(pretrained=weights is None), dict(model.preprocess)
    if given.get("size", usual["size"]) != usual["size"]:
        given.setdefault("resize", given["size"])
    preprocess = validated(Preprocess, usual | given | {"grey": takes_grey(body)})
    spec = NetworkSpec(
        arch=architecture.name,
        outputs=outputs,
        preprocess=preprocess,
        keep=model.keep,
        head=model.head,
    )
    spec, classes = examine(body, spec, model.text)
    assumed = [f"--{n} {_shown(usual[n])}" for n in ("size", "mean", "std") if n not in given]
    if assumed and weights is not None and not arch.startswith("timm:"):
        progress.warn(f"Member {number} assumes {' '.join(assumed)}. Give its own if they differ.")
    if arch in RESCALING and "mean" not in given:
        progress.warn(
            f"torchvision's pretrained {arch} rescales its input. If member {number} is, or was "
            "tuned from, those weights, give --mean 0.5 --std 0.5."
        )
    with torch.no_grad():
        once, twice = (Network(body, spec)(probe_images(preprocess))[0] for _ in range(2))
    if not torch.allclose(once, twice, 1e-4, 1e-5):
        progress.warn(f"Member {number} is random even in eval mode, so its scores are too.")
    weights = weights_of(body)
    digest = member_digest(architecture, spec, weights)
    member = Member(number, spec.arch, digest, parameters=count_parameters(body))
    return _Loaded(architecture, spec, weights, classes, member)


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _class_names(
    models: Sequence[Model], loaded: list[_Loaded], names: Sequence[str] | None
) -> list[str]:
    counts = [each.classes for each in loaded]
    if len(set(counts)) > 1:
        found = listed((f"{m.text} has {n}" for m, n in zip(models, counts, strict=True)), 10)
        raise UserError(f"The members differ in their number of classes: {found}. Use --outputs.")
    if names is not None and len(names) != counts[0]:
        raise UserError(f"--classes has {len(names)} names, and the members {counts[0]} classes.")
    return list(names or numbered(counts[0]))


def _kept(loaded: _Loaded, files: Files, run: str) -> Member:
    folder = files.run_folder(run)
    path = folder / "weights" / f"{loaded.member.digest}.safetensors"
    if not path.exists():
        save_weights(loaded.weights, path)
    spec = keep_code(loaded.architecture, loaded.spec, folder)
    return replace(
        loaded.member, weights=files.relative(path), network=spec.model_dump(mode="json")
    )
