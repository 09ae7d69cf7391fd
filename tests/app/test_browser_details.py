"""The dashboard in Chromium on a store with everything: saved charts, links, boxes and searches."""

import csv
import re
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score

from pipeline import Project
from tests.app.server import dashboard, settle
from tests.app.stores import add_scores
from tests.app.visiting import choose, download, drag, expect, go_to, row, tile, visit
from tests.monitored import CAMERAS, SCORE
from tests.stored import copy_store
from tests.synthetic import add_run, reference_scores

LONG = [f"resnet50-imagenet-finetuned-on-the-warehouse-cameras-lr0.01-seed{n}" for n in (1, 2)]
CHARTS = {
    "bars": ("overview", {"overview": "bars"}),
    "loss accuracy learning_rate": ("overview", {"overview": "runs", "run": "seed 0"}),
    "curves": ("curves", {}),
    "histograms": ("distributions", {}),
    "conditional-auroc conditional density": (
        "distributions",
        {"distributions": "two", "run": "seed 0"},
    ),
    "sizes gains": ("ensemble", {"run": "twelve"}),
    "misses misses-pairs alarms alarms-pairs": ("ensemble", {"ensemble": "why", "run": "seed 0"}),
    "methods uncertainty": ("experiments", {}),
    "differences": ("compare", {"run": "seed 0"}),
    "histogram risk": ("threshold", {}),
    "selective": ("reliability", {}),
    "corruptions": ("reliability", {"reliability": "corruptions"}),
    "slices": ("slices", {}),
    "batches": ("unlabelled", {}),
    "area": ("map", {}),
    "box": ("samples", {"samples": "box"}),
}
SAMPLED = ("curves",)


@pytest.fixture(scope="module")
def arrays():
    """The logits that went into the made-up runs."""
    return {}


@pytest.fixture(scope="module")
def site(monitored, browser, arrays, tmp_path_factory):
    database = tmp_path_factory.mktemp("site") / "ood.duckdb"
    copy_store(monitored, database)
    Project(database, quiet=True)["run"].score(corrupt="blur")
    for seed in range(3):
        fields = {"samples": 200, "seed": seed, "experiment": "trial", "arm": "plain"}
        arrays[f"seed {seed}"] = add_run(database, f"seed {seed}", **fields)
    arrays["twelve"] = add_run(database, "twelve", members=12, samples=60)
    for name in (*LONG, "café", "c-a-f-e"):
        add_scores(database, name, {"id": ("id", ["s"]), "far": ("ood", ["s"])}, 0)
    tied = np.repeat([0.5, 0.500001, 0.9], [90, 7, 3])
    Project(database, quiet=True).import_scores(
        "tied",
        _table(database.with_name("tied.csv"), {"id": tied, "far": tied + 0.3}),
        higher="ood",
    )
    with dashboard(database) as address:
        yield address, database


def _table(path, values):
    rows = (
        f"{name},{'id' if name == 'id' else 'ood'},{v!r}"
        for name in values
        for v in values[name].tolist()
    )
    path.write_text("\n".join(["dataset,role,mine", *rows]))
    return path


def save(page, name, form):
    with page.expect_download() as started:
        page.locator(f'.ood-save[data-chart="{name}"] button[value={form}]').click()
    assert started.value.suggested_filename == f"{name}.{form}"
    return started.value.path()


def words(root, kinds):
    found = (each for each in root.iter() if re.fullmatch(kinds, each.get("class") or ""))
    return [text for each in found if (text := "".join(each.itertext()))]


@pytest.mark.parametrize(
    "names", [pytest.param(n, marks=() if n in SAMPLED else pytest.mark.slow) for n in CHARTS]
)
def test_every_chart_saves_whole_in_both_themes(page, site, names, tmp_path):
    visit(page, site, CHARTS[names][0], **CHARTS[names][1])
    savers = page.locator(".ood-save").evaluate_all("all => all.map(each => each.dataset.chart)")
    assert savers == names.split()
    assert page.get_by_test_id("stPlotlyChart").count() == len(savers)
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        expect(page.locator(".stApp")).to_have_css("color-scheme", theme)
        settle(page)
        for name in savers:
            shown = page.locator(f".st-key-figure-{name}")
            root = ElementTree.parse(save(page, name, "svg")).getroot()
            assert len(words(root, "gtitle")) == 1
            assert not root.findall(".//{*}image")
            assert "Click" not in words(root, "gtitle-subtitle")[0]
            axes = shown.locator("text[class$=title]").all_text_contents()
            assert (
                set(words(root, r"[xy]\d*title"))
                == set(filter(None, axes)) - set(words(root, "cb.*title"))
                != set()
            )
            assert set(words(root, "legendtext")) >= set(
                shown.locator(".legendtext").all_text_contents()
            )
            picture = Image.open(
                shutil.copy(save(page, name, "png"), tmp_path / f"{name}-{theme}.png")
            )
            assert picture.size == (2000, 2 * int(root.get("height")))
            grey = np.array(picture.convert("L"))
            assert (grey[0, 0] > 128) == (theme == "light")
            # Nothing touches the edge, so nothing is cut off there.
            assert (np.r_[grey[0], grey[-1], grey[:, 0], grey[:, -1]] == grey[0, 0]).all()
    for name in savers:
        assert len(download(page, name).read_text().splitlines()) > 1


