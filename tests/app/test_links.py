"""The menu, and the ways from a finding to its images."""

import re
from pathlib import Path

import numpy as np
import pytest

from app.components.selection import distinct
from app.menu import PAGES, TABS
from pipeline import Project
from store.analysis.run_results import RunResults
from store.db.reader import Store
from tests.app.headless import advice, draw, html_with
from tests.app.server import dashboard, settle
from tests.app.stores import add_scores
from tests.app.visiting import expect, go_to, row, tile, visit
from tests.monitored import CAMERAS, SCORE
from tests.samples import write_npz
from tests.stored import copy_store


@pytest.fixture(scope="module")
def site(monitored, browser):
    with dashboard(monitored) as address:
        yield address, monitored


def shows(page, dataset, samples):
    """Wait for the Samples page to list these samples."""
    expect(page.get_by_text(f"{len(samples)} images", exact=True)).to_be_visible()
    expect(page.locator("h1")).to_have_text("Samples")
    names = [re.compile(rf"{dataset} #{each}(?!\d)") for each in samples[:20]]
    expect(page.locator('[class*="st-key-tile-"]')).to_have_text(names, use_inner_text=True)
    settle(page)


def test_a_drifted_batch_and_the_worst_slice_lead_to_their_images(page, site):
    run = Project(site[1], quiet=True)["run"]
    scores = {n: run.scores(dataset=n, score=SCORE)["value"].to_numpy() for n in ("id", "friday")}
    limit, order = run.thresholds()["threshold"].item(), np.argsort(-scores["id"], kind="stable")

    visit(page, site, "slices", key="camera")  # the path of a tab
    expect(page.locator("h1")).to_have_text("Reliability")
    worst = page.locator('[data-table="slice-metrics"] a').first
    name = worst.inner_text()
    rates = {each: (scores["id"][each == CAMERAS] >= limit).mean() for each in CAMERAS}
    assert rates[name] == max(rates.values())
    in_slice = order[CAMERAS[order] == name]
    worst.click()
    shows(page, "id", in_slice)
    page.go_back()
    expect(worst).to_be_visible()
    settle(page)
    page.locator(".scatterlayer .point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()
    shows(page, "id", in_slice)
    page.go_back()
    expect(worst).to_be_visible()
    assert "only=" not in page.url
    settle(page)

    go_to(page, "Unlabelled")
    expect(tile(page, "Drift")).to_have_text("Drifted")
    row(page, "drift", "friday").first.locator("a").click()
    order = np.argsort(-scores["friday"], kind="stable")
    shows(page, "friday", order)
    page.get_by_text(re.compile(r"^Flagged \(")).click()
    shows(page, "friday", order[scores["friday"][order] >= limit])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "address", "chart"),
    [
        ("distributions", {}, "histograms"),
        ("distributions", {"distributions": "two"}, "conditional"),
        ("ensemble", {"ensemble": "why"}, "alarms"),
    ],
)
def test_a_bin_a_cell_and_a_bar_open_as_many_images_as_they_count(page, site, path, address, chart):
    visit(page, site, path, **address)
    plot = page.locator(f".st-key-figure-{chart} .nsewdrag").first
    plot.scroll_into_view_if_needed()
    box, label = plot.bounding_box(), page.locator(".hovertext")
    for across in np.linspace(0.03, 0.97, 40):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + 0.95 * box["height"])
        page.wait_for_timeout(100)
        text = " ".join(label.all_text_contents())
        if "independent" not in text and (found := re.search(r"\b([1-9]\d*) images", text)):
            break
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_text(f"All ({found[1]})")).to_be_visible()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_every_command_on_a_page_runs_as_it_is_copied(
    page, monitored, db, follow, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    copy_store(monitored, db)
    run = Project(db, quiet=True)["run"]
    run.review().mark_ood(run.review().to_frame()["sample"][:8])
    views = [(each.module, {}) for each in PAGES] + [
        ("threshold", {"false_alarm": 10}),
        ("unlabelled", {"score": "avg_energy"}),
        ("reliability", {"reliability": "corruptions"}),
    ]
    printed = []
    with dashboard(db) as address:
        for path, chosen in views:
            visit(page, [address], path, **chosen)
            printed += page.locator("code").all_text_contents()
    lines = [each for each in dict.fromkeys(printed) if each.startswith("ood-pipeline ")]
    assert {each.split()[1] for each in lines} >= {"calibrate", "drift", "export", "score", "train"}
    sources = [f"{seed}.npz" for seed in range(11, 14)]
    for seed, name in enumerate(sources, start=11):
        write_npz(name, 90, seed)
    for place, line in enumerate(lines):
        given = sources if line.count("SOURCE") > 1 else sources[-1]
        follow(line, SOURCE=given, FOLDER=Path(f"detector {place}"))


def hidden(database, name):
    with Store.open(database) as store:
        run = RunResults(store, name)
        return [each.title for each in PAGES if not each.has_data(run)]


def test_the_menu_leaves_out_the_pages_with_no_data(monitored, one_class_db, db):
    add_scores(db, "bare", {"id": ("id", ["s"])}, 0)
    assert hidden(monitored, "run") == []
    assert hidden(one_class_db, "parts") == ["Ensemble size", "Reliability"]
    left_out = ["Curves", "Ensemble size", "Compare", "Reliability", "Unlabelled", "Review"]
    assert hidden(db, "bare") == left_out
    assert re.findall(r">([\w ]+)</a>", html_with(draw(db, "overview"), "ood-status")) == left_out
    assert [each.label for each in draw(db, "samples").tabs] == [
        "Worst false alarms",
        "Nearest the threshold",
        "In a box",
    ]
    assert all(advice(draw(db, path)) for path in TABS)


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("junk", "names no images"),
        ('{"datasets":["gone"]}', "Unknown dataset 'gone'"),
        ('{"datasets":["id"],"slice":["camera","gone"]}', "Unknown slice 'gone'"),
        ('{"datasets":["id"],"ranges":[[["gone",null],0,1]]}', "no score 'gone'"),
    ],
)
def test_a_stale_link_to_images_says_what_is_gone(monitored, only, expected):
    assert expected in advice(draw(monitored, "samples", samples="only", only=only))


def test_long_names_keep_the_part_that_tells_them_apart():
    names = [f"{'a' * 70}-lr{rate}-{'b' * 70}-seed{n}" for rate in (1, 2) for n in (1, 2)]
    names += [f"{'c' * 70}-wd{decay}-{'d' * 70}" for decay in (3, 4)]
    labels = list(map(distinct({name: name for name in names}), names))
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= 90
    parts = [re.findall(r"lr\d|wd\d|seed\d", each) for each in (*labels, *names)]
    assert parts[: len(names)] == parts[len(names) :]
