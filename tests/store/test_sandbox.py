import io

import numpy as np
import pytest
from pyarrow import parquet

from store.db.reader import Store
from store.errors import UserError
from store.records import Series
from store.sql.query import example_queries, view_columns
from store.sql.sandbox import Limits, Sandbox
from tests.synthetic import add_run, reference_scores

RUN = "it's a run"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    database = tmp_path_factory.mktemp("sandbox") / "it's.duckdb"
    return database, add_run(database, RUN, samples=60)


@pytest.fixture(scope="module")
def ask(made):
    sandbox = Sandbox(Limits(rows=100, result_bytes=1 << 20, memory_bytes=200 << 20, seconds=120))
    yield lambda query: sandbox.run(made[0], query)
    sandbox.close()


def test_a_query_reads_the_store(made, ask):
    result = ask("SELECT value FROM scores WHERE dataset = 'far' AND score = 'avg_energy'; -- end")
    expected = reference_scores(made[1]["far"][0])[Series("avg_energy")]
    np.testing.assert_array_equal(np.sort(result.table["value"]), np.sort(expected))
    assert not result.truncated
    assert parquet.read_table(io.BytesIO(result.parquet())) == result.table


def test_a_long_result_says_that_it_was_cut(ask):
    result = ask("FROM range(1000000000000) t(n)")
    assert result.truncated
    assert result.table["n"].to_pylist() == list(range(100))


def test_awkward_values_survive_the_screen_and_both_downloads(ask):
    result = ask("""SELECT '=1' AS "a""b", -2 AS n, INTERVAL 1 DAY AS i, 9007199254740993 AS big""")
    assert result.csv().splitlines() == ['"a""b",n,i,big', "'=1,-2,1 day,9007199254740993"]
    assert result.head(1)["big"].to_pylist() == ["9007199254740993"]
    assert parquet.read_table(io.BytesIO(result.parquet()))["n"].to_pylist() == [-2]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("DELETE FROM _store.scores_data", "one SELECT"),
        ("SELECT 1; COPY runs TO '{folder}/new.csv'", "one SELECT"),
        ("WITH x AS (COPY runs TO '{folder}/new.csv') SELECT 1", "COPY"),
        ("SET enable_external_access = true", "one SELECT"),
        ("FROM read_text('{folder}/private.txt')", "only the store"),
        ("FROM glob('{folder}/*')", "only the store"),
        ("SELECT scor FROM scores", '"score"'),
        ("SELECT repeat('x', 2000000)", "larger than 1 MB"),
        ("SELECT len(list(n)) FROM range(10000000000) t(n)", "(?i)memory"),
    ],
)
def test_what_is_refused_says_why_and_changes_nothing(made, ask, tmp_path, query, cause):
    (tmp_path / "private.txt").write_text("private")
    before = made[0].read_bytes()
    with pytest.raises(UserError, match=cause):
        ask(query.format(folder=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["private.txt"]
    assert made[0].read_bytes() == before


def test_an_endless_query_is_stopped(made):
    sandbox = Sandbox(Limits(seconds=0.7))
    with pytest.raises(UserError, match=r"stopped after 0\.7 seconds"):
        sandbox.run(made[0], "SELECT max(hash(n)) FROM range(1000000000000000) t(n)")
    sandbox.close()


@pytest.mark.parametrize("series", [Series("avg_energy"), Series("msp", 2)])
def test_every_example_has_rows(made, series):
    with Store.open(made[0]) as store:
        examples = example_queries(RUN, "far", series)
        assert [title for title, query in examples.items() if not store.rows(query)] == []


def test_the_catalogue_explains_the_public_views(made):
    with Store.open(made[0]) as store:
        views = view_columns(store)
    assert views["scores"][-1] == ("value", "DOUBLE", "The score. Higher means more OOD.")
    assert "scores_data" not in views
