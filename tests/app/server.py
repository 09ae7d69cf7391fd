"""A dashboard server of the tests' own, and a Chromium to visit it."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from websockets.sync.client import connect

ROOT = Path(__file__).resolve().parents[2]
STREAMLIT = [sys.executable, "-P", "-m", "streamlit", "run", str(ROOT / "app" / "main.py")]
CHROMIUM_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip
_NO_BLANKS = """() => document.querySelector('[data-drawn]')
    && document.querySelector('[data-test-script-state=notRunning]')
    && !document.querySelector('[data-testid=stSkeleton], [data-stale=true]')
    && [...document.querySelectorAll('[data-testid=stPlotlyChart]')]
        .every(chart => chart.querySelector('.xtick, .xtitle'))"""


def find_chromium():
    names = (os.environ.get("OOD_TEST_CHROMIUM", ""), "chromium", "chromium-browser")
    return next(filter(None, map(shutil.which, names)), None)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(host, port):
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def serving(command, port, folder, host="127.0.0.1", **variables):
    """Run a command in a folder until the block ends, and give the address that it serves."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STREAMLIT_", "OOD_"))}
    environment = inherited | {"STREAMLIT_SERVER_HEADLESS": "true"} | variables
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 180
            while not listens(host, port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"The server did not start:\n{log.read()}")
                time.sleep(0.1)
            yield f"http://{host}:{port}"
        finally:
            server.kill()
            server.wait()


@contextmanager
def dashboard(database):
    port = free_port()
    command = [*STREAMLIT, f"--server.port={port}", "--", "--db", str(database)]
    with serving(command, port, database.parent) as address:
        yield address


def first_visit(address):
    """The configuration that a browser is given, and the text of the page that it gets."""
    from streamlit.proto.BackMsg_pb2 import BackMsg
    from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

    stream = f"{address.replace('http', 'ws')}/_stcore/stream"
    with connect(stream, subprotocols=["streamlit"], proxy=None, open_timeout=120) as connection:
        connection.send(BackMsg(rerun_script={}).SerializeToString())
        messages = [ForwardMsg.FromString(connection.recv(120))]
        while not messages[-1].HasField("script_finished"):
            messages.append(ForwardMsg.FromString(connection.recv(120)))
    [session] = [each.new_session for each in messages if each.HasField("new_session")]
    return session.config, "".join(str(each.delta) for each in messages)


def settle(page):
    """Wait until the page has run and its charts are drawn."""
    page.wait_for_function(_NO_BLANKS, timeout=120_000)
