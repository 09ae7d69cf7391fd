"""Members from one network, through the public API."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.nn import functional

from pipeline import Detector, Project, ResultWarning, UserError
from pipeline.device import Compute
from pipeline.expansion.laplace import LastLayer, Posterior
from pipeline.models.engines.pytorch import fastest_torch_engine
from pipeline.models.members import load_network
from store.db.files import Files
from store.db.reader import find_run
from tests import samples
from tests.synthetic import add_run

WAYS = ("dropout", "laplace", "views")
INPUT = {"size": 16, "mean": 0.5, "std": 0.25, "classes": ["a", "b", "c"]}
IMAGES, LABELS = samples.make_images(64, seed=1)
FIT, FIT_LABELS = samples.make_images(150, seed=3)
FIT_SET = {"images": FIT, "labels": FIT_LABELS}

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


class Dropping(nn.Module):
    """Has dropout of channels, a layer of rate 0, and dropout by a function."""

    def __init__(self, rate=0.25):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.bn = nn.Conv2d(3, 12, 3, 2), nn.BatchNorm2d(12)
        self.channels, self.idle, self.rate = nn.Dropout2d(rate), nn.Dropout(0), rate
        self.fc = nn.Linear(12, 3)
        self.fc.weight.data *= 8

    def features(self, x):
        maps = self.idle(self.channels(self.bn(self.conv(x)).relu()))
        return functional.dropout(maps, self.rate, self.training).mean((2, 3))

    def forward(self, x):
        return self.fc(self.features(x))


def networks(project, run):
    members = find_run(project.db, run).members
    return [load_network(Files(project.db), run, each) for each in members]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A run for each way, scored after its parent was removed."""
    project = Project(tmp_path_factory.mktemp("expanded") / "ood.duckdb", quiet=True)
    parent = project.register("one", Dropping(), **INPUT)
    runs = [parent.expand(by, by=by, members=3, fit=FIT_SET) for by in WAYS]
    parent.remove()
    for run in runs:
        run.score(id=IMAGES, shift={"some": IMAGES[:40:3][::-1].copy()}, batch_size=5, knn_k=3)
    return project


@pytest.fixture
def copied(store, project):
    shutil.copy(store.db, project.db)
    shutil.copytree(f"{store.db}.files", f"{project.db}.files")
    return project


@pytest.mark.parametrize("by", WAYS)
def test_a_score_depends_on_neither_batch_nor_order(store, by):
    logits = store[by].logits("id")
    np.testing.assert_allclose(store[by].logits("some"), logits[:, :40:3][:, ::-1], atol=1e-5)
    p = special.softmax(logits.astype(float), -1)
    expected = special.entr(p.mean(0)).sum(-1) - special.entr(p).sum(-1).mean(0)
    found = store[by].scores(dataset="id", score="mutual_information").sort_values("sample")
    np.testing.assert_allclose(found.value, expected, atol=1e-9)
    assert expected.min() > 0
    assert len(store[by].scores(dataset="id", score="avg_fused")) == len(IMAGES)


@pytest.mark.parametrize("by", WAYS)
@pytest.mark.slow
def test_a_bundle_repeats_the_scores(copied, tmp_path, by):
    run = copied[by]
    run.calibrate("avg_fused", split="50%", false_alarm=0.2)
    run.export(tmp_path / "bundle", "avg_fused")
    detector = Detector(tmp_path / "bundle")
    stored = run.scores(dataset="id", score="avg_fused").sort_values("sample").value.to_numpy()
    np.testing.assert_allclose(detector.detect(IMAGES).score, stored, 1e-3, 1e-3)
    np.testing.assert_allclose(detector.detect(IMAGES[7]).score, stored[7:8], 1e-3, 1e-3)
    assert json.loads((tmp_path / "bundle/bundle.json").read_text())["rebuildable"]


@torch.no_grad()
def test_views_are_the_image_its_mirror_and_a_shift(store):
    network, x = Dropping().eval(), samples.as_input(IMAGES)
    shifted = functional.pad(x, (1, 0, 1, 0), "reflect")[..., :16, :16]
    expected = torch.stack([network(each) for each in (x, x.flip(-1), shifted)])
    np.testing.assert_allclose(store["views"].logits("id"), expected, atol=1e-5)


