"""The server under 8 clients, against a hand-written onnxruntime script at its best.

`$OOD_BUNDLE` may name a bundle from `runtime.dinov2_bundle`, to save making it again.
"""

import io
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from pipeline.runtime.prefetching import cores
from tests.benchmarks.measure import real_data
from tests.benchmarks.runtime import dinov2_bundle
from tests.serving import answer, connect, server_process

CLIENTS = 8
ROUNDS = int(os.environ.get("OOD_ROUNDS", "5"))
IMAGES = int(os.environ.get("OOD_IMAGES", "128"))


def by_hand(bundle, workers, batch_size):
    """Return a function from encoded images to scores, which gives batches to `workers` threads."""
    import onnxruntime

    [steps] = json.loads((bundle / "bundle.json").read_text())["inputs"]
    mean, std = (np.array(steps[name], np.float32) for name in ("mean", "std"))
    short, side = steps["resize"], steps["size"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores() // workers
    session = onnxruntime.InferenceSession(bundle / "detector.onnx", options)

    def prepared(content):
        picture = Image.open(io.BytesIO(content)).convert("RGB")
        wide, high = (short * each // min(picture.size) for each in picture.size)
        left, top = (wide - side) // 2, (high - side) // 2
        picture = picture.resize((wide, high), Image.BICUBIC)
        pixels = np.asarray(picture.crop((left, top, left + side, top + side)), np.float32)
        return ((pixels / 255 - mean) / std).transpose(2, 0, 1)

    def run(batch):
        return session.run(["score"], {"images": np.stack([*map(prepared, batch)])})[0]

    def scores(files):
        batches = [files[start : start + batch_size] for start in range(0, len(files), batch_size)]
        with ThreadPoolExecutor(workers) as pool:
            return np.concatenate([*pool.map(run, batches)])

    return scores


def through_server(url, clients, latencies):
    """The same function, with one image in each request. It appends to `latencies`."""

    def post(content):
        started = time.perf_counter()
        with connect(url) as connection:
            connection.request("POST", "/detect", content)
            status, rows = answer(connection)
        assert status == 200, rows
        latencies.append(time.perf_counter() - started)
        return rows[0]["score"]

    def scores(files):
        with ThreadPoolExecutor(clients) as pool:
            return np.array([*pool.map(post, files)])

    return scores


def throughput(folder):
    bundle, photos = dinov2_bundle(folder), sorted((real_data() / "photos").iterdir())
    files = [photos[number % len(photos)].read_bytes() for number in range(IMAGES)]
    environment = os.environ | {"OMP_NUM_THREADS": str(cores())}
    command = [sys.executable, bundle / "detect.py", "--serve"]
    with server_process(*command, environment=environment) as (_, url):
        sides = {
            f"By hand, {workers} at a time, batches of {size}": by_hand(bundle, workers, size)
            for workers in sorted({1, cores()})
            for size in (1, 4)
        }
        latencies = {clients: [] for clients in (1, CLIENTS)}
        for clients, own in latencies.items():
            sides[f"The server, {clients} at a time"] = through_server(url, clients, own)
        # This also warms each side up. Colour profiles, which the script ignores, move a few.
        found = np.array([each(files[:CLIENTS]) for each in sides.values()])
        assert np.median(abs(found - found[0]), axis=1).max() < 1e-3
        for each in latencies.values():
            each.clear()

        def rate(side):
            started = time.perf_counter()
            return len(side(files)) / (time.perf_counter() - started)

        rates = np.median([[*map(rate, sides.values())] for _ in range(ROUNDS)], axis=0)
    for name, each in zip(sides, rates, strict=True):
        print(f"  {name}: {each:.1f} images a second")
    for clients, own in latencies.items():
        median, slowest = 1000 * np.quantile(own, [0.5, 0.99])
        print(f"  Latency, {clients} at a time: median {median:.0f} ms, 99% {slowest:.0f} ms")
    print(f"  => {rates[-1] / rates[:-2].max():.2f} of the best script's speed (target 0.9)")
