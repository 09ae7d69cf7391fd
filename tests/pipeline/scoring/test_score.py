import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import special
from sklearn import metrics

from pipeline import Project
from pipeline.data.references import data_ref
from pipeline.models.network import Normalise
from store.analysis.run_results import RunResults
from store.analysis.samples import Hit, pictures
from store.db.reader import Store
from tests import stored
from tests.samples import as_input, make_images, write_folder, write_models, write_noise, write_npz
from tests.synthetic import reference_scores


@pytest.fixture
def networks(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made, flags = write_models(tmp_path, 3)
    cli("register", "run", *flags, "--classes", "a,b,c")
    write_npz(tmp_path / "id.npz")
    write_npz(tmp_path / "train.npz", 150, seed=1)
    write_noise(tmp_path / "far.npy")
    return made


@pytest.fixture
def forwarded():
    """The size of each batch of images that goes into a network."""
    counts = []

    def count(module, _, images):
        if isinstance(module, Normalise):
            counts.append(len(images))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield counts


def values(db, dataset, score, member=None, run="run"):
    return stored.values(Project(db)[run], dataset, score, member)


def logits_of(networks, images):
    return np.stack([network(as_input(images)).double().numpy() for network in networks])


def test_scores_predictions_and_errors_equal_a_plain_computation(networks, cli, db, query):
    write_npz("large.npz", 2100)
    cli("score", "run", "--id", "large.npz", "--ood", "far.npy", "--batch-size", 100)
    images, labels = make_images(2100)
    logits = logits_of(networks, images)
    for (score, member), expected in reference_scores(logits).items():
        np.testing.assert_allclose(values(db, "id", score, member), expected, atol=2e-5)
    p = special.softmax(logits, -1).mean(0)
    predicted = "SELECT prediction FROM predictions WHERE dataset = 'id' AND member IS NULL"
    assert [each for (each,) in query(f"{predicted} ORDER BY sample")] == p.argmax(1).tolist()
    right, bins = p.argmax(1) == labels, np.digitize(p.max(1), np.linspace(0, 1, 16), right=True)
    ece = sum(abs((p.max(1) - right)[bins == each].sum()) for each in set(bins)) / 2100
    brier = sum(metrics.brier_score_loss(labels == each, p[:, each]) for each in range(3))
    expected = (1 - right.mean(), metrics.log_loss(labels, p), brier)
    found = query("SELECT error, nll, brier, ece FROM classification WHERE member IS NULL")
    assert found == [pytest.approx((*expected, ece), abs=1e-5)]
    assert query("SELECT count(label) FROM samples WHERE dataset = 'far'") == [(0,)]


def test_generated_sets_skip_normalisation(networks, cli, db):
    cli("score", "run", "--ood", "rademacher::count=9")
    inputs = data_ref("rademacher::count=9").open().inputs(np.arange(9), (16, 16))
    expected = -networks[1](torch.tensor(inputs).permute(0, 3, 1, 2)).amax(-1)
    np.testing.assert_allclose(values(db, "rademacher", "max_logit", 2), expected, atol=1e-5)


def test_labels_match_by_name_and_an_unknown_class_is_named(networks, cli, tmp_path, query):
    images = make_images(3)[0]
    write_folder(tmp_path / "test", images, ["a/1.png", "c/2.png", "c/3.png"])
    cli("score", "run", "--id", "test")
    assert query("SELECT source, label FROM samples ORDER BY sample") == [
        ("a/1.png", 0), ("c/2.png", 2), ("c/3.png", 2),
    ]  # fmt: skip
    write_folder(tmp_path / "test", images[:1], ["zebra/4.png"])
    assert "'zebra'" in cli("score", "run", "--id", "test", code=2).err


def test_a_run_without_class_names_never_guesses_from_part_of_them(cli, tmp_path, query):
    cli("register", "run", *write_models(tmp_path, 1)[1])
    part = write_folder(tmp_path / "part", make_images(2)[0], ["a/1.png", "c/2.png"])
    assert "--classes" in cli("score", "run", "--shift", part, code=2).err
    cli("score", "run", "--id", write_npz(tmp_path / "id.npz"), "--shift", part)
    assert query("SELECT label FROM samples WHERE dataset = 'part' ORDER BY sample") == [(0,), (2,)]


def test_only_a_changed_folder_costs_a_forward_pass(networks, cli, tmp_path, db, query, forwarded):
    images = make_images(6, seed=5)[0]
    folder = write_folder(tmp_path / "pictures", images[:5], [f"{i}.png" for i in range(5)])
    cli("score", "run", "--id", "id.npz", "--ood", folder)
    before = db.stat().st_ino
    forwarded.clear()
    (folder / "0.png").touch()
    assert "up to date" in cli("score", "run", "--id", "id.npz", "--ood", folder).err
    assert db.stat().st_ino == before
    (folder / "4.png").rename(folder / "9.png")
    cli("score", "run", "--ood", folder)
    assert query("SELECT max(source) FROM samples WHERE dataset = 'pictures'") == [("9.png",)]
    assert not forwarded
    Image.fromarray(images[5]).save(folder / "0.png")
    assert "have changed" in cli("score", "run").err
    assert sum(forwarded) == 3 * 5
    expected = -logits_of(networks, images[5:]).max(-1).mean()
    assert values(db, "pictures", "avg_max_logit")[0] == pytest.approx(expected, abs=1e-5)
    assert len(list(tmp_path.rglob("*.logits.npy"))) == 3 * 2


def test_the_same_images_are_refused_and_a_few_shared_ones_counted(networks, cli, tmp_path, db):
    before, images = db.read_bytes(), make_images(60)[0]
    write_folder(tmp_path / "copy", images[::-1], [f"{i}.png" for i in range(60)])
    for flags in (
        ["--id", "id.npz", "--ood", "twin=id.npz"],
        ["--id", "id.npz", "--ood", "copy"],
        ["--calibration", "train.npz", "--fit", "train.npz"],
        ["--calibration", "train.npz::sample=70", "--fit", "train.npz"],
    ):
        assert "are the same images" in cli("score", "run", *flags, code=2).err
    assert db.read_bytes() == before
    np.save("mixed.npy", np.concatenate([images[:4], np.load("far.npy")]))
    assert "4 also in 'id'" in cli("score", "run", "--id", "id.npz", "--ood", "mixed.npy").err
    np.testing.assert_allclose(
        values(db, "mixed", "avg_energy")[:4], values(db, "id", "avg_energy")[:4], rtol=1e-6
    )


def test_unreadable_files_are_named_or_skipped_and_recorded(networks, cli, tmp_path, query):
    folder = write_folder(tmp_path / "f", make_images(3)[0], ["1.png", "2.png", "3.png"])
    (folder / "2.png").write_bytes((folder / "2.png").read_bytes()[:200])
    assert "2.png" in cli("score", "run", "--ood", folder, code=2).err
    cli("score", "run", "--ood", folder, "--skip-unreadable")
    cli("rescore", "run", "--temperature", 2)
    assert query("SELECT source FROM samples ORDER BY sample") == [("1.png",), ("3.png",)]
    assert query("SELECT source FROM skipped") == [("2.png",)]


def test_other_data_takes_a_name_only_with_overwrite(networks, cli, query):
    cli("score", "run", "--id", "id.npz")
    assert "--overwrite" in cli("score", "run", "--id", "train.npz", code=2).err
    cli("score", "run", "--id", "train.npz", "--overwrite")
    assert query("SELECT samples FROM datasets") == [(150,)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["rum", "--id", "id.npz"], "Did you mean 'run'"),
        (["run"], "nothing to score"),
        (["run", "--ood", "id.npz"], "belongs to --id SOURCE"),
        (["run", "--ood", "far.npy", "--shift", "far=id.npz"], "Two datasets"),
        (["run", "--ood", "gausian"], "Did you mean 'gaussian'"),
        (["run", "--id", "id.npz", "--temperature", 0], "'temperature'"),
    ],
)
def test_mistakes_change_nothing(networks, cli, db, flags, message):
    before = db.read_bytes()
    assert message in cli("score", *flags, code=2).err
    assert db.read_bytes() == before


