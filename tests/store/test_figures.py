"""The figures' colours, the AUROC within bins, and the images behind each bin and cell."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import roc_auc_score

from pipeline.scores.registry import ALL_SCORES
from store.analysis.ensembles import MemberErrors
from store.analysis.reliability import IdPredictions
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.figures import ensembles, joint
from store.figures.chart import Click
from store.figures.colours import PALETTE, SAFE_COLOURS, Colours, nth_symbol
from store.figures.distributions import Histograms
from store.records import Series
from store.stats.significance import Ranked, conditional_aurocs
from tests.synthetic import add_run

# Normal vision, then protanopia, deuteranopia and tritanopia (Machado et al., 2009).
VISIONS = np.array([
    np.eye(3),
    [[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.0520]],
    [[0.3673, 0.8606, -0.2280], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]],
    [[1.2555, -0.0767, -0.1788], [-0.0784, 0.9308, 0.1476], [0.0047, 0.6914, 0.3039]],
])  # fmt: skip
TO_CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
TO_OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]


def linear_rgb(colours):
    rgb = np.array([list(bytes.fromhex(each[1:])) for each in colours]) / 255
    return np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def least_distances(colours):
    """The OKLab distance of each two colours, times 100, for the vision that sees it least."""
    seen = [(vision @ linear_rgb(colours).T).clip(0, 1) for vision in VISIONS]
    return np.min([squareform(pdist(100 * (TO_OKLAB @ np.cbrt(TO_CONES @ e)).T)) for e in seen], 0)


def test_colour_blind_readers_can_tell_any_two_apart_by_colour_or_marker():
    distances = least_distances(PALETTE)
    for a, b in zip(*np.triu_indices(len(PALETTE), 1), strict=True):
        if b < SAFE_COLOURS or nth_symbol(a) == nth_symbol(b):
            assert distances[a, b] > 9, (a, b)


def test_every_colour_shows_in_both_themes():
    dark, *luminances = linear_rgb(["#0E1117", *PALETTE]) @ [0.2126, 0.7152, 0.0722] + 0.05
    assert min(luminances) / dark > 3
    assert 1.05 / max(luminances) > 2


def test_each_built_in_score_has_its_own_colour_and_no_dataset_looks_like_id():
    datasets = [f"set {place}" for place in range(80)]
    colours = Colours(datasets, {name: name for name in ALL_SCORES})
    assert len(set(map(colours.score, ALL_SCORES))) == len(ALL_SCORES)
    assert least_distances(list(map(colours.dataset, ["id", *datasets])))[0, 1:].min() > 7.5


@pytest.mark.parametrize("seed", range(4))
def test_conditional_aurocs_are_those_of_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth = np.repeat([0, 1], [600, 400])
    x = rng.normal(1.5 * truth)
    y = (x + rng.normal(0.5 * truth)).round(1)
    xs, ys = ([each[truth == 0], each[truth == 1]] for each in (x, y))
    found = conditional_aurocs(list(map(Ranked, xs)), ys, 10, 10)
    bins, pairs = pd.qcut(x, 10, labels=False), {}
    for at in range(10):
        counts = np.bincount(truth[bins == at], minlength=2)
        assert list(found.counts[:, at]) == list(counts)
        if counts.min() < 10:
            assert np.isnan(found.of_y[at])
            continue
        expected = [roc_auc_score(truth[bins == at], each[bins == at]) for each in (x, y)]
        assert [found.of_x[at], found.of_y[at]] == pytest.approx(expected)
        pairs[at] = counts.prod()
    assert 4 < len(pairs) < 10
    mean = np.average(found.of_y[list(pairs)], weights=list(pairs.values()))
    assert found.of_y[-1] == pytest.approx(mean)


def test_the_interval_covers_a_score_that_adds_nothing_and_counts_copies_once():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        xs, ys = (
            [rng.normal(0, 1, 400), rng.normal(1, 1, 300)],
            np.split(rng.normal(size=700), [400]),
        )
        found = conditional_aurocs(list(map(Ranked, xs)), ys, 5, 10)
        covered += found.low[-1] < 0.5 < found.high[-1]
    assert 180 <= covered <= 198
    once = conditional_aurocs(list(map(Ranked, xs)), ys, 5, 2)
    copies = [Ranked(x.repeat(3), len(x)) for x in xs]
    thrice = conditional_aurocs(copies, [y.repeat(3) for y in ys], 5, 2)
    np.testing.assert_allclose([thrice.low, thrice.high], [once.low, once.high])


def test_tied_values_share_a_bin():
    xs = [Ranked(np.repeat([0.0, 1.0], counts)) for counts in ([80, 20], [30, 70])]
    found = conditional_aurocs(xs, [np.zeros(100), np.ones(100)], 10, 10)
    assert found.counts.tolist() == [[80, 20, 100], [30, 70, 100]]
    assert (found.of_x.tolist(), found.of_y.tolist()) == ([0.5] * 3, pytest.approx([1] * 3))


def test_a_click_opens_as_many_images_as_its_point_counts(db):
    add_run(db, samples=120)
    with Store.open(db) as store:
        run, series = RunResults(store, "run"), Series("energy", 2)
        on_id, errors = IdPredictions(run, series), MemberErrors(run, "msp", "near")
        histograms = Histograms(run, series, ["id", "far"], bins=6)
        pair = joint.ScorePair(run, *joint.FIGURE_2, ["id", "near"])

        def opened(chart, trace, point):
            wanted = chart.images(Click(trace, point))
            return wanted and [wanted.mask(run, name, 2).sum() for name in wanted.datasets]

        for chart in (
            histograms.overlaid(parts=on_id.right_and_wrong()),
            histograms.by_class(on_id, on_id.by_class()),
            joint.conditional_histograms(pair),
            joint.conditional_auroc(pair),
        ):
            matches = [
                found == np.ravel(count).tolist()
                for trace, each in enumerate(chart.drawing["data"])
                for point, count in enumerate(each.get("customdata", ()))
                if (found := opened(chart, trace, point))
            ]
            assert len(matches) >= 12
            assert all(matches), chart.title
        bars = ensembles.error_counts(errors, "misses")
        assert [opened(bars, 0, n)[0] for n in range(3)] == list(bars.drawing["data"][0]["y"])
        cells = ensembles.pair_overlap(errors, "false_alarms")
        [first], [both], [second] = (opened(cells, 0, point) for point in (0, 1, 4))
        assert both / (first + second - both) == cells.drawing["data"][0]["marker"]["color"][1]
