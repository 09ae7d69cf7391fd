import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from pipeline import Project
from tests.synthetic import add_run, make_logits, reference_scores

CONTRACT = {
    "runs": "run method members classes config created_at",
    "datasets": "run dataset role samples",
    "samples": "run dataset sample source label",
    "predictions": "run dataset sample member prediction",
    "scores": "run dataset sample member score value",
    "metrics": "run dataset score member auroc auroc_low auroc_high fpr95_id_pos fpr95_ood_pos "
    "aupr_in aupr_out",
    "ablation": "run dataset score size members auroc fpr95_id_pos fpr95_ood_pos",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("views") / "it's.duckdb"
    return path, add_run(path, "o'brien")


def auroc(ids, oods):
    return roc_auc_score([0] * len(ids) + [1] * len(oods), np.concatenate([ids, oods]))


def test_the_contract_columns_exist_and_all_are_commented(made, query):
    found = query(
        "SELECT table_name, column_name, comment FROM duckdb_columns() "
        "WHERE database_name = 's' AND schema_name = 'main'",
        path=made[0],
    )
    wanted = {(view, column) for view, columns in CONTRACT.items() for column in columns.split()}
    assert wanted <= {row[:2] for row in found}
    assert all(comment for *_, comment in found)
    [(tags,)] = query("SELECT tags FROM duckdb_databases() WHERE database_name = 's'", path=made[0])
    assert tags["storage_version"].startswith("v1.0.0")


def test_ablation_rows_equal_the_metrics_of_each_subset_alone(made, query):
    path, data = made
    rows = query("SELECT score, size, members, auroc FROM ablation WHERE dataset='near'", path=path)
    assert len(rows) == 6 * 7 + 4
    for score, size, members, found in rows:
        ids, oods = (reference_scores(data[n][0][np.array(members) - 1]) for n in ("id", "near"))
        assert size == len(members)
        assert found == pytest.approx(auroc(ids[score, None], oods[score, None]))


def test_the_macros_give_roc_points_and_counts(made, query):
    path, data = made
    ids, oods = (reference_scores(data[n][0])["energy", 2] for n in ("id", "far"))
    fpr, tpr, thresholds = roc_curve([0] * 300 + [1] * 300, [*ids, *oods], drop_intermediate=False)
    points = query("FROM roc_points('o''brien', 'far', 'energy', of_member := 2)", path=path)
    np.testing.assert_allclose(points, np.stack([thresholds, fpr, tpr], 1)[1:])
    counts = query(
        "SELECT dataset, flagged FROM threshold_counts('o''brien', 'energy', ?, of_member := 2)",
        float(ids[0]),
        path=path,
    )
    assert dict(counts).items() >= {"id": sum(ids >= ids[0]), "far": sum(oods >= ids[0])}.items()


def test_the_summary_is_mean_and_two_sample_deviations_of_unweighted_means(made):
    path, data = made
    scores = {name: reference_scores(logits) for name, (logits, _) in data.items()}
    by_member = [
        np.mean([auroc(scores["id"]["msp", m], scores[name]["msp", m]) for name in ("near", "far")])
        for m in (1, 2, 3)
    ]
    summary = Project(path).report("o'brien").to_frame()
    [row] = summary.query(
        "score == 'msp' and dataset == 'OOD mean' and metric == 'auroc'"
    ).itertuples()
    assert (row.value, row.two_std) == pytest.approx(
        (np.mean(by_member), 2 * np.std(by_member, ddof=1))
    )


def test_replacing_id_recomputes_every_metric(project, query):
    far, logits = make_logits(3, 80, 5, 1.5, 1)[0], make_logits(3, 120, 5, 3.0, 9)[0]
    project.import_logits("run", id=make_logits(3, 90, 5, 7.0, 0)[0], ood={"far": far})
    project.import_logits("run", id=logits, overwrite=True)
    key = "avg_energy", None
    expected = auroc(reference_scores(logits)[key], reference_scores(far)[key])
    found = query("SELECT auroc FROM metrics WHERE dataset = 'far' AND score = 'avg_energy'")
    assert found == [(pytest.approx(expected),)]
    assert query("SELECT count(*) FROM samples WHERE dataset = 'id'") == [(120,)]
