"""The dashboard in Chromium: what is on screen against NumPy and scikit-learn."""

import csv
import re
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from pyarrow import parquet
from scipy import special
from sklearn.metrics import roc_auc_score

from app.menu import MENU, PAGES
from tests.app.server import dashboard, settle
from tests.app.stores import ODD, add_odd_run
from tests.app.visiting import choose, download, drag, expect, go_to, row, tile, visit


@pytest.fixture(scope="module")
def site(made, browser, tmp_path_factory):
    """The server's address. Its store is a copy, since a test publishes to it."""
    database = tmp_path_factory.mktemp("site") / "ood.duckdb"
    database.write_bytes(made.database.read_bytes())
    for folder in made.database.parent.glob("*.files"):
        (database.parent / folder.name).symlink_to(folder)
    with dashboard(database) as address:
        yield address, database


def test_every_page_opens_and_the_selection_follows(page, site, made):
    values = made.values("avg_energy")
    auroc = roc_auc_score(np.repeat([0, 1], 400), np.r_[values["id"], values["far"]])
    visit(page, site, "", score="avg_energy", dataset="far")
    expect(row(page, "metrics", "Average energy").last).to_contain_text(f"{100 * auroc:.2f} [")
    page.get_by_text("FPR@95", exact=True).click()
    page.locator(".st-key-pick-positive").get_by_text("OOD positive").click()
    fpr = (values["id"] >= np.sort(values["far"])[20]).mean()
    expect(row(page, "metrics", "Average energy").last).to_have_text(f"{100 * fpr:.2f}")
    expect(page).to_have_url(re.compile("positive=ood"))
    page.go_back()
    other = (values["far"] <= np.sort(values["id"])[379]).mean()
    expect(row(page, "metrics", "Average energy").last).to_have_text(f"{100 * other:.2f}")
    page.go_forward()
    expect(row(page, "metrics", "Average energy").last).to_have_text(f"{100 * fpr:.2f}")
    for title in [each.title for each in PAGES[1:] if each not in MENU["Monitor"]]:
        go_to(page, title)
        expect(page.get_by_test_id("stException")).to_have_count(0)
        expect(page).to_have_url(re.compile("score=avg_energy"))
        if title == "Curves":
            expect(row(page, "curve-metrics", "far").nth(2)).to_have_text(f"{auroc:.2%}")
        elif title == "Distributions":
            expect(page.locator(".legendtext")).to_have_text(["id", "far"])
        elif title == "Ensemble size":
            expect(row(page, "all-sizes", "Average energy").last).to_contain_text(
                f"{100 * fpr:.2f}"
            )


