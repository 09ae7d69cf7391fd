"""The commands and flags that `export`, `detect` and the store's files print work as printed."""

import re

import numpy as np
import pytest

from pipeline import UserError
from store.sql.sandbox import Limits, Sandbox
from store.wording import Flags, use_wording
from tests import samples
from tests.synthetic import add_run


def test_from_a_scored_run_to_its_first_verdicts(cli, follow, tmp_path):
    cli("register", "my run", *samples.write_models(tmp_path, members=1)[1])
    held = samples.write_npz(tmp_path / "held.npz", 60)
    cli("score", "my run", "--calibration", held, "--precision", "bfloat16")
    export = ["export", "my run", tmp_path / "my bundle", "--score", "energy", "--member", 1]
    follow(cli(*export, "--onnx", code=2).err)
    follow(cli(*export, code=2).err)
    [detected] = follow(cli(*export, "--no-onnx").err, SOURCE=held)
    assert "of 60" in detected.err
    [flag] = re.findall(r"--\w+", cli(*export, code=2).err)
    assert "Wrote the bundle" in cli(*export, flag, "--no-onnx").err


def test_a_damaged_file_names_the_command_that_rebuilds_it(cli, follow, project, db, tmp_path):
    cli("register", "r", *samples.write_models(tmp_path, members=1)[1])
    cli("score", "r", "--id", samples.write_npz(tmp_path / "id.npz", 5))
    before = project["r"].logits("id")
    for damage in (lambda path: path.write_bytes(b"cut"), lambda path: path.unlink()):
        damage(next(db.parent.glob("*.files/**/*logits*")))
        with use_wording(Flags()), pytest.raises(UserError) as refusal:
            project["r"].logits("id")
        follow(str(refusal.value))
        assert np.array_equal(project["r"].logits("id"), before)


def test_a_query_that_the_dashboard_stops_runs_in_the_shell(db, follow):
    add_run(db, samples=5)
    sandbox, query = Sandbox(Limits(seconds=0.001)), "SELECT run FROM runs"
    with use_wording(Flags(db)), pytest.raises(UserError) as refusal:
        sandbox.run(db, query)
    sandbox.close()
    assert "run" in follow(str(refusal.value), QUERY=query)[0].out
