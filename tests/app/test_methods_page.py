"""Table 1 of Wang & Aitchison on its page."""

import numpy as np
import plotly.graph_objects as go
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tests.app.headless import advice, draw, figures, table
from tests.app.stores import ODD
from tests.synthetic import add_run, reference_scores


def test_the_table_and_the_parts_are_means_over_the_repeats(db):
    repeats = [
        add_run(db, f"many {seed}", samples=60, seed=seed, experiment="e", arm=ODD)
        for seed in range(3)
    ]
    add_run(db, "alone", members=1, samples=60, experiment="e", arm="one")
    ids, fars = ([reference_scores(run[name][0]) for run in repeats] for name in ("id", "far"))
    aurocs = [
        100 * roc_auc_score([0] * 60 + [1] * 60, [*a["ens_entropy", None], *b["ens_entropy", None]])
        for a, b in zip(ids, fars, strict=True)
    ]
    page = draw(db, "experiments")
    header, *rows = table(page, "experiment")
    assert header[1:] == [ODD, "one"]
    shown = {row[0]: row[1].removeprefix("★ ") for row in rows}
    assert shown["far"] == f"{np.mean(aurocs):.1f} ± {stats.sem(aurocs):.1f}"
    assert shown["Repeats"] == "3"

    assert "<b>it" not in str(figures(page))
    _, parts = map(go.Figure, figures(page))
    far = parts.layout.yaxis.ticktext.index("far")
    stacked = sum(bars.x[far] for bars in parts.data if bars.xaxis == "x")
    assert stacked == pytest.approx(np.mean([run["ens_entropy", None].mean() for run in fars]))


def test_without_an_experiment_it_says_what_to_run(made):
    assert "ood-pipeline experiment" in advice(draw(made.database, "experiments"))
