"""After drift: the advice of `drift`, and the warning of `calibrate` against recalibrating."""

import shutil

import numpy as np
import pytest

from pipeline import Project
from tests.monitored import BATCHES
from tests.samples import PREPROCESS, make_images, write_backbone, write_folder, write_npz

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


def logits(seed, count, error, margin=6.0):
    """Logits of three classes and their labels, of which exactly the share `error` is wrong."""
    rng = np.random.default_rng(seed)
    predictions = rng.integers(0, 3, count)
    labels = (predictions + (rng.permutation(count) < error * count)) % 3
    values = rng.normal(0, 0.5, (count, 3)) + margin * np.eye(3)[predictions]
    return {"logits": values, "labels": labels}


@pytest.mark.parametrize(
    ("on_id", "on_calibration", "labelled", "expected"),
    [
        ((200, 0.05), (100, 0.62), True, "gets 62% of the calibration images wrong, against 5%"),
        ((2000, 0.01), (2000, 0.08), True, "gets 8% of the calibration images wrong, against 1%"),
        ((20, 0.1), (60, 0.3), True, None),  # a large gap, but within chance
        ((9000, 0.3), (9000, 0.36), True, None),  # beyond chance, but small
        ((200, 0.05), (100, 0.62), False, None),
        ((200, 0.05), (100, 0.62, 5.0), False, "The calibration images look more OOD"),
    ],
)
def test_calibrate_says_first_that_the_calibration_set_is_harder(
    cli, tmp_path, on_id, on_calibration, labelled, expected
):
    held = logits(1, *on_calibration)
    np.savez(tmp_path / "id.npz", **logits(0, *on_id))
    np.savez(tmp_path / "held.npz", **(held if labelled else {"logits": held["logits"]}))
    cli("import-logits", "run", "--id", tmp_path / "id.npz", "--calibration", tmp_path / "held.npz")
    said = cli("calibrate", "run", "--score", "avg_energy")
    if expected is None:
        assert "calibration images" not in said.out.splitlines()[2] + said.err
    else:
        assert expected in said.err.splitlines()[0]
        assert expected in said.out.splitlines()[2]
        assert ("Label some" in said.err) != labelled


def test_drift_leads_a_registered_run_to_training(monitored, db, cli, follow, tmp_path):
    shutil.copy(monitored, db)
    shutil.copytree(f"{monitored}.files", f"{db}.files")
    assert "recalibrate" not in cli("drift", "run", "--dataset", "tuesday").out
    sources = [write_npz(tmp_path / f"{seed}.npz", 60, seed) for seed in (10, 11, 12)]
    follow(cli("drift", "run").out, SOURCE=sources)
    assert len(Project(db)["run-v2"].thresholds()) == 1


def test_drift_leads_an_auto_run_to_its_next_version(cli, follow, project, tmp_path):
    images, labels = make_images(90)
    data = write_folder(tmp_path / "data", images, [f"{y}/{n}.png" for n, y in enumerate(labels)])
    names = [f"{n % 3}/new {n}.png" for n in range(30)]
    site = write_folder(tmp_path / "site", BATCHES["friday"][:30] // 3, names)
    backbone = ["--arch", write_backbone(tmp_path), *PREPROCESS]
    cli("auto", "cells", "--data", data, *backbone, "--false-alarm", 0.2)
    cli("score", "cells", "--unlabelled", site)
    said = cli("drift", "cells").out
    assert f"add them to {data}," in said
    shutil.copytree(site, data, dirs_exist_ok=True)
    follow(said)
    assert project["cells-v2"].samples(dataset="calibration")["source"].str.contains("new").any()
