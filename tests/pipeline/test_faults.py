"""Writers are killed, interrupted and starved of disk while a reader keeps querying.

`make test-crashes` runs it with 1,000 kill points.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import cycle, islice

import duckdb
import numpy as np
import pytest

from store.db import schema
from tests.samples import ENVIRONMENT, write_models, write_noise, write_npz
from tests.synthetic import add_run, make_logits

KILL_POINTS = int(os.environ.get("OOD_TEST_KILL_POINTS", "8"))
STATE = """
SELECT run, 'members', members FROM runs
UNION ALL SELECT run, 'epochs', count(*) FROM training GROUP BY run
UNION ALL SELECT run, 'metrics', count(*) FROM metrics GROUP BY run
UNION ALL SELECT run, dataset, count(*) FROM samples GROUP BY ALL
UNION ALL SELECT run, 'scores', sum(hash(dataset, sample, member, score, value))
    FROM scores GROUP BY run
UNION ALL SELECT run, 'loss', sum(hash(chain, epoch, loss)) FROM training GROUP BY run
"""


@pytest.fixture(scope="module")
def server():
    command, pipes = [sys.executable, "-m", "tests.faults"], subprocess.PIPE
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdin=pipes, stdout=pipes, text=True
    ) as process:

        def run(*requests):
            print(json.dumps(requests), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


class _WhileOpening(Exception):  # noqa: N818
    pass


def state(path):
    with duckdb.connect(config={"threads": 1}) as connection:
        try:
            connection.execute(f"ATTACH '{path}' AS s (READ_ONLY); USE s")
        except duckdb.Error as error:
            raise _WhileOpening(error) from error
        return frozenset(connection.execute(STATE).fetchall())


@contextmanager
def reading(path, allowed):
    """Query all the while: every read must succeed, and show one of the allowed states."""
    seen, stop = [], threading.Event()

    def read():
        while not (seen and stop.wait(0.15)):
            opened = path.stat().st_ino
            try:
                seen.append(state(path))
            except Exception as error:
                # A plain client fails if the file is replaced in the instant that it opens it.
                if not isinstance(error, _WhileOpening) or path.stat().st_ino == opened:
                    seen.append(error)

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert set(seen) <= set(allowed)


@pytest.fixture
def commands(cli, db, tmp_path):
    """Each kind of writer, with the store as it needs it."""
    add_run(db, "other", members=1, samples=20)
    for name, seed in [("id.npy", 0), ("far.npy", 1)]:
        np.save(tmp_path / name, make_logits(1, 1100 if seed else 30, 3, 2.0, seed)[0])
    data, noise = write_npz(tmp_path / "d.npz", 20), write_noise(tmp_path / "n.npy", 1100, size=8)

    def prepare(kind):
        if kind == "score":
            cli("register", "run", *write_models(tmp_path, 1)[1])
        return {
            "train": ["train", "run", "--data", data, "--members", 2, "--epochs", 2],
            "score": ["score", "run", "--id", data, "--ood", noise],
            "import": [
                "import-logits",
                "run",
                "--id",
                tmp_path / "id.npy",
                "--ood",
                tmp_path / "far.npy",
            ],
            "remove": ["remove", "other"],
        }[kind]

    return prepare


def request(arguments, folder, **fault):
    return {"arguments": [*map(str, arguments), "--db", str(folder / "ood.duckdb")], **fault}


def copy_store(db, folder):
    shutil.copytree(f"{db}.files", folder / "ood.duckdb.files")
    shutil.copy(db, folder)
    return folder


def files_of(folder):
    """Each file's inode, which changes if it is written again."""
    found = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path.relative_to(folder): path.stat().st_ino for path in found}


@pytest.mark.parametrize("kind", ["train", "score", "import", "remove"])
def test_a_writer_fails_at_any_moment_and_the_same_command_finishes_the_work(
    server, commands, db, tmp_path, kind
):
    arguments = commands(kind)
    clean = copy_store(db, tmp_path / "clean")
    [outcome] = server(request(arguments, clean))
    assert outcome["code"] == 0, outcome["log"]
    before, after = state(db), state(clean / "ood.duckdb")
    moments = range(1, int(outcome["log"].split()[-1]) + 1)
    rng = random.Random(kind)
    # Every moment in turn, and again: the readers and the copy's progress differ each time.
    order = rng.sample(moments, len(moments))
    faults = [("kill", moment) for moment in islice(cycle(order), KILL_POINTS // 4)]
    faults += [(fault, rng.choice(moments)) for fault in ("interrupt", "full")]
    for fault, moment in faults:
        shutil.rmtree(tmp_path / "broken", ignore_errors=True)
        folder = copy_store(db, tmp_path / "broken")
        with reading(folder / "ood.duckdb", [before, after]):
            [broken] = server(request(arguments, folder, fault=fault, moment=moment))
            assert broken["code"] in {"kill": [-9], "interrupt": [130], "full": [0, 2]}[fault]
            assert "Traceback" not in broken["log"]
            finished = files_of(folder / "ood.duckdb.files")
            [again] = server(request(arguments, folder))
        gone_already = kind == "remove" and "Unknown run" in again["log"]
        assert again["code"] == 0 or gone_already, again["log"]
        assert state(folder / "ood.duckdb") == after
        assert files_of(folder).keys() == files_of(clean).keys(), (fault, moment)
        now = files_of(folder / "ood.duckdb.files")
        costly = [p for p in finished if p.name.endswith((".logits.npy", "history.json"))]
        assert all(now[path] == finished[path] for path in costly)


@pytest.mark.parametrize("limit", [4_000, 100_000, "store"])
def test_writes_that_the_system_refuses_lose_nothing(server, commands, db, limit):
    """A cap on the size of files fails real writes, DuckDB's own too, as a full disk does."""
    arguments, before = commands("import"), db.read_bytes()
    limit = len(before) if limit == "store" else limit
    [refused] = server(request(arguments, db.parent, file_size_limit=limit))
    assert refused["code"] == 2, refused["log"]
    assert "finished work is kept" in refused["log"]
    assert db.read_bytes() == before
    assert server(request(arguments, db.parent))[0]["code"] == 0


@pytest.mark.parametrize("fails", [True, False])
def test_a_store_that_is_replaced_as_it_opens_is_opened_again(db, monkeypatch, fails):
    add_run(db, "old", members=1, samples=20)
    add_run(newer := db.with_name("newer.duckdb"), "new", members=1, samples=20)
    attach = schema._attach_once

    def meanwhile_published(path, start):
        monkeypatch.setattr(schema, "_attach_once", attach)
        opened = None if fails else attach(path, start)
        newer.replace(db)
        if fails:
            raise schema.DamagedStoreError(path)
        return opened

    monkeypatch.setattr(schema, "_attach_once", meanwhile_published)
    instance, _ = schema.attach(db)
    assert instance.connection.execute("SELECT run FROM runs").fetchall() == [("new",)]
    instance.close()


def test_writers_at_the_same_time_all_land(server, db, tmp_path, query):
    jobs = [("a", "x"), ("a", "y"), ("b", "x")]
    for seed, name in enumerate("xy"):
        np.save(tmp_path / f"{name}.npy", make_logits(2, 30, 3, 2.0, seed)[0])
    imports = [["import-logits", run, "--ood", tmp_path / f"{name}.npy"] for run, name in jobs]
    outcomes = server(*(request(arguments, tmp_path) for arguments in imports))
    assert [outcome["code"] for outcome in outcomes] == [0, 0, 0], outcomes
    assert query("SELECT run, dataset FROM datasets ORDER BY ALL") == jobs
