"""Each page's alarms, thresholds and verdicts against those of the commands."""

import csv
import io
import re
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline import Detector, Project
from tests import one_class
from tests.app.headless import (
    advice,
    captions,
    draw,
    figures,
    html_with,
    links,
    redraw,
    table,
    tile,
)
from tests.monitored import BATCHES, LABELS, SCORE
from tests.samples import make_images, write_folder
from tests.stored import copy_store
from tests.synthetic import DATASETS, add_run

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


def _manifest(path, files, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", *columns), *zip(files, *columns.values(), strict=True)]
        )
    return f"{path}::together=patient"


def plain(run, folder, source):
    """Its batch is of one class, and raises no alarms."""
    images, labels = make_images(180, seed=7)
    names = [f"{n}.png" for n in range(60)]
    return write_folder(folder / "new", images[labels == 1], names), {}


def per_class(run, folder, source):
    """Its batch ends in twelve shots of one scene, which count once."""
    scene = np.tile(np.linspace(20, 235, 16)[:, None], (16, 1, 3))
    shots = scene + np.random.default_rng(0).normal(0, 1, (12, 16, 16, 3))
    images = np.r_[BATCHES["tuesday"][:40], BATCHES["friday"][-9:], shots.astype(np.uint8)]
    names = [f"{n}.png" for n in range(len(images))]
    return write_folder(folder / "new", images, names), {"per_class": True, "false_alarm": 0.1}


def grouped(run, folder, source):
    """Its threshold is set on half of the patients of `id`."""
    files, patients = sorted(source.glob("id/*")), np.arange(120) // 2
    run.remove(dataset="calibration")
    run.score(
        id=_manifest(folder / "id.csv", files, label=LABELS, patient=patients), overwrite=True
    )
    files = sorted(source.glob("friday/*/*"))[:42]
    batch = _manifest(folder / "new.csv", files, patient=np.arange(42) // 3)
    return batch, {"split": "50%", "false_alarm": 0.1}


VARIANTS = {each.__name__: each for each in (plain, per_class, grouped)}
_SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("grouped", "one_class")]


@pytest.fixture(scope="module", params=["plain", "per_class", *_SLOW])
def case(request, tmp_path_factory):
    """A calibrated run, with what `calibrate` and `detect` said. Its newest batch is `new`."""
    folder = tmp_path_factory.mktemp("agreement")
    database = folder / "ood.duckdb"
    if request.param == "one_class":
        copy_store(request.getfixturevalue("one_class_db"), database)
        run, score, settings = Project(database, quiet=True)[one_class.RUN], one_class.SCORE, {}
        batch = one_class.write_parts(folder / "new" / "early", 30, 6).parent
        one_class.write_parts(batch / "late", 12, 7, defective=True)
    else:
        copy_store(source := request.getfixturevalue("monitored"), database)
        run, score = Project(database, quiet=True)["run"], SCORE
        batch, settings = VARIANTS[request.param](run, folder, source.parent)
    run.score(unlabelled={"new": batch}, corrupt="blur")
    calibrated = run.calibrate(score, **settings)
    run.export(folder / "detector", score=score, onnx=False)
    detected = Detector(folder / "detector").detect(batch)
    return SimpleNamespace(
        db=database, run=run, kind=request.param, calibrated=calibrated, detected=detected
    )


def rates(case):
    rows = case.calibrated.rates.itertuples()
    return {row.dataset: (row.samples, row.flagged) for row in rows}


def listed(page):
    """The number of images in a page's gallery."""
    return int(re.findall(r"\*\*(\d+) images?\*\*", captions(page))[-1])


def test_a_batch_has_the_verdicts_of_detect_and_drift(case):
    page, detected = draw(case.db, "unlabelled"), case.detected
    drifts = case.run.drift()
    assert tile(page, "Alarms seen") == str(detected.ood.sum())
    assert tile(page, "Number of alarms").startswith("More") == detected.excess
    assert tile(page, "Drift") == ("Drifted" if "new" in drifts.drifted else "No drift")
    assert advice(page) == " ".join(e for e in drifts.verdict if e.startswith("In new"))
    rows = table(page, "drift")[1:]
    assert rows[-1][3] == f"{detected.p_value:.2g}"
    for row, expected in zip(rows, drifts.to_frame().fillna(-1).itertuples(), strict=True):
        p_values = (expected.p_scores, expected.p_classes, expected.p_features)
        shown = [f"{each:.2g}" for each in p_values if each >= 0]
        assert row[5 : 5 + len(shown)] == shown
    assert detected.drift.images == drifts.to_frame()["samples"].iloc[-1]
    if case.kind == "plain":
        assert (detected.excess, "new" in drifts.drifted) == (False, True)
    assert listed(draw(case.db, "review", review="flagged")) == detected.ood.sum()
    _, path, address = next(each for each in links(page, "drift") if each[0] == "new")
    assert listed(draw(case.db, path, **address, verdict="flagged")) == detected.ood.sum()