def test_logits_that_overflow_name_the_member_and_sample(cli, tmp_path, db):
    _, flags = write_models(tmp_path, 1)
    trap = "self.fc(self.features(x)) / (x.amax((1, 2, 3)) - x.amin((1, 2, 3)) > 1e-3)[:, None]"
    code = tmp_path / "nets.py"
    code.write_text(code.read_text().replace("self.fc(self.features(x))", trap))
    cli("register", "run", *flags)
    images = make_images(9)[0]
    images[7] = 128
    np.save(tmp_path / "id.npy", images)
    error = cli("score", "run", "--id", tmp_path / "id.npy", code=2).err
    assert "Member 1 has infinite logits for sample 7" in error


def test_out_of_memory_halves_the_batch_and_goes_on(networks, cli, db):
    def limit(module, inputs):
        if isinstance(module, Normalise) and len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(limit):
        room = 0
        assert "One image doesn't fit" in cli("score", "run", "--id", "id.npz", code=2).err
        room = 7
        cli("score", "run", "--id", "id.npz")
    expected = logits_of(networks, make_images(60)[0])
    np.testing.assert_allclose(Project(db)["run"].logits("id"), expected, atol=1e-5)


CUSTOM = """
def margin(logits):
    top = logits.topk(2).values
    return top[:, 1] - top[:, 0]

def spread(features, fit):
    return (features - fit.mean).norm(dim=1).numpy()

def standardised(logits):
    return logits[:, 0] - logits[:, 0].mean()

def wide(logits):
    return logits

def undefined(logits):
    return (logits[:, 0] * 0 - 1).sqrt()
"""


