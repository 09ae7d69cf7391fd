"""Drift from a bundle alone, through `detect`, `Detector` and the bundle's script."""

import json
import os
import pickle
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.stats import ks_2samp

from pipeline import Detector, Project, UserError
from pipeline.runtime import drift_stream
from tests import one_class, samples
from tests.formats.write import FOLDER
from tests.serving import ask, encoded

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.DetectorWarning")


@pytest.fixture(scope="module")
def detector(bundle):
    return Detector(bundle)


def class_folders(folder, seed, count=60, scale=1):
    images, labels = samples.make_images(count, seed)
    names = [f"{'abc'[label]}/{row}.png" for row, label in enumerate(labels)]
    return samples.write_folder(folder, (images * scale).astype(np.uint8), names)


def test_a_batch_is_tested_against_the_calibration_scores(one_class_bundle):
    held = np.load(one_class_bundle / "calibration.npy")
    for defective in (False, True):
        images = one_class.make_parts(25, seed=9, defective=defective)
        found = Detector(one_class_bundle).detect([images, images[:7]])
        found = pickle.loads(pickle.dumps(found))  # as from a pool of processes
        assert found.drift.p_value == pytest.approx(
            ks_2samp(held, found.score[:25]).pvalue, 1e-6, 0
        )
        assert (found.drift.drifted, found.drift.images) == (defective, 25)


def test_the_bundle_counts_the_predicted_classes_of_its_calibration_images(bundle, detector):
    found = detector.detect(bundle.with_name("held.npz"))
    counts = json.loads((bundle / "drift.json").read_text())["class_counts"]
    assert counts == np.bincount(found.prediction, minlength=3).tolist()


def test_fail_on_drift(bundle, cli, tmp_path):
    clean, dark = (
        class_folders(tmp_path / "clean", 11),
        class_folders(tmp_path / "dark", 12, 30, 0.3),
    )
    assert "No drift found in 60 independent" in cli("detect", bundle, clean, "--fail-on-drift").err
    assert "the scores rose" in cli("detect", bundle, dark).err
    assert cli("detect", bundle, dark, "--fail-on-drift", code=1).out.count(".png") == 30
    with pytest.raises(UserError, match="Drift in 30 independent images"):
        Project().detect(bundle, dark, fail_on_drift=True)


def test_a_stream_of_sorted_folders_alarms_only_when_it_changes(bundle, detector, cli, tmp_path):
    flags = ["--state", tmp_path / "state", "--fail-on-drift"]
    for day in (1, 2, 3, 3):
        said = cli("detect", bundle, class_folders(tmp_path / str(day), 20 + day), *flags).err
    assert "No drift found in 180 independent images" in said
    dark = class_folders(tmp_path / "dark", 30, scale=0.3)
    done = subprocess.run(
        [sys.executable, bundle / "detect.py", dark, *flags], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "(image 181): the scores rose" in done.stderr
    later = detector.detect(tmp_path / "1", state=tmp_path / "state").drift
    assert (later.drifted, later.images, later.since_image) == (True, 240, 181)


def test_the_script_tests_all_images_though_its_reader_leaves(bundle, detector, tmp_path):
    folder, state = class_folders(tmp_path / "new", 13, 150), tmp_path / "state"
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, bundle / "detect.py", folder, "--state", state, "--fail-on-drift"]
    with os.fdopen(writer, "w") as closed:
        assert subprocess.run(words, stdout=closed, stderr=closed).returncode == 0
    assert detector.detect(folder / "a" / "0.png", state=state).drift.images == 150


def test_frames_count_once_by_their_names_or_their_pixels(detector, tmp_path):
    names = [f"clip.mp4_{row:04}.png" for row in range(20)]
    folder = samples.write_folder(tmp_path / "clip", samples.make_images(20, 5)[0], names)
    assert detector.detect(folder, state=tmp_path / "state").drift.images == 1
    assert detector.detect(sorted(folder.iterdir())).drift.images == 1
    scene = np.tile(np.linspace(20, 220, 16)[:, None], (16, 1, 3))
    frames = (scene + np.random.default_rng(0).normal(0, 2, (15, 16, 16, 3))).astype(np.uint8)
    for frame in frames:
        found = detector.detect(frame, state=tmp_path / "state")
    assert (found.drift.images, found.drift.drifted) == (2, False)
    np.save(path := tmp_path / "scene.npy", frames)
    counts = [detector.detect(f"{path}{end}").drift.images for end in ("", "::together=none")]
    assert counts == [1, 15]


def test_callers_that_share_a_state_lose_no_image(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(drift_stream, "_LOCK_SECONDS", 60)
    batches = np.split(samples.make_images(80, seed=40)[0], 8)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda each: detector.detect(each, state=tmp_path / "state"), batches)
    assert sorted(each.drift.images for each in found) == list(range(10, 90, 10))


def test_a_wrong_state_is_refused_before_any_verdict(
    bundle, one_class_bundle, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(drift_stream, "_LOCK_SECONDS", 0.05)
    folder, state = class_folders(tmp_path / "images", 1, 3), tmp_path / "state"

    def refusal(chosen, path):
        before = path.is_file() and path.read_bytes()
        result = cli("detect", chosen, folder, "--state", path, code=2)
        assert (result.out, path.is_file() and path.read_bytes()) == ("", before)
        return result.err

    state.touch()  # as mktemp leaves it
    with Project().serve(bundle, port=0, state=state):
        assert "in use by another process" in refusal(bundle, state)
    assert "belongs to another bundle" in refusal(one_class_bundle, state)
    assert "is not a drift state" in refusal(bundle, folder / "a" / "0.png")
    assert "is not a regular file" in refusal(bundle, folder)
    assert "Cannot keep the drift state" in refusal(bundle, state / "below")


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_bundle_detects_and_serves_and_says_how_to_get_drift(version, cli, tmp_path):
    with tarfile.open(FOLDER / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old, folder = tmp_path / "bundle", class_folders(tmp_path / "new images", 1, 1)
    assert "Export it again" in cli("detect", old, folder, "--fail-on-drift", code=2).err
    assert "Export it again" in cli("serve", old, "--port=0", "--state", old / "s", code=2).err
    with Project().serve(old, port=0) as server:
        assert ask(server.url, body=encoded(samples.make_images(1)[0][0]))[0] == 200
        status, drift = ask(server.url, "/drift")
    assert (status, drift["drifted"], "Export it again" in drift["error"]) == (409, None, True)
