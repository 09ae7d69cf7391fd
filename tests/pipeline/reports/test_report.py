import csv
import io
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from scipy import stats

from pipeline import Project, UserError
from pipeline.reports.tables import Number, ReportTable, table_lines
from tests.samples import ENVIRONMENT
from tests.synthetic import add_run

NAMES = ["=SUM(1)", "<b>it's</b> $x$", "../a_b | 50% *c*"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "ood.duckdb"
    datasets = {"id": ("id", 7, None)} | {n: ("ood", 2 + i, None) for i, n in enumerate(NAMES)}
    add_run(path, NAMES[1], datasets=datasets)
    for seed in range(3):
        add_run(path, f"e{seed}", members=2, samples=80, seed=seed, experiment="trial", arm="a")
    add_run(path, "lone", members=1, samples=80, experiment="trial", arm="b")
    return path


@pytest.fixture
def db(store):
    return store


def test_csv_and_json_hold_the_same_numbers_as_the_metrics_view(cli, query):
    records = json.loads(cli("report", NAMES[1], "--format", "json").out)["runs"]
    rows = list(csv.DictReader(io.StringIO(cli("report", NAMES[1], "--format", "csv").out)))
    assert [float(row["value"]) for row in rows] == [record["value"] for record in records]
    assert {row["dataset"] for row in rows} == {"OOD mean", "id", "'=SUM(1)", *NAMES[1:]}
    found = {(r["score"], r["dataset"]): r for r in records if r["metric"] == "fpr95_id_pos"}
    expected = query(
        "SELECT score, dataset, avg(fpr95_id_pos), 2 * stddev_samp(fpr95_id_pos) FROM metrics "
        "WHERE run = ? GROUP BY ALL",
        NAMES[1],
    )
    for score, dataset, mean, spread in expected:
        record, best = found[score, dataset], min(r[2] for r in expected if r[1] == dataset)
        assert (record["value"], record["two_std"]) == pytest.approx((mean, spread))
        assert not record["best"] or mean == pytest.approx(best)
    assert {r["dataset"] for r in found.values() if r["best"]} == {"OOD mean", *NAMES}


def test_the_table_names_both_conventions_and_shows_percentages(cli, query):
    text = cli("report", NAMES[1], "--all").out
    assert all(name in text for name in ["fpr95_id_pos", "fpr95_ood_pos", "Error, %", *NAMES])
    [(mean,)] = query(
        "SELECT avg(auroc) FROM metrics WHERE run = ? AND score = 'avg_energy'", NAMES[1]
    )
    assert re.search(r"avg_energy +(\S+?)\*? ", text)[1] == f"{100 * mean:.2f}"


def test_names_stay_text_in_markdown_and_latex(cli):
    text = cli("report", NAMES[1], "--format", "markdown").out
    page = MarkdownIt().enable("table").render(text)
    header = re.findall(r"<th(?: [^>]*)?>(.*?)</th>", page)[3:6]
    assert header == ["=SUM(1)", "&lt;b&gt;it's&lt;/b&gt; $x$", "../a_b | 50% *c*"]
    latex = cli("report", NAMES[1], "--format", "latex").out
    assert r"\textless{}b\textgreater{}it's\textless{}/b\textgreater{} \$x\$" in latex
    assert r"../a\_b \textbar{} 50\% {*}c{*} \\" in latex
    assert latex.count("{") == latex.count("}")


def test_an_experiment_gives_mean_and_standard_error_and_the_parts_add_up(cli, query):
    found = json.loads(cli("report", "--experiment", "trial", "--format", "json").out)
    at = {(r["arm"], r["score"], r["dataset"], r["metric"]): r for r in found["experiments"]}
    means = query(
        "SELECT avg(fpr95_ood_pos) FROM metrics WHERE run LIKE 'e_' AND score = 'ens_entropy' "
        "GROUP BY run"
    )
    record = at["a", "ens_entropy", "OOD mean", "fpr95_ood_pos"]
    assert (record["value"], record["standard_error"], record["repeats"]) == pytest.approx(
        (np.mean(means), stats.sem(means, axis=None), 3)
    )
    total, *parts = (
        at["a", score, "far", "mean_nats"]["value"]
        for score in ("ens_entropy", "avg_entropy", "mutual_information")
    )
    assert total == pytest.approx(sum(parts))
    assert at["b", "ens_entropy", "far", "auroc"]["standard_error"] is None
    assert "Epistemic part" in cli("report", "--all").out


@pytest.mark.parametrize("suffix", ["txt", "csv", "json", "md", "tex"])
def test_a_saved_report_is_what_the_command_prints(cli, db, tmp_path, suffix):
    form = {"txt": "table", "md": "markdown", "tex": "latex"}.get(suffix, suffix)
    report = Project(db)[NAMES[1]].report(metric="aupr_in", score=["msp", "avg_msp"])
    flags = ["--metric", "aupr_in", "--score", "msp", "--score", "avg_msp", "--format", form]
    file = report.save(tmp_path / "new" / f"report.{suffix}")
    printed = cli("report", NAMES[1], *flags).out
    # Only the advice is in each front end's own words.
    saved, printed = (
        re.sub("Next: .*|--all|all=True", "", each)
        for each in (file.read_bytes().decode(), printed)
    )
    assert saved == printed


def test_a_report_as_a_frame_and_in_a_notebook(db, query):
    project = Project(db)
    report = project.report(NAMES[1], metric="auroc")
    frame = report.to_frame().query("model == 'ensemble' and dataset == '=SUM(1)'")
    expected = query(
        "SELECT score, auroc FROM metrics WHERE dataset = '=SUM(1)' AND member IS NULL"
    )
    assert dict(zip(frame.score, frame.value, strict=True)) == dict(expected)
    page = BeautifulSoup(report._repr_html_(), "html.parser")
    assert page.h2.text.startswith(NAMES[1])
    assert [each.text for each in page.table.find_all("th")][3:] == NAMES
    assert f"{100 * frame.value.max():.2f}" in [each.text for each in page.find_all("b")]
    assert not page.find("script")
    both = report + project.report(experiment="trial")
    assert repr(both).startswith(repr(report))
    assert "Experiment trial" in repr(both)
    assert set(project.report(experiment="trial").to_frame().arm) == {"a", "b"}


def test_a_comparison_from_python(cli, db):
    found = Project(db)["e0"].compare(score=["msp", "avg_energy"], member=2)
    flags = ["--score", "msp", "--score", "avg_energy", "--member", 2, "--format", "csv"]
    printed = pd.read_csv(io.StringIO(cli("compare", "e0", *flags).out))
    pd.testing.assert_frame_equal(found.to_frame(), printed)
    assert list(found.held_out().dataset) == ["near", "far"]
    assert "<td" in found._repr_html_()
    assert "msp, member 2" in repr(found)
    assert "Distance from the best" in found.render("html")


def test_a_report_refuses_what_it_cannot_give(tmp_path):
    database = tmp_path / "own.duckdb"
    add_run(database, members=1, samples=20)
    project = Project(database)
    report = project.report()
    with pytest.raises(UserError, match="gives no format"):
        report.save(tmp_path / "report.pdf")
    with pytest.raises(UserError, match="Did you mean 'latex'"):
        report.render("latx")
    with pytest.raises(UserError, match="Cannot write"):
        report.save(tmp_path, format="csv")
    with pytest.raises(UserError, match=r"member=\[1\] and all_members=True"):
        project.compare("run", member=1, all_members=True)
    add_run(database, members=1, samples=20, seed=1)
    with pytest.raises(UserError, match="has changed"):
        report.save(tmp_path / "report.html")
    assert not list(tmp_path.glob("report.*"))


def test_a_wide_table_goes_on_below_with_nothing_cut_off():
    table = ReportTable(
        "", ["Score", *"abcdef"], [["名前", *(Number(f"{n}.00000") for n in range(6))]]
    )
    lines = list(table_lines(table, 30))
    assert max(map(len, lines)) <= 30
    assert re.findall(r"\d\.00000", "".join(lines)) == [f"{n}.00000" for n in range(6)]
    assert sum(line.startswith("名前") for line in lines) == 3


def test_sql_formats(cli):
    text = "-- a comment\nSELECT 1 / 3 AS x, NULL AS n, 'a,\"b\"' AS x, [1, 2] AS l, '=1' AS f"
    assert cli("sql", text, "--format", "csv").out == (
        'x,n,x,l,f\n0.3333333333333333,,"a,""b""","[1, 2]",=1\n'
    )
    assert cli("sql", text, "--format", "csv", "--spreadsheet").out.endswith(",'=1\n")
    assert json.loads(cli("sql", text, "--format", "json").out) == [
        {"x": 1 / 3, "n": None, "x_1": 'a,"b"', "l": [1, 2], "f": "=1"}
    ]
    assert json.loads(cli("sql", "FROM runs LIMIT 0", "--format", "json").out) == []
    assert "first 10,000 rows" in cli("sql", "FROM range(10001)").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", "DROP VIEW runs"], "only reads"),
        (["sql", "-- only a comment"], "empty"),
        (["sql", "FROM metric"], "metrics"),
        (["report", "lonely"], "Did you mean 'lone'"),
        (["report", "--score", "avg_enrgy"], "Did you mean 'avg_energy'"),
        (["report", "--experiment", "trail"], "Did you mean 'trial'"),
        (["report", "--db", "nowhere.duckdb"], "no store"),
        (["remove", "lonely"], "Did you mean 'lone'"),
        (["remove", "lone", "--dataset", "fra"], "Unknown dataset"),
    ],
)
def test_mistakes_change_nothing(cli, db, arguments, message):
    before = db.read_bytes()
    result = cli(*arguments, code=2)
    assert message in result.err
    assert (result.out, db.read_bytes()) == ("", before)


def test_runs_and_remove(cli, query, tmp_path):
    own = tmp_path / "own.duckdb"
    for name in NAMES[1:]:
        add_run(own, name, members=1, samples=20)
    cli("remove", NAMES[2], "--db", own)
    cli("remove", NAMES[1], "--dataset", "id", "--db", own)
    [listed] = json.loads(cli("runs", "--format", "json", "--db", own).out)
    assert (listed["run"], listed["datasets"]) == (NAMES[1], "near, far")
    assert query("SELECT count(*) FROM metrics", path=own) == [(0,)]
    assert len(list(tmp_path.rglob("subsets.npy"))) == 2


@pytest.mark.parametrize("arguments", [["--help"], ["report"], ["sql", "FROM metrics"]])
def test_reading_commands_import_nothing_heavy(db, arguments):
    code = (
        "import atexit, sys; from pipeline.cli import main; "
        "heavy = {'torch', 'sklearn', 'pandas', 'scipy', 'streamlit', 'plotly', 'jinja2'}; "
        "atexit.register(lambda: print(heavy & set(sys.modules), file=sys.stderr)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        env=ENVIRONMENT | {"OOD_DB": str(db)}, capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert done.stderr == "set()\n"
