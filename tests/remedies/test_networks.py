"""The commands and flags that training, expansion, tuning and experiments print work as printed."""

import re

import pytest

from tests.hub import tiny_hub_model
from tests.samples import NETS, PREPROCESS, write_models, write_noise, write_npz
from tests.synthetic import add_run

OWN = f"""{NETS}

class Backbone(Tiny):
    def forward(self, x):
        return self.features(x)


class TwoHeads(Tiny):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(12, 3)

    def forward(self, x):
        return self.fc(self.features(x)), self.other(self.features(x))


def seeded(kind):
    torch.manual_seed(0)
    network = kind()
    network.conv.bias = None
    return network


def backbone(): return seeded(Backbone)
def two_heads(): return seeded(TwoHeads)
"""
TINY = ["--arch", "own.py:Tiny", "--members", 1, "--epochs", 1]
EXPERIMENT = """
[train]
data = "train.npz"
arch = "own.py:Tiny"
epochs = 1
members = 1
[arms.plain]
[arms.other]
{other}
[datasets]
id = "test.npz"
ood = {{ far = "{far}" }}
"""


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "test", "more"]):
        write_npz(f"{name}.npz", 30, seed)
    write_noise("far.npy", 20)
    (tmp_path / "own.py").write_text(OWN)


@pytest.fixture
def experiment(tmp_path):
    def write(other="momentum = 0.5", far="far.npy"):
        (tmp_path / "mine.toml").write_text(EXPERIMENT.format(other=other, far=far))
        return "mine.toml"

    return write


def line_with(text, said):
    return next(line for line in said.splitlines() if text in line)


def test_train_and_expand_lead_to_scores(cli, follow, query):
    said = cli("train", "run", "--data", "train.npz", *TINY).err
    follow(line_with("Next:", said), SOURCE=["test.npz", "far.npy"])
    said = cli("expand", "run", "views", "--by", "views", "--members", 2).err
    follow(line_with("Next:", said), SOURCE=["test.npz", "far.npy"])
    assert query("SELECT DISTINCT run FROM metrics ORDER BY 1") == [("run",), ("views",)]
    said = cli("train", "run", "--validation", "test.npz").err
    follow(line_with("is measured while", said), SOURCE="test.npz")


def test_an_ensemble_is_expanded_by_way_of_a_run_of_one(cli, follow, tmp_path):
    tiny_hub_model(tmp_path / "model", list("abc"))
    cli("register", "two", "--model", "hf:model", "--model", "hf:model")
    follow(cli("expand", "two", "new", "--by", "views", code=2).err, RUN="one", MODEL="hf:model")
    assert "Next:" in cli("expand", "one", "new", "--by", "views", "--members", 2).err


def test_a_backbone_is_trained_with_heads(cli, follow, query):
    said = cli("register", "run", "--model", "own.py:backbone", *PREPROCESS, code=2).err
    follow(said, RUN="heads", SOURCE="train.npz")
    assert query("SELECT run, members FROM runs") == [("heads", 5)]


@pytest.mark.parametrize("task", ["multi_label_classification", "regression"])
def test_a_head_for_another_task_is_replaced(cli, follow, query, tmp_path, task):
    model, _ = tiny_hub_model(tmp_path / "model", list("wxyz"))
    model.config.problem_type = task
    model.save_pretrained("model")
    said = cli("register", "run", "--model", "hf:model", code=2).err
    follow(said, RUN="heads", SOURCE="train.npz")
    assert query("SELECT run, members FROM runs") == [("heads", 5)]


def test_the_logits_are_named_as_printed(cli):
    words = ["register", "run", "--model", "own.py:two_heads", *PREPROCESS]
    [flag] = re.findall(r"--logits \w+", cli(*words, code=2).err)
    assert "3 classes" in cli(*words, *flag.split()).err


def test_tuning_gets_its_id_images_and_a_new_test_set(cli, follow, query, tmp_path):
    cli("register", "run", *write_models(tmp_path, 1)[1])
    cli("score", "run", "--id", "test.npz", "--ood", "far.npy", "--with", "odin")
    said = cli("tune", "run", "--ood", "far", code=2).err
    follow(said.replace("held-out=SOURCE", "held-out=more.npz"))
    [flag] = re.findall(r"--id held-out", said)
    said = cli("tune", "run", "--ood", "far", "--score", "odin", *flag.split()).err
    follow(line_with("No OOD set is left", said), SOURCE=write_noise("near.npy", 20, seed=5))
    assert query("SELECT dataset FROM datasets WHERE role = 'ood'") == [("near",)]


def test_a_stale_experiment_is_refused_until_it_is_scored_again(cli, follow, query, experiment, db):
    add_run(db, members=1, samples=20)
    follow(cli("report", "--experiment", "mine", code=2).err, FILE=experiment())
    cli("train", "mine/plain/0", "--members", 2)
    said = cli("report", "--experiment", "mine", code=2).err
    assert "before members were added" in said
    follow(said)
    assert query("SELECT DISTINCT members FROM datasets WHERE run = 'mine/plain/0'") == [(2,)]
    cli("report", "--experiment", "mine")


@pytest.mark.parametrize("far", ["far.npy", pytest.param("other.npy", marks=pytest.mark.slow)])
def test_arms_on_different_images_are_not_compared(cli, follow, query, experiment, far):
    cli("experiment", experiment())
    write_noise(far, 25, seed=7)
    cli("score", "mine/plain/0", "--ood", f"far={far}", "--overwrite")
    said = cli("report", "--experiment", "mine", code=2).err
    assert "different images as 'far'" in said
    follow(said, FILE=experiment(far=far))
    assert query("SELECT samples FROM datasets WHERE dataset = 'far'") == [(25,), (25,)]


def test_the_arms_that_did_not_diverge_are_reported(cli, follow, experiment):
    said = cli("experiment", experiment("learning_rate = 1e30\nbatch_size = 10"), code=2).err
    [report] = follow(line_with("All other runs", said))
    assert "plain" in report.out
