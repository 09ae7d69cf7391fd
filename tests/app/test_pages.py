"""Every page in every state without a browser: its numbers, and its advice where data lacks."""

import csv
import io
import re
import shlex
import shutil

import numpy as np
import plotly.graph_objects as go
import pytest
import streamlit as st
from markdown_it import MarkdownIt
from sklearn import metrics

from app.menu import PAGES
from tests.app.headless import VIEWS, advice, draw, figures, redraw, table, tile
from tests.app.stores import ODD, add_awkward_runs, add_odd_run
from tests.stored import write_nothing
from tests.synthetic import add_run

CHARTS = [view for view in VIEWS if view != "sql"]

SCORE = "Average energy · higher is more OOD"
HISTOGRAM = [(SCORE, "Share of the group's images")]
THRESHOLD = [*HISTOGRAM, ("Images accepted (coverage)", "Error among the accepted (risk)")]
PAIR = [("Average entropy (nats)", "Mutual information (nats)")]
AXES = {
    "figure 1": [("OOD data", "FPR@95, ID positive")],
    "runs": [("Epoch", y) for y in ("Training loss", "Training accuracy", "Learning rate")],
    "roc": [("OOD accepted (false positive rate)", "ID accepted (true positive rate)")],
    "precision-recall": [("OOD flagged (recall)", "OOD among the flagged (precision)")],
    "histograms": HISTOGRAM,
    "right and wrong": HISTOGRAM,
    "classes": [(SCORE, "")],
    "figure 2": [("Bin of the first score", "AUROC within the bin"), *2 * PAIR],
    "sizes": [("Members", "AUROC"), ("Members after adding one", "Gain (percentage points)")],
    "why": 2 * [("Members that get the image wrong", "Images"), ("Member", "Member")],
    "threshold": THRESHOLD,
    "by recall": THRESHOLD,
    "by value": THRESHOLD,
    "box": PAIR,
    "mistakes": THRESHOLD[1:],
    "slices": [("Images flagged, with 95&#37; intervals", "class")],
}
"""The axes of each chart that a view draws. The other views have none."""


@pytest.fixture
def downloads(monkeypatch):
    """What each download button would give, by file name."""
    found, original = {}, st.download_button

    def button(label, data, name, *arguments, **options):
        found[name] = data() if callable(data) else data
        return original(label, data, name, *arguments, **options)

    monkeypatch.setattr(st, "download_button", button)
    return found


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    database = tmp_path_factory.mktemp("awkward") / "ood.duckdb"
    add_awkward_runs(database)
    add_odd_run(database)
    return database


def visit(database, view, **address):
    module, own = VIEWS[view]
    return draw(database, module, **own | address)


def auroc(on_id, on_ood):
    truth = np.repeat([0, 1], [len(on_id), len(on_ood)])
    return metrics.roc_auc_score(truth, np.r_[on_id, on_ood])


@pytest.mark.parametrize("view", VIEWS)
def test_a_full_run_gives_valid_charts_and_downloads(made, downloads, view):
    page = visit(made.database, view, score="avg_energy")
    assert advice(page) == ""
    drawn = [go.Figure(spec) for spec in figures(page)]  # Plotly validates them.
    titles = [(each.layout.xaxis.title.text, each.layout.yaxis.title.text) for each in drawn]
    assert titles == AXES.get(view, [])
    for each in drawn:
        first = each.data[0]
        assert np.isfinite(first.z if first.type == "contour" else first.y).any()
    assert downloads
    for name, data in downloads.items():
        if name.endswith(".csv"):
            header, *rows = csv.reader(io.StringIO(data))
            assert {len(row) for row in rows} == {len(header)}, name
            assert "np." not in data


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("one member", {"sizes": "--members 5", "why": "--members 5"}),
        ("one sample", {}),
        ("no labels", {"threshold": "labelled source", "right and wrong": "labelled source"}),
        ("no ood", dict.fromkeys(("overview", "roc", "histograms", "sizes", "misses"), "--ood")),
        ("no id", dict.fromkeys(("overview", "roc", "figure 2", "threshold", "alarms"), "--id")),
        ("no datasets", dict.fromkeys(set(CHARTS) - {"runs"}, "score 'no datasets' --id SOURCE")),
        ("behind", dict.fromkeys(set(CHARTS) - {"runs"}, "adds the others")),
        ("member 1", {"classes": "import-logits", "why": "--members 5"}),
        ("ensemble rows", {"threshold": "import-logits"}),
        ("nothing shared", dict.fromkeys(("overview", "roc", "box"), "import-scores")),
        ("gaps", {"sizes": "import-logits"}),
    ],
)
@pytest.mark.slow
def test_a_run_with_gaps_says_what_to_run_next(awkward, downloads, run, expected):
    said = {view: advice(visit(awkward, view, run=run)) for view in CHARTS}
    assert {view: said[view] for view in expected if expected[view] not in said[view]} == {}
    assert [text for text in said.values() if text and "`ood-pipeline " not in text] == []


