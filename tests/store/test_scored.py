from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.records import Series
from tests.synthetic import add_run, reference_scores


@pytest.mark.parametrize("shuffled", [False, True])
def test_values_are_each_datasets_own_in_sample_order(tmp_path, shuffled):
    database = tmp_path / "s.duckdb"
    add_run(database, "other", samples=20, seed=1)
    made = add_run(database, samples=50)
    expected = {name: reference_scores(logits) for name, (logits, _) in made.items()}
    if shuffled:
        with duckdb.connect(database) as connection:
            table = "_store.scores_data"
            connection.execute(f"CREATE OR REPLACE TABLE {table} AS FROM {table} ORDER BY value")
    with Store.open(database) as store:
        run = RunResults(store, "run")
        for series in (Series("avg_energy"), Series("msp", 2)):
            found = run.values(series, ["far", "id"])
            assert list(found) == ["far", "id"]
            for name, values in found.items():
                np.testing.assert_array_equal(values, expected[name][series])
        for name, members in run.member_values("energy", made).items():
            wanted = {m: expected[name][Series("energy", m)] for m in (1, 2, 3)}
            np.testing.assert_equal(members, wanted)
        assert run.values(Series("absent"), made) == {}

        def auroc(score):
            ids, *oods = (each[Series(score)] for each in expected.values())
            return sum(roc_auc_score(np.repeat([0, 1], 50), np.r_[ids, each]) for each in oods)

        ranked = [round(auroc(score), 9) for score in run.ranked_scores[:7]]
        assert ranked == sorted(ranked, reverse=True)


def test_threads_that_share_a_store_get_their_own_answers(tmp_path):
    add_run(tmp_path / "s.duckdb", datasets={})
    with Store.open(tmp_path / "s.duckdb") as store, ThreadPoolExecutor(4) as threads:
        found = list(threads.map(store.rows, (f"SELECT {n} FROM runs" for n in range(200))))
    assert found == [[(n,)] for n in range(200)]
