"""`report --format html`: its figures' data, and the file in a browser with no network."""

import json
import re

import numpy as np
import plotly.graph_objects as go
import pytest
from sklearn.metrics import roc_auc_score

from tests.app.headless import decode
from tests.app.stores import ODD, add_odd_run, add_scores
from tests.synthetic import add_run, reference_scores

CLOSING = "</script><!-- é <img src=x>"


def views_in(page):
    blocks = re.findall(r'<script type="application/json">(.*?)</script>', page)
    return [json.loads(block, object_hook=decode) for block in blocks]


def test_the_figures_are_right_and_thin(cli, db):
    made = add_run(db, members=2, samples=5000, experiment="trial", arm="plain")
    page = cli("report", "--format", "html", "--score", "avg_energy", "--metric", "auroc").out
    ids, near = (reference_scores(made[n][0])["avg_energy", None] for n in ("id", "near"))
    auroc = roc_auc_score(np.repeat([0, 1], 5000), np.r_[ids, near])
    dots, curves, histograms, sizes, methods = views = views_in(page)
    assert all(go.Figure(view).data for figure in views for view in figure)
    assert dots[0]["data"][1]["x"] == [pytest.approx(auroc)]
    [curve] = [each for each in curves[0]["data"] if each["mode"] == "lines"]
    assert np.trapezoid(curve["y"], curve["x"]) == pytest.approx(auroc, abs=1e-3)
    assert len(curve["x"]) < 300
    assert [sum(each["y"][::2]) for each in histograms[0]["data"]] == pytest.approx([1, 1, 1])
    assert sizes[0]["data"][-1]["y"][1] == pytest.approx(dots[0]["data"][0]["x"][0])
    assert methods[0]["data"][0]["name"] == "plain"
    assert f"{100 * auroc:.2f}</b>" in page
    assert page.isascii()


def test_the_file_draws_offline_and_names_stay_text(cli, db, browser, tmp_path):
    add_odd_run(db)
    add_scores(db, CLOSING, {"id": ("id", ["a"]), CLOSING: ("ood", ["a"])})
    add_run(db, "no datasets", datasets={})
    file = tmp_path / "report.html"
    file.write_text(cli("report", "--format", "html").out)
    tab, faults = browser.new_page(), []
    tab.on("pageerror", faults.append)
    tab.on(
        "request", lambda asked: asked.url.startswith(("file:", "data:")) or faults.append(asked)
    )
    tab.goto(file.as_uri())
    tab.wait_for_function("document.querySelectorAll('figure .legend').length >= 6")
    assert tab.locator("h2").first.inner_text().startswith(ODD)
    assert {ODD, CLOSING} <= set(tab.locator(".legendtext").all_text_contents())
    assert tab.locator("img").count() == 0
    tab.locator("select").first.select_option("FPR@95, OOD positive")
    assert tab.locator(".xtitle").first.text_content() == "FPR@95, OOD positive"
    tab.close()
    assert faults == []


def test_a_printed_chart_keeps_its_legend_on_the_paper(cli, db, browser, tmp_path):
    add_run(db, samples=40)
    file = tmp_path / "report.html"
    file.write_text(cli("report", "--format", "html", "--metric", "auroc").out)
    tab = browser.new_page()
    tab.emulate_media(color_scheme="dark")
    tab.goto(file.as_uri())
    tab.wait_for_selector(".legend")
    # Printing narrows the page without telling Plotly, as this style does.
    tab.add_style_tag(content="body { width: 600px }")
    tab.emulate_media(media="print")
    measure = "all => all.map(e => [e.getBoundingClientRect().right, getComputedStyle(e).fill])"
    edges, colours = zip(*tab.locator(".legendtext").evaluate_all(measure), strict=True)
    tab.close()
    assert 400 < min(edges) <= max(edges) <= 600
    assert set(colours) == {"rgb(0, 0, 0)"}
