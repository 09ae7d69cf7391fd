"""Edits of `bundle.json`: each takes effect, or is refused with the cause.

Thresholds, class names and preprocessing are applied outside the program, so they can change.
The score, the members and the shapes are the program itself.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import torch

from pipeline.bundles.manifest import (
    CARD,
    MANIFEST,
    ONNX,
    PROGRAM,
    Manifest,
    Precision,
    Record,
    raw_manifest,
)
from pipeline.data.preprocess import Preprocess
from store.errors import UserError, listed
from store.stats.promise import Promise

Shape = tuple[int, int, int]


class AsExported(Record):
    """What the manifest said when the program was written. None is what format 1 does not tell."""

    threshold: float
    class_thresholds: list[float] | None = None
    classes: int
    shapes: list[Shape]
    inputs: list[Preprocess] | None = None
    pixel_range: str | None = None
    score: str | None = None
    members: list[int] | None = None
    calibrated: float | None = None
    precision: Precision = "float32"

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(
            threshold=manifest.threshold,
            class_thresholds=manifest.class_thresholds,
            classes=len(manifest.classes),
            shapes=[input_shape(each) for each in manifest.inputs],
            inputs=manifest.inputs,
            pixel_range=manifest.pixel_range,
            score=manifest.score,
            members=[each.member for each in manifest.members],
            calibrated=manifest.guarantee.threshold,
            precision=manifest.precision,
        )

    @classmethod
    def of_format_1(cls, folder: Path, program: torch.fx.GraphModule) -> Self:
        """From the program's graph, and from the card where that is as it was written."""
        graph = program.graph
        # The prediction is the first output: the argmax over the classes.
        prediction = graph.output_node().all_input_nodes[0]
        exported = cls(
            threshold=float(program.get_buffer("threshold")),
            classes=prediction.all_input_nodes[0].meta["val"].shape[-1],
            shapes=[each.meta["val"].shape[1:] for each in graph.find_nodes(op="placeholder")],
        )
        path = folder / CARD
        card = path.read_text("utf-8", "replace") if path.is_file() else ""
        said = re.search(r"its score, (.+), is at or above \S+\. Members: (.+)", card)
        if not said:
            return exported
        raised = re.search(r"the calibrated threshold, ([-+.e0-9]+), so", card)
        return exported.model_copy(
            update={
                "score": re.sub(r"\\(.)", r"\1", said[1]),
                "members": [int(each) for each in re.findall(r"(?:^|\), )(\d+) \(", said[2])],
                "calibrated": float(raised[1]) if raised else exported.threshold,
            }
        )


def input_shape(preprocess: Preprocess) -> Shape:
    """The channels, height and width of one image, as the program takes it."""
    return 1 if preprocess.grey else 3, *preprocess.shape


def check_edits(folder: Path, manifest: Manifest, exported: AsExported) -> list[str]:
    """Refuse an edit that cannot take effect, and return a warning for each that does."""
    path = folder / MANIFEST
    if cause := next(_impossible(manifest, exported), None):
        raise UserError(
            f"{path} was edited in a way that cannot take effect: {cause}. Undo the edit, or "
            "calibrate and export again."
        )
    warnings = []
    if (manifest.threshold, manifest.class_thresholds) != (
        exported.threshold,
        exported.class_thresholds,
    ):
        warnings.append(
            f"The threshold in {path} was edited, and is used as it stands. The guarantee does not "
            f"cover a lower one, and {PROGRAM} and {ONNX} on their own keep the exported one."
        )
    if (
        exported.inputs not in (None, manifest.inputs)
        or exported.pixel_range != manifest.pixel_range
    ):
        warnings.append(
            f"The preprocessing in {path} was edited, and is used as it stands. It changes the "
            "scores, so the guarantee may no longer hold."
        )
    if unread := sorted(set(raw_manifest(folder) or ()) - set(Manifest.model_fields)):
        warnings.append(f"{path} has fields that this release does not read: {listed(unread)}.")
    return warnings


def _impossible(manifest: Manifest, exported: AsExported) -> Iterator[str]:
    count, given = len(manifest.classes), manifest.guarantee
    if count != exported.classes:
        yield f"'classes' has {count} names, and the networks predict {exported.classes} classes"
    for name, values in {
        "class_thresholds": manifest.class_thresholds,
        "guarantee.per_class": given.per_class,
    }.items():
        if values is not None and len(values) != count:
            yield f"{name!r} has {len(values)} entries for {count} classes"
    if (shapes := [input_shape(each) for each in manifest.inputs]) != exported.shapes:
        yield (
            f"'inputs' gives images of (channels, height, width) {listed(shapes)}, and the "
            f"program takes {listed(exported.shapes)}"
        )
    if exported.score not in (None, manifest.score):
        yield f"'score' is {manifest.score!r}, and the program computes {exported.score!r}"
    if exported.precision != manifest.precision:
        yield f"'precision' is {manifest.precision}, and the program runs in {exported.precision}"
    if exported.members not in (None, [each.member for each in manifest.members]):
        yield f"'members' differs from those in the program, {listed(exported.members or ())}"
    if (
        manifest.class_thresholds
        and manifest.class_thresholds == exported.class_thresholds
        and manifest.threshold != exported.threshold
    ):
        yield "'threshold' changed, but 'class_thresholds' decides. Edit that, or set it to null"
    if exported.calibrated is not None and given.threshold not in (
        exported.calibrated,
        manifest.threshold,
    ):
        yield "'guarantee.threshold' only records the calibration, and 'threshold' decides"
    promise = Promise(given.false_alarm, given.confidence)
    grounds = [(given.rank, given.samples), *((c.rank, c.samples) for c in given.per_class or ())]
    for rank, samples in set(grounds):
        if rank is not None and promise.rank(samples) != rank:
            yield f"'guarantee' says {promise}, which is not what rank {rank} of {samples} gives"
