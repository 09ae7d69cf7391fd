"""Unlabelled batches: kept out of the metrics, tested for drift, and beside their neighbours."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist

from pipeline import Project, UserError
from store.analysis.drift import Observed, compare_sets
from store.analysis.run_results import RunResults
from store.analysis.unlabelled import nearest_training_images
from store.db.array_files import neighbours_path
from store.db.reader import Store
from store.stats import two_sample
from tests import real
from tests.monitored import BATCHES, FIT, FIT_LABELS, SCORE
from tests.samples import as_input, tiny_network


@pytest.fixture
def run(monitored, db, project):
    shutil.copy(monitored, db)
    shutil.copytree(f"{monitored}.files", f"{db}.files")
    return project["run"]


def test_a_batch_has_scores_and_enters_no_metric(run, query):
    for view in ("metrics", "ablation", "classification", "selective"):
        assert not {name for (name,) in query(f"SELECT dataset FROM {view}")} & BATCHES.keys()
    assert run.plot.batches().layout.xaxis.ticktext == tuple(BATCHES)
    assert query("SELECT count(label), count(*) FROM samples WHERE dataset = 'friday'") == [(0, 60)]
    assert "friday" not in run.report(all=True).render("csv")
    [seen, _] = run.plot.batches().data
    [(limit,)] = query("SELECT threshold FROM thresholds")
    expected = [(values(run, name) >= limit).mean() for name in BATCHES]
    assert list(seen.y) == pytest.approx(expected)


def values(run, dataset):
    return run.scores(dataset=dataset, score=SCORE)["value"].to_numpy()


def test_drift_names_the_batch_and_can_fail_a_job(run, cli):
    tuesday, friday = json.loads(cli("drift", "run", "--format", "json").out)
    assert (tuesday["dataset"], tuesday["drifted"], friday["drifted"]) == ("tuesday", False, True)
    plain = stats.ks_2samp(values(run, "calibration"), values(run, "friday")).pvalue
    assert plain * (1 - 1e-9) <= friday["p_scores"] <= 3 * plain * (1 + 1e-9)
    assert "the scores rose" in cli("drift", "run", "--fail-on-drift", code=1).out
    cli("drift", "run", "--fail-on-drift", "--dataset", "tuesday")
    with pytest.raises(UserError, match="In friday"):
        run.drift(fail_on_drift=True)
    run.remove(dataset=list(BATCHES))
    assert "--unlabelled" in cli("drift", "run", code=2).err


def test_the_neighbours_are_the_nearest_and_come_back_when_lost(run, db, cli):
    def features(images):
        network, found = tiny_network(0), []
        head = [each for each in network.modules() if isinstance(each, torch.nn.Linear)][-1]
        with torch.no_grad(), head.register_forward_pre_hook(lambda _, x: found.append(x[0])):
            network(as_input(images))
        return found[0].numpy()

    def nearest():
        with Store.open(db) as store:
            found = nearest_training_images(RunResults(store, "run"), "friday", range(60))
        assert all(each.jpeg for row in found for each in row)
        return [row[0].source for row in found]

    rows = cdist(features(BATCHES["friday"]), features(FIT), "cosine").argmin(1)
    expected = [f"{FIT_LABELS[row]}/{row:02}.png" for row in rows]
    assert np.mean(np.array(nearest()) == expected) > 0.95  # float32 cannot part the closest ties
    before = nearest()
    with Store.open(db) as store:
        folder = store.files.root / store.dataset("run", "friday").folder
        neighbours_path(folder, store.run("run")).write_bytes(b"cut")
    with pytest.raises(UserError, match="score"):
        nearest()
    cli("score", "run")
    assert nearest() == before


def test_the_map_keeps_neighbours_together_and_goes_with_its_dataset(run, query):
    from sklearn.manifold import trustworthiness

    places = np.array(query("SELECT x, y FROM feature_map WHERE dataset = 'id' ORDER BY sample"))
    assert trustworthiness(run.features("id"), places, metric="cosine") > 0.9
    assert sum(len(each.x) for each in run.plot.map(by="camera", dataset="id").data) == 120
    run.remove(dataset="friday")
    assert ("friday",) not in query("SELECT DISTINCT dataset FROM feature_map")


def test_each_test_keeps_its_level_and_sees_its_own_kind_of_change():
    rng = np.random.default_rng(0)

    def p_values(shift, mix):
        return [
            two_sample.ks_test(rng.normal(size=80), rng.normal(shift, size=40)).p_value,
            two_sample.chi_squared_test(
                rng.multinomial(80, [0.5, 0.49, 0.01]), rng.multinomial(40, mix)
            ).p_value,
            two_sample.mmd_test(rng.normal(size=(40, 4)), rng.normal(shift, size=(20, 4))).p_value,
        ]

    clean = np.array([p_values(0, [0.5, 0.49, 0.01]) for _ in range(100)])
    assert ((clean <= 0.1).mean(0) <= 0.19).all()
    assert max(p_values(1.5, [0.05, 0.95, 0])) < 0.003


@pytest.fixture(scope="module")
def cifar(real_data, tmp_path_factory):
    """What a CIFAR-10 network makes of test images, of darkened ones and of textures."""
    images, labels = real.load(real_data, "cifar10-test", 3300)
    sets = {"dark": images[3000:] // 2, "textures": real.load(real_data, "textures", 60)[0]}
    run = Project(tmp_path_factory.mktemp("cifar") / "db", quiet=True).register(
        "run", list(real.networks(real_data, ["resnet20"])), size=32, mean=real.MEAN, std=real.STD
    )
    run.score(id=images[:3000], unlabelled=sets)

    def observed(name):
        scores = run.scores(dataset=name, score="avg_energy")["value"].to_numpy()
        return Observed(scores, run.logits(name).reshape(-1, 10).argmax(1), run.features(name))

    return {name: observed(name) for name in ("id", *sets)}, labels[:3000]


def part(observed, rows):
    return Observed(*(column[rows] for column in observed))


def drifted(old, new):
    return compare_sets("new", old, new, list("0123456789")).moved


def test_drift_of_real_images(cifar):
    sets, labels = cifar
    one_class = np.flatnonzero(labels == 1)[:300]
    rest = np.flatnonzero(labels != 1)
    # The reference has its due share of that class, from other images.
    old = part(sets["id"], np.r_[rest[:450], one_class[-50:]])
    assert "classes" in drifted(old, part(sets["id"], one_class[:-50]))
    old = part(sets["id"], slice(0, 1000))
    assert drifted(old, sets["dark"])
    mixed = zip(part(sets["id"], slice(1000, 1240)), sets["textures"], strict=True)
    assert drifted(old, Observed(*map(np.concatenate, mixed)))


@pytest.mark.slow
def test_clean_draws_of_real_images_seldom_drift(cifar):
    rng, everything = np.random.default_rng(0), cifar[0]["id"]
    draws = (np.split(rng.permutation(3000)[:600], 2) for _ in range(200))
    assert sum(bool(drifted(*(part(everything, rows) for rows in pair))) for pair in draws) <= 6
