"""`run.plot` and `project.plot`: each figure's values against scikit-learn or NumPy."""

from itertools import combinations

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from pipeline import Project, ResultWarning, UserError
from tests.app.stores import ODD, add_odd_run, add_scores
from tests.synthetic import add_run, reference_scores

SAMPLES = 100  # Few enough that no point of a curve is thinned away.
TRUTH = np.repeat([0, 1], SAMPLES)
CHARTS = [
    "bars", "conditional_auroc", "conditional_histograms", "distributions", "ensemble_gain",
    "ensemble_size", "error_overlap", "joint_density", "overview", "precision_recall", "ranking",
    "risk_coverage", "roc", "scatter", "selective", "slices", "training",
]  # fmt: skip


class Stored:
    def __init__(self, database):
        self.made = [
            add_run(database, f"r{seed}", samples=SAMPLES, seed=seed, experiment="e", arm="a")
            for seed in range(2)
        ]
        add_run(database, "lone", members=1, samples=20, labelled=False)
        add_odd_run(database)
        gaps = {"id": ("id", ["x", "y"]), "near": ("ood", ["y"]), "far": ("ood", ["x", "y"])}
        add_scores(database, "gaps", gaps)
        self.project = Project(database)
        self.plot = self.project["r0"].plot
        self.logits, self.labels = self.made[0]["id"]

    def values(self, score, dataset, member=None, run=0):
        return reference_scores(self.made[run][dataset][0])[score, member]

    def both(self, score, dataset, member=None, run=0):
        return np.concatenate([self.values(score, name, member, run) for name in ("id", dataset)])

    def auroc(self, *which, **more):
        return metrics.roc_auc_score(TRUTH, self.both(*which, **more))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return Stored(tmp_path_factory.mktemp("plots") / "ood.duckdb")


def trace(figure, name):
    return next(each for each in figure.data if each.name == name)


def points(x, y):
    return {(round(float(a), 5), round(float(b), 5)) for a, b in zip(x, y, strict=True)}


@pytest.mark.parametrize("chart", CHARTS)
def test_every_chart_stands_on_its_own(stored, chart):
    figure = getattr(stored.plot, chart)()
    assert {each.type for each in figure.data} <= {"scatter", "bar", "contour"}  # No bitmaps.
    layout = figure.layout
    assert "r0" in f"{layout.title.text} {layout.title.subtitle.text}"
    assert layout.xaxis.title.text
    assert layout.yaxis.title.text or layout.yaxis.ticktext
    assert layout.showlegend is not False or layout.coloraxis.colorbar.title.text
    assert layout.title.subtitle.text.endswith(".")  # The sentence that is its key.
    assert layout.template.layout.plot_bgcolor == "white"


def test_the_charts_are_listed(stored):
    names = sorted([*CHARTS, "batches", "corruptions", "map"])
    assert repr(stored.plot) == "Plotly figures: " + ", ".join(f"{name}()" for name in names)


@pytest.mark.parametrize(("positive", "sign"), [("ood", 1), ("id", -1)])
def test_roc_and_precision_recall_are_those_of_scikit_learn(stored, positive, sign):
    truth, values = (positive == "ood") == TRUTH, sign * stored.both("energy", "near", 2)
    keywords = {"dataset": "near", "member": 2, "positive": positive}
    line = trace(stored.plot.roc("energy", **keywords), "Energy, member 2")
    fpr, tpr, _ = metrics.roc_curve(truth, values, drop_intermediate=False)
    assert points(line.x, line.y) == points(fpr, tpr)
    line = trace(stored.plot.precision_recall("energy", **keywords), "Energy, member 2")
    precision, recall, _ = metrics.precision_recall_curve(truth, values)
    assert sorted(points(line.x, line.y)) == [
        pytest.approx(each, abs=2e-5) for each in sorted(points(recall[:-1], precision[:-1]))
    ]


def test_curves_of_several_runs_differ_by_their_dashes(stored):
    figure = stored.project.plot.roc("r0", stored.project["r1"], score="ens_msp", dataset="far")
    lines = [trace(figure, f"r{run}: Ensemble MSP") for run in range(2)]
    assert [metrics.auc(line.x, line.y) for line in lines] == pytest.approx(
        [stored.auroc("ens_msp", "far", run=run) for run in range(2)], abs=1e-6
    )
    assert lines[0].line.dash != lines[1].line.dash


