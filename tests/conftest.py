"""Fixtures that all tests share."""

import gc
import os
import re
import shlex
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
import pytest

# Tests run side by side, and spinning thread pools would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("OOD_DB", None)
# With torch loaded, each full collection walks a million objects.
gc.set_threshold(20_000, 20, 20)


def pytest_collection_finish():
    gc.freeze()  # the imported modules are no garbage, so no collection need walk them


@pytest.fixture(scope="session", autouse=True)
def _quick_stores(tmp_path_factory):
    """Copy new stores from one empty store, and flush no files to the disk.

    Creating the views takes longer than most tests' own work. Child processes do both for real.
    """
    from store.db import publish

    publish.write_empty_store(empty := tmp_path_factory.mktemp("empty") / "ood.duckdb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publish, "write_empty_store", partial(shutil.copyfile, empty))
        patch.setattr(os, "fsync", lambda _: None)
        yield


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def db(tmp_path):
    return tmp_path / "ood.duckdb"


@pytest.fixture
def cli(db, capsys, monkeypatch):
    """Run the command line in this process, on the `db` store, and check its exit code.

    `code=None` accepts any.
    """
    from pipeline.cli import main

    def run(*arguments, code=0):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:  # noqa: PT012
            patch.setenv("OOD_DB", str(db))
            patch.setattr(sys, "argv", ["ood-pipeline", *map(str, arguments)])
            main()
        result = Result(stop.value.code or 0, *capsys.readouterr())
        assert code in (result.code, None), result.err
        return result

    return run


@pytest.fixture
def follow(cli):
    """Run each `ood-pipeline` command in a message as printed, and return their results.

    A command lies in backticks or ends its line. Keywords fill placeholders, such as SOURCE: a
    list gives one value to each occurrence.
    """

    def run(message, code=0, **placeholders):
        found = re.findall(
            r"`ood-pipeline ([^`]+)`|(?<![`\w])ood-pipeline ([^`\n]+)$", message, re.M
        )
        assert found, f"No command in: {message}"
        values = {k: list(v) if isinstance(v, list) else [v] * 9 for k, v in placeholders.items()}
        return [
            cli(*(values[w].pop(0) if w in values else w for w in shlex.split(a or b)), code=code)
            for a, b in found
        ]

    return run


@pytest.fixture
def interrupted(monkeypatch):
    """A block in which Ctrl-C comes as soon as some text is shown."""

    @contextmanager
    def at(text):
        write = sys.stderr.write

        def watched(shown):
            write(shown)
            if text in shown:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(sys.stderr, "write", watched)
            yield

    return at


@pytest.fixture
def project(db):
    from pipeline import Project

    return Project(db)


@pytest.fixture(scope="session")
def client():
    """One instance for all queries, since starting one takes far longer than a query does."""
    with duckdb.connect(config={"threads": 1}) as instance:
        yield instance


@pytest.fixture
def query(db, client):
    """Rows from the `db` store, read as any DuckDB client would, without the project's code."""

    def run(text, *parameters, path=db):
        quoted = str(path).replace("'", "''")
        client.execute(f"ATTACH '{quoted}' AS s (READ_ONLY); USE s")
        try:
            return client.execute(text, parameters).fetchall()
        finally:
            client.execute("USE memory; DETACH s")

    return run


@pytest.fixture(autouse=True)
def _no_kaleido(request, monkeypatch):
    """It starts a browser for each HTML report, so only the tests that ask for `kaleido` get it."""
    if "kaleido" not in request.fixturenames:
        monkeypatch.setitem(sys.modules, "kaleido", None)


@pytest.fixture
def kaleido(monkeypatch):
    from tests.app.server import find_chromium

    if not (browser := find_chromium()):
        pytest.skip("No Chromium: put `chromium` on PATH, or set OOD_TEST_CHROMIUM.")
    monkeypatch.setenv("BROWSER_PATH", browser)


@pytest.fixture(scope="session")
def monitored(tmp_path_factory):
    """The database of a run with metadata, unlabelled batches and a map, only to be read."""
    from tests.monitored import write_monitored

    return write_monitored(tmp_path_factory.mktemp("monitored"))


@pytest.fixture(scope="session")
def one_class_db(tmp_path_factory):
    """The database of a calibrated run with no classifier, only to be read. See `one_class`."""
    from tests.one_class import write_store

    return write_store(tmp_path_factory.mktemp("one_class"))


@pytest.fixture(scope="session")
def one_class_bundle(one_class_db, tmp_path_factory):
    """The folder of that run's bundle, with its ONNX file, only to be read."""
    from pipeline import Project
    from tests.one_class import RUN, SCORE

    folder = tmp_path_factory.mktemp("one_class_bundle") / "detector"
    Project(one_class_db)[RUN].export(folder, score=SCORE)
    return folder


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("OOD_TEST_DATA")
    if not folder:
        pytest.skip("OOD_TEST_DATA does not name the folder of real data")
    return Path(folder).resolve()
