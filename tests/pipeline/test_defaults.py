"""A flag or a keyword that is set to its default changes nothing."""

import inspect
import json

import numpy as np
import pytest

from pipeline import Project, Run
from pipeline.progress import Progress
from pipeline.training.plan import TrainOptions, plan_training
from store.db.files import Files
from tests.hub import tiny_hub_model
from tests.samples import NETS, make_images, tiny_network, write_noise, write_npz
from tests.test_front_ends import COMMANDS, keyword_of

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

PLAIN = {"size": 16, "mean": 0.5, "std": 0.25}
DIGESTS = (
    "SELECT digest FROM _store.members_data JOIN _store.runs_data USING (run_id) "
    "WHERE run = ? ORDER BY member"
)
SEEDED = f"{NETS}\ndef seeded():\n    torch.manual_seed(0)\n    return Tiny()"


def keywords_of(method, recorded):
    """The recorded settings that a method has keywords for."""
    names = inspect.signature(method).parameters
    return {name: value for name, value in recorded.items() if name in names and value is not None}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_flag_has_the_default_of_its_keyword(name):
    """Then no command can tell such a value from none. The tests below cover defaults of None."""
    methods = filter(None, (getattr(each, keyword_of(name), None) for each in (Project, Run)))
    for keywords in (inspect.signature(each).parameters for each in methods):
        for flag in (each for each in COMMANDS[name].params if each.opts[0].startswith("--")):
            keyword = keywords.get(keyword_of(flag.opts[0]))
            if keyword and keyword.default is not keyword.empty and not flag.required:
                assert str(flag.default or None) == str(keyword.default or None), flag.opts


@pytest.mark.parametrize(
    "given",
    [
        {"method": "ensemble"},
        {"method": "ensemble", "optimiser": "adamw", "milestones": [1]},
        {"method": "oe"},
        {"method": "bnn"},
        {"method": "bayes-oe"},
        {"method": "bayes-oe", "scaled_output": False},
        {"pretrained": True, **PLAIN},
        {"frozen": True},
    ],
    ids=str,
)
def test_each_default_of_a_training(tmp_path, db, given):
    (tmp_path / "nets.py").write_text(SEEDED)
    given = given | {"data": str(write_npz(tmp_path / "train.npz", 12))}
    if "oe" in given.get("method", ""):
        given["outliers"] = str(write_noise(tmp_path / "outliers.npy", 4))
    if given.get("frozen"):
        tiny_hub_model(tmp_path / "model")
        given["arch"] = f"hf:{tmp_path}/model"
    if given.get("pretrained"):
        given["arch"] = f"{tmp_path}/nets.py:seeded"

    def resolved(settings):
        recipe = plan_training(TrainOptions(settings), Files(db), Progress())
        return recipe.settings.in_effect(), recipe.spec, recipe.identity

    expected = resolved(given)
    for name, value in expected[0].items():
        assert resolved(given | {name: value}) == expected, name


def test_the_defaults_of_register_score_expand_and_calibrate(project, query):
    data = {"id": make_images(9, 1), "calibration": make_images(140, 2), "fit": make_images(60, 3)}

    def made(name, registering, scoring, expanding, calibrating):
        run = project.register(name, tiny_network(0), **PLAIN | registering)
        run.score(**data, with_=["ash", "dice", "nnguide"], **scoring)
        run.calibrate("avg_energy", **calibrating)
        views = run.expand(f"{name} views", by="views", **expanding)
        digests = query(DIGESTS, views.name)
        return run.scores()["value"], run.thresholds()["threshold"], digests

    expected = made("plain", {}, {}, {}, {})
    [(network,)] = query("SELECT network FROM _store.members_data LIMIT 1")
    [(scoring,)] = query("SELECT scoring FROM runs WHERE run = 'plain'")
    spec, scoring = json.loads(network), keywords_of(Run.score, json.loads(scoring))
    registering = keywords_of(Project.register, spec["preprocess"]) | {"head": spec["head"]}
    scoring = {name: value for name, value in scoring.items() if name not in data}
    assert {"temperature", "precision", "bank_size", "ash_percentile"} <= scoring.keys()
    found = made("stated", registering, scoring, {"members": 8}, {"seed": 0})
    np.testing.assert_array_equal(np.sort(found[0]), np.sort(expected[0]))
    assert (list(found[1]), found[2]) == (list(expected[1]), expected[2])