@torch.no_grad()
def test_dropout_members_have_one_mask_in_each_place(store):
    plain, x = Dropping().eval(), samples.as_input(IMAGES)
    maps = plain.bn(plain.conv(x)).relu()
    for network, logits in zip(
        networks(store, "dropout"), store["dropout"].logits("id"), strict=True
    ):
        channels, units = (each.scale for each in network.variation.masks)
        assert (channels.shape, units.shape) == ((1, 12, 1, 1), (1, 12, 7, 7))
        assert units.unique().tolist() == pytest.approx([0, 1 / 0.75])
        assert float((units == 0).float().mean()) == pytest.approx(0.25, abs=0.06)
        expected = plain.fc((maps * channels * units).mean((2, 3)))
        np.testing.assert_allclose(logits, expected, atol=1e-5)


@torch.no_grad()
def test_laplace_members_are_draws_on_one_backbone(store):
    network = Dropping().eval()
    fit, features = (network.features(samples.as_input(each)).double() for each in (FIT, IMAGES))
    layer = LastLayer(network.fc.weight.double(), network.fc.bias.double(), torch.eye(3).double())
    posterior = Posterior(layer, [fit])
    draws = [posterior.sample(np.random.default_rng([0, member])) for member in (1, 2, 3)]
    expected = torch.stack([each.logits(features) for each in draws])
    np.testing.assert_allclose(store["laplace"].logits("id"), expected, atol=1e-4)
    folder = Files(store.db).run_folder("laplace")
    assert len(list(folder.rglob("*.features.npy"))) == 3  # the fit data, and two datasets


@pytest.mark.parametrize("by", ["dropout", "views"])
def test_varied_members_run_on_the_fast_engine(store, by):
    plain = networks(store, "laplace")[0]
    forms = {
        fastest_torch_engine(each, Compute(torch.device("cpu"))).form
        for each in (plain, networks(store, by)[2])
    }
    assert forms in ({"fused"}, {"folded"})


@pytest.mark.parametrize("by", ["laplace", "views"])
def test_repeating_it_mends_weights_and_adds_members(copied, by):
    parent, before = copied.register("one", Dropping(), **INPUT), copied[by].logits("id")
    path = Files(copied.db).root / copied[by].members().weights[1]
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match=r"member 2 .* damaged.*repeat its `expand`"):
        copied[by].score()
    with pytest.raises(UserError, match="already exists, from another network, settings or fit"):
        parent.expand(by, by=by, fit=FIT[:9])
    run = parent.expand(by, by=by, members=4, fit=FIT_SET)
    run.remove(dataset="some")
    after = run.score(id=IMAGES, fit=FIT_SET).logits("id")
    assert len(after) == 4
    np.testing.assert_array_equal(after[:3], before)


def test_a_trained_parent_hands_on_its_dropout_and_its_images(cli, project, tmp_path):
    data = samples.write_npz(tmp_path / "train.npz", 30)
    cli("train", "one", "--data", data, "--arch", "cnn", "--size", 16, "--dropout", 0.3,
        "--members", 1, "--epochs", 1)  # fmt: skip
    assert "in 1 place, at 0.3" in cli("expand", "one", "masked", "--by", "dropout").err
    assert "on 30 images" in cli("expand", "one", "drawn", "--by", "laplace", "--members", 2).err
    assert "already exists" in cli("train", "drawn", "--data", data, code=2).err
    cli("remove", "one")
    assert len(project["masked"].members()) == 8
    for run in ("masked", "drawn"):
        with pytest.raises(UserError, match="are the same images"):
            project[run].score(calibration=data, no_fit=True)


def test_laplace_takes_the_features_that_the_parent_has(project):
    network = Dropping()
    network.fc = nn.Linear(12, 5)
    parent = project.register("one", network, outputs=[4, 0, 1], **INPUT)
    with pytest.raises(UserError, match=r"needs the training images.*fit=SOURCE"):
        parent.expand("drawn", by="laplace")
    parent.score(id=IMAGES[:4], fit=FIT[:6])
    with pytest.warns(ResultWarning, match="posterior is so wide"):
        run = parent.expand("drawn", by="laplace", members=2)
    parent.remove()
    for member in networks(project, "drawn"):
        same = (member.body.fc.weight == network.fc.weight).all(1)
        assert same.tolist() == [False, False, True, True, False]
    with pytest.raises(UserError, match="are the same images"):
        run.score(calibration=FIT[:6].copy(), no_fit=True)


