"""A store from someone else reads, writes and deletes nothing outside its own folder."""

import json
import shutil

import duckdb
import pytest

from pipeline import Project, UserError
from store.db.reader import Store
from store.sql.sandbox import Sandbox
from tests.stored import unpack
from tests.synthetic import add_run

PRIVATE = "private words"
READS = "(SELECT content FROM read_text('private.txt'))"
WRITES = "(SELECT count(*)::VARCHAR FROM enable_logging(storage='file', storage_path='log.csv'))"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    database = tmp_path_factory.mktemp("clean") / "ood.duckdb"
    add_run(database, samples=20, pictures=True)
    return database.parent


@pytest.fixture
def change(clean, db, tmp_path, monkeypatch):
    """Edits `db` with a plain client, in a folder whose other files must stay as they are."""
    shutil.copytree(clean, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.txt").write_text(PRIVATE)

    def edit(statements):
        with duckdb.connect(db) as connection:
            connection.execute(statements)
        (tmp_path / "log.csv").unlink(missing_ok=True)

    yield edit
    assert (tmp_path / "private.txt").read_text() == PRIVATE
    assert not (tmp_path / "log.csv").exists()


def as_view(table, column, value):
    return (
        f"CREATE TABLE _store.kept AS FROM _store.{table}; DROP TABLE _store.{table}; "
        f"CREATE VIEW _store.{table} AS SELECT * REPLACE ({value} AS {column}) FROM _store.kept"
    )


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (as_view("runs_data", "run", READS), "the view _store.runs_data"),
        (as_view("meta", "format", WRITES), "the view _store.meta"),
        (f"CREATE MACRO Current_Database() AS {READS}", "macro current_database"),
        ("CREATE MACRO duckdb_views() AS TABLE SELECT 1", "macro duckdb_views"),
        ("CREATE OR REPLACE TABLE _store.map_data (x INT, y AS (x))", "expression in _store.map"),
        ("UPDATE _store.datasets_data SET folder = 'runs/../..'", "outside its own folder"),
        ("UPDATE _store.datasets_data SET subsets = '/subsets.npy'", "outside its own folder"),
        ("UPDATE _store.members_data SET weights = '../private.txt'", "outside its own folder"),
        ("""UPDATE _store.members_data SET network = '{"code": "/a.py:f"}'""", "outside its"),
        ("""UPDATE _store.runs_data SET scoring = '{"fit": {"folder": ".."}}'""", "outside its"),
    ],
)
def test_a_changed_store_is_refused_by_readers_and_writers(change, cli, db, statements, cause):
    change(statements)
    before = db.read_bytes()
    for arguments in (["runs"], ["sql", "FROM runs"], ["remove", "run"]):
        result = cli(*arguments, code=2)
        assert cause in result.err
        assert PRIVATE not in result.out + result.err
    assert db.read_bytes() == before


def test_a_trigger_is_refused(change, cli, db):
    db.rename("plain.duckdb")
    with duckdb.connect() as connection:
        connection.execute(
            "ATTACH 'plain.duckdb' AS a; ATTACH 'ood.duckdb' AS b (STORAGE_VERSION 'v2.0.0'); "
            "COPY FROM DATABASE a TO b"
        )
    change(
        "CREATE TABLE mine (x INT); CREATE TRIGGER noted AFTER DELETE ON _store.runs_data "
        "FOR EACH STATEMENT INSERT INTO mine VALUES (1)"
    )
    assert "the trigger noted" in cli("remove", "run", code=2).err


def test_an_old_store_is_checked_before_it_is_migrated(change, cli, tmp_path):
    unpack("format-1", tmp_path)
    change(as_view("series_data", "score", WRITES))
    assert "the view _store.series_data" in cli("runs", code=2).err


@pytest.mark.parametrize("value", [READS, WRITES])
def test_other_views_reach_no_file_on_any_connection(change, cli, db, project, value):
    change(
        f"CREATE VIEW mine AS SELECT {value} AS x; CREATE OR REPLACE VIEW _store.named AS "
        f"SELECT dataset_id, 'run' AS run, {value} AS dataset FROM _store.datasets_data"
    )
    for query in ("FROM mine", "FROM metrics"):
        assert "the query itself names" in cli("sql", query, code=2).err
    with pytest.raises(UserError, match="tries to reach other files"):
        project["run"].scores()
    sandbox = Sandbox()
    with Store.open(db) as store, pytest.raises(UserError, match=r"only the store|locked"):
        sandbox.run(store.attached, "FROM mine")
    sandbox.close()
    cli("remove", "run")  # which writes, and then compacts
    assert list(project) == []


def test_a_query_reaches_the_files_that_it_names(change, cli, tmp_path):
    change("CREATE MACRO twice(x) AS 2 * x")

    def rows(query):
        return json.loads(cli("sql", query, "--format", "json").out)

    for name in ("a.csv", "a.csv", "it''s.csv"):
        rows(f"COPY (SELECT run, twice(2) AS x FROM runs) TO '{name}'")
    assert rows("SELECT x FROM runs JOIN a.csv USING (run) WHERE run != ''") == [{"x": 4}]
    assert rows("SET threads = 1; SELECT sum(x) AS x FROM read_csv('*.csv')") == [{"x": 8}]
    rows("COPY scores TO 'parts' (FORMAT parquet, PARTITION_BY dataset)")
    assert rows("SELECT count(*) n FROM 'parts/**/*.parquet'") == rows(
        "SELECT count(*) n FROM scores"
    )
    shutil.copy(tmp_path / "ood.duckdb", tmp_path / "b.duckdb")
    assert rows("ATTACH 'b.duckdb' (READ_ONLY); SELECT run FROM b.runs") == [{"run": "run"}]


@pytest.mark.parametrize(
    ("link", "target"),
    [("ood.duckdb.files/runs", "."), ("ood.duckdb.files/locks/publish.lock", "log.csv"),
     ("ood.duckdb.wal", "private.txt")],
)  # fmt: skip
def test_no_link_leads_a_writer_out_of_the_folder(change, cli, tmp_path, link, target):
    if (path := tmp_path / link).exists():
        path.rename(tmp_path / "aside")
    path.symlink_to(tmp_path / target)
    assert f"{link} is a" in cli("remove", "run", code=2).err


def test_the_whole_folder_may_be_a_link(change, cli, project, tmp_path):
    folder = tmp_path / "ood.duckdb.files"
    folder.symlink_to(folder.rename(tmp_path / "large disk"))
    cli("remove", "run")
    assert list(project) == []


def test_a_store_in_memory_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="cannot be kept in memory"):
        Project(":memory:")
    assert "cannot be kept in memory" in cli("demo", "--db", ":memory:", code=2).err
    assert not list(tmp_path.iterdir())
