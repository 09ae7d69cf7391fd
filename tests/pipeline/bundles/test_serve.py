"""`serve`: its answers, its limits, and how it stops."""

import json
import random
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from pipeline import Detector, DetectorWarning, Project, UserError
from pipeline.runtime import server as server_module
from tests import one_class, samples
from tests.serving import FORM, answer, ask, connect, encoded, form, server_process

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.DetectorWarning")

IMAGES = samples.make_images(60, seed=1)[0]
FILES = list(map(encoded, IMAGES))
LIMITS = {"max_body_mib": 1, "max_images": 5, "max_pixels": 10_000, "max_queue": 2}


@pytest.fixture(scope="module")
def url(bundle):
    with Project(quiet=True).serve(bundle, port=0, **LIMITS) as server:
        yield server.url


def metrics(url):
    families = text_string_to_metric_families(ask(url, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


@contextmanager
def half_sent(url, body=FILES[0]):
    """A request that the server has admitted, of whose body the last byte is still to be sent."""
    before = metrics(url)["ood_requests_in_progress",]
    with connect(url) as connection:
        connection.request("POST", "/detect", body[:-1], {"Content-Length": len(body)})
        wait_until(lambda: metrics(url)["ood_requests_in_progress",] > before)
        yield connection


def test_it_gives_the_rows_of_detect(url, bundle, cli, tmp_path):
    folder = samples.write_folder(tmp_path, IMAGES[:5], [f"{n}.png" for n in range(5)])
    expected = json.loads(cli("detect", bundle, folder, "--all", "--format", "json").out)
    names = ["../../x.png", "<b>é$x$%s;.png", "=1+1", "\udcff.png", None]
    status, rows = ask(url, body=form(zip(names, FILES, strict=False)), headers=FORM)
    assert status == 200
    assert [each["source"] for each in rows] == [*names[:3], "\ufffd.png", "images"]
    # curl's --data-binary calls any body a form.
    rows += ask(url, body=FILES[0], headers={"Content-Type": "application/x-www-form-urlencoded"})[
        1
    ]
    rows += ask(url, body=iter([FILES[1][:99], FILES[1][99:]]))[1]
    for row, wanted in zip(rows, [*expected, *expected[:2]], strict=True):
        assert list(row) == list(wanted)
        assert row == pytest.approx(wanted | {n: row[n] for n in ("source", "input")}, abs=1e-5)
    assert ask(url, "/health") == (200, {"status": "ok", "run": "tiny", "score": "avg_knn"})


def test_a_detector_with_no_classes(one_class_bundle):
    images = one_class.make_parts(20, seed=9, defective=True)
    with Project().serve(one_class_bundle, port=0) as server:
        body = form(("x.png", encoded(each)) for each in images)
        rows, drift = ask(server.url, body=body, headers=FORM)[1], ask(server.url, "/drift")[1]
    assert {(each["prediction"], each["class_name"]) for each in rows} == {(None, "")}
    assert [each["ood"] for each in rows] == Detector(one_class_bundle).detect(images).ood.tolist()
    assert (drift["drifted"], drift["images"], list(drift["moved"])) == (True, 20, ["scores"])


GOOD = ("good.png", FILES[0])
BAD_REQUESTS = {
    "empty": (b"", {}, 400, "The body is empty."),
    "a path": (__file__.encode(), {}, 400, "is not an image"),
    "truncated": (FILES[0][:200], {}, 400, "truncated"),
    "one bad file": (form([GOOD, ("b\x1b.png", b"text")]), FORM, 400, r"'b\x1b.png' is not an"),
    "no boundary": (form([GOOD]), {"Content-Type": "multipart/form-data"}, 400, "malformed"),
    "cut form": (form([GOOD, GOOD])[:-30], FORM, 400, "cut short"),
    "empty form": (form([]), FORM, 400, "multipart form"),
    "pixels": (encoded(Image.new("L", (101, 100))), {}, 413, "limit of 10,000 pixels"),
    "images": (form([GOOD] * 6), FORM, 413, "limit of 5 images"),
    "body": (bytes(8 * 2**20), {}, 413, "limit of 1 MiB"),
    "chunks": ([bytes(2**16)] * 128, {}, 413, "limit of 1 MiB"),
    "chunked form": ([form([("a", bytes(2**21))])], FORM, 413, "limit of 1 MiB"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_is_named_and_changes_nothing(url, name):
    body, headers, expected, cause = BAD_REQUESTS[name]
    before = metrics(url)
    status, refusal = ask(url, body=body, headers=headers)
    assert status == expected
    assert cause in refusal["error"]
    after, key = metrics(url), ("ood_requests_total", str(status))
    assert after[key] == before.get(key, 0) + 1
    for kept in [("ood_images_total", "true"), ("ood_images_total", "false")]:
        assert after[kept] == before[kept]


def test_a_damaged_form_never_gives_a_server_error(url):
    rng, whole, statuses = random.Random(0), form([GOOD, (None, FILES[1])]), set()
    for _ in range(100):
        place = rng.choice([rng.randrange(90), rng.randrange(len(whole)), -rng.randrange(2, 16)])
        body = whole[:place] + rng.randbytes(rng.randrange(3)) + whole[place + 1 :]
        statuses.add(ask(url, body=body, headers=FORM)[0])
    assert statuses == {200, 400}


def test_a_declared_size_is_refused_before_the_body_is_sent(url):
    assert ask(url, body=b"", headers={"Content-Length": 2**40})[0] == 413


def test_other_requests_add_no_metric(url):
    before = set(metrics(url))
    assert (ask(url, "/elsewhere")[0], ask(url, "/detect")[0]) == (404, 405)
    assert set(metrics(url)) == before


def test_a_full_queue_answers_503_and_empties_when_clients_leave_or_stall(url, monkeypatch):
    with half_sent(url), half_sent(url):
        assert ask(url, body=FILES[0])[0] == 503
        assert ask(url, "/health")[0] == 200
    wait_until(lambda: metrics(url)["ood_requests_in_progress",] == 0)
    assert ask(url, body=FILES[0])[0] == 200
    monkeypatch.setattr(server_module, "_UPLOAD_SECONDS", 0.01)
    assert ask(url, body=b"", headers={"Content-Length": 9})[0] == 408


def test_what_cannot_be_served_is_refused(url, bundle, cli):
    assert "Give another --port" in cli("serve", bundle, "--port", url.split(":")[-1], code=2).err
    with pytest.raises(UserError, match="max_queue= is at least 1"):
        Project().serve(bundle, port=0, max_queue=0)


def test_an_open_address_is_said_to_have_no_login(bundle, monkeypatch):
    # The socket stays on the loopback address, and only reports another.
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("192.0.2.1", 80), raising=False)
    with pytest.warns(DetectorWarning, match="no login"):
        Project().serve(bundle, port=0).stop()


def test_sigterm_finishes_requests_and_the_state_survives_a_kill(bundle, cli, tmp_path):
    state = tmp_path / "state"
    script = [sys.executable, bundle / "detect.py", "--serve", "--state", state]
    with server_process(*script) as (process, url):
        for each in [*FILES[:10], *FILES[:10]]:
            assert ask(url, body=each)[0] == 200
        assert ask(url, "/drift")[1]["images"] == 10
    with server_process(*samples.COMMAND, "serve", bundle, "--state", state) as (process, url):
        assert metrics(url)["ood_drift_images",] == 10
        with half_sent(url, FILES[10]) as connection:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(url))
            connection.send(FILES[10][-1:])
            assert answer(connection)[0] == 200
        assert (process.wait(60), process.stderr.read()) == (0, "")
    assert Detector(bundle).detect(IMAGES[:12], state=state).drift.images == 12


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.split(":")[-1]))) == 0


