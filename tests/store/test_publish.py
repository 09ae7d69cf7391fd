import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import duckdb
import pytest

from store.analysis.run_results import RunResults
from store.analysis.samples import Hit, pictures
from store.db import migrations, schema
from store.db.files import locked
from store.db.publish import publish
from store.db.reader import Store
from store.db.schema import file_version
from store.errors import UserError
from store.records import RunRecord
from tests.synthetic import add_run


def put(db, name):
    with publish(db) as writer:
        writer.put_run(RunRecord(name, "ensemble", ["a", "b"], []))


def names(db):
    with Store.open(db) as store:
        return store.run_names()


@contextmanager
def client(db, read_only, statement="SELECT 1"):
    """Another process with the file open, which is killed at the end."""
    code = (
        f"import duckdb; c = duckdb.connect({str(db)!r}, read_only={read_only}); "
        f"c.execute({statement!r}); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        assert process.stdout.readline()
        yield
        process.kill()


def test_readers_neither_block_a_writer_nor_lose_their_snapshot(db):
    put(db, "first")
    before = file_version(db)
    with client(db, read_only=True), Store.open(db) as old:
        put(db, "second")
        assert old.run_names() == ["first"]
        assert names(db) == ["first", "second"]
    assert file_version(db) != before


def test_a_read_write_client_gets_a_clear_message_and_its_unsaved_table_survives(db, query):
    put(db, "first")
    with client(db, False, "CREATE TABLE mine AS SELECT 7 AS x"):
        for attempt in (lambda: put(db, "second"), lambda: names(db)):
            with pytest.raises(UserError, match="open read-write"):
                attempt()
    assert db.with_name("ood.duckdb.wal").exists()
    put(db, "second")
    assert names(db) == ["first", "second"]
    assert query("FROM mine") == [(7,)]


def test_a_failed_edit_changes_nothing_and_leaves_nothing(db):
    put(db, "first")
    before = db.read_bytes()
    with pytest.raises(KeyError), publish(db) as writer:  # noqa: PT012
        writer.remove_run("first")
        raise KeyError
    assert db.read_bytes() == before
    assert {path.name for path in db.parent.iterdir()} == {"ood.duckdb", "ood.duckdb.files"}


def _foreign_duckdb(path):
    with duckdb.connect(path) as connection:
        connection.execute("CREATE TABLE runs AS SELECT 1")


def _sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE runs (x)")


@pytest.mark.parametrize(
    "make", [_foreign_duckdb, _sqlite, lambda p: p.write_text("a,b\n1,2\n"), lambda p: p.touch()]
)
def test_other_files_are_refused_and_left_untouched(db, make):
    make(db)
    before = db.read_bytes()
    for attempt in (lambda: put(db, "run"), lambda: names(db)):
        with pytest.raises(UserError, match="left untouched"):
            attempt()
    assert db.read_bytes() == before
    assert list(db.parent.iterdir()) == [db]


def test_a_newer_format_is_refused(db):
    with publish(db) as writer:
        writer.rows("UPDATE _store.meta SET format = format + 1")
    before = db.read_bytes()
    with pytest.raises(UserError, match="Upgrade"):
        put(db, "run")
    assert db.read_bytes() == before


def test_an_older_format_is_migrated_by_writers_and_only_on_a_copy_by_readers(db, monkeypatch):
    put(db, "old")
    before, step = db.read_bytes(), "UPDATE _store.runs_data SET run = run || '!'"
    monkeypatch.setattr(schema, "create_views", lambda _: None)
    monkeypatch.setitem(migrations.MIGRATIONS, schema.FORMAT, lambda c, _: c.execute(step))
    monkeypatch.setattr(schema, "FORMAT", schema.FORMAT + 1)
    assert names(db) == ["old!"]
    assert db.read_bytes() == before
    put(db, "new")
    put(db, "newer")
    assert names(db) == ["old!", "new", "newer"]


def test_removal_shrinks_the_file_and_keeps_the_users_own_objects(db, query):
    add_run(db, "large", members=2, samples=30_000, classes=2)
    with duckdb.connect(db) as connection:
        connection.execute("CREATE TABLE mine AS SELECT 7 AS x; CREATE VIEW v AS FROM mine")
    size = db.stat().st_size
    with publish(db) as writer:
        writer.remove_run("large")
    assert db.stat().st_size < size / 3
    assert query("FROM v") == [(7,)]
    assert query("SELECT count(*) FROM scores") == [(0,)]


def test_removing_a_small_part_rewrites_no_other_rows(db, query, monkeypatch):
    add_run(db, "large", members=2, samples=3000, classes=2)
    add_run(db, "small", members=2, samples=30, classes=2)
    monkeypatch.setattr("store.db.publish._compacted", lambda _: pytest.fail("It was compacted"))
    with publish(db) as writer:
        writer.remove_run("small")
    assert query("SELECT DISTINCT run FROM scores") == [("large",)]


def test_a_closed_reader_leaves_nothing_behind(db, project):
    add_run(db)
    with Store.open(db) as store:
        left_open = store.cursor().execute("FROM scores")
        assert left_open.fetchone()
    writing = f"import duckdb; duckdb.connect({str(db)!r}).execute('CREATE TABLE mine (x INT)')"
    subprocess.run([sys.executable, "-c", writing], check=True)
    for _ in range(2):
        assert project.sql("CREATE TABLE memory.scratch AS FROM mine; FROM memory.scratch").empty


def test_a_link_stays_a_link_and_the_mode_is_kept(db, tmp_path):
    put(db, "first")
    db.chmod(0o640)
    (link := tmp_path / "link.duckdb").symlink_to(db)
    put(link, "second")
    assert link.is_symlink()
    assert (names(db), db.stat().st_mode & 0o777) == (["first", "second"], 0o640)


def test_the_file_alone_serves_all_but_the_pictures(db, tmp_path):
    add_run(db, pictures=True)
    alone = shutil.copy(db, tmp_path / "laptop.duckdb")
    with Store.open(db) as whole, Store.open(alone) as copy:
        assert copy.metrics("run") == whole.metrics("run")
        assert pictures(RunResults(whole, "run"), [Hit("id", 5, 0)])[0].startswith(b"\xff\xd8")
        assert pictures(RunResults(copy, "run"), [Hit("id", 5, 0)]) == [None]


@pytest.mark.skipif(os.geteuid() != 0, reason="only the superuser can give a file away")
def test_the_owner_and_the_group_are_kept(db):
    put(db, "first")
    os.chown(db, 1234, 5678)
    put(db, "second")
    assert (db.stat().st_uid, db.stat().st_gid) == (1234, 5678)


def test_a_write_protected_store_is_read_and_never_replaced(db, cli):
    add_run(db, samples=20)
    db.chmod(0o444)
    before = db.stat()
    remedy = re.search(r"\((chmod .*)\)", cli("remove", "run", code=2).err)[1]
    assert "avg_energy" in cli("report").out
    assert (db.stat().st_ino, db.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    subprocess.run(shlex.split(remedy), check=True)
    cli("remove", "run")


def test_a_lock_keeps_out_posix_lockers_and_other_threads(tmp_path):
    path, waited = tmp_path / "a.lock", threading.Event()
    script = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    entered = []

    def second():
        with locked(path, waited.set):
            entered.append(True)

    with locked(path):
        (thread := threading.Thread(target=second)).start()
        assert waited.wait(30)
        assert subprocess.run([sys.executable, "-c", script, path], capture_output=True).returncode
        assert not entered
    thread.join()
    assert entered
