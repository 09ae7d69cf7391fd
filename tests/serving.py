"""A client for the server, and a server in a process of its own. Both use only the loopback."""

import http.client
import io
import json
import re
import subprocess
from contextlib import closing, contextmanager

from PIL import Image

from tests import samples

FORM = {"Content-Type": "multipart/form-data; boundary=cut-here"}


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind)
    return file.getvalue()


def form(files):
    """A multipart body of (name, content) pairs. A name of None gives a part with no file name."""
    parts = [
        b'--cut-here\r\nContent-Disposition: form-data; name="images"'
        + (b"" if name is None else b'; filename="%s"' % name.encode(errors="surrogateescape"))
        + b"\r\n\r\n%s\r\n" % content
        for name, content in files
    ]
    return b"".join(parts) + b"--cut-here--\r\n"


def connect(url):
    return closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=120))


def answer(connection):
    """The status and the body, parsed if it is JSON."""
    response = connection.getresponse()
    text = response.read().decode()
    is_json = response.headers["Content-Type"] == "application/json"
    return response.status, json.loads(text) if is_json else text


def ask(url, path="/detect", body=None, headers=()):
    """POST if there is a body, and else GET. A body that is an iterator is sent in chunks."""
    with connect(url) as connection:
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Connection": "close", **dict(headers)})
        return answer(connection)


@contextmanager
def server_process(*command, environment=samples.ENVIRONMENT):
    """Start a server on a free port, and provide its process and its URL."""
    words = [*map(str, command), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            while not (found := re.search(r"Listening on (\S+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield process, found[1]
        finally:
            process.kill()
