"""`score --corrupt`: the corrupted pixels, the datasets that follow `id`, and where they show."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_sample_image
from torch.utils.data import TensorDataset

from pipeline import Project, UserError
from pipeline.data.batches import load_batch
from pipeline.data.corruptions import Corrupted, corrupt
from pipeline.data.preprocess import Preprocess
from pipeline.data.references import data_ref
from store.corruptions import CORRUPTIONS, SEVERITIES, Corruption
from tests.app.headless import advice, draw, figures, table
from tests.samples import as_input, make_images, write_models, write_noise, write_npz

pytestmark = pytest.mark.filterwarnings("ignore:.*misclassified")

IMAGES, LABELS = make_images(24)


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_image("china.jpg"))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_severity_takes_a_photo_further_away(photo, name):
    for size in ((32, 32), (224, 160)):
        clean = np.asarray(photo.resize(size))
        degraded = [corrupt(clean, Corruption(name, severity), 0) for severity in SEVERITIES]
        distances = [np.square(each - clean.astype(float)).mean() for each in degraded]
        assert (np.diff([0, *distances]) > 0).all()
    for shape in ((1, 1, 3), (5, 9)):
        assert corrupt(np.zeros(shape, np.uint8), Corruption(name, 5), 0).shape == shape


def test_the_strengths_are_the_documented_ones(photo):
    clean = np.asarray(photo.resize((128, 128)))
    grey = np.full_like(clean, 128)
    assert corrupt(grey, Corruption("noise", 3), 1).std() == pytest.approx(0.07 * 255, rel=0.02)
    assert np.array_equal(corrupt(grey, Corruption("brightness", 2), 0), grey + 51)
    halved = corrupt(clean, Corruption("contrast", 2), 0)
    np.testing.assert_allclose(halved.std((0, 1)), clean.std((0, 1)) / 2, rtol=0.01)
    blurred = ndimage.gaussian_filter(clean.astype(float), (3, 3, 0), mode="nearest")
    assert np.abs(corrupt(clean, Corruption("blur", 5), 0) - blurred).mean() < 1
    assert len(np.unique(corrupt(clean, Corruption("pixelation", 4), 0), axis=1)[0]) == 128 // 3


def test_an_image_is_corrupted_as_the_network_sees_it_whatever_its_place():
    small = Preprocess(size=8, resize=8, mean=0.5, std=0.25)
    grey = small.model_copy(update={"grey": True})

    def noisy(images, indices):
        source = Corrupted(data_ref(images).open(), Corruption("noise", 3))
        return load_batch(source, np.array(indices), [small, grey]).pixels

    colour, luma = noisy(IMAGES, range(24))
    assert np.array_equal(noisy(IMAGES[::-1], [20, 23])[0], colour[[3, 0]])
    noise = colour - load_batch(data_ref(IMAGES).open(), np.arange(24), [small]).pixels[0] * 1.0
    assert noise.std() == pytest.approx(0.07 * 255, rel=0.05)  # which resizing would have lessened
    assert abs(np.corrcoef(noise[0].ravel(), noise[1].ravel())[0, 1]) < 0.25
    assert (luma == luma[..., :1]).all()


@pytest.fixture
def run(cli, project, tmp_path):
    cli("register", "run", *write_models(tmp_path, 1)[1])
    return project["run"]


def test_float_tensors_in_any_order_and_batch_score_as_their_pixels_do(run):
    first = run.score(id=(IMAGES, LABELS), corrupt="noise").logits("id-noise-4")
    with pytest.raises(UserError, match=r"in memory.*with id=SOURCE"):
        run.score(corrupt="blur")
    backwards = TensorDataset(as_input(IMAGES[::-1].copy()), torch.tensor(LABELS[::-1].copy()))
    run.score(id=backwards, batch_size=5, overwrite=True)
    np.testing.assert_allclose(run.logits("id-noise-4")[:, ::-1], first, atol=1e-5)
    assert run.samples(dataset="id-noise-4").label.tolist() == LABELS[::-1].tolist()
    with pytest.raises(UserError, match="are not normalised with"):
        run.score(id=TensorDataset(0.77 * as_input(IMAGES[:2])), overwrite=True)


def test_the_sets_follow_an_id_set_that_was_removed_and_is_given_again(run):
    run.score(id=IMAGES[:4], corrupt="blur")
    run.remove(dataset="id")
    assert run.score(id=IMAGES[:6]).datasets().samples.tolist() == [6] * 6


def test_the_sets_follow_a_changed_file_and_lost_outputs_are_rebuilt(run, cli, tmp_path):
    assert "Did you mean 'blur'" in cli("score", "run", "--corrupt", "blurr", code=2).err
    assert "nothing to score" in cli("score", "run", "--corrupt", "blur", code=2).err
    assert "no pixels" in cli("score", "run", "--id", "blobs", "--corrupt", "blur", code=2).err
    path = write_npz(tmp_path / "id.npz", 12)
    cli("score", "run", "--id", path, "--shift", f"id-blur-2={path}")
    assert "another dataset named" in cli("score", "run", "--corrupt", "blur", code=2).err
    cli("score", "run", "--corrupt", "blur", "--overwrite")
    assert "up to date" in cli("score", "run", "--corrupt", "blur").err
    write_npz(path, 9, seed=5)
    assert "5 corrupted sets of id" in cli("score", "run").err
    assert run.datasets().samples.tolist() == [9] * 6
    logits = run.logits("id-blur-3")
    with run._open() as store:
        shutil.rmtree(store.files.root / store.dataset("run", "id-blur-3").folder)
    assert "Rebuilt" in cli("score", "run").err
    np.testing.assert_allclose(run.logits("id-blur-3"), logits, atol=1e-5)


class Scored:
    """A run with every corruption, and what it reported before it had any."""

    def __init__(self, folder):
        self.database = folder / "ood.duckdb"
        self.networks, flags = write_models(folder, 2)
        self.project = Project(self.database)
        self.run = self.project.register("run", flags[1:4:2], size=16, mean=0.5, std=0.25)
        self.run.score(id=write_npz(folder / "id.npz", 24), ood=write_noise(folder / "far.npy"))
        self.metrics, self.report = self.run.metrics(), self.run.report(all=True).render()
        self.run.score(corrupt="all")


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    return Scored(tmp_path_factory.mktemp("corrupt"))


def test_thirty_labelled_shift_sets_stay_out_of_the_ood_means_and_the_tables(scored):
    run = scored.run
    assert set(run.corruptions()[["corruption", "severity"]].itertuples(index=False)) == {
        (name, severity) for name in CORRUPTIONS for severity in SEVERITIES
    }
    assert len(run.datasets(role="shift")) == 30
    assert run.selective().dataset.nunique() == 31
    brighter = np.minimum(IMAGES + 51.0, 255).astype(np.uint8)
    expected = [network(as_input(brighter)) for network in scored.networks]
    np.testing.assert_allclose(run.logits("id-brightness-2"), expected, atol=1e-5)
    assert run.metrics().equals(scored.metrics)
    assert run.report(all=True).render().count("\n") - scored.report.count("\n") == 10
    assert "id, far, 30 corrupted sets" in repr(run)


def test_the_chart_shows_accuracy_and_false_alarms_by_severity(scored):
    run, names = scored.run, ["id", *(f"id-noise-{severity}" for severity in SEVERITIES)]
    values = [run.scores(dataset=name, score="energy", member=2).value for name in names]
    right = [run.logits(name)[1].argmax(1) == LABELS for name in names]
    accepted = [each <= np.sort(values[0])[22] for each in values]
    expected = [
        [each.mean() for each in right],
        [1 - each.mean() for each in accepted],
        [one[kept].mean() for one, kept in zip(right, accepted, strict=True) if kept.any()],
    ]
    page = draw(
        scored.database, "reliability", reliability="corruptions", score="energy", member="2"
    )
    for lines in (run.plot.corruptions("energy", member=2).data, figures(page)[0]["data"]):
        found = [line["y"] for line in lines if line["name"] == "Noise"]
        for drawn, wanted in zip(found, expected, strict=True):
            assert drawn == pytest.approx(wanted)
    assert len(run.report()._menus()[0]["As images degrade"]) == 5
    page = draw(scored.database, "threshold")
    assert [row[0] for row in table(page, "by-dataset")[1:]] == ["id", "far"]
    assert not advice(page)


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_calibrate_leaves_out_the_copies_of_the_images_that_set_the_threshold(scored):
    found = scored.run.calibrate("avg_energy", false_alarm=0.4, split=10)
    tested = np.random.PCG64(0).random_raw(24).argsort()[10:]
    values = scored.run.scores(dataset="id-jpeg-5", score="avg_energy").value[tested]
    row = found.rates.set_index("dataset").loc["id-jpeg-5"]
    assert (row.samples, row.flagged) == (14, (values >= found.threshold).sum())
    assert "id-jpeg-5" in json.dumps(found.to_dict())
    assert "id-jpeg-5" not in str(found)
    assert "False alarms in corrupted id" in str(found)
