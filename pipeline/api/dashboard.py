"""Starting the dashboard's server."""

import html
import os
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from pipeline.api.database import open_store
from pipeline.progress import Progress
from store.errors import StoreWarning, UserError
from store.wording import option

# Found by path, since importing `app` could find the user's own app.py.
SCRIPT = Path(__file__).resolve().parents[2] / "app" / "main.py"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_PORTS = range(8501, 8601)
_START_SECONDS = 60


class Dashboard:
    """A dashboard that runs in the background, until `stop` or the end of this process."""

    def __init__(self, process: subprocess.Popen[bytes], url: str) -> None:
        self.url = url
        """The dashboard's address."""
        self._stop = weakref.finalize(Dashboard, _kill, process)

    def stop(self) -> None:
        """Stop the server."""
        self._stop()

    def __repr__(self) -> str:
        return f"Dashboard at {self.url}"

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return f'Dashboard at <a href="{url}" target="_blank">{url}</a>'


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def start_dashboard(
    database: Path, progress: Progress, port: int | None, host: str | None, no_browser: bool
) -> Dashboard:
    """Start the server in the background, and wait until it accepts connections."""
    address = host or _LOOPBACK[0]
    port = port or next((n for n in _PORTS if not _bind_error(address, n)), _PORTS[0])
    words = server_command(database, progress, port, address, no_browser)
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((address, port), 1):
                name = f"[{address}]" if ":" in address else address
                return Dashboard(server, f"http://{name}:{port}")
            time.sleep(0.1)
        _kill(server)
        log.seek(0)
        raise UserError(f"The dashboard did not start: {log.read().decode(errors='replace')}")


def server_command(
    database: Path, progress: Progress, port: int | None, host: str | None, no_browser: bool
) -> list[str]:
    """Check the store and the address, and return the command line that starts the server."""
    if database.exists():
        open_store(database).close()
    if (port or host) and (error := _bind_error(host or _LOOPBACK[0], port or 0)):
        raise UserError(
            f"Cannot listen on {host or _LOOPBACK[0]}: {error}. "
            f"Give another {option('port')} or {option('host')}."
        )
    if host not in (None, *_LOOPBACK):
        progress.warn(
            f"The dashboard has no login: whoever can reach {host} can read the whole store, "
            "see the originals of its unlabelled images, and mark them.",
            StoreWarning,
        )
    # -P keeps the working directory, and any app.py or store.py in it, off the import path.
    words = [sys.executable, "-P", "-m", "streamlit", "run", os.fspath(SCRIPT)]
    server = {"port": port, "address": host, "headless": "true" if no_browser else None}
    words += [f"--server.{name}={value}" for name, value in server.items() if value is not None]
    return [*words, "--", f"--db={database}"]


def _bind_error(host: str, port: int) -> str | None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None
