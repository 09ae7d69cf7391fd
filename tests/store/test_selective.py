"""AURC and error AUROC against their definitions, and the view in each kind of store."""

import tarfile
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from pipeline import Project, UserError
from store.stats.metrics import selective_metrics
from tests.app.headless import draw, figures, table
from tests.formats.write import FOLDER
from tests.stored import write_nothing
from tests.synthetic import add_run, make_logits, reference_scores


def aurc_by_definition(values, wrong):
    """Lowest score first; the mean over k of the error among the first k; ties at their mean."""
    values, wrong = np.asarray(values), np.asarray(wrong)
    errors = [Fraction(int(wrong[values == v].sum()), int((values == v).sum())) for v in values]
    ordered = np.array(errors)[values.argsort()]
    return float(np.mean(ordered.cumsum() / np.arange(1, len(values) + 1).astype(object)))


def check_view(project):
    """Every labelled series with predictions has its row, and that row the defined values."""
    samples = project.sql(
        "SELECT run, dataset, score, coalesce(s.member, 0) AS member, value, "
        "label <> prediction AS wrong FROM scores s JOIN samples USING (run, dataset, sample) "
        "JOIN predictions p USING (run, dataset, sample) "
        "WHERE label IS NOT NULL AND s.member IS NOT DISTINCT FROM p.member"
    )
    keys = ["run", "dataset", "score", "member"]
    view = project.sql("FROM selective").fillna({"member": 0}).set_index(keys).sort_index()
    groups = samples.groupby(keys)
    assert len(view) == len(groups) > 0
    for at, rows in groups:
        assert view.aurc[at] == pytest.approx(aurc_by_definition(rows.value, rows.wrong)), at
    return view


def test_aurc_and_error_auroc_equal_their_definitions_with_ties():
    rng = np.random.default_rng(0)
    for _ in range(200):
        count = rng.integers(1, 40)
        values = rng.integers(rng.choice([1, 2, 5, 1000]), size=count) / 7 - 0.5
        wrong = rng.random(count) < rng.choice([0, 0.1, 0.5, 0.9, 1])
        aurc, auroc = selective_metrics(values, wrong)
        assert aurc == pytest.approx(aurc_by_definition(values, wrong), abs=1e-12)
        if 0 < wrong.sum() < count:
            assert auroc == pytest.approx(roc_auc_score(wrong, values), abs=1e-12)
        else:
            assert auroc is None


def test_a_worked_example():
    # Errors 0, ½, ½, 1 give the rates 0, ¼, ⅓ and ½.
    found = selective_metrics(np.array([9.0, 2, 2, 1]), np.array([True, True, False, False]))
    assert found == pytest.approx((13 / 48, 7 / 8))


def test_the_view_follows_a_replaced_and_a_removed_dataset(project):
    first, shifted, second = (
        dict(zip(("logits", "labels"), make_logits(2, 30 - seed, 5, 2.0, seed), strict=True))
        for seed in range(3)
    )
    project.import_logits("run", id=first, shift={"s": shifted})
    project.import_logits("run", id=second, overwrite=True).remove(dataset="s")
    assert set(check_view(project).index.get_level_values("dataset")) == {"id"}


def test_a_store_of_format_1_has_it_before_and_after_migrating(db, project):
    with tarfile.open(FOLDER / "format-1.tar.xz") as archive:
        archive.extract(
            next(e for e in archive if e.name.endswith(db.name)), db.parent, filter="data"
        )
    before = db.read_bytes()
    view = check_view(project)
    assert db.read_bytes() == before
    write_nothing(db)
    assert len(project.sql("FROM selective")) == len(view)


def test_imported_scores_with_ties_and_missing_labels(project, tmp_path):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"dataset": "id", "mine": rng.integers(4, size=40) / 4})
    frame["label"] = pd.array([None] * 5 + rng.integers(3, size=35).tolist(), "Int64")
    frame["prediction"] = rng.integers(3, size=40)
    frame.to_csv(tmp_path / "scores.csv", index=False)
    project.import_scores("mine", tmp_path / "scores.csv", higher="ood")
    assert len(check_view(project)) == 1


def test_a_score_that_varies_only_by_rounding_counts_as_ties(project):
    logits, labels = make_logits(1, 50, 4, 2.0, 0)
    nearly = np.concatenate([logits, np.nextafter(logits, np.float32(9))])
    run = project.import_logits("twins", id={"logits": nearly, "labels": labels})
    [row] = run.selective(score="mutual_information").itertuples()
    assert run.scores(score="mutual_information").value.nunique() > 1
    assert (row.aurc, row.error_auroc) == pytest.approx(
        ((logits[0].argmax(1) != labels).mean(), 0.5)
    )


class Stored:
    def __init__(self, database):
        self.logits, self.labels = add_run(database, members=2, samples=80)["id"]
        add_run(database, "unlabelled", members=1, samples=5, labelled=False)
        self.database, self.project = database, Project(database)
        self.run = self.project["run"]
        self.values = reference_scores(self.logits)["energy", 2]
        self.wrong = self.logits[1].argmax(1) != self.labels
        self.aurc = aurc_by_definition(self.values, self.wrong)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return Stored(tmp_path_factory.mktemp("selective") / "ood.duckdb")


def test_reports_for_programs_and_papers_have_it_only_on_request(stored):
    report = stored.run.report()
    assert "AURC, id" in stored.run.report(all=True).render()
    assert "Risk and coverage" in report._menus()[0]
    for form in ("csv", "json", "latex", "markdown"):
        assert "aurc" not in report.render(form).lower()
    asked = stored.run.report(metric="aurc", score="energy")
    [row] = asked.to_frame().query("metric == 'aurc'").itertuples()
    assert row.value == pytest.approx(stored.run.selective(score="energy").aurc.mean())
    assert f"{100 * row.value:.2f}" in asked.render("latex")
    assert list(asked._menus()[0]) == ["Risk and coverage"]


def test_the_curve_is_the_error_among_the_lowest_scores(stored):
    risk = stored.wrong[stored.values.argsort()].cumsum() / np.arange(1, 81)
    page = draw(stored.database, "reliability", curves_of="energy", member="2")
    [drawn], [plotted] = (
        figures(page)[0]["data"],
        stored.run.plot.selective("energy", member=2).data,
    )
    for line in (drawn, plotted):
        assert line["name"] == f"Energy, member 2: {100 * stored.aurc:.2f}&#37;"
        np.testing.assert_allclose(line["y"], risk, atol=1e-6)
    best = stored.run.selective(member=None).aurc.min()
    assert table(page, "selective-metrics")[1][1] == f"{best:.2%}"
    with pytest.raises(UserError, match="lacks the labels"):
        stored.project["unlabelled"].plot.selective()


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_calibrate_gives_the_error_on_the_accepted_images_that_did_not_set_it(stored):
    found = stored.run.calibrate("energy", member=2, false_alarm=0.4, split="50%")
    tested = np.random.PCG64(0).random_raw(80).argsort()[40:]
    wrong = stored.wrong[tested]
    accepted = wrong[stored.values[tested] < found.threshold]
    [row] = found.errors.itertuples()
    assert (row.accepted, row.wrong) == (len(accepted), accepted.sum())
    assert (row.error, row.overall_error) == pytest.approx((accepted.mean(), wrong.mean()))
    assert "error on the labelled images that are accepted" in str(found)
