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

from pipeline.api.base import ProjectBase
from store.errors import StoreWarning, UserError
from store.wording import option

# By location, since a search by name could find the user's own app.py.
SCRIPT = Path(__file__).resolve().parents[2] / "app" / "main.py"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_PORTS = range(8501, 8601)
_START_SECONDS = 60


class Dashboard:
    """A dashboard that runs in the background, until `stop` or the end of this process."""

    def __init__(self, process: subprocess.Popen[bytes], url: str) -> None:
        self.url = url
        """Its address."""
        self._stop = weakref.finalize(Dashboard, _end, process)

    def stop(self) -> None:
        """End the server."""
        self._stop()

    def __repr__(self) -> str:
        return f"Dashboard at {self.url}"

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return f'Dashboard at <a href="{url}" target="_blank">{url}</a>'


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class Serving(ProjectBase):
    """The dashboard of a store."""

    def app(
        self, *, port: int | None = None, host: str | None = None, no_browser: bool = False
    ) -> Dashboard:
        """Start the dashboard in the background. It follows the store as results arrive.

        Args:
            port: Default: the first free one from 8501.
            host: The address to listen on. Default: 127.0.0.1, this machine only.
            no_browser: Don't open a browser.

        Returns:
            The running server, with its `url` and a method `stop`.
        """
        address = host or _LOOPBACK[0]
        port = port or next((n for n in _PORTS if not _refusal(address, n)), _PORTS[0])
        words = self._server_command(port, address, no_browser)
        with tempfile.TemporaryFile() as log:
            server = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            deadline = time.monotonic() + _START_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), socket.create_connection((address, port), 1):
                    name = f"[{address}]" if ":" in address else address
                    return Dashboard(server, f"http://{name}:{port}")
                time.sleep(0.1)
            _end(server)
            log.seek(0)
            raise UserError(f"The dashboard did not start: {log.read().decode(errors='replace')}")

    def _server_command(self, port: int | None, host: str | None, no_browser: bool) -> list[str]:
        """The words that start the server, once the store and the address are found usable."""
        if self._files.database.exists():
            self._open().close()
        if (port or host) and (refusal := _refusal(host or _LOOPBACK[0], port or 0)):
            raise UserError(
                f"Cannot listen on {host or _LOOPBACK[0]}: {refusal}. "
                f"Give another {option('port')} or {option('host')}."
            )
        if host not in (None, *_LOOPBACK):
            self._progress.warn(
                f"The dashboard has no login: whoever can reach {host} can read the whole store.",
                StoreWarning,
            )
        # -P keeps the working directory, and any app.py or store.py in it, off the import path.
        words = [sys.executable, "-P", "-m", "streamlit", "run", os.fspath(SCRIPT)]
        server = {"port": port, "address": host, "headless": "true" if no_browser else None}
        words += [f"--server.{name}={value}" for name, value in server.items() if value is not None]
        return [*words, "--", f"--db={self._files.database}"]


def _refusal(host: str, port: int) -> str | None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None
