"""Results as DataFrames, and the store as a whole, from Python."""

import urllib.request

import duckdb
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pipeline import Project, UserError
from tests.app.server import free_port
from tests.stored import unpack, write_nothing
from tests.synthetic import add_run, reference_scores


def test_frames_have_the_views_columns_and_keywords_narrow_them(project):
    add_run(project.db, "other", members=1, samples=10)
    data, run = add_run(project.db, "o'brien"), project["o'brien"]
    ids, far = (reference_scores(data[name][0]) for name in ("id", "far"))
    for view in ("metrics", "scores", "samples", "predictions", "ablation", "members", "datasets"):
        found, whole = getattr(run, view)(), project.sql(f"FROM {view} WHERE run = 'o''brien'")
        assert (list(found), len(found)) == (list(whole), len(whole))
    values = run.scores(dataset="id", score="energy", member=np.int64(2))["value"]
    np.testing.assert_allclose(values, ids["energy", 2])
    [auroc] = run.metrics(dataset=["far"], score="avg_energy", member=None)["auroc"]
    both = [*ids["avg_energy", None], *far["avg_energy", None]]
    assert auroc == pytest.approx(roc_auc_score([0] * 300 + [1] * 300, both))
    assert run.metrics(member=None)["member"].isna().all()
    assert set(run.metrics(member=[1, 3])["member"]) == {1, 3}
    assert {tuple(each) for each in run.ablation(members=[3, 1])["members"]} == {(1, 3)}


@pytest.mark.parametrize(
    ("narrowing", "message"),
    [
        ({"score": "enrgy"}, "Did you mean 'energy'"),
        ({"dataset": "farr"}, "Did you mean 'far'"),
        ({"member": 0}, "from 1 to 3"),
        ({"scores": "energy"}, "Did you mean 'score'"),
        ({"auroc": "high"}, "Cannot narrow"),
    ],
)
def test_a_misspelt_name_is_an_error_and_not_an_empty_table(project, narrowing, message):
    add_run(project.db, samples=10)
    with pytest.raises(UserError, match=message):
        project["run"].metrics(**narrowing)


def test_a_project_lists_shows_and_removes_its_runs(db, monkeypatch):
    monkeypatch.setenv("OOD_DB", str(db))
    project = Project()
    assert (list(project), len(project.runs())) == ([], 0)
    add_run(db, "<b>", samples=10)
    run = project["<b>"]
    assert "<b>" in project
    assert "&lt;b&gt;" in project._repr_html_()
    assert "3 members" in repr(run)
    run.remove(dataset=[])
    run.remove(dataset="far")
    assert project.runs()["datasets"].tolist() == ["id, near"]
    run.remove()
    assert list(project) == []


def test_a_users_table_keeps_its_name_when_a_later_view_takes_it(project, capsys):
    unpack("format-1", project.db.parent)
    with duckdb.connect(project.db) as connection:
        connection.execute("CREATE TABLE score_info AS SELECT 7 AS mine")
    for _ in ("through a copy", "migrated"):
        assert project.sql("FROM score_info")["mine"].tolist() == [7]
        assert "_store.score_info" in capsys.readouterr().err
        assert project["trained"].score_info(score="avg_knn")["member_score"].tolist() == ["knn"]
        write_nothing(project.db)


def test_a_read_write_connection_of_this_process_is_named_and_loses_nothing(project):
    add_run(project.db, samples=10)
    with duckdb.connect(project.db) as connection:
        connection.execute("CREATE TABLE mine AS SELECT 1 AS x")
        with pytest.raises(UserError, match="read-write"):
            project.remove("run")
    project.remove("run")
    assert project.sql("FROM mine")["x"].tolist() == [1]


def test_the_dashboard_starts_in_the_background(project):
    dashboard = project.app(port=free_port(), no_browser=True)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        assert direct.open(f"{dashboard.url}/_stcore/health").read() == b"ok"
    finally:
        dashboard.stop()
    with pytest.raises(OSError, match="refused"):
        direct.open(dashboard.url)