def test_rescoring_needs_no_images_and_no_forward_pass(
    networks, cli, tmp_path, db, query, forwarded
):
    cli("score", "run", "--id", "id.npz", "--ood", "far.npy", "--fit", "train.npz")
    scores = "SELECT DISTINCT score FROM metrics WHERE run = ?"
    before = set(query(scores, "run"))
    assert before >= {("knn",), ("avg_mahalanobis",), ("ens_entropy",)}
    knn = values(db, "id", "knn", 1)
    forwarded.clear()
    for name in ("id.npz", "far.npy", "train.npz"):
        (tmp_path / name).unlink()
    (tmp_path / "mine.py").write_text(CUSTOM)
    custom = ["--custom-score", "mine.py:margin", "--custom-score", "my $x=mine.py:spread"]
    cli("rescore", "run", "--as", "warm", "--temperature", 2, "--knn-k", 1, *custom)
    assert not forwarded
    added = {("margin",), ("avg_margin",), ("my $x",), ("avg_my $x",)}
    assert set(query(scores, "warm")) == before | added
    assert (values(db, "id", "knn", 1) == knn).all()
    assert (values(db, "id", "knn", 1, "warm") < knn).all()
    cli("remove", "run")
    (tmp_path / "mine.py").unlink()
    cli("score", "warm", "--ood", write_npz(tmp_path / "later.npz", seed=7))
    logits = logits_of(networks, make_images(60, seed=7)[0]) / 2
    expected = reference_scores(logits)["ens_entropy", None]
    np.testing.assert_allclose(values(db, "later", "ens_entropy", run="warm"), expected, atol=1e-5)
    margin = -np.diff(np.sort(logits)[..., -2:])[..., 0].mean(0)
    np.testing.assert_allclose(values(db, "later", "avg_margin", run="warm"), margin, atol=1e-5)
    assert query("SELECT count(*) FROM ablation WHERE score = 'avg_my $x'") == [(2 * 7,)]
    cli("rescore", "warm", "--drop-score", "margin")
    assert "margin" not in cli("report").out


@pytest.mark.parametrize(
    ("function", "message"),
    [("standardised", "other samples"), ("wide", "one value a sample"), ("undefined", "is nan")],
)
def test_a_faulty_custom_score_is_refused(networks, cli, tmp_path, db, function, message):
    (tmp_path / "mine.py").write_text(CUSTOM)
    before, flags = db.read_bytes(), ["--id", "id.npz", "--custom-score", f"mine.py:{function}"]
    assert message in cli("score", "run", *flags, code=2).err
    assert db.read_bytes() == before


def test_scores_that_do_not_apply_are_left_out_with_the_reason(networks, cli):
    cli("score", "run", "--id", "id.npz", "--ood", "far.npy")
    assert "give --fit" in cli("report").out
    cli("score", "run", "--fit", "train.npz::labels=none")
    report = cli("report").out
    assert "avg_knn" in report
    assert "Left out: rmds, rmds_norm." in report


def test_a_moved_store_scores_on_and_keeps_its_thumbnails(networks, cli, tmp_path, db, query):
    cli("score", "run", "--id", "id.npz", "--fit", "train.npz")
    series = "SELECT DISTINCT score, member FROM scores WHERE dataset = ?"
    before = set(query(series, "id"))
    (tmp_path / "moved").mkdir()
    for suffix in ("", ".files"):
        shutil.move(f"{db}{suffix}", tmp_path / "moved" / f"new.duckdb{suffix}")
    for name in ("id.npz", "train.npz"):
        (tmp_path / name).unlink()
    cli("score", "run", "--ood", "far.npy", "--db", "moved/new.duckdb")
    assert set(query(series, "far", path=tmp_path / "moved/new.duckdb")) == before >= {("knn", 3)}
    with Store.open(tmp_path / "moved/new.duckdb") as store:
        assert pictures(RunResults(store, "run"), [Hit("id", 59, 0)])[0].startswith(b"\xff\xd8")


def test_a_benchmark_scores_what_is_present_and_says_where_the_rest_comes_from(
    networks, cli, query
):
    error = cli("score", "run", "--id", "id.npz", "--benchmark", "paper2-cifar10").err
    assert "svhn is missing" in error
    found = {name for (name,) in query("SELECT dataset FROM datasets")}
    assert found == {"id", "gaussian", "rademacher", "blobs"}