def test_the_threshold_page_and_the_galleries_have_the_counts_of_calibrate(case):
    page, expected = draw(case.db, "threshold"), rates(case)
    value = "Per class" if case.kind == "per_class" else repr(case.calibrated.threshold)
    assert tile(page, "Threshold") == value
    assert "This is the saved detector" in captions(page)
    for name in ("by-dataset", "calibrated"):
        shown = {row[0]: (int(row[2]), int(row[3])) for row in table(page, name)[1:]}
        assert {each: shown[each] for each in shown if each in expected}.items() <= expected.items()
        assert len(shown.keys() & expected.keys()) == 2
    images, caught = expected["defects" if case.kind == "one_class" else "noise"]
    assert listed(draw(case.db, "samples")) == expected["id"][1]
    assert listed(draw(case.db, "samples", samples="misses")) == images - caught
    blurred = [name for name in expected if "blur" in name]
    chart, *_ = figures(draw(case.db, "reliability", reliability="corruptions"))
    alarms = chart["data"][len(chart["data"]) // 2]["customdata"]
    assert [(whole, part) for part, whole, *_ in alarms] == [expected[n] for n in ("id", *blurred)]


def test_slices_have_the_counts_of_report_and_open_those_images(case):
    key = "folder" if case.kind == "one_class" else "class"
    page = draw(case.db, "slices")
    expected = list(csv.DictReader(io.StringIO(case.run.report(by=key).render("csv"))))
    assert [(r[0], r[1], r[2], r[3].split()[0]) for r in table(page, "slice-metrics")[1:]] == [
        (e["dataset"], e["value"], e["samples"], f"{float(e['flagged_rate']):.1%}")
        for e in expected
    ]
    name, alarms = (
        ("id", rates(case)["id"][1]) if key == "class" else ("new", case.detected.ood.sum())
    )
    assert sum(int(e["flagged"]) for e in expected if e["dataset"] == name) == alarms
    _, path, address = links(page, "slice-metrics")[0]
    [shown] = [e for e in draw(case.db, path, **address).segmented_control if e.label == "Show"]
    assert shown.options[:2] == [
        f"All ({expected[0]['samples']})",
        f"Flagged ({expected[0]['flagged']})",
    ]


@pytest.fixture
def run(monitored, db):
    copy_store(monitored, db)
    return Project(db, quiet=True)["run"]


def status(page):
    return re.sub("<.*?>", "", html_with(page, "ood-status"))


def test_every_page_starts_from_the_saved_detector_and_says_when_it_shows_another(run, db):
    run.calibrate("msp", member=2)
    for module in ("curves", "distributions", "threshold", "slices", "samples", "map"):
        page = draw(db, module)
        assert status(page) == "Saved detector: MSP, member 2", module
        assert not {"score", "member"} & page.query_params.keys()  # or other pages would take it
    for other in ({"score": SCORE}, {"member": "1"}, {"accept": "90"}):
        assert re.match(
            "Not the saved .* MSP, member 2. Show it", status(draw(db, "samples", **other))
        )


def test_a_saved_subset_of_the_members_is_the_detector(db, project):
    add_run(db, datasets=DATASETS | {"new": ("unlabelled", 5.0, None)})
    saved = project["run"].calibrate("avg_energy", members=[1, 3], split="50%")
    scores = project["run"].scores(dataset="new", score="energy").query("member != 2")
    alarms = (scores.groupby("sample")["value"].mean() >= saved.threshold).sum()
    page = draw(db, "unlabelled")
    assert (tile(page, "Threshold"), tile(page, "Alarms seen")) == (
        repr(saved.threshold),
        str(alarms),
    )
    assert listed(draw(db, "samples")) == saved.rates.set_index("dataset")["flagged"]["id"]
    assert status(draw(db, "threshold")).startswith("Not the saved detector")


def test_the_threshold_page_says_what_its_command_replaces(run, db, follow):
    old = run.thresholds()["threshold"].item()
    page = draw(db, "threshold", false_alarm="10", per_class="1")
    assert f"This replaces the threshold {old!r}" in advice(page)
    [result] = follow(page.code[0].value)
    assert advice(page) in " ".join(result.err.split())
    assert tile(redraw(page, db), "Threshold") == "Per class"


def test_with_no_calibration_set_the_unlabelled_page_offers_a_command_that_works(run, db, follow):
    run.remove(dataset="calibration")
    page = draw(db, "unlabelled")
    previewed, alarms = tile(page, "Threshold"), int(tile(page, "Alarms seen"))
    _, path, address = links(page, "drift")[1]
    assert listed(draw(db, path, **address, verdict="flagged")) == alarms
    follow(next(each.value for each in page.caption if "not saved" in each.value))
    assert [repr(each) for each in run.thresholds()["threshold"]] == [previewed]


def test_drift_is_shown_without_a_threshold_and_never_without_its_features(run, db):
    run.remove(dataset="calibration")
    run.score(calibration=make_images(40, seed=8)[0])
    page = draw(db, "unlabelled")
    assert (tile(page, "Drift"), "at least 59" in advice(page)) == ("Drifted", True)
    for path in db.parent.rglob("*.features.npy"):
        path.unlink()
    run.calibrate(SCORE, confidence=0.8)
    page = draw(db, "unlabelled")
    assert "Drift is not tested" in advice(page)
    assert {row[4] for row in table(page, "drift")[1:]} == {"–"}


def test_skipped_files_are_mentioned(run, db, cli, tmp_path):
    write_folder(tmp_path / "new", BATCHES["tuesday"][:3], ["0.png", "1.png", "2.png"])
    (tmp_path / "new" / "cut.png").write_bytes(b"")
    run.score(unlabelled=tmp_path / "new", skip_unreadable=True)
    texts = [
        advice(draw(db, "overview")),
        captions(draw(db, "unlabelled")),
        cli("report", "run").out,
    ]
    assert all("1 file of 'new', such as cut.png" in " ".join(each.split()) for each in texts)
