"""`Run.score` on what only Python can give: arrays, datasets and loaders."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from pipeline import Project, UserError
from store.analysis.run_results import RunResults
from store.analysis.samples import Hit, pictures
from store.db.reader import Store
from tests.samples import as_input, make_images, write_folder, write_models
from tests.synthetic import add_run

pytestmark = pytest.mark.filterwarnings("ignore:.*misclassified")

IMAGES, LABELS = make_images(30)


@pytest.fixture
def networks(cli, tmp_path):
    made, flags = write_models(tmp_path, 2)
    cli("register", "run", *flags)
    return made


@pytest.fixture
def run(networks, project):
    return project["run"]


def loader(images=IMAGES, **options):
    dataset = TensorDataset(as_input(images), torch.tensor(LABELS[: len(images)]))
    return DataLoader(dataset, batch_size=7, **options)


def test_floats_are_the_input_as_they_stand_and_their_thumbnails_look_right(networks, run, db):
    smooth = np.stack([Image.fromarray(each[:2, :2]).resize((16, 16)) for each in IMAGES])
    assert run.score(id=loader(smooth), ood="rademacher::count=2").name == "run"
    expected = [network(as_input(smooth)) for network in networks]
    np.testing.assert_allclose(run.logits("id"), expected, atol=1e-5)
    features = networks[1].features(as_input(smooth))
    np.testing.assert_allclose(run.features("id", member=2), features, atol=1e-6)
    with Store.open(db) as store:
        jpegs = pictures(RunResults(store, "run"), [Hit("id", 4, 0), Hit("rademacher", 0, 0)])
    picture, noise = (np.asarray(Image.open(io.BytesIO(each)), float) for each in jpegs)
    assert np.abs(picture - smooth[4]).mean() < 2
    assert np.abs(noise - 127.5).mean() > 110
    with pytest.raises(UserError, match="2 members, numbered from 1"):
        run.features("id", member=0)
    with pytest.raises(UserError, match="Did you mean 'rademacher'"):
        run.logits("rademaker")


def test_data_in_memory_keeps_its_name_and_its_scores(run, cli, db, tmp_path):
    one, other, third = (make_images(12, seed)[0] for seed in (1, 2, 3))
    run.score(id=loader(shuffle=True), ood={"one": one, "other": other}, fit=make_images(90, 4))
    assert not np.allclose(run.logits("one"), run.logits("other"))
    before = db.stat().st_ino
    run.score(id=loader(shuffle=True), ood={"one": one.copy()})
    result = cli("score", "run")
    assert "up to date" in result.err
    assert "Warning" not in result.err
    with pytest.raises(UserError, match=r"other samples\. Add overwrite=True"):
        run.score(ood={"one": third})
    assert db.stat().st_ino == before
    run.score(ood={"one": other}, overwrite=True)
    np.testing.assert_array_equal(run.logits("one"), run.logits("other"))

    cli("register", "run", *write_models(tmp_path, 3)[1])
    error = cli("score", "run", "--no-fit", code=2).err
    assert "given in memory" in error
    assert "ood-pipeline remove run --dataset" in error
    again = {"id": loader(), "ood": {"one": other, "other": other}}
    with pytest.raises(UserError, match=r"yet to see the fit data.* fit=SOURCE, or add no_fit"):
        run.score(**again)
    assert run.score(**again, fit=make_images(90, 4)).logits("one").shape == (3, 12, 3)


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        (["gaussian::count=2", "mine=blobs::count=3"], {"gaussian": 2, "mine": 3}),
        ([Image.fromarray(each) for each in IMAGES[:3]], [3]),
        ((IMAGES[:4], LABELS[:4]), [4]),
        ({"images": IMAGES[:5], "name": "five"}, {"five": 5}),
    ],
)
def test_ood_is_one_dataset_or_several(run, query, given, sizes):
    run.score(ood=given)
    found = dict(query("SELECT dataset, samples FROM datasets"))
    assert sizes in (found, list(found.values()))


def test_mistakes_are_worded_as_keywords_and_change_nothing(run, db):
    before = db.read_bytes()
    for keywords, message in [
        ({"id": loader(make_images(4, size=20)[0])}, "are 20x20 and the run takes 16x16"),
        ({"ood": [IMAGES[:3], IMAGES[3:]]}, r"Name them with ood=\{NAME: SOURCE\}"),
        ({"id": IMAGES, "fit": IMAGES, "no_fit": True}, "fit= and no_fit=True contradict"),
        ({"id": IMAGES, "batch_size": 0}, "batch_size= takes a whole number"),
        ({"id": IMAGES, "precision": "half"}, "bfloat16"),
        ({}, "Give id=SOURCE"),
    ]:
        with pytest.raises(UserError, match=message):
            run.score(**keywords)
    assert db.read_bytes() == before


def test_natural_values_are_converted_and_texts_are_not_taken_as_true(run):
    run.score(
        id=IMAGES, calibration=make_images(60, 1)[0], device=torch.device("cpu", 0),
        batch_size=np.int64(7), precision=torch.float32, temperature=torch.tensor(2.0),
    )  # fmt: skip
    given = run.calibrate("energy", member=np.int64(1), false_alarm="0.2", per_class="False")
    assert given.threshold == run.calibrate("energy", member=1, false_alarm=0.2).threshold
    with pytest.raises(UserError, match="Add overwrite=True"):
        run.score(id=IMAGES[:5], overwrite="False")
    with pytest.raises(UserError, match="overwrite= takes True or False, not 'perhaps'"):
        run.score(id=IMAGES[:5], overwrite="perhaps")


def test_a_project_holds_its_own_runs_and_refuses_those_of_another(run, project, tmp_path):
    other = Project(tmp_path / "other.duckdb")
    assert (len(other), bool(other), len(project)) == (0, True, 1)
    add_run(other.db)
    stranger = other["run"]
    assert project[run] == run != stranger
    assert [each in project for each in (run, "run", stranger, "x")] == [True, True, False, False]
    methods = project.remove, project.report, project.compare, project.plot.roc, project.__getitem__
    for method in methods:
        with pytest.raises(UserError, match="of another project"):
            method(stranger)
    assert list(project) == ["run"]


def test_the_same_files_are_found_through_a_resizing_loader(run, tmp_path):
    names = [f"{label}/{n}.png" for n, label in enumerate(LABELS)]
    folder = write_folder(tmp_path / "photos", make_images(30, size=20)[0], names)
    steps = [transforms.Resize(16), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    files = datasets.ImageFolder(folder, transforms.Compose(steps))
    with pytest.raises(UserError, match=r"same images.*dict\(images=\.\.\., part='0-80%'\)"):
        run.score(calibration=DataLoader(Subset(files, range(9)), 4), fit=folder)
    run.score(id=folder, unlabelled={"some": Subset(files, range(9)), "floats": loader()})
    shared = run.audit().query("check == 'shared images'").set_index("subject")
    assert shared.loc["id and some", "count"] == 9
    assert shared.loc["floats", "status"] == "not checked"
    assert not shared.query("status == 'clean'").index.str.contains("floats").any()


def test_a_folders_metadata_of_other_classes_is_set_aside(run, cli, tmp_path):
    folder = write_folder(tmp_path / "flat", IMAGES[:2], ["a.png", "b.png"])
    (folder / "metadata.csv").write_text("file_name,label\na.png,pug\nb.png,eel\n")
    ood = ["--ood", write_folder(tmp_path, IMAGES[2:4], ["c.png", "d.png"]) / "c.png"]
    said = cli("score", "run", "--id", folder, *ood, "--ood", tmp_path / "d.png").err
    assert "metadata.csv are not used" in " ".join(said.split())
    assert run.samples().label.isna().all()
    assert sorted(run.datasets().dataset) == ["c", "d", "id"]
    asked = f"{folder}::label-column=label"
    assert "lacks" in cli("score", "run", "--shift", asked, code=2).err


def test_rescore_returns_the_run_that_it_changed(run, query):
    run.score(id=IMAGES)
    assert run.rescore(as_="warm", temperature=4).name == "warm"
    values = (
        "SELECT value FROM scores WHERE run = ? AND score = 'max_logit' ORDER BY member, sample"
    )
    largest = run.logits("id").max(-1).reshape(-1, 1)
    np.testing.assert_allclose(query(values, "run"), -largest, rtol=1e-6)
    np.testing.assert_allclose(query(values, "warm"), -largest / 4, rtol=1e-6)
