"""The Review page: its pictures, its buttons, and the command that it prints."""

import io
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline import Project
from tests.app.headless import advice, draw, redraw
from tests.app.server import dashboard
from tests.monitored import SCORE
from tests.samples import make_images

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture
def run(monitored, db):
    shutil.copy(monitored, db)
    shutil.copytree(f"{monitored}.files", f"{db}.files")
    return Project(db, quiet=True)["run"]


def widget(widgets, kind, sample=None):
    start = f"{kind}-" if sample is None else f"{kind}-{sample}-"
    return next(each for each in widgets if each.key.startswith(start))


def click(page, db, kind, sample=None):
    widget(page.button, kind, sample).click()
    return redraw(page, db)


def marks(run):
    rows = run.review().to_frame().dropna(subset="mark").fillna("")
    return {row.sample: (row.mark, row.label) for row in rows.itertuples()}


def test_the_original_is_shown_while_it_has_the_scored_pixels(run, db, tmp_path, monkeypatch):
    photo, exif = Image.fromarray(make_images(1, size=300)[0][0, :200]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "new").mkdir()
    photo.save(path := tmp_path / "new" / "<b>turned.jpg", exif=exif)
    run.score(unlabelled=tmp_path / "new")
    shown = []
    monkeypatch.setattr("streamlit.image", lambda jpeg, **_: shown.append(io.BytesIO(jpeg)))
    page = draw(db, "review")
    assert not [each for each in page.get("html") if "<b>turned" in each.proto.body]
    Image.fromarray(255 - np.asarray(photo)).save(path, exif=exif)
    assert any("thumbnail" in each.value for each in draw(db, "review").caption)
    assert [Image.open(each).size for each in shown] == [(200, 300), (16, 16)]


def test_a_read_only_folder_and_a_missing_threshold_are_explained(run, db, follow):
    db.parent.chmod(0o555)
    try:
        page = draw(db, "review")
    finally:
        db.parent.chmod(0o755)
    assert f"{db.parent} is read-only" in advice(page)
    assert widget(page.button, "ood").disabled
    run.rescore(knn_k=2)
    follow(advice(draw(db, "review")))
    assert not advice(draw(db, "review"))


@pytest.mark.slow
def test_marks_survive_a_restart_in_a_browser(run, db, page):
    from tests.app.visiting import expect, visit

    scores = run.scores(dataset="friday", score=SCORE)["value"]
    with dashboard(db) as address:
        visit(page, [address], "review")
        page.get_by_role("button", name="OOD", exact=True).first.click()
        page.get_by_role("button", name="Mark the 11 unmarked as normal").click()
        expect(page.get_by_text("Marked (12)")).to_be_visible()
    with dashboard(db) as address:
        visit(page, [address], "review")
        expect(page.locator(".ood-review b")).to_have_text(["OOD"] + ["Normal"] * 11)
        run.review().unmark(scores.argmax())
        expect(page.get_by_text("Marked (11)")).to_be_visible()
