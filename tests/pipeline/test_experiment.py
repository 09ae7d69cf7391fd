import shutil

import duckdb
import pytest

from pipeline.data.text_files import read_toml
from pipeline.experiments.definition import SHIPPED
from pipeline.settings import with_underscores
from pipeline.training.settings import TrainSettings, layered
from store.analysis.experiments import summarise_experiment
from store.db.reader import Store
from tests.samples import NETS, write_noise, write_npz

FILE = """
seeds = [0, 1]

[train]
data = "train.npz"
outliers = "outliers.npy"
epochs = 1
members = 1

[arms.plain]

[arms.tuned]
method = "oe"
init = "plain"

[datasets]
id = "test.npz"
ood = { far = "gaussian::count=20" }
"""


@pytest.fixture
def file(tmp_path):
    write_npz(tmp_path / "train.npz")
    write_npz(tmp_path / "test.npz", seed=1)
    write_noise(tmp_path / "outliers.npy")
    (tmp_path / "mine.toml").write_text(FILE)
    return tmp_path / "mine.toml"


def test_arms_times_seeds_run_once_and_only_changed_ones_again(cli, file, db, query):
    assert cli("experiment", file, "--seed", 0).err.count("epoch 1/1") == 2
    result = cli("experiment", file)
    assert result.err.count("epoch 1/1") == 2
    assert "±" in result.out
    warnings = [line for line in result.err.splitlines() if line.startswith("Warning")]
    assert [each for each in warnings if "This training makes only" not in each] == []
    assert query("SELECT run, arm, config->>'init', config->'seeds' FROM runs ORDER BY run") == [
        ("mine/plain/0", "plain", None, "[1]"),
        ("mine/plain/1", "plain", None, "[1001]"),
        ("mine/tuned/0", "tuned", "mine/plain/0", "[1]"),
        ("mine/tuned/1", "tuned", "mine/plain/1", "[1001]"),
    ]
    # A warm start whose parent has been replaced since is no repeat of one whose parent has not.
    with duckdb.connect(replaced := shutil.copy(db, db.with_name("copy.duckdb"))) as store:
        store.execute("UPDATE _store.members_data SET digest = 'other' WHERE seed = 1")
    assert arms_of(replaced)[1:] == [["mine/tuned/0"], ["mine/tuned/1"]]
    file.write_text(FILE.replace('init = "plain"', ""))
    assert "--overwrite" in cli("experiment", file, "--seed", 0, code=2).err
    assert cli("experiment", file, "--seed", 0, "--overwrite").err.count("epoch 1/1") == 1
    with Store.open(db) as store:
        arms = {arm.name: arm.runs for arm in summarise_experiment(store, "mine").arms}
    assert arms == {
        "plain": ["mine/plain/0", "mine/plain/1"],
        "tuned (as set for seed 0)": ["mine/tuned/0"],
        "tuned (as set for seed 1)": ["mine/tuned/1"],
    }


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
@pytest.mark.slow
def test_tuned_runs_keep_their_settings_and_are_pooled_where_they_are_alike(cli, file, project, db):
    text = FILE.replace('[arms.tuned]\nmethod = "oe"\ninit = "plain"', "")
    text = text.replace("ood = {", 'ood = { near = "near.npz",')
    write_npz(file.with_name("near.npz"), seed=2)
    file.write_text(f'{text}[scores]\nuse_fit = true\nwith = ["ash"]\nash_percentile = 1')
    cli("experiment", file)
    first, second = project["mine/plain/0"], project["mine/plain/1"]

    def pooled():
        with Store.open(db) as store:
            experiment = summarise_experiment(store, "mine")
        [arm] = experiment.arms
        assert experiment.datasets == ["id", "far"]
        assert experiment.columns[0].datasets == ("far",)
        return {score for score, _, _ in arm.metrics} & {"avg_ash", "avg_energy"}

    assert first.tune(ood="near", score="ash").to_frame()["after"].item() != 1
    assert pooled() == {"avg_energy"}
    second.tune(ood="near", score="ash")
    assert pooled() == {"avg_energy", "avg_ash"}
    tuned = first.metrics()
    assert "keeps its tuned ash_percentile" in cli("experiment", file, "--seed", 0).err
    assert first.metrics().equals(tuned)
    assert "in place of the tuned" in cli("experiment", file, "--seed", 0, "--overwrite").err
    assert "since tuning: ash_percentile" in " ".join(cli("report", first.name).out.split())