class Tokens(nn.Module):
    """Has the batch on its second axis, alpha dropout, and dropout that is always on."""

    def __init__(self):
        super().__init__()
        self.embed, self.alpha, self.fc = nn.Linear(48, 40), nn.AlphaDropout(0.2), nn.Linear(40, 3)

    def forward(self, x):
        tokens = self.alpha(self.embed(x.permute(2, 0, 1, 3).flatten(2)))
        return self.fc(functional.dropout(tokens.mean(0)))


@torch.no_grad()
def test_masks_fit_any_layout_and_mend_dropout_that_stays_on(project):
    parent = project.register("one", Tokens(), **INPUT)
    for by in ("views", "laplace"):
        with pytest.raises(UserError, match="varying scores, since dropout stays on"):
            parent.expand(by, by=by)
    parent.expand("masked", by="dropout", members=2)
    member, x = networks(project, "masked")[0], samples.as_input(IMAGES[:5])
    np.testing.assert_allclose(member(x[3:4])[0], member(x)[0][3:4], atol=1e-5)
    values = torch.ones(16, 1, 40)
    theirs = functional.alpha_dropout(values, 0.2, training=True).unique()
    np.testing.assert_allclose(member.variation.masks[0](values).unique(), theirs, atol=1e-6)


class StochasticDepth(nn.Identity):
    pass


class Auxiliary(Dropping):
    def forward(self, x):
        self.channels(x)
        return self.fc(self.conv(x).mean((2, 3)))


def plain(*more):
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 3), *more)


@pytest.mark.parametrize(
    ("make", "by", "cause"),
    [
        (lambda: Dropping(0), "dropout", "no dropout.*have the rate 0.*by='laplace'"),
        (lambda: plain(StochasticDepth()), "dropout", "no dropout.*Stochastic depth does not"),
        (Auxiliary, "dropout", "no dropout that reaches its logits.*for other outputs"),
        (lambda: plain(nn.Tanh()), "laplace", "not the output of a linear layer"),
        (lambda: [plain(), plain()], "views", "an ensemble of 2 members already"),
    ],
)
def test_a_network_that_cannot_be_expanded_is_told_why(project, make, by, cause):
    with pytest.raises(UserError, match=cause):
        project.register("one", make(), **INPUT).expand("new", by=by)
    assert list(project) == ["one"]
    assert not Files(project.db).run_folder("new").exists()


def test_bad_requests_are_refused(cli, project, tmp_path):
    from pipeline.models.builtin import small_cnn

    add_run(project.db, "imported", members=1, samples=20)
    torch.save(small_cnn(3).state_dict(), tmp_path / "cnn.pt")
    project.register("one", f"cnn={tmp_path}/cnn.pt", **INPUT)
    for arguments, cause in [
        ("imported new --by views", "was imported"),
        ("one one --by views --overwrite", "another name"),
        ("one imported --by views", "already exists"),
        ("one new --by view", "Did you mean 'views'"),
        ("one new --by views --members 1", "greater than or equal to 2"),
        ("one new --by views --members 10 --no-mirror", "can be 9 at most"),
        ("one new --by laplace --dropout 0.1", "--dropout does nothing with --by laplace"),
        ("one new --by dropout", "give --dropout RATE"),
    ]:
        assert cause in " ".join(cli("expand", *arguments.split(), code=2).err.split())
    cli("expand", "one", "imported", "--by", "dropout", "--dropout", 0.5, "--overwrite")
    assert project["imported"].datasets().empty


def test_the_next_step_asks_for_fit_data_that_was_in_memory(project, cli):
    project.register("one", Dropping(), **INPUT).score(id=IMAGES[:8], fit=FIT_SET)
    for by, asks in (("views", True), ("laplace", False)):
        done = cli("expand", "one", by, "--by", by, "--members", 2)
        assert ("--fit SOURCE" in done.err) == asks
        project[by].score(id=IMAGES[:8], fit=FIT_SET if asks else None)