@pytest.mark.slow
def test_soak(bundle, tmp_path):
    """20,000 requests from 8 clients, a tenth of them bad or oversized, on a queue of 6."""
    rng = np.random.default_rng(0)
    images = np.r_[samples.make_images(18_000, 7)[0], rng.integers(0, 256, (2000, 16, 16, 3), "u1")]
    images = rng.permutation(images)
    expected, bad = Detector(bundle).detect(images), list(BAD_REQUESTS.values())
    limits = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]
    script = [sys.executable, bundle / "detect.py", "--serve", "--state", tmp_path / "state"]

    def send(number):
        """Repeat a request until it is admitted. Returns the number of 503 answers."""
        is_bad = number % 10 == 0
        body, headers, wanted, _ = bad[number // 10 % len(bad)]
        if not is_bad:
            body, headers, wanted = encoded(images[number]), {}, 200
        busy = 0
        while (reply := ask(url, body=body, headers=headers))[0] == 503:
            busy += 1
            time.sleep(0.02)
        assert reply[0] == wanted
        for row in [] if is_bad else reply[1]:
            assert row["score"] == pytest.approx(expected.score[number], abs=1e-5)
            assert (row["ood"], row["prediction"]) == (
                expected.ood[number],
                expected.prediction[number],
            )
        return busy

    with ExitStack() as stack:
        two_cores = samples.ENVIRONMENT | {"OMP_NUM_THREADS": "2"}
        started = server_process(*script, *limits, "--max-queue=6", environment=two_cores)
        process, url = stack.enter_context(started)
        clients, megabytes, busy = stack.enter_context(ThreadPoolExecutor(8)), [], 0
        # A full pipe would block the server's log of malformed forms.
        stack.enter_context(ThreadPoolExecutor(1)).submit(process.stderr.read)
        stack.callback(process.kill)
        for start in range(0, 20_000, 2000):
            busy += sum(clients.map(send, range(start, start + 2000)))
            megabytes.append(metrics(url)["process_resident_memory_bytes",] / 1e6)
        found = metrics(url)
    statuses = {key[1]: value for key, value in found.items() if key[0] == "ood_requests_total"}
    print(f"\nStatuses {statuses}; MB after each 2,000 requests: {np.round(megabytes)}")
    assert statuses["200"] == found["ood_drift_images",] == 18_000
    assert set(statuses) - {"503"} == {"200", "400", "413"}
    assert statuses.get("503", 0) == busy
    assert max(megabytes[5:]) < 1.05 * max(megabytes[:5])
