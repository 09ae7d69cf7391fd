"""hf: runs outlast a version of transformers."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file

from pipeline import UserError
from tests.samples import ENVIRONMENT, make_images
from tests.transformers_versions import FIXTURES, IMAGES, RECORDED, save_model

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


def stored_weights(project, query, run):
    [(path,)] = query("SELECT weights FROM members WHERE run = ? AND member = 1", run)
    return load_file(project.db.with_name("ood.duckdb.files") / path)


@pytest.mark.parametrize("family", RECORDED)
def test_a_state_dict_of_either_version_gives_that_versions_logits(project, tmp_path, family):
    save_model(family, tmp_path / "model")
    versions = ["5.4", "5.27"]
    models = [f"hf:{tmp_path}/model={FIXTURES}/{family}-{each}.safetensors" for each in versions]
    found = project.register("run", models).score(ood={"odd": IMAGES}).logits("odd")
    expected = [np.load(FIXTURES / f"{family}-{each}.npy") for each in versions]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_weights_are_stored_as_save_pretrained_writes_them(project, query, tmp_path):
    save_model("dinov2", tmp_path / "model")
    theirs, arch = load_file(tmp_path / "model/model.safetensors"), f"hf:{tmp_path}/model"
    project.register("registered", arch)
    still = {"epochs": 1, "learning_rate": 1e-12, "members": 1}
    project.train("tuned", data=make_images(18), arch=arch, pretrained=True, **still)
    for run in ("registered", "tuned"):
        ours = stored_weights(project, query, run)
        assert ours.keys() == theirs.keys()
        for name in (each for each in theirs if "classifier" not in each):
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


def test_a_run_stored_under_the_state_dicts_names_loads_and_grows(project, tmp_path, monkeypatch):
    save_model("vit", tmp_path / "model")
    settings = {"data": make_images(18), "arch": f"hf:{tmp_path}/model", "pretrained": True}
    with monkeypatch.context() as patch:
        patch.setattr(
            "pipeline.models.architectures.hub.store_in_checkpoint_format", lambda _: None
        )
        run = project.train("run", members=1, epochs=1, **settings)
        before = run.score(ood={"odd": IMAGES}).logits("odd")
    run = project.train("run", members=2, **settings).score(ood={"odd": IMAGES, "few": IMAGES[1:]})
    np.testing.assert_allclose(run.logits("few")[0], before[0, 1:], atol=1e-5)


def test_the_revision_is_recorded(project, query, tmp_path, monkeypatch):
    commit, cached = "0123456789" * 4, tmp_path / "cache" / "models--some--model"
    save_model("vit", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    project.register("run", "hf:some/model")
    shutil.rmtree(cached)
    project["run"].expand("views", by="views", members=2)
    networks = query("SELECT network FROM _store.members_data")
    assert [json.loads(each)["revision"] for (each,) in networks] == [commit] * 3


def test_a_gated_model_is_refused_with_the_way_to_get_access(project, monkeypatch):
    class DeniedError(GatedRepoError):
        def __init__(self):
            Exception.__init__(self, "401 Client Error")

    def download(*_, **__):
        raise OSError("You are trying to access a gated repo.") from DeniedError()

    monkeypatch.setattr("transformers.utils.hub.cached_files", download)
    with pytest.raises(UserError, match=r"gated.*huggingface\.co/some/model.*hf auth login") as e:
        project.register("run", "hf:some/model")
    assert "connection" not in str(e.value)


@pytest.mark.parametrize("other_writes", [True, False])
def test_stores_and_bundles_pass_between_two_installed_versions(tmp_path, other_writes):
    """$OOD_TEST_TRANSFORMERS is a folder in which `pip install --target` put another version."""
    if not (folder := os.environ.get("OOD_TEST_TRANSFORMERS")):
        pytest.skip("OOD_TEST_TRANSFORMERS does not name a folder with another transformers")
    other = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([folder, ENVIRONMENT["PYTHONPATH"]])}
    for step, in_other in [("write", other_writes), ("check", not other_writes)]:
        line = [sys.executable, "-m", "tests.transformers_versions", step, tmp_path]
        subprocess.run(line, env=other if in_other else ENVIRONMENT, check=True)
