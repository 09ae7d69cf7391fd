"""A DINOv2-S bundle against a hand-written onnxruntime script.

`$OOD_BUNDLE` may name a bundle from `dinov2_bundle`, to save making it again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.benchmarks.measure import real_data

ROUNDS = int(os.environ.get("OOD_ROUNDS", "7"))

BY_HAND = """
import json, sys
import numpy as np, onnxruntime
from PIL import Image

folder, *paths = sys.argv[1:]
[steps] = json.load(open(f"{folder}/bundle.json"))["inputs"]
session = onnxruntime.InferenceSession(f"{folder}/detector.onnx")
mean, std = (np.array(steps[name], np.float32) for name in ("mean", "std"))
short, side = steps["resize"], steps["size"]
for path in paths:
    picture = Image.open(path).convert("RGB")
    wide, high = (short * each // min(picture.size) for each in picture.size)
    left, top = (wide - side) // 2, (high - side) // 2
    picture = picture.resize((wide, high), Image.BICUBIC).crop((left, top, left + side, top + side))
    pixels = (np.asarray(picture, np.float32) / 255 - mean) / std
    _, score, _ = session.run(None, {"images": pixels.transpose(2, 0, 1)[None]})
    print(json.dumps([{"score": score.item()}]))
"""
"""What a user would write, with no checks of the files or the images."""

WITH_DETECTOR = """
import sys
from pipeline import Detector

print(Detector(sys.argv[1]).detect(sys.argv[2:]).to_json())
"""

# A child's peak memory starts from its parent's, so the parent must be small.
TIMER = """
import os, sys, time

started = time.perf_counter()
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, peak, file=sys.stderr)
sys.exit(status != 0)
"""


def dinov2_bundle(folder):
    """Five heads on DINOv2-S with `avg_fused`, as `auto` makes them, from few images."""
    if given := os.environ.get("OOD_BUNDLE"):
        return Path(given)
    from pipeline import Project

    train, test = (real_data() / f"cifar10-{name}.npz" for name in ("train-15k", "test"))
    run = Project(folder / "ood.duckdb", quiet=True).train(
        "d", data=f"{train}::classes=0,1::sample=100", arch="hf:facebook/dinov2-small", frozen=True
    )
    run.score(calibration=f"{test}::classes=0,1::sample=59").calibrate("avg_fused")
    run.export(folder / "bundle", "avg_fused")
    return folder / "bundle"


def timed(*arguments):
    """Run Python. Returns its wall seconds, CPU seconds and peak MB, and what it printed."""
    command = [sys.executable, "-S", "-c", TIMER, sys.executable, *arguments]
    # Each side caches its bytecode, as it would for a user.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return list(map(float, done.stderr.splitlines()[-1].split())), done.stdout


def first_verdict(folder):
    """From the start of a process to its exit, with one JPEG."""
    bundle, photo = dinov2_bundle(folder), sorted((real_data() / "photos").iterdir())[0]
    detect = ["-c", "from _ood_pipeline import main; main()", "detect", "--device", "cpu"]
    sides = {
        "By hand": ["-c", BY_HAND, bundle, photo],
        "`detect.py`": [bundle / "detect.py", photo, "--format", "json"],
        "`Detector`": ["-c", WITH_DETECTOR, bundle, photo],
        "`detect`": [*detect, bundle, photo, "--format", "json"],
    }
    scores = [json.loads(timed(*each)[1])[0]["score"] for each in sides.values()]
    np.testing.assert_allclose(scores, scores[0], rtol=1e-3, atol=1e-4)
    rounds = [[timed(*each)[0] for each in sides.values()] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0)
    for name, (wall, cpu, peak), ratios in zip(sides, medians, medians / medians[0], strict=True):
        print(
            f"  {name}: {wall:.2f} s, {cpu:.2f} CPU seconds, {peak:.0f} MB => "
            f"{', '.join(f'{each:.2f}' for each in ratios)} times (target 1.5)"
        )
