"""Support for bundles of formats 1 and 2, which keep giving the same verdicts.

Only the loader uses this module. The rest of the package sees the current `Manifest`. Imports are
inside the functions, so that a bundle of today's format loads without them.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.runtime.manifest import ONNX, FieldError
from store.errors import UserError, comma_list

if TYPE_CHECKING:
    import torch

    from pipeline.scores.declaration import Step

Json = Mapping[str, Any]

_SIGNS_OF_A_VOID_GUARANTEE = (
    "did not fit the run's mean and std",
    "training image",
    "the guarantee does not hold",
    "the same for all images",
    "more than the guarantee explains",
)
"""Phrases of old warnings about faults that `calibrate` and `export` now treat as errors."""

_NEW_SETTINGS = ("small_sample_correction", "vim_cutoff")
_WITHOUT_CORRECTION = {
    "class_gaussians": {"shrink": False},
    "overall_gaussian": {"shrink": False},
    "residual_space": {"in_sample": True},
}


def _void(cause: str) -> str:
    return (
        f"The false-alarm guarantee of this bundle is void. {cause} For a guarantee, calibrate "
        "and export it again."
    )


def upgraded_manifest(found: Json, path: Path) -> dict[str, Any]:
    """Convert an old `bundle.json` to the current fields. It keeps its `format` number."""
    upgraded = dict(found)
    if isinstance(inputs := found.get("inputs"), list):  # which these formats let users edit
        upgraded["inputs"] = [_validated_input(*each, path) for each in enumerate(inputs)]
    if isinstance(warnings := found.get("warnings"), list):
        upgraded["warnings"] = [
            _void(text) if any(sign in text for sign in _SIGNS_OF_A_VOID_GUARANTEE) else text
            for text in map(str, warnings)
            if not text.startswith("This bundle may need torch")
        ]
    return upgraded


def _validated_input(place: int, settings: Any, path: Path) -> dict[str, Any]:
    from pydantic import ValidationError

    from pipeline.data.preprocess import Preprocess

    try:
        return Preprocess.model_validate(settings).model_dump(mode="json")
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, ("inputs", place, *first["loc"])))
        raise FieldError(name, first["msg"].removeprefix("Value error, ")).in_file(path) from error


def probabilities_name(folder: Path) -> str:
    """Find the tensor in an old ONNX file whose argmax is the prediction."""
    try:
        import onnx

        nodes = onnx.load(folder / ONNX, load_external_data=False).graph.node
        return str(next(node.input[0] for node in nodes if "prediction" in node.output))
    except Exception as error:  # no `onnx` package, or a damaged file
        raise UserError(f"Cannot read {folder / ONNX}: {error}") from error


def upgraded_score(saved: Json) -> dict[str, Any]:
    """Convert the settings of the score in an old `rebuild.json`, and its fitted state's keys."""
    from pipeline.scores.settings import ScoreSettings
    from pipeline.scoring.member_scores import state_key
    from store.db.migrations.run_config_3 import with_score_settings

    values = with_score_settings(saved["settings"])
    settings = ScoreSettings.model_validate(values)
    steps = [step for score in settings.built_in.values() for step in score.steps]
    keys = {_state_key_of_format_2(step, values): state_key(step, settings) for step in steps}
    members = [
        each | {"state": {keys.get(name, name): state for name, state in each["state"].items()}}
        for each in saved["members"]
    ]
    return {**saved, "settings": values, "members": members}


def _state_key_of_format_2(step: "Step", values: Json) -> str:
    from store.db.files import key

    parts = []
    for each in step.steps:
        constants = dict(each.constants)
        if not values["small_sample_correction"]:
            constants |= _WITHOUT_CORRECTION.get(each.name, {})
        own = {s.name: values[s.name] for s in each.settings if s.name not in _NEW_SETTINGS}
        parts.append((each.name, each.version, constants, own))
    return key(parts)


def exported_in_format_1(program: "torch.fx.GraphModule") -> Json:
    """Recover from the program's graph what format 2 records under `exported`."""
    # The prediction is the first output: the argmax over the classes.
    prediction = program.graph.output_node().all_input_nodes[0]
    inputs = program.graph.find_nodes(op="placeholder")
    return {
        "threshold": float(program.get_buffer("threshold")),
        "classes": prediction.all_input_nodes[0].meta["val"].shape[-1],
        "shapes": [each.meta["val"].shape[1:] for each in inputs],
    }


def edit_warnings(found: Json, shapes: Sequence[Sequence[int]], exported: Json) -> list[str]:
    """Return warnings for edited thresholds or preprocessing, which these formats allow.

    Any other edit raises. `found` is the `bundle.json`, and `shapes` are those of its inputs.
    """
    if cause := next(_impossible_edits(found, shapes, exported), None):
        raise UserError(
            f"This bundle's bundle.json was edited in a way that cannot take effect: {cause}. "
            "Undo the edit, or calibrate and export again."
        )
    warnings = []
    if any(found.get(name) != exported.get(name) for name in ("threshold", "class_thresholds")):
        warnings.append(
            "The threshold in bundle.json was edited, and is used as it stands. A lower one voids "
            "the guarantee. The .pt2 and ONNX files, run on their own, keep the exported one."
        )
    if any(found.get(n) != exported[n] for n in ("inputs", "pixel_range") if n in exported):
        warnings.append(_void("The preprocessing in bundle.json was edited."))
    return warnings


def _impossible_edits(
    found: Json, shapes: Sequence[Sequence[int]], exported: Json
) -> Iterator[str]:
    from store.stats.guarantee import FalseAlarmBound

    count, guarantee = len(found["classes"]), found["guarantee"]
    per_class, thresholds = guarantee.get("per_class"), found.get("class_thresholds")
    if count != exported["classes"]:
        yield f"'classes' has {count} names, and the networks predict {exported['classes']} classes"
    if any(len(each) != count for each in (per_class, thresholds) if each is not None):
        yield f"the thresholds per class are not {count}"
    if list(shapes) != (taken := list(map(tuple, exported["shapes"]))):
        yield (
            f"'inputs' gives images of {comma_list(shapes)}, "
            f"and the program takes {comma_list(taken)}"
        )
    now = {"precision": "float32", **found, "members": [m["member"] for m in found["members"]]}
    for name in ("score", "precision", "members"):
        if exported.get(name, now[name]) != now[name]:
            yield f"{name!r} differs from that of the program, {exported[name]!r}"
    is_edited = found["threshold"] != exported["threshold"]
    if is_edited and thresholds and thresholds == exported.get("class_thresholds"):
        yield "'threshold' changed, but 'class_thresholds' decides"
    calibrated = exported.get("calibrated", guarantee["threshold"])
    if guarantee["threshold"] not in (calibrated, found["threshold"]):
        yield "'guarantee.threshold' only records the calibration, and 'threshold' decides"
    alarm_bound = FalseAlarmBound(guarantee["false_alarm"], guarantee["confidence"])
    for each in (guarantee, *(per_class or ())):
        if each["rank"] not in (None, alarm_bound.rank(each["samples"])):
            yield f"'guarantee' says {alarm_bound}, which is not what rank {each['rank']} gives"
