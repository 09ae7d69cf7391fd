"""The Compare page, and the Threshold page's section on calibration."""

import json
import shlex

import numpy as np
import plotly.graph_objects as go
import pytest

from tests.app.headless import advice, captions, draw, figures, redraw, table
from tests.app.stores import ODD, add_odd_run
from tests.synthetic import add_run


def test_the_page_shows_the_numbers_of_the_command(made, cli):
    printed = cli("compare", "first", "--format", "json", "--db", made.database).out
    [ranking] = json.loads(printed)["rankings"]
    page = draw(made.database, "compare", positive="ood")
    assert [(r[1] != "Worse", r[2], r[6], r[9]) for r in table(page, "ranking")[1:]] == [
        (r["tied"], f"{r['auroc']:.2%}", f"{r['fpr95_ood_pos']:.2%}", str(r["members"]))
        for r in ranking["scores"]
    ]
    assert [row[0] for row in table(page, "held-out")[1:]] == ["near", "far"]
    [chart] = map(go.Figure, figures(page))
    assert sorted(x for trace in chart.data for x in trace.x) == pytest.approx(
        sorted(100 * row["difference"] for row in ranking["scores"])
    )


def test_runs_of_other_samples_are_ranked_apart(made):
    page = draw(made.database, "compare", run=["first", "second"])
    assert "'second' is not paired with 'first'" in captions(page)
    assert len(figures(page)) == 2


def test_odd_names_stay_text_and_gaps_get_advice(db):
    add_odd_run(db)
    add_run(db, "no ood", datasets={"id": ("id", 7, None)}, samples=9)
    page = draw(db, "compare", run=ODD)
    assert f"{ODD}, member 1" in [row[0] for row in table(page, "ranking")]
    assert "<b>" not in str(figures(page))
    assert "--ood SOURCE" in advice(draw(db, "compare", run="no ood"))
    assert "at least 59" in captions(draw(db, "threshold", run="no ood"))


def test_the_preview_flags_what_the_rank_says(made):
    values = made.values("avg_energy")
    page = draw(made.database, "threshold", score="avg_energy")
    last = np.sort(values.pop("calibration"))[387]  # rank 388 of 400
    assert {row[0]: int(row[3]) for row in table(page, "calibrated")[1:]} == {
        name: (own > last).sum() for name, own in values.items()
    }


def test_the_shown_command_saves_the_previewed_threshold(cli, db):
    add_run(db, ODD)
    page = draw(db, "threshold", score="msp", member="2", false_alarm="7", confidence="90")
    assert "no saved thresholds" in captions(page)
    found = json.loads(cli(*shlex.split(page.code[0].value)[1:], "--format", "json").out)
    assert [(row[2], row[3]) for row in table(page, "calibrated")[1:]] == [
        (str(rate["samples"]), str(rate["flagged"])) for rate in found["rates"]
    ]
    origin = "150 samples of id, split off with seed 0"
    [saved] = table(redraw(page, db), "saved")[1:]
    assert saved[:6] == ["MSP", "member 2", origin, repr(found["threshold"]), "7%", "90%"]