@pytest.mark.parametrize(
    ("state", "expected"),
    [("absent", "ood-pipeline demo"), ("empty", "ood-pipeline demo"), ("foreign", "`--db`")],
)
def test_without_a_store_every_page_says_what_to_do(tmp_path, state, expected):
    database = tmp_path / "ood.duckdb"
    if state == "empty":
        write_nothing(database)
    elif state == "foreign":
        database.write_text("notes")
    for module, *_ in PAGES:
        assert expected in advice(draw(database, module))


def test_the_database_alone_serves_all_but_the_pictures(made, tmp_path):
    alone = shutil.copy(made.database, tmp_path)
    assert [view for view in CHARTS if advice(visit(alone, view))] == []
    shown = "".join(e.proto.body for e in visit(alone, "misses", score="avg_energy").get("html"))
    assert "<img" not in shown
    assert f"near/{made.values('avg_energy')['near'].argmin()}.png" in shown


def test_a_republished_run_is_not_served_from_a_cache(tmp_path):
    database = tmp_path / "ood.duckdb"
    add_run(database, samples=40)
    page = draw(database, "threshold", score="avg_energy")
    assert table(page, "by-dataset")[1][:4] == ["id", "id", "40", "2"]
    add_run(database, samples=100)
    assert table(redraw(page, database), "by-dataset")[1][:4] == ["id", "id", "100", "5"]


@pytest.mark.parametrize("view", ["overview", "roc", "classes", "why", "by value", "box", "alarms"])
def test_a_garbled_link_says_so_and_falls_back_to_the_defaults(made, view):
    def shown(address):
        page = draw(made.database, module, **address)
        charts = [each.proto.spec for each in page.get("plotly_chart")]
        tables = [each.proto.body for each in page.get("html") if "ood-" in each.proto.body[:20]]
        assert ("there is no" in advice(page)) == ("run" in address)
        return charts, [re.sub('href=".*?"', "", each) for each in tables]

    module, own = VIEWS[view]
    own = {name: value for name, value in own.items() if name not in ("box", "sample")}
    names = "run score member dataset metric accept recall prevalence page class x y box"
    expected = shown(own)
    assert any(expected)
    for junk in ("nan", "-7"):
        address = dict.fromkeys(names.split(), junk) | {"sample": ["id", junk], "threshold": "nan"}
        assert shown(own | address) == expected


def test_advice_names_the_run_and_the_store_as_a_shell_needs_them(tmp_path):
    database = tmp_path / "my store.duckdb"
    add_run(database, ODD, samples=9, datasets={"id": ("id", 7, None)})
    [said] = draw(database, "curves").info
    [line] = MarkdownIt().parseInline(said.value)
    *_, code = [each.content for each in line.children if each.type == "code_inline"]
    expected = ["ood-pipeline", "score", ODD, "--ood", "SOURCE", "--db", str(database)]
    assert shlex.split(code) == expected


def test_odd_names_stay_text(awkward, downloads):
    for view in CHARTS:
        page = visit(awkward, view, run=ODD)
        drawn = [each.proto.body for each in page.get("html")] + [str(figures(page))]
        assert not [text for text in drawn if "<b>it" in text], view
        assert "$x$" not in drawn[-1]
    cells = [c for data in downloads.values() for row in csv.reader(io.StringIO(data)) for c in row]
    assert f"'{ODD}" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_a_dataset_without_the_score_is_named_and_kept_out_of_means(awkward):
    page = visit(awkward, "threshold", run="gaps", score="x")
    assert [row[0] for row in table(page, "by-dataset")[1:]] == ["id", "far"]
    assert any("near" in each.value for each in page.caption)
    row = next(r for r in table(visit(awkward, "overview", run="gaps"), "metrics") if r[0] == "x")
    assert row[1:3] == ["–", "–"]


def test_figure_1_follows_the_fpr_convention(made):
    values = made.values("mutual_information")
    expected = {
        "id": (values["far"] <= np.sort(values["id"])[379]).mean(),
        "ood": (values["id"] >= np.sort(values["far"])[20]).mean(),
    }
    for positive, fpr in expected.items():
        [spec] = figures(visit(made.database, "figure 1", positive=positive))
        [bars] = [trace for trace in spec["data"] if trace["name"] == "Mutual information"]
        assert bars["y"][spec["layout"]["xaxis"]["ticktext"].index("far")] == fpr


