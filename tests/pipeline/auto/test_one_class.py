"""`auto` on normal images with no classes."""

import numpy as np
import pytest
from scipy.stats import binom

from pipeline import Detector, Scorer, UserError
from pipeline.auto import job
from tests import one_class
from tests.one_class import PREPROCESS, make_parts, write_parts
from tests.samples import PREPROCESS as FLAGS
from tests.samples import as_input, make_images, tiny_network, write_backbone, write_folder
from tests.stored import values


def write_category(folder):
    """The layout of a category of MVTec AD, with few images."""
    write_parts(folder / "train" / "good", 30, 1)
    write_parts(folder / "test" / "good", 3, 2)
    write_parts(folder / "test" / "crack", 3, 3, defective=True)
    write_parts(folder / "ground_truth" / "crack", 3, 4)
    return folder


@pytest.fixture
def auto(project):
    """`auto` with a guarantee that 25 images are enough for."""

    def run(name="run", **keywords):
        usual = {"arch": one_class.backbone(), "false_alarm": 0.2, "confidence": 0.8}
        return project.auto(name, **usual | PREPROCESS | keywords)

    return run


def fitted_on(query, run="run"):
    rows = query("SELECT source FROM images WHERE run = ? AND role = 'training'", run)
    return [source for (source,) in rows]


def test_a_flat_folder_gives_a_detector_that_resumes(cli, project, query, tmp_path, monkeypatch):
    good, bundle = write_parts(tmp_path / "good", 250), tmp_path / "detector"
    command = ["auto", "run", "--data", good, "--arch", write_backbone(tmp_path), *FLAGS]
    with monkeypatch.context() as patch:
        patch.setattr(job, "score_run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.auto("run", data=good, arch=command[5], **PREPROCESS)
    monkeypatch.setattr("pipeline.bundles.export.has_onnx", lambda: False)
    result = cli(*command[:4], "--export", bundle)
    assert result.err.count("has no classes") == 1
    assert "137 to fit on, 93 to calibrate on and 20 to test on" in " ".join(result.out.split())
    assert "Accuracy" not in result.out

    run, detector = project["run"], Detector(bundle)
    assert (run.classes, query("FROM predictions")) == ([], [])
    [(score, rank)] = query("SELECT score, rank FROM thresholds")
    assert binom.cdf(rank - 2, 93, 0.95) < 0.95 <= binom.cdf(rank - 1, 93, 0.95)
    assert (values(run, "calibration", score) >= detector.threshold).sum() == 93 - rank
    # The classifier's head is dropped, and only the fit part is fitted on.
    fit = make_parts(250)[[int(name[2:5]) for name in fitted_on(query)]]
    network = tiny_network(0)
    network.bn.reset_running_stats()
    scorer = Scorer("mahalanobis").fit(features=network.features(as_input(fit)))
    expected = scorer.score(features=run.features("id"))
    np.testing.assert_allclose(values(run, "id", "mahalanobis"), expected, rtol=0.02)
    found = detector.detect(make_parts(10, 1, defective=True))
    assert (found.ood.all(), set(found.class_name)) == (True, {""})

    assert "--overwrite" in cli(*command[:4], "--size", 24, code=2).err
    run.score(ood={"defects": make_parts(10, 1, defective=True)})
    assert "100.0% of defects" in " ".join(cli(*command, "--overwrite").out.split())


def test_an_update_learns_from_reviewed_images_and_keeps_the_test_images(auto, query):
    first = auto("first", data=make_parts(60))
    assert (first.accuracy, first.run.classes) == (None, [])
    inliers, outliers = make_images(6, seed=1), make_parts(4, 2, defective=True)
    second = auto("second", data=make_parts(60), inliers=inliers, outliers=outliers, size=24)
    assert (second.score, second.caught) == ("avg_few_shot", 1)
    assert set(second.comparison["metric"]) == {"false_alarms", "caught"}
    assert len(fitted_on(query, "second")) == len(fitted_on(query, "first")) + 6
    tested = [each.run.samples(dataset="id")["digest"].tolist() for each in (first, second)]
    assert tested[0] == tested[1]


def test_only_the_training_folder_of_a_category_is_learned(auto, query, tmp_path):
    bottle = write_category(tmp_path / "mvtec" / "bottle")
    for data in (bottle, f"{bottle}::labels=none", bottle / "train", bottle / "train" / "good"):
        assert auto(data=data, overwrite=True).run.classes == []
        names = [source for (source,) in query("SELECT source FROM images")]
        assert [name.removeprefix("good/")[:2] for name in names] == ["1-"] * 30
    write_category(tmp_path / "mvtec" / "cable")
    for data in (bottle / "test", bottle.parent, f"{bottle.parent}::labels=none"):
        with pytest.raises(UserError, match=r"would be learned as normal.*bottle/train/good"):
            auto("other", data=data)


def test_a_layout_that_may_hide_classes_or_anomalies_is_refused(auto, tmp_path):
    images = make_parts(40)
    names = [f"pets/{'ab'[n % 2]}/{n}.png" for n in range(40)]
    with pytest.raises(UserError, match="If the classes lie inside it"):
        auto(data=write_folder(tmp_path / "nested", images, names))
    names = [f"{n}.png" if n < 30 else f"scrap/{n}.png" for n in range(40)]
    with pytest.raises(UserError, match="::exclude=scrap"):
        auto(data=write_folder(tmp_path / "mixed", images, names))
    assert "30 normal images" in repr(auto("mixed", data=f"{tmp_path / 'mixed'}::exclude=scrap"))

    manifest = tmp_path / "mixed" / "parts.csv"
    manifest.write_text("path,tile\n" + "".join(f"{n}.png,{n // 2}\n" for n in range(30)))
    with pytest.raises(UserError, match="They may be in: tile"):
        auto(data=manifest)
    for name in ("together=tile", "labels=none"):
        assert auto(name, data=f"{manifest}::{name}", confidence=0.5).run.classes == []
