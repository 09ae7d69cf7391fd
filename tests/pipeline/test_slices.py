"""Metadata, and the metrics split by it."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pipeline import Project, UserError
from tests.monitored import CAMERAS, LABELS, SCORE


@pytest.fixture(scope="module")
def run(monitored):
    return Project(monitored)["run"]


def test_columns_and_subfolders_are_metadata(monitored, query):
    def values(dataset, key):
        text = "SELECT value FROM metadata WHERE dataset = ? AND key = ? ORDER BY sample"
        return [value for (value,) in query(text, dataset, key, path=monitored)]

    assert values("id", "camera") == CAMERAS.tolist()
    assert values("friday", "folder") == ["00h"] * 30 + ["10h"] * 30
    assert not values("id", "label")


@pytest.mark.parametrize(("key", "groups"), [("camera", CAMERAS), ("class", LABELS)])
def test_slices_equal_scikit_learn_and_scipy(run, monitored, query, key, groups):
    inliers, outliers = (run.scores(dataset=n, score=SCORE)["value"] for n in ("id", "noise"))
    [(limit,)] = query("SELECT threshold FROM thresholds", path=monitored)
    found = run.report(by=key).to_frame().query("dataset == 'id'")
    assert found["flagged_rate"].is_monotonic_decreasing
    assert len(found) == 3
    for group in np.unique(groups):
        name = run.classes[group] if key == "class" else group
        [row], own = found[found["value"] == name].itertuples(), inliers[groups == group]
        alarms = binomtest(int((own >= limit).sum()), len(own))
        assert (row.flagged, row.samples) == (alarms.k, alarms.n)
        assert (row.flagged_low, row.flagged_high) == pytest.approx(
            tuple(alarms.proportion_ci(method="wilson")), abs=1e-9
        )
        truth = [0] * len(own) + [1] * len(outliers)
        assert row.auroc == pytest.approx(roc_auc_score(truth, np.r_[own, outliers]))


def test_many_numbers_become_ranges_and_text_stays_text(run, cli, monitored):
    hours = run.report(by="hour").to_frame()
    assert set(hours["value"]) == {f"{start} to {start + 11}" for start in range(0, 120, 12)}
    printed = cli("report", "run", "--by", "camera", "--format", "csv", "--db", monitored).out
    assert "'=café, east" in set(pd.read_csv(io.StringIO(printed))["value"])
    with pytest.raises(UserError, match="camera"):
        run.report(by="kamera")