def test_the_dash_follows_the_run_and_the_colour_the_score(stored):
    scores = ["avg_energy", "energy", "ens_msp"]
    figure = stored.project.plot.roc("r0", "r1", score=scores, member=[1, 2], dataset="far")
    lines = {each.name: each.line for each in figure.data if each.name and each.mode == "lines"}
    colours = []
    for run, dash in (("r0", "solid"), ("r1", "dash")):
        own = [line for name, line in lines.items() if name.startswith(run)]
        assert [line.dash for line in own] == 4 * [dash]
        colours.append([line.color for line in own])
    assert colours[0] == colours[1]
    assert len(set(colours[0])) == 4
    assert colours[0][0] == trace(stored.plot.roc("avg_energy"), "Average energy").line.color


def test_long_names_are_wrapped_whole(tmp_path):
    names = [f"{'resnet50-' * 8}seed{seed}{'-warehouse' * 6}" for seed in (1, 2)]
    for name in names:
        add_scores(tmp_path / "ood.duckdb", name, {"id": ("id", ["x"]), "far": ("ood", ["x"])})
    figure = Project(tmp_path / "ood.duckdb").plot.roc(*names)
    labels = [each.name.split("<br>") for each in figure.data if each.mode == "lines"]
    assert ["".join(lines) for lines in labels] == [f"{name}: x" for name in names]
    assert max(len(line) for lines in labels for line in lines) <= 36


def test_a_score_and_a_dataset_keep_their_colours(stored):
    plot, name = stored.plot, "Average energy"
    colour = trace(plot.roc("avg_energy"), name).line.color
    assert trace(plot.ensemble_size(), name).line.color == colour
    assert trace(plot.bars(), name).marker.color == colour
    assert trace(plot.overview(), "far").marker.color == (
        trace(plot.distributions(), "far").line.color
    )


def test_risk_and_coverage(stored):
    on_id, far = (stored.values("energy", name, 3) for name in ("id", "far"))
    wrong = stored.logits[2].argmax(1) != stored.labels
    figure = stored.plot.risk_coverage("energy", member=3, dataset="far", prevalence=0.25)
    for line, share in zip(figure.data, (0, 0.25), strict=True):
        accepted = on_id < line.customdata[:, None]
        missed = share * (far < line.customdata[:, None]).mean(1)
        coverage = (1 - share) * accepted.mean(1) + missed
        risk = ((1 - share) * (accepted & wrong).mean(1) + missed) / coverage
        np.testing.assert_allclose([line.x, line.y], [coverage, risk], rtol=1e-6)
        assert line.x[-1] == 1


def test_histograms_and_their_splits(stored):
    def counts(values):
        both = stored.both("avg_energy", "far")
        return np.histogram(values, 80, (both.min(), both.max()))[0]

    def draw(**keywords):
        return stored.plot.distributions("avg_energy", dataset="far", **keywords)

    far, on_id = (stored.values("avg_energy", name) for name in ("far", "id"))
    np.testing.assert_allclose(trace(draw(), "far").y[::2], counts(far) / SAMPLES, rtol=1e-6)
    row = trace(draw(classes="class 3"), "id: class 3")
    assert list(row.customdata[:-2:2]) == list(counts(on_id[stored.labels == 3]))
    wrong = special.softmax(stored.logits, -1).mean(0).argmax(1) != stored.labels
    line = trace(draw(split="correctness"), f"id, wrong ({wrong.sum()})")
    assert list(line.customdata[::2]) == list(counts(on_id[wrong]))
    assert draw(threshold=-3).layout.shapes[0].x0 == -3


def test_two_scores(stored):
    x, y = stored.both("avg_entropy", "far"), stored.both("mutual_information", "far")
    ranges = (0, np.log(5)), (y.min(), y.max())
    counts = np.histogram2d(x[SAMPLES:], y[SAMPLES:], (10, 20), ranges)[0].T
    *_, coloured, grey, above = stored.plot.conditional_histograms(dataset="far").data
    drawn = np.zeros_like(counts)
    for cells, is_thin in ((coloured, False), (grey, True)):
        rows = np.rint((cells.base.astype(float) - y.min()) / np.ptp(y) * 20).astype(int)
        columns = (cells.x / np.log(5) * 10).astype(int)
        drawn[rows, columns] = cells.customdata
        assert cells.marker.color == pytest.approx(cells.customdata / counts.sum(0)[columns])
        assert set(counts.sum(0)[columns] < 10) == {is_thin}
    assert (drawn == counts).all()
    assert list(map(int, above.text)) == list(counts.sum(0))
    dots = trace(stored.plot.scatter(dataset="far"), "far")
    assert np.average(dots.x, weights=dots.customdata) == pytest.approx(x[SAMPLES:].mean())
    density = trace(stored.plot.joint_density(dataset="far"), "far")
    assert density.z.sum() == pytest.approx(1)
    centres = density.x0 + density.dx * np.arange(density.z.shape[1])
    assert density.z.sum(0) @ centres == pytest.approx(x[SAMPLES:].mean(), abs=0.05)


