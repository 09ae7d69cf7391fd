"""Both ways of starting, from a copy of the packages, in a folder with files of the same names."""

import shutil
import socket
import sys

import pytest

from tests import samples
from tests.app.server import ROOT, STREAMLIT, first_visit, free_port, listens, serving

# Linux answers on all of 127/8, so a server on every interface would answer here too.
ELSEWHERE = "127.0.0.2"
COMMAND = [*samples.COMMAND, "app"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    for name in ("app", "store", "pipeline"):
        (tmp_path / "work" / f"{name}.py").write_text("raise SystemExit('the user\\'s own')")
    return tmp_path / "work"


@pytest.mark.parametrize("way", ["command", "streamlit", "clone"])
def test_it_listens_on_loopback_with_statistics_off(made, folder, way):
    port, variables = free_port(), {"OOD_DB": str(made.database)}
    if way == "command":
        command, variables = [*COMMAND, f"--port={port}", f"--db={made.database}"], {}
    elif way == "streamlit":
        command = [*STREAMLIT, f"--server.port={port}"]
    else:
        clone = folder.parent / "clone"
        for package in ("app", "store"):
            shutil.copytree(ROOT / package, clone / package)
        # A mark in each package shows that both came from the clone.
        for file, old in (("store/display.py", '"AUROC'), ("app/screens/overview.py", '"Images')):
            text = (clone / file).read_text(encoding="utf-8")
            (clone / file).write_text(text.replace(old, f'"Cloned {old[1:]}'), encoding="utf-8")
        script = str(clone / "app" / "main.py")
        command = [sys.executable, "-m", "streamlit", "run", script, f"--server.port={port}"]
    with serving(command, port, folder, **variables) as address:
        config, text = first_visit(address)
        assert not listens(ELSEWHERE, port)
    assert not config.gather_usage_stats
    mark = "Cloned " if way == "clone" else ""
    assert f">{mark}Images scored<" in text
    assert f"% {mark}AUROC, OOD mean<" in text


@pytest.mark.skipif(sys.platform != "linux", reason="Needs a second loopback address.")
def test_it_can_be_told_otherwise(folder):
    port = free_port()
    command = [*COMMAND, f"--port={port}", f"--host={ELSEWHERE}", "--no-browser"]
    with serving(command, port, folder, ELSEWHERE) as address:
        assert "ood-pipeline demo" in first_visit(address)[1]


def test_mistakes_are_refused_before_the_server_starts(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("os.execv", lambda *_: pytest.fail("The server started."))
    (tmp_path / "notes.txt").write_text("notes")
    assert "not an ood-pipeline store" in cli("app", "--db", tmp_path / "notes.txt", code=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("app", "--port", taken.getsockname()[1], code=2).err


def test_the_scripts_folder_hides_no_module():
    """Streamlit puts it first on the import path, and takes a `pages` folder for a menu."""
    names = {path.stem for path in (ROOT / "app").iterdir() if path.name[0] not in "._"}
    assert "pages" not in names
    assert not names & sys.stdlib_module_names
