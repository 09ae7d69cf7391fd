"""A file that the user asks for is written whole or not at all."""

import os
import resource
import signal
from contextlib import contextmanager

import pytest

from pipeline import Project, ResultWarning, UserError
from pipeline.reports.output_files import write_files
from tests.synthetic import add_run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    database = tmp_path_factory.mktemp("store") / "ood.duckdb"
    add_run(database, samples=20)
    return Project(database).report("run")


@contextmanager
def room_for(size):
    """A disk that is full once a file has that many bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_the_earlier_files(report, tmp_path):
    small, large = tmp_path / "small.csv", tmp_path / "large.json"
    write_files({small: b"earlier", large: b"earlier"})
    with pytest.raises(UserError, match=r"Cannot write .*large\.json"), room_for(100):
        report.save(large)
    with pytest.raises(UserError, match=r"Cannot write .*large\.json"), room_for(100):
        write_files({small: b"new", large: bytes(200)})
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        (small, large), "earlier"
    )


def test_a_link_stays_a_link_and_a_file_keeps_its_mode(report, tmp_path):
    (link := tmp_path / "link.csv").symlink_to(file := tmp_path / "file.csv")
    report.save(link)
    file.chmod(0o600)
    report.save(link, "json")
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o600)
    assert file.read_text() == report.render("json")


def test_pipes_and_descriptors_are_written_directly(report, tmp_path, capfd):
    os.write(1, b"before\n")
    report.save("/dev/stdout", "csv")
    os.write(1, b"after\n")
    assert capfd.readouterr().out == f"before\n{report.render('csv')}after\n"
    os.mkfifo(pipe := tmp_path / "pipe.csv")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        report.save(pipe)
        assert reader.read().decode() == report.render("csv")
    assert pipe.is_fifo()


def test_a_chrome_that_cannot_start_leaves_an_interactive_report(
    report, kaleido, tmp_path, monkeypatch
):
    (browser := tmp_path / "chrome").write_text("#!/bin/sh\nexit 127\n")
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER_PATH", str(browser))
    with pytest.warns(ResultWarning, match="a Chrome that starts"):
        [page] = report.save_figures(tmp_path / "figures")
    assert "Plotly" in page.read_text()