def arms_of(db):
    with Store.open(db) as store:
        return [arm.runs for arm in summarise_experiment(store, "mine").arms]


@pytest.mark.slow
def test_seeds_of_an_edited_network_are_not_pooled(project, file, db):
    code = file.with_name("nets.py")
    code.write_text(NETS)
    file.write_text(FILE.replace("[arms.plain]", '[arms.plain]\narch = "nets.py:Tiny"'))
    report = project.experiment(file, seed=0)
    assert set(report.to_frame()["arm"]) == {"plain", "tuned"}
    code.write_text(NETS.replace("torch.relu", "torch.sigmoid"))
    project.experiment(file, seed=[1])
    assert arms_of(db) == [["mine/plain/0"], ["mine/plain/1"], ["mine/tuned/0"], ["mine/tuned/1"]]


def test_other_forms_and_score_versions_are_not_pooled(project, file, db):
    def groups_after(table, change):
        with duckdb.connect(db) as store:
            last = "SELECT max(run_id) FROM _store.runs_data"
            store.execute(f"UPDATE _store.{table} SET {change} WHERE run_id = ({last})")
        return len(arms_of(db))

    file.write_text(FILE.replace('[arms.tuned]\nmethod = "oe"\ninit = "plain"', ""))
    project.experiment(file)
    form = "config = json_merge_patch(config, json_object('scaled_output', {}))"
    assert groups_after("runs_data", form.format("true")) == 2
    assert groups_after("runs_data", form.format("NULL")) == 1
    version = """scoring = json_merge_patch(scoring, '{"versions": {"vim": 99}}')"""
    assert groups_after("runs_data", version) == 2


def test_what_is_deleted_from_the_file_leaves_the_table(cli, file, query, db):
    one_run = FILE.replace("[0, 1]", "[0]").replace(
        '[arms.tuned]\nmethod = "oe"\ninit = "plain"', ""
    )
    file.write_text(one_run + "[scores]\ntemperature = 50")
    cli("experiment", file)
    file.write_text(one_run.replace("far =", "renamed ="))
    assert "leaves out 'far'" in cli("experiment", file, "--overwrite").err
    assert query("SELECT dataset FROM datasets ORDER BY 1") == [("far",), ("id",), ("renamed",)]
    with Store.open(db) as store:
        assert summarise_experiment(store, "mine").datasets == ["id", "renamed"]
    assert query("SELECT scoring->>'temperature' FROM runs") == [("1.0",)]


def test_a_diverged_run_does_not_stop_the_others(cli, file, query):
    arms = "[arms.plain]\nlearning_rate = 1e30\nbatch_size = 10\n[arms.sound]"
    file.write_text(FILE.replace("[arms.plain]", arms))
    error = cli("experiment", file, "--seed", 0, code=2).err.splitlines()[-1]
    assert "mine/plain/0: Chain 1 diverged" in error
    assert "mine/tuned/0: It starts from" in error
    assert query("SELECT DISTINCT run FROM metrics") == [("mine/sound/0",)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", "Did you mean 'epochs'"),
        ('outliers = "outliers.npy"', "", "--outliers"),
        ("test.npz", "tset.npz", "test.npz"),
        ("[0, 1]", "[1, 1]", "listed twice"),
        ('init = "plain"', 'init = "tuned"', "Put it after"),
        ('init = "plain"', 'arch = "wrm-10-1"', "Unknown architecture"),
        ('"train.npz"', '"train.npz::classes=a,b"', "classes that the run lacks"),
        ("[datasets]", "[scores]\nash_percentile = 70\n[datasets]", 'with = ["ash"]'),
        ("[datasets]", '[scores]\nwith = "asch"\n[datasets]', "Unknown optional score"),
        ("[datasets]", '[scores]\nwith = "patch_knn"\n[datasets]', "use_fit = true"),
        ("[arms.plain]", "[arms.plain", "not valid TOML"),
    ],
)
def test_a_mistake_anywhere_stops_it_before_any_training(cli, file, db, old, new, message):
    file.write_text(FILE.replace(old, new))
    assert message in cli("experiment", file, code=2).err
    assert not db.exists()


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_the_shipped_files_have_valid_settings(path):
    file = read_toml(path)
    for table in file["arms"].values():
        given = layered(with_underscores(file.get("train", {})), with_underscores(table))
        assert TrainSettings.resolve(given).epochs == given["epochs"]
