import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import special

from store.analysis import samples
from store.analysis.calibration import Verdicts
from store.analysis.run_results import RunResults
from store.analysis.samples import Box, Hit
from store.db.reader import Store
from tests.synthetic import add_run, reference_scores

RNG = np.random.default_rng(0)
VALUES = {"a": RNG.normal(size=90).round(1), "b": RNG.normal(size=40).round(1)}
RUN = SimpleNamespace(samples=lambda name: np.arange(len(VALUES[name])))
EVERY = [Hit(name, i, value) for name, each in VALUES.items() for i, value in enumerate(each)]


@pytest.mark.parametrize(
    ("order", "keep", "key"),
    [
        ("highest", lambda v: v >= 0.2, lambda v: -v),
        ("lowest", lambda v: v < 0.2, lambda v: v),
        ("nearest", np.isfinite, lambda v: abs(v - 0.2)),
    ],
)
def test_pages_of_a_ranking_join_up_despite_ties(order, keep, key):
    expected = sorted((hit for hit in EVERY if keep(hit.value)), key=lambda hit: key(hit.value))
    judged = {name: Verdicts(RUN.samples(name), each, 0.2) for name, each in VALUES.items()}
    ranking = samples.ranked(judged, order, {name: keep(each) for name, each in VALUES.items()})
    assert len(ranking) == len(expected)
    pages = [ranking.hits(RUN, start, start + 7) for start in range(0, 140, 7)]
    assert [hit for page in pages for hit in page] == expected
    assert samples.ranked({}, order).hits(RUN) == []


def test_a_box_includes_its_borders():
    squares = {name: each**2 for name, each in VALUES.items()}
    found = samples.in_score_box(VALUES, squares, Box(-0.5, 3, 0.25, 1)).hits(RUN)
    assert set(found) == {hit for hit in EVERY if hit.value == -0.5 or 0.5 <= hit.value <= 1}


def test_a_sample_has_its_own_source_picture_predictions_and_scores(tmp_path):
    made = add_run(tmp_path / "s.duckdb", samples=120, pictures=True)
    logits, labels = made["id"]
    hits = [Hit("far", 110, 0.0), Hit("id", 7, 0.0)]
    with Store.open(tmp_path / "s.duckdb") as store:
        run = RunResults(store, "run")
        assert [row[1:] for row in samples.describe(run, hits, 2)] == [
            ("far/110.png", None, f"class {made['far'][0][1, 110].argmax()}"),
            ("id/7.png", f"class {labels[7]}", f"class {logits[1, 7].argmax()}"),
        ]
        reds = [Image.open(io.BytesIO(j)).getpixel((9, 9))[0] for j in samples.pictures(run, hits)]
        assert reds == pytest.approx([110, 7], abs=3)
        detail = samples.detail(run, "id", 7)
    assert detail.scores == {series: v[7] for series, v in reference_scores(logits).items()}
    mean = special.softmax(logits[:, 7], -1).mean(0)
    assert detail.predictions[None] == (f"class {mean.argmax()}", pytest.approx(mean.max()))
