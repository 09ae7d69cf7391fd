"""Users' own scores with settings and a fitting step."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pipeline import UserError
from tests.optional_scores import CENTROIDS
from tests.samples import as_input, make_images
from tests.stored import values


def centroids(network, features, power):
    images, labels = make_images(150, seed=3)
    train = network.features(as_input(images)).numpy()
    means = [train[labels == each].mean(0) for each in range(3)]
    return cdist(features, means, "minkowski", p=power).min(1) ** power


@pytest.mark.slow
def test_a_class_in_a_file_is_fitted_for_each_member_and_exported(
    every_score, full_run, cli, tmp_path
):
    folder, networks = every_score
    (tmp_path / "mine.py").write_text(CENTROIDS)
    given = ["--custom-score", f"own={tmp_path}/mine.py:Centroids"]
    cli("rescore", "run", *given, "--custom-setting", "own.power=1.5")
    assert "up to date" in cli("rescore", "run", *given).err
    for setting, error in {
        "own.powr=1": "'power'",
        "own.power=x": "is a number",
        "own": "SCORE.",
    }.items():
        assert error in cli("rescore", "run", "--custom-setting", setting, code=2).err
    for member, network in enumerate(networks, start=1):
        expected = centroids(network, full_run.features("far", member), 1.5)
        np.testing.assert_allclose(values(full_run, "far", "own", member), expected, 1e-3)
    (tmp_path / "mine.py").unlink()
    full_run.calibrate("avg_own")
    found = full_run.export(tmp_path / "bundle", "avg_own").detect(folder / "far.npy")
    np.testing.assert_allclose(found.score, values(full_run, "far", "avg_own"), 1e-3)
    assert json.loads((tmp_path / "bundle/rebuild.json").read_text())["obstacle"] is None


def test_objects_and_functions_have_settings_and_stay_as_they_were(every_score, full_run):
    names = {"__name__": "__main__"}
    exec(CENTROIDS, names)
    own = names["Centroids"](power=4)

    def gap(logits, rank=2):
        top = logits.topk(rank).values
        return top[:, -1] - top[:, 0]

    class Fixed:
        def fit(self, data):
            raise AssertionError

        def __call__(self, logits):
            return logits[:, 0]

    settings = {"own.power": np.int64(1), "gap.rank": 3}
    with pytest.raises(UserError, match="'Fixed' would never be fitted"):
        full_run.rescore(custom_score=Fixed)
    scores = {"own": own, "gap": gap, "Fixed": Fixed()}
    full_run.rescore(custom_score=scores, custom_setting=settings)
    assert vars(own) == {"power": 4}
    expected = centroids(every_score[1][0], full_run.features("far"), 1)
    np.testing.assert_allclose(values(full_run, "far", "own", 1), expected, 1e-3)
    np.testing.assert_allclose(
        values(full_run, "far", "gap", 1), -np.ptp(full_run.logits("far")[0], axis=1), 1e-5
    )


def test_a_fit_that_does_not_repeat_never_mixes_two_scores(full_run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "class Seeded:\n"
        "    def fit(self, features): self.axis = np.random.rand(features.shape[1])\n"
        "    def __call__(self, features): return features.numpy() @ self.axis\n"
        "class Unseeded(Seeded):\n"
        "    def fit(self, features): self.axis = np.random.default_rng().random(12)\n"
    )
    full_run.rescore(custom_score=[f"{tmp_path}/mine.py:{name}" for name in ("Seeded", "Unseeded")])
    with pytest.raises(UserError, match="'Unseeded' again gave other values"):
        full_run.score(ood="gaussian::count=4")