def test_ensemble_size_and_gain(stored):
    members = np.array([stored.both("energy", "near", member) for member in (1, 2, 3)])
    means = [
        np.mean([metrics.roc_auc_score(TRUTH, np.mean(s, 0)) for s in combinations(members, size)])
        for size in (1, 2, 3)
    ]
    line = trace(stored.plot.ensemble_size("avg_energy", dataset="near"), "Average energy")
    assert line.y == pytest.approx(means)
    [bars] = stored.plot.ensemble_gain("avg_energy", dataset="near").data
    assert bars.y == pytest.approx(100 * np.diff(means))


def test_error_overlap(stored):
    missed = [
        stored.values("msp", "near", m) <= np.sort(stored.values("msp", "id", m))[94]
        for m in (1, 2, 3)
    ]
    observed = trace(stored.plot.error_overlap("msp", dataset="near"), "Observed")
    assert list(observed.y) == list(np.bincount(np.sum(missed, 0), minlength=4)[1:])
    [pairs] = stored.plot.error_overlap("msp", dataset="near", pairs=True).data
    assert pairs.marker.color[2] == pytest.approx(metrics.jaccard_score(missed[0], missed[2]))


def test_overview_bars_and_ranking(stored):
    scores = ["avg_energy", "ens_msp"]
    far = [stored.auroc(score, "far") for score in scores]
    means = [np.mean([stored.auroc(score, name) for name in ("near", "far")]) for score in scores]
    assert trace(stored.plot.overview(scores), "OOD mean").x == pytest.approx(sorted(means)[::-1])
    assert [bars.y[-1] for bars in stored.plot.bars(scores, metric="auroc").data] == (
        pytest.approx(far)
    )
    drawn = sorted(x for each in stored.plot.ranking(scores).data for x in each.x)
    assert drawn == pytest.approx([-100 * abs(means[0] - means[1]), 0])


def test_training_and_methods(stored):
    assert trace(stored.plot.training("accuracy"), "Chain 2").y == (0.5, 0.75)
    aurocs = [stored.auroc("ens_entropy", "far", run=run) for run in range(2)]
    [bars] = stored.project.plot.methods().data
    assert (bars.y[-1], bars.error_y.array[-1]) == pytest.approx(
        (np.mean(aurocs), stats.sem(aurocs))
    )
    total = np.mean([stored.values("ens_entropy", "id", run=run) for run in range(2)])
    assert sum(bars.x[0] for bars in stored.project.plot.uncertainty("e").data) == (
        pytest.approx(total)
    )


def test_names_stay_text_in_titles(stored):
    title = stored.project[ODD].plot.roc().layout.title.subtitle.text
    assert title.startswith("=&lt;b&gt;it's&lt;/b&gt; &#36;x&#36;")


@pytest.mark.parametrize("chart", ["roc", "distributions"])
def test_a_dataset_that_is_left_out_is_named(stored, chart):
    with pytest.warns(ResultWarning, match="near"):
        getattr(stored.project["gaps"].plot, chart)("x")


@pytest.mark.parametrize(
    ("run", "chart", "keywords", "message"),
    [
        ("r0", "roc", {"score": "enrgy"}, "Did you mean 'energy'"),
        ("r0", "roc", {"dataset": "id"}, "Unknown OOD dataset"),
        ("r0", "roc", {"score": "msp", "member": 4}, "no member 4"),
        ("r0", "roc", {"score": "avg_msp", "member": 1}, "only the ensemble"),
        ("r0", "roc", {"positive": "in"}, "Unknown positive class"),
        ("r0", "roc", {"member": 1.5}, "by its number"),
        ("r0", "scatter", {"member": 1}, "only the ensemble"),
        ("r0", "distributions", {"score": "energy", "log_x": True}, "logarithmic"),
        ("r0", "distributions", {"classes": "cat"}, "Unknown class"),
        ("r0", "distributions", {"threshold": float("nan")}, "finite"),
        ("r0", "risk_coverage", {"prevalence": 10}, "prevalence=10.0 must be a fraction"),
        ("r0", "overview", {"metric": "auc"}, "Did you mean 'auroc'"),
        ("r0", "training", {"quantity": "undef_bias"}, "Unknown quantity"),
        ("lone", "ensemble_size", {}, r"project\.train\(.*members=5\)"),
        ("lone", "risk_coverage", {}, r"project\['lone'\]\.score\(id=SOURCE"),
        ("gaps", "training", {}, "not trained here"),
    ],
)
def test_mistakes_are_named(stored, run, chart, keywords, message):
    with pytest.raises(UserError, match=message):
        getattr(stored.project[run].plot, chart)(**keywords)