def test_the_unlabelled_page_lists_the_flagged_files(page, site, query):
    scores = Project(site[1])["run"].scores(dataset="friday", score=SCORE)["value"].to_numpy()
    [(limit,)] = query("SELECT threshold FROM thresholds", path=site[1])
    visit(page, site, "unlabelled")
    expect(tile(page, "Alarms seen")).to_have_text(str((scores >= limit).sum()))
    expect(tile(page, "Alarms expected")).to_have_text("3.0")
    expect(page.locator(".xtick")).to_have_text(["tuesday", "friday"])
    with download(page, "flagged").open() as file:
        listed = [each["source"] for each in csv.DictReader(file)]
    assert listed == [f"{n // 30}0h/{n:02}.png" for n in np.argsort(-scores) if scores[n] >= limit]
    expect(page.locator(".st-key-tile-0 .ood-nearest img")).to_have_count(3)
    page.locator(".st-key-tile-0").click()
    expect(page.locator(".ood-neighbours img")).to_have_count(3)


@pytest.mark.slow
def test_slices_and_the_map(page, site, query):
    visit(page, site, "slices")
    choose(page, "key", "camera")
    cells = page.locator('[data-table="slice-metrics"] tr').filter(has_text="gate").locator("td")
    expect(cells.nth(2)).to_have_text(str((CAMERAS == "gate").sum()))
    go_to(page, "Samples")
    page.get_by_role("tab", name="On the map").click()
    choose(page, "colour", "camera")
    expect(page.locator(".legendtext")).to_have_text(["(none)", "=café, east", "gate", "roof"])
    drag(page, (0.1, 0.1), (0.6, 0.9))
    expect(page).to_have_url(re.compile("&area="))
    box = map(float, parse_qs(urlsplit(page.url).query)["area"])
    inside = "SELECT count(*) FROM feature_map WHERE x BETWEEN ? AND ? AND y BETWEEN ? AND ?"
    [(count,)] = query(inside, *box, path=site[1])
    expect(page.get_by_text(f"{count} images", exact=True)).to_be_visible()


def auroc(made, score):
    inliers, outliers = (reference_scores(made[name][0])[score, None] for name in ("id", "far"))
    return 100 * roc_auc_score([0] * len(inliers) + [1] * len(outliers), np.r_[inliers, outliers])


def test_an_experiment_with_several_seeds(page, site, arrays):
    found = [auroc(arrays[f"seed {seed}"], "ens_entropy") for seed in range(3)]
    visit(page, site, "experiments")
    expected = f"{np.mean(found):.1f} ± {stats.sem(found):.1f}"
    expect(row(page, "experiment", "far").last).to_contain_text(expected)


@pytest.mark.slow
def test_the_last_gain_of_twelve_members_is_over_their_own_subsets(page, site, arrays):
    made = arrays["twelve"]
    without = [{n: (np.delete(made[n][0], m, 0),) for n in made} for m in range(12)]
    whole = auroc(made, "avg_energy")
    gain = whole - np.mean([auroc(each, "avg_energy") for each in without])
    visit(page, site, "ensemble", run="twelve", over="dataset:far")
    expect(row(page, "all-sizes", "Average energy").last).to_have_text(f"{whole:.2f} ({gain:+.2f})")


@pytest.mark.slow
def test_a_printed_threshold_gives_its_counts_and_a_typed_one_is_kept(page, site):
    visit(page, site, "threshold", run="tied", accept=90)
    printed = float(tile(page, "Threshold").inner_text())
    assert 0.5 < printed <= 0.500001
    expect(row(page, "by-dataset", "id").nth(3)).to_have_text("10")
    page.get_by_text("Value", exact=True).click()
    field = page.get_by_label("Flag scores at or above")
    expect(field).to_have_value(repr(printed))
    settle(page)
    field.fill("0.75")
    go_to(page, "Curves")
    go_to(page, "Threshold")
    expect(field).to_have_value("0.75")


