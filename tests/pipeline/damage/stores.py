"""Small stores that between them hold every kind of file, and the commands to try on each.

A line is a command, a Python call that starts with `project`, `page VIEW`, or
`killed at FUNCTION: LINE`. A command of several lines is a tuple.
"""

import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tests import samples
from tests.app.headless import VIEWS
from tests.formats.write import CODE, DIGITS
from tests.synthetic import make_logits

NETS = samples.NETS.replace("12", "WIDTH").replace(
    "\n\nclass",
    "from pathlib import Path\n\nWIDTH = int(Path(__file__).with_name('width.txt').read_text())\n"
    "\n\nclass",
)
OWN = """
from pathlib import Path

def spread(logits):
    return -logits.std(-1) * float(Path({!r}).read_text())
"""
EXPERIMENT = """
seeds = [0]
[train]
data = "train.npz"
arch = "code/nets.py:Tiny"
size = 8
epochs = 1
[arms.one]
members = 1
[datasets]
id = "id.npz"
[datasets.ood]
far = "far.npy"
"""


def write_inputs():
    """Write all that the stores are made of into the working folder, and return what is live."""
    Path("code").mkdir()
    Path("code/nets.py").write_text(NETS)
    Path("code/width.txt").write_text("6")
    Path("first").mkdir()
    Path("first/nets.py").write_text(CODE)
    Path("factor.txt").write_text("2")
    Path("code/own.py").write_text(OWN.format(str(Path("factor.txt").resolve())))
    Path("study.toml").write_text(EXPERIMENT)
    Path("scores.csv").write_text("is_ood,energy\n0,-3.5\n0,-2.5\n1,-2.75\n1,-0.5\n")
    for seed, name in enumerate(("train", "id", "held")):
        samples.write_npz(f"{name}.npz", 30, seed, size=8)
    # Two training images, which only the training digests can tell.
    leaky = [samples.make_images(30, seed, size=8)[0][:count] for seed, count in ((0, 2), (5, 28))]
    np.save("leaky.npy", np.concatenate(leaky))
    for seed, name in enumerate(("far", "new")):
        samples.write_noise(f"{name}.npy", 10, seed, size=8)
    for seed, name in enumerate(("id", "far", "new")):
        np.save(f"{name}-logits.npy", make_logits(2, 10, 3, 5 - 4 * bool(seed), seed)[0])
    np.save("held-logits.npy", make_logits(2, 30, 3, 5, 9)[0])
    photos = samples.write_folder(Path("photos"), samples.make_images(2)[0], ["a.png", "b.png"])
    (photos / "broken.png").touch()
    torch.manual_seed(0)
    backbone = torch.nn.Flatten(), torch.nn.Linear(192, 6), torch.nn.ReLU()
    live = {"nets": [torch.nn.Sequential(*backbone, torch.nn.Linear(6, 3)) for _ in range(3)]}
    live |= {name: samples.make_images(30, 7 + n, size=8) for n, name in enumerate(("held", "fit"))}
    return live | {"gap": eval("lambda logits: -logits.std(-1)", {})}


def _write_hub_model():
    from tests.hub import tiny_hub_model

    tiny_hub_model(Path("hub"), ["a", "b", "c"])


def _write_checkpoint():
    torch.manual_seed(0)
    torch.save(runpy.run_path("code/nets.py")["Tiny"]().state_dict(), "tiny.pt")


def _write_transformer():
    torch.save(samples.write_transformer(Path())[0].state_dict(), "transformer.pt")


@dataclass(frozen=True)
class Scene:
    """A store, and what its user would type."""

    making: list[str]
    """The first line makes the run."""
    commands: list[str | tuple[str, ...]]
    given: Mapping[str, str] = field(default_factory=dict)
    """What stands for SOURCE or FILE in a remedy, by the dataset that it names."""
    prepare: Callable[[], None] | None = None


_TRAIN = "train r --arch code/nets.py:Tiny --data train.npz --size 8 --members 2 --epochs 1"
_SCORE = "score r --id id.npz --calibration held.npz --ood far.npy --knn-k 3"
_CALIBRATE = "calibrate r --score avg_knn --false-alarm 0.2"
_PER_CLASS = "calibrate r --score ens_entropy --members 1 --per-class --false-alarm 0.3"
_EXPORT = "export r bundle --score avg_knn --overwrite"
_REGISTER = "project.register('r', nets[:{}], classes=list('abc'), size=8, mean=0.5, std=0.25)"
_LIVE_SCORE = (
    "project['r'].score(id='id.npz', calibration=held, ood='far.npy', fit=fit, knn_k=3, "
    "custom_score={'gap': gap})"
)
_FROZEN = "train f --init r --frozen --data held.npz --validation id.npz --members 2"
_IMPORT = (
    "import-logits r --id id-logits.npy --calibration held-logits.npy --ood far=far-logits.npy"
)
_LONG_TRAIN = _TRAIN.replace("--epochs 1", "--epochs 2")
_PUBLISHING = "killed at pipeline.runs.publish"

