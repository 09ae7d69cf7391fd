"""The README in a bundle: its guarantee, measured rates, limits and usage."""

from pipeline.bundles.standalone import REQUIREMENTS, SCRIPT
from pipeline.reports.tables import markdown_text
from pipeline.runtime.manifest import (
    ONNX,
    ONNX_WEIGHTS,
    PREPROCESS_ONNX,
    PROGRAM,
    ExportCheck,
    Manifest,
    numbered,
)
from store.heatmaps import READING
from store.stats.guarantee import FalseAlarmBound, per_class_guarantee_text
from store.wording import Flags

_ONNX_WEIGHTS = f"`{ONNX}` reads its weights from `{ONNX_WEIGHTS}`: keep the two together."

_BY_ITSELF = f"""This folder runs by itself, on Python 3.11 or later and without torch:

```sh
pip install -r {REQUIREMENTS}
python {SCRIPT} IMAGES
python {SCRIPT} --serve  # then POST an image to http://127.0.0.1:8000/detect
```"""

_OTHER_LANGUAGES = f"""## Other languages

Chain two files in any binding of onnxruntime. `{PREPROCESS_ONNX}` takes `image`: one upright sRGB \
image of any size, as uint8 of shape (height, width, 3). Pass its outputs to `{ONNX}` under the \
same names, which returns `prediction`, `score` and `ood`."""

_TRUST = (
    "`torch.export.load` can run code from a file: call it yourself only if you trust where this "
    "one came from."
)

_OTHER_CPUS = f"""## Other CPUs

int8 kernels differ between CPUs. `{SCRIPT}` and `Detector` compare their results with kept ones \
whenever they load this bundle, and refuse a CPU that differs by more than rounding. If you run \
`{ONNX}` yourself, first run `{SCRIPT}` once on that kind of CPU."""


def card(manifest: Manifest) -> str:
    """Return the README as Markdown."""
    members = ", ".join(f"{each.member} ({markdown_text(each.arch)})" for each in manifest.members)
    limit = repr(manifest.threshold)
    if manifest.class_thresholds:
        limit = "the threshold of its predicted class"
    predicts, indexes = "has no", "is always −1"
    if manifest.classes:
        predicts = f"predicts one of {len(manifest.classes)}"
        indexes = "indexes `classes` in `bundle.json`"
    has_program = PROGRAM in manifest.files
    blocks = [
        f"# OOD detector: {markdown_text(manifest.run)}",
        f"It {predicts} classes, and flags an image as out of "
        f"distribution (OOD) when its score, {markdown_text(manifest.score)}, is at or above "
        f"{limit}. Members: {members}. They run in {manifest.precision}.",
        "## Guarantee",
        *_guarantee(manifest),
        "## Measured rates",
        _rates(manifest),
        *_limits(manifest),
        "## Use",
        *([_BY_ITSELF] if SCRIPT in manifest.files else []),
        "With ood-pipeline installed:",
        f"```sh\n{Flags().command('detect', ['THIS_FOLDER', 'IMAGES'], {})}\n```",
        '```python\nfrom pipeline import Detector\n\nDetector("THIS_FOLDER").detect("IMAGES")\n```',
        f"Or with {'torch' if has_program else 'onnxruntime'} alone:",
        _usage(manifest) if has_program else _onnx_usage(manifest),
        *([_ONNX_WEIGHTS] if ONNX_WEIGHTS in manifest.files else []),
        "Each input is a float32 batch, of any size, of upright RGB pictures prepared like this:",
        "\n".join(f"- {each.describe()}" for each in manifest.inputs),
        f"`prediction` {indexes}." + (f" {_TRUST}" if has_program else ""),
        *([_OTHER_LANGUAGES] if PREPROCESS_ONNX in manifest.files else []),
        *_heatmaps(manifest),
        *(["## Other versions of torch", _rebuilding(manifest)] if has_program else [_OTHER_CPUS]),
        "## Checks",
        "\n".join(f"- {_check(each)}" for each in manifest.checks),
        f"Exported on {manifest.created_at:%Y-%m-%d} with torch {manifest.versions['torch']}.",
    ]
    return "\n\n".join(blocks) + "\n"


def _guarantee(manifest: Manifest) -> list[str]:
    given = manifest.guarantee
    split = "" if given.split_seed is None else f", split off with seed {given.split_seed}"
    alarm_bound = FalseAlarmBound(given.false_alarm, given.confidence)
    grounds = (
        f"lies just above rank {given.rank:,} of the scores of {given.samples:,} independent "
        f"in-distribution (ID) images (the dataset {markdown_text(given.dataset)}{split})."
    )
    blocks = [f"It gives {alarm_bound}. The threshold {grounds}"]
    if given.per_class:
        classes = list(zip(manifest.classes, manifest.thresholds, given.per_class, strict=True))
        sharing = [name for name, _, each in classes if each.rank is None]
        rows = [
            f"| {markdown_text(name)} | {limit!r} | {each.rank or 'overall'} | {each.samples:,} |"
            for name, limit, each in classes
        ]
        blocks = [
            markdown_text(
                per_class_guarantee_text(alarm_bound, len(classes) - len(sharing), sharing)
            ),
            "\n".join(
                ["| Predicted class | Threshold | Rank | Images |\n|---|--:|--:|--:|", *rows]
            ),
            f"The overall threshold, {manifest.threshold!r}, {grounds}",
        ]
    blocks += [
        "This assumes that those images and later ID images are independent draws from one "
        "distribution, and that those images played no part in training, fitting or choosing the "
        "score. Another camera, site or season can break it. Nothing is promised of how much OOD "
        "is caught.",
    ]
    if manifest.threshold != given.threshold:
        blocks.append(
            f"Several of those scores tie just below the calibrated threshold, {given.threshold!r}"
            ", so it was raised to keep rounding from flagging them all."
        )
    return blocks