@pytest.mark.slow
def test_curves_differ_in_style_and_the_marker_tells_its_rate(page, site):
    runs = ["seed 0", "seed 1", "seed 2", "twelve"]
    visit(page, site, "curves", run=runs, score="energy", member=[1, 2, 3], dataset="far", band=0)
    styles = page.locator(".legendlines path").evaluate_all(
        "all => all.map(each => each.style.stroke + each.style.strokeDasharray)"
    )
    assert len(set(styles)) == len(styles) == 12
    visit(page, site, "curves", run="seed 0", score="avg_energy", dataset="near")
    mark = page.locator(".scatterlayer .point").first.bounding_box()
    page.mouse.move(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    expect(page.locator(".hovertext")).to_contain_text("95.00%")


@pytest.mark.slow
def test_links_say_what_is_gone_and_back_takes_one_press(page, site):
    visit(page, site, "overview", run="gone")
    expect(page.get_by_test_id("stAlert").first).to_contain_text("there is no 'gone'")
    expect(page.get_by_role("dialog")).to_have_count(0)
    visit(page, site, "curves", score="lost", dataset="missing")
    expect(page.get_by_test_id("stAlert")).to_contain_text(re.compile("'lost'.*'missing'"))
    expect(page).to_have_url(re.compile("run=run"))
    go_to(page, "Distributions")
    go_to(page, "Threshold")
    for title in ("Distributions", "Curves", "Overview"):
        page.go_back()
        expect(page.locator("h1")).to_have_text(title)
        settle(page)


@pytest.mark.slow
def test_a_box_zooms_clears_and_downloads_both_scores(page, site, arrays):
    def dots():
        return page.locator(".js-plotly-plot").evaluate("plot => [...plot._fullData[0].x]")

    visit(page, site, "samples", samples="box", run="seed 0", dataset="far")
    before = dots()
    page.locator(".legendtoggle").first.click()
    drag(page, (0.3, 0.2), (0.8, 0.95))
    expect(page.locator(".st-key-tile-0")).to_be_visible()
    expect(page.locator(".scatterlayer .trace")).to_have_count(2)
    with download(page, "samples").open() as file:
        first = next(csv.DictReader(file))
    scores = reference_scores(arrays["seed 0"][first["dataset"]][0])["mutual_information", None]
    assert float(first["mutual_information"]) == pytest.approx(scores[int(first["sample"])])
    page.get_by_role("button", name="Clear the box").click()
    expect(page.locator(".st-key-tile-0")).to_have_count(0)
    settle(page)
    drag(page, (0.3, 0.2), (0.6, 0.95))
    page.get_by_role("button", name="Zoom to the box").click()
    expect(page).to_have_url(re.compile("box_zoom="))
    settle(page)
    left, right, *_ = map(float, parse_qs(urlsplit(page.url).query)["box_zoom"])
    assert dots() != before
    assert left <= min(dots()) <= max(dots()) <= right


def test_the_empty_pages_advice_can_be_copied(page, browser, cli, tmp_path):
    with dashboard(tmp_path / "none.duckdb") as address:
        visit(page, [address], "")
        demo, other = page.get_by_test_id("stAlert").locator("code").all_inner_texts()
    assert demo == f"ood-pipeline demo --db {tmp_path / 'none.duckdb'}"
    assert other == "ood-pipeline app --db FILE"


def test_an_imported_run_is_advised_only_what_it_can_do(page, site):
    for path in ("unlabelled", "map", "ensemble"):
        visit(page, site, path, run="tied")
        assert not re.search(r"(score|map|drift) tied", page.get_by_test_id("stAlert").inner_text())


def test_the_picker_shows_long_names_whole_and_finds_accents(page, site):
    visit(page, site, "")
    field, options = page.locator(".st-key-pick-run input"), page.get_by_role("option")
    field.click()
    field.fill("cafe")
    expect(options).to_have_text(["café (cafe)"])
    field.fill("warehouse")
    expect(options).to_have_text(LONG)
    cut = "row => [row, ...row.querySelectorAll('*')].some(e => e.scrollWidth > e.clientWidth + 1)"
    assert not options.first.evaluate(cut)


@pytest.mark.slow
def test_sql_follows_the_run_and_shows_what_was_asked(page, site):
    editor = page.locator("textarea")
    visit(page, site, "sql")
    page.locator(".st-key-example input").click()
    page.get_by_role("option", name="A whole ROC curve").click()
    expect(editor).to_have_value(re.compile(r"roc_points\('run'"))
    choose(page, "run", "twelve")
    expect(editor).to_have_value(re.compile(r"roc_points\('twelve'"))
    settle(page)
    editor.fill("SELECT [0.968] AS shares")
    assert Path(download(page, "query-csv")).read_text().split()[0] == "shares"
    expect(page.get_by_test_id("glide-cell-0-0")).to_contain_text("0.968")
    editor.fill("SELECT run,\n  nope FROM runs")
    page.get_by_role("button", name="Run the query").click()
    expect(page.get_by_test_id("stCode")).to_contain_text(re.compile(r"LINE 2: +nope.*\n +\^"))