def test_moving_the_threshold_and_reloading_its_link(page, site, made):
    values = made.values("ens_entropy")
    right = special.softmax(made.logits, -1).mean(0).argmax(1) == made.labels

    def check(threshold):
        alarms = values["id"] >= threshold
        caught = np.r_[values["near"], values["far"]] >= threshold
        hits, false = 0.1 * caught.mean(), 0.9 * alarms.mean()
        expect(tile(page, "ID accepted")).to_have_text(f"{1 - alarms.mean():.2%}")
        expect(tile(page, "OOD flagged")).to_have_text(f"{caught.mean():.2%}")
        expect(tile(page, "Precision")).to_have_text(f"{hits / (hits + false):.2%}")
        expect(tile(page, "Error on accepted ID")).to_have_text(f"{1 - right[~alarms].mean():.2%}")
        for name, each in values.items():
            expect(row(page, "by-dataset", name).nth(3)).to_have_text(
                f"{(each >= threshold).sum()}"
            )
        in_class = alarms[made.labels == 2].sum()
        expect(row(page, "by-class", "class 2").nth(2)).to_have_text(str(in_class))

    visit(page, site, "threshold")
    choose(page, "score", "Ensemble entropy")
    check(np.sort(values["id"])[379] + 1e-12)
    track = page.locator(".st-key-pick-accept").bounding_box()
    page.mouse.click(track["x"] + 0.7 * track["width"], track["y"] + track["height"] - 19)
    expect(page).to_have_url(re.compile("accept="))
    percent = float(parse_qs(urlsplit(page.url).query)["accept"][0])
    assert 60 < percent < 80
    moved = np.sort(values["id"])[-(-round(percent * 10) * 400 // 1000) - 1] + 1e-12
    check(moved)
    page.get_by_text("Value", exact=True).click()
    field = page.get_by_label("Flag scores at or above")
    expect(field).not_to_have_value("")
    settle(page)
    assert float(field.input_value()) == pytest.approx(moved)
    field.fill("0.75")
    field.press("Enter")
    check(0.75)
    expect(page).to_have_url(re.compile(r"threshold=0\.75"))
    page.goto(page.url)
    check(0.75)
    with download(page, "by-dataset").open() as file:
        shares = {each["Dataset"]: float(each["Share"]) for each in csv.DictReader(file)}
    assert shares == {name: (each >= 0.75).mean() for name, each in values.items()}
    go_to(page, "Samples")
    expect(page.get_by_text(f"{(values['id'] >= 0.75).sum()} images", exact=True)).to_be_visible()
    expect(page.locator(".ood-sample").first).to_contain_text(f"id #{values['id'].argmax()}")


def test_drawing_a_box_and_opening_a_sample(page, site, made):
    visit(page, site, "samples", samples="box", dataset="far")
    x, y = made.values("avg_entropy"), made.values("mutual_information")
    drag(page, (0.4, 0.3), (0.8, 0.9))
    expect(page).to_have_url(re.compile("&box="))
    left, right, bottom, top = map(float, parse_qs(urlsplit(page.url).query)["box"])
    assert (right - left) / np.ptp(np.r_[x["id"], x["far"]]) == pytest.approx(0.416, abs=0.01)
    inside = sorted(
        (-across, name, sample)
        for name in ("id", "far")
        for sample, (across, up) in enumerate(zip(x[name], y[name], strict=True))
        if left <= across <= right and bottom <= up <= top
    )
    expect(page.get_by_text(f"{len(inside)} images", exact=True)).to_be_visible()
    page.get_by_test_id("stPagination").get_by_text("2", exact=True).click()
    _, name, sample = inside[20]
    first = page.locator(".st-key-tile-0")
    expect(first).to_contain_text(f"{name} #{sample}")
    expect(first.locator("img")).to_have_js_property("naturalWidth", 32)
    first.click()
    series = [("avg_energy", None), ("energy", 1), ("energy", 2), ("energy", 3)]
    energies = ["Energy", "–", *(f"{made.scores[name][each][sample]:.5g}" for each in series)]
    expect(row(page, "sample", "Energy")).to_have_text(energies)
    expect(page).to_have_url(re.compile(f"sample={sample}"))
    page.goto(page.url)
    expect(row(page, "sample", "Energy")).to_have_text(energies)
    page.get_by_role("button", name="Close").click()
    expect(page).not_to_have_url(re.compile("sample="))
    expect(first).to_contain_text(f"{name} #{sample}")


def test_running_sql(page, site, made):
    def run(query):
        page.locator("textarea").fill(query)
        page.get_by_role("button", name="Run the query").click()

    visit(page, site, "sql")
    run("DROP VIEW scores")
    expect(page.get_by_text("Only one SELECT")).to_be_visible()
    run("SELECT max(value) AS top FROM scores WHERE run = 'first' AND score = 'avg_energy'")
    top = max(each.max() for each in made.values("avg_energy").values())
    expect(page.get_by_text("1 row", exact=True)).to_be_visible()
    assert page.get_by_test_id("glide-cell-0-0").text_content() == repr(float(top))
    assert download(page, "query-csv").read_text().split() == ["top", repr(float(top))]
    assert parquet.read_table(download(page, "query-parquet")).to_pydict() == {"top": [top]}


def test_a_new_run_appears_by_itself_and_its_odd_names_stay_text(page, site):
    visit(page, site, "", overview="runs")
    expect(row(page, "runs", "second").first).to_be_visible()
    add_odd_run(site[1])
    expect(row(page, "runs", ODD).first).to_be_visible()
    choose(page, "run", ODD)
    heading = page.locator("strong").filter(has_text="Datasets of =")
    assert heading.inner_text().replace("\u2060", "") == f"Datasets of {ODD}"
    go_to(page, "Distributions")
    expect(page.locator(".legendtext")).to_have_text(["id", ODD])
    expect(page.locator(".xtitle")).to_contain_text(ODD)