def _limits(manifest: Manifest) -> list[str]:
    items = "\n".join(f"- {markdown_text(each)}" for each in manifest.warnings)
    return ["## Limits", items] if items else []


def _heatmaps(manifest: Manifest) -> list[str]:
    if not manifest.heatmaps:
        return []
    names = numbered("images", len(manifest.inputs))
    inputs = {each.member: names[each.input] for each in manifest.members}
    rows = [
        f"| `{name}` | `{inputs[each.member]}` | {each.low!r} | {each.high!r} "
        f"| {each.shift[0]:g}, {each.shift[1]:g} |"
        for name, each in zip(manifest.patch_outputs, manifest.heatmaps, strict=True)
    ]
    return [
        "## Heat maps",
        f"`--heatmaps FOLDER` draws where each image is anomalous. {READING}",
        "To draw them yourself, read each output below, which follows `ood`. It is float32 of "
        "shape (N, rows, columns): each patch's distance to the nearest normal patch, on a grid "
        "that covers exactly that input, after its resize and crop. Heat is (distance − low) / "
        "(high − low). Enlarge it bilinearly, undo any shift, which is in shares of the input's "
        "height and width, and average the outputs.",
        "\n".join(
            ["| Output | Input | Low | High | Shift down, right |\n|---|---|--:|--:|--:|", *rows]
        ),
    ]


def _rebuilding(manifest: Manifest) -> str:
    if not manifest.rebuildable:
        return f"This bundle cannot be rebuilt, so it needs a torch that loads `{PROGRAM}`."
    text = (
        f"Where torch cannot load `{PROGRAM}`, `Detector` rebuilds it from the architecture, the "
        "weights and the fitted state, checks it against stored results, and says so."
    )
    if manifest.code:
        text += (
            " **This bundle holds its author's own code or pickled modules, which a rebuild "
            f"runs:** {', '.join(map(markdown_text, manifest.code))}. It does so only with "
            f"`{Flags().option('trust_code', True)}` (`trust_code=True`)."
        )
    return text


def _rates(manifest: Manifest) -> str:
    if not manifest.rates:
        return "None: the run had no dataset to test the threshold on."
    rows = [
        f"| {markdown_text(each.dataset)} | {each.role} | {each.samples:,} "
        f"| {each.flagged / each.samples:.2%} | {each.low:.2%} to {each.high:.2%} |"
        for each in manifest.rates
    ]
    header = "| Dataset | Role | Images | Flagged | 95% interval |\n|---|---|--:|--:|--:|"
    return "\n".join([header, *rows])


def _usage(manifest: Manifest) -> str:
    shapes = [f"torch.zeros{(1, *shape)}" for shape in manifest.shapes]
    outputs = "prediction", "score", "ood", *manifest.patch_outputs
    return (
        f'```python\nimport torch\n\ndetector = torch.export.load("{PROGRAM}").module()\n'
        f"{', '.join(outputs)} = detector({', '.join(shapes)})\n```"
    )


def _onnx_usage(manifest: Manifest) -> str:
    inputs = zip(numbered("images", len(manifest.inputs)), manifest.shapes, strict=True)
    feed = ", ".join(f'"{name}": np.zeros({(1, *shape)}, np.float32)' for name, shape in inputs)
    outputs = "prediction", "score", "ood", *manifest.patch_outputs
    return (
        "```python\nimport numpy as np\nimport onnxruntime\n\n"
        f'detector = onnxruntime.InferenceSession("{ONNX}")\n'
        f"{', '.join(outputs)} = detector.run(None, {{{feed}}})\n```"
    )


def _check(check: ExportCheck) -> str:
    if check.file == PREPROCESS_ONNX:
        what = f"the stored scores of {check.samples} images"
        if check.against != "images":
            what = (
                f"the scores that Pillow's preprocessing gives to {check.samples} synthetic images"
            )
        return (
            f"`{PREPROCESS_ONNX}` and then `{ONNX}` reproduced {what} to within a relative "
            f"{check.relative_difference:.1e}."
        )
    runtime = " in onnxruntime" if check.file == ONNX else ""
    if check.against == "images":
        return (
            f"`{check.file}`{runtime} reproduced the stored scores of {check.samples} images to "
            f"within a relative {check.relative_difference:.1e}."
        )
    return (
        f"The images were in memory, gone or changed, so preprocessing was not checked. The score "
        f"was reproduced from the stored outputs of {check.samples} images, and `{check.file}`"
        f"{runtime} matched the run's networks on synthetic images to within "
        f"a relative {check.relative_difference:.1e}."
    )