QUERIES = [
    "report",
    "compare r",
    "runs",
    "sql 'FROM metrics ORDER BY ALL'",
    "gate r --score avg_energy --min auroc=0.01",
    *(f"page {view}" for view in VIEWS),
]
"""Commands and pages that read the database, and at most the thumbnails."""

SCENES = {
    "trained": Scene(
        [_TRAIN, f"{_SCORE} --custom-score code/own.py:spread", _CALIBRATE],
        [
            "score r",
            "score r --ood new.npy",
            "score r --calibration leaky.npy --overwrite",
            "rescore r --temperature 2",
            "rescore r --as copy",
            ("train r --members 3", "score r"),
            ("train w --init r --data id.npz --epochs 1 --members 1", "score w --id leaky.npy"),
            _CALIBRATE,
            _PER_CLASS,
            _EXPORT,
            "audit r --format csv",
            "project['r'].logits('id')",
            "project['r'].features('far', member=2)",
            "import-scores other scores.csv --higher ood",
            "remove r --dataset far",
            "remove r",
            *QUERIES,
        ],
    ),
    "live": Scene(
        [_REGISTER.format(2), _LIVE_SCORE, _CALIBRATE],
        [
            "project['r'].score()",
            "project['r'].rescore(temperature=2)",
            (_REGISTER.format(3), "project['r'].score()", _CALIBRATE),
            (_REGISTER.format(2)[:-1] + ", overwrite=True)", _LIVE_SCORE),
            "project['r'].export('bundle', 'avg_knn', onnx=False, overwrite=True)",
            "audit r --format csv",
        ],
        {"calibration": "held", "fit": "fit"},
    ),
    "frozen": Scene(
        [_FROZEN, "score f --id id.npz --ood far.npy --knn-k 3"],
        ["score f", ("train f --members 3", "score f")],
    ),
    "monitored": Scene(
        [
            _TRAIN.replace("--members 2", "--members 1"),
            f"{_SCORE} --unlabelled new.npy --with odin",
        ],
        [
            "score r",
            "drift r",
            "map r",
            "page unlabelled",
            "tune r --ood far --score knn",
            ("expand r e --by laplace --members 2", "score e --id id.npz"),
        ],
    ),
    "one-class": Scene(
        [
            "register r --model code/nets.py:Tiny=tiny.pt --head none --size 8 --mean 0.5 --std 1",
            f"{_SCORE} --fit train.npz --outliers new.npy --with patch_fused",
            "calibrate r --score avg_few_shot --false-alarm 0.2",
        ],
        [
            "score r",
            "rescore r --as copy",
            "score r --patch-bank-size 99",
            "project['r'].export('bundle', 'avg_few_shot', onnx=False, overwrite=True)",
            "page alarms",
        ],
        prepare=_write_checkpoint,
    ),
    "int8": Scene(
        [
            "register r --model transformer.py:Transformer=transformer.pt --size 8 --mean 0.5 "
            "--std 1",
            "score r --id id.npz --precision int8",
        ],
        ["score r", "score r --ood far.npy"],
        prepare=_write_transformer,
    ),
    "imported": Scene(
        [_IMPORT, "calibrate r --score avg_energy --false-alarm 0.2"],
        [
            _IMPORT,
            "import-logits r --ood new-logits.npy",
            "score r",
            "rescore r --temperature 2",
            _PER_CLASS,
            "project['r'].logits('far')",
        ],
    ),
    "experiment": Scene(["experiment study.toml"], ["experiment study.toml"]),
    "killed training": Scene(
        [f"killed at pipeline.training.checkpoints.ChainCheckpoints.finish: {_LONG_TRAIN}"],
        [(_LONG_TRAIN, "score r --id leaky.npy --no-fit")],
    ),
    "killed before publishing": Scene(
        [f"{_PUBLISHING}: {_TRAIN}"], [(_TRAIN, "score r --id leaky.npy --no-fit")]
    ),
    "killed scoring": Scene([_TRAIN, f"{_PUBLISHING}: {_SCORE}"], [_SCORE]),
    "hub": Scene(
        ["register r --model hf:hub", "score r --id id.npz"],
        ["score r", "score r --ood far.npy"],
        prepare=_write_hub_model,
    ),
    "format 1": Scene(
        [
            f"train trained --method bayes-oe --arch code/nets.py:Tiny --size 8 --members 2 "
            f"--data {DIGITS}::part=0-30% --outliers builtin:digits::classes=3 --epochs 4 "
            "--learning-rate 0.05",
            "score trained --custom-score first/nets.py:spread",
        ],
        [
            "score trained",
            "score trained --ood new.npy",
            "rescore trained",
            "rescore logits",
            "export trained bundle --score avg_knn --overwrite",
            _PER_CLASS.replace(" r ", " trained "),
            "page nearest",
        ],
        {"photos": "photos::group=far --skip-unreadable"}
        | {name: f"{name}-logits.npy" for name in ("id", "far")},
    ),
}

PARENTS = {"frozen": _TRAIN}
"""What makes the run that a scene's own starts from. That one is not damaged."""

STARTS = [
    _TRAIN,
    _REGISTER.format(2),
    _IMPORT,
    "import-scores r scores.csv --higher ood",
    "experiment study.toml",
]
"""The commands that can begin a store."""
