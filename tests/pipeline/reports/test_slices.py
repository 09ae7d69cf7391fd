"""Metadata, and the metrics split by it."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pipeline import Project, UserError
from tests.monitored import CAMERAS, LABELS, SCORE
from tests.samples import make_images, tiny_network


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


@pytest.mark.filterwarnings("ignore")
def test_numbers_are_read_in_any_locale(project):
    rng = np.random.default_rng(0)
    sizes = np.r_[rng.permutation(900)[:20] + 0.5, rng.permutation(9000)[:20] + 1000.25]
    counts = np.r_[rng.permutation(900)[:20], rng.permutation(9000)[:19] + 1000, 1_200_000]
    german = str.maketrans(",.", ".,")
    forms = {
        "size": {
            "clean": [f"{x:.2f}" for x in sizes],
            "comma": [f"{x:.2f}".translate(german) for x in sizes],
            "german": [f"{x:,.2f}".translate(german) for x in sizes],
            "exponent": [f"{x:E}" for x in sizes],
            "english": [f"{x:,.2f}" for x in sizes],
            "mixed": [f"{x:.2f}".translate(german if x % 2 < 1 else {}) for x in sizes],
        },
        "count": {
            "clean": list(map(str, counts)),
            "german": [f"{x:,}".translate(german) for x in counts],
            "french": [f"{x:,}".replace(",", "\N{NO-BREAK SPACE}") for x in counts],
        },
        "gap": {
            name: [gap, *map(str, counts[1:])]
            for name, gap in {"clean": "", "r": "NA", "excel": "#N/A", "dash": "-"}.items()
        },
        "few": {"clean": ["0.5", "1.25"] * 20, "comma": ["0,5", "1,25"] * 20},
    }
    columns = {f"{key} {name}": cells for key in forms for name, cells in forms[key].items()}
    columns["ambiguous"] = [f"{x % 9000:,}".translate(german) for x in counts]
    columns["censored"] = ["<5", *map(str, counts[1:])]
    run = project.register("r", [tiny_network(0)], size=16, mean=[0.5] * 3, std=[0.25] * 3)
    run.score(id={"images": make_images(40, seed=1)[0], "metadata": columns})

    def slices(key):
        frame = run.report(by=key).to_frame()
        return dict(zip(frame["value"], frame["samples"], strict=True))

    ordered = np.sort(counts).reshape(10, 4)
    assert slices("count clean") == {f"{low} to {high}": 4 for low, *_, high in ordered}
    for key, spellings in forms.items():
        clean, *others = (slices(f"{key} {name}") for name in spellings)
        assert others == [clean] * len(others), key
    assert (slices("gap r")["(none)"], len(slices("censored"))) == (1, 11)
    with pytest.raises(UserError, match=r"'ambiguous'.* a fraction or a number in the thousands"):
        slices("ambiguous")