def test_curves_of_several_runs_and_members(made):
    address = {"run": ["first", "second"], "score": "energy", "member": ["2", "3"]}
    page = visit(made.database, "roc", dataset="near", **address)
    names = ["first: Energy, member 2", "first: Energy, member 3", "second: Energy, member 2"]
    rows = table(page, "curve-metrics")[1:]
    assert [row[1] for row in rows] == names
    values = made.values("energy", 3)
    expected = auroc(values["id"], values["near"])
    assert rows[1][2] == f"{expected:.2%}"
    line = next(trace for trace in figures(page)[0]["data"] if trace["name"] == names[1])
    assert metrics.auc(line["x"], line["y"]) == pytest.approx(expected, abs=2e-3)


def test_the_split_by_right_and_wrong_uses_that_members_predictions(made, downloads):
    visit(made.database, "right and wrong", score="msp", member="2")
    rows = list(csv.DictReader(io.StringIO(downloads["histograms.csv"])))
    wrong = sum(int(row["samples"]) for row in rows if "wrong" in row["group"])
    assert wrong == (made.logits[1].argmax(1) != made.labels).sum()


def test_curves_name_a_member_that_one_run_lacks(made):
    address = {"run": ["first", "second"], "score": "energy", "member": ["2", "3"]}
    [note] = visit(made.database, "roc", **address).caption
    assert note.value.replace("\\", "") == "Not scored, so not drawn: second: Energy, member 3."


def test_curves_name_a_score_that_one_run_lacks(awkward):
    address = {"run": ["no labels", "one member"], "score": ["avg_energy", "mutual_information"]}
    [note] = visit(awkward, "roc", **address).caption
    assert "one member: Mutual information" in note.value.replace("\\", "")


@pytest.mark.parametrize(
    ("view", "address", "said"),
    [
        ("sizes", {"score": "lost"}, "Scores: there is no 'lost' here"),
        ("sizes", {"dataset": "blur"}, "there is no 'blur' here, so this shows OOD mean"),
        ("sizes", {"metric": "auc"}, "there is no 'auc' here, so this shows AUROC"),
        ("why", {"score": "mutual_information"}, "here, so this shows Entropy"),
        ("sizes", {"score": "msp", "dataset": ["far", "near"]}, ""),
    ],
)
def test_ensemble_size_says_what_it_shows_instead(made, view, address, said):
    page = visit(made.database, view, **address)
    assert said in advice(page) if said else advice(page) == ""
    assert said or "avg_msp" in page.multiselect("pick-lines").value


def test_sql_examples_follow_the_chosen_member_and_dataset(made):
    address = {"example": "A whole ROC curve", "score": "energy", "member": "3", "dataset": "far"}
    [grid] = visit(made.database, "sql", **address).dataframe
    values = made.values("energy", 3)
    area = np.trapezoid(np.r_[0, grid.value["ood_flagged"]], np.r_[0, grid.value["id_flagged"]])
    assert area == pytest.approx(auroc(values["id"], values["far"]))


def test_a_lower_fpr_is_a_gain(made):
    def fpr(values):
        return 100 * (values["far"] <= np.sort(values["id"])[379]).mean()

    pairs = [
        {name: (s["energy", a] + s["energy", b]) / 2 for name, s in made.scores.items()}
        for a, b in ((1, 2), (1, 3), (2, 3))
    ]
    two, three = np.mean([fpr(each) for each in pairs]), fpr(made.values("avg_energy"))
    rows = table(visit(made.database, "sizes", metric="fpr95", dataset="far"), "all-sizes")
    assert {row[0]: row[3] for row in rows}["Average energy"] == f"{three:.2f} ({two - three:+.2f})"


def test_recall_is_of_the_chosen_datasets(made):
    page = visit(made.database, "by recall", score="avg_energy", dataset="far", recall="80")
    values = made.values("avg_energy")
    assert tile(page, "OOD flagged") == "80.00%"
    assert tile(page, "ID accepted") == f"{(values['id'] < np.sort(values['far'])[80]).mean():.2%}"


def test_a_typed_threshold_does_not_carry_over_to_another_score(made):
    page = visit(made.database, "by value", score="avg_energy", threshold="-3")
    assert tile(page, "ID accepted") == f"{(made.values('avg_energy')['id'] < -3).mean():.2%}"
    page.selectbox("pick-score").set_value("ens_entropy")
    assert tile(redraw(page, made.database), "ID accepted") == "95.00%"


def test_the_browser_gets_no_point_for_each_sample(tmp_path):
    add_run(tmp_path / "large.duckdb", members=2, samples=8000, classes=3)
    for view in ("roc", "precision-recall", "histograms", "figure 2", "threshold", "box"):
        traces = [
            t for spec in figures(visit(tmp_path / "large.duckdb", view)) for t in spec["data"]
        ]
        across = [trace["x"] if "x" in trace else trace["z"][0] for trace in traces]
        assert max(map(len, across)) < 1000, view
