"""The paired tests that a run keeps: they spare a report the samples, and never change it."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from store.analysis import comparison
from store.analysis.comparison import _cache_path
from store.analysis.run_results import RunResults
from store.db.files import Files
from tests.samples import ENVIRONMENT

_RNG = np.random.default_rng(0)
ID, NEAR, FAR = (_RNG.normal(shift, 1, 200) for shift in (0, 1, 2))


def scores(values, bonus=0.0):
    """Two scores that go together, so that a small lead is real."""
    return {"a": values, "b": values + bonus}


def imported(project, on_near, **more):
    return project.import_scores("r", id=scores(ID), ood={"near": on_near}, higher="ood", **more)


@pytest.fixture
def run(project):
    return imported(project, scores(NEAR, 0.05))


@pytest.fixture
def path(db):
    return _cache_path(Files(db), "r")


def computed_afresh(run, path):
    path.unlink()
    return run.compare().to_frame()


def test_a_report_reads_no_samples(run, monkeypatch):
    monkeypatch.delattr(RunResults, "values")
    auroc = roc_auc_score(np.arange(400) >= 200, np.r_[ID, NEAR + 0.05])
    best, lead, *_ = run.report().verdict
    assert best == f"Best: b, with a mean AUROC of {auroc:.2%} on near."
    assert lead.startswith("Its lead is significant")


@pytest.mark.parametrize("change", ["none", "added", "removed"])
def test_what_is_kept_follows_the_run_and_equals_what_is_computed(project, run, path, change):
    if change != "none":
        project.import_scores("r", ood={"far": scores(FAR, -1)}, higher="ood")
    if change == "removed":
        project.remove("r", dataset="near")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(RunResults, "values")
        assert run.report().verdict[0].startswith("Best: b" if change == "none" else "Best: a")
    assert run.compare().to_frame().equals(computed_afresh(run, path))


def test_a_file_of_other_results_is_ignored_even_if_every_metric_is_the_same(project, run, path):
    before, metrics = path.read_bytes(), run.metrics()
    imported(project, {"a": NEAR, "b": NEAR[::-1] + 0.05}, overwrite=True)
    assert run.metrics().equals(metrics)
    path.write_bytes(before)
    assert run.report().verdict[1].startswith("Its lead may be chance")


@pytest.mark.parametrize(
    "spoil", [lambda b: b[:40], lambda b: b.replace(b"0.7", b"0.9"), lambda _: b"{}", None]
)
def test_a_damaged_file_is_ignored_and_a_report_writes_none(run, path, spoil):
    expected = run.report().verdict
    spoilt = spoil and spoil(path.read_bytes())
    assert spoilt != path.read_bytes()
    path.unlink()
    if spoilt:
        path.write_bytes(spoilt)
    assert run.report().verdict == expected
    assert (path.read_bytes() if path.exists() else None) == spoilt


def test_results_are_stored_even_if_the_file_cannot_be_written(project, run, path):
    path.unlink()
    path.mkdir()  # which, unlike a permission, also stops root
    project.import_scores("r", ood={"far": scores(FAR, -1)}, higher="ood")
    assert run.report().verdict[0].endswith("over 2 OOD sets.")


def test_nothing_is_kept_of_a_run_without_ood_sets_or_with_too_many_values(
    project, run, path, monkeypatch
):
    project.remove("r", dataset="near")
    assert not path.exists()
    monkeypatch.setattr(comparison, "MOST_VALUES", 799)
    imported(project, scores(NEAR))
    assert not path.exists()
    assert "tests its lead" in run.report().verdict[1]


def test_the_report_command_needs_neither_numpy_nor_other_commands(run, db):
    unneeded = {"numpy", "pipeline.training.settings"}
    code = (
        "import atexit, sys; from pipeline.cli import main; "
        f"atexit.register(lambda: print({unneeded} & set(sys.modules), file=sys.stderr)); main()"
    )
    arguments = [sys.executable, "-c", code, "report", "--db", db]
    done = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "Its lead is significant" in done.stdout
    assert done.stderr == "set()\n"
