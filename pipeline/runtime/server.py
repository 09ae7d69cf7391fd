"""The HTTP server of a bundle: `Service` answers the requests, and `Server` runs it on uvicorn."""

import asyncio
import atexit
import io
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

import numpy as np
import prometheus_client as prometheus
import uvicorn
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .bundle import Bundle, Outputs, Pixels, Verdict, pixel_digest
from .decoding import TooLargeError, UnreadableError
from .drift import NO_DRIFT_REFERENCE, observe
from .drift_stream import DriftStream, StateFile
from .errors import UserError
from .groups import groups_of_names, one_per_group
from .limits import MIB, ServerLimits
from .rows import write_json
from .wording import option

_UPLOAD_SECONDS = 30
_DRAIN_SECONDS = 5
_SAVE_SECONDS = 1
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Upload(NamedTuple):
    """One encoded image of a request. Its names are only ever text in the answer."""

    source: str
    input: str
    content: bytes


class Service:
    """The endpoints. Requests are read on the event loop, and judged on worker threads."""

    def __init__(
        self,
        bundle: Bundle,
        limits: ServerLimits,
        state: str | os.PathLike[str] | None,
        resources: ExitStack,
    ) -> None:
        """Closing `resources` ends the workers, and saves and unlocks the drift state."""
        self._bundle, self._limits = bundle, limits
        reference = bundle.drift_reference
        self._stream = stream = None if reference is None else DriftStream(reference)
        self._state = None if state is None else StateFile(state, bundle.manifest.identity)
        if self._state:
            if stream is None:
                raise UserError(NO_DRIFT_REFERENCE)
            resources.enter_context(self._state.open(stream))
        self._cores, self._run_on_one_core = resources.enter_context(bundle.workers(None))
        self._workers = resources.enter_context(ThreadPoolExecutor(self._cores))
        self._judging = 0
        self._admitted = 0
        self._metrics = _Metrics(stream)
        self._metrics.admitted.set_function(lambda: self._admitted)
        routes = [
            Route("/detect", self._detect, methods=["POST"]),
            Route("/health", self._health),
            Route("/drift", self._drift),
            Route("/metrics", self._metrics.page),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_request})

    def save_state(self) -> None:
        """Write the drift state, if there is a file for it. A full disk does not stop verdicts."""
        if self._state and self._stream:
            try:
                self._state.save(self._stream)
            except UserError as error:
                logging.getLogger(__name__).error("%s", error)

    async def _health(self, request: Request) -> Response:
        manifest = self._bundle.manifest
        return JSONResponse({"status": "ok", "run": manifest.run, "score": manifest.score})

    def _drift(self, request: Request) -> Response:
        if self._stream is None:
            return JSONResponse({"drifted": None, "images": 0, "error": NO_DRIFT_REFERENCE}, 409)
        status = self._stream.status()
        self.save_state()  # so that a kill loses nothing that was reported
        return JSONResponse(status.to_dict())

    async def _detect(self, request: Request) -> Response:
        status = 500
        try:
            with self._metrics.seconds.time():
                response = await self._answer(request)
            status = response.status_code
            return response
        finally:
            self._metrics.requests.labels(status).inc()

    async def _answer(self, request: Request) -> Response:
        self._admitted += 1
        reader = _Reader(request, self._limits)
        try:
            reader.check_length()
            if self._admitted > self._limits.max_queue:
                raise HTTPException(
                    503,
                    f"The server is busy with its limit of {self._limits.max_queue} requests. "
                    "Try again shortly.",
                    {"Retry-After": "1"},
                )
            verdicts = await self._on_worker(await reader.uploads())
        except HTTPException as error:
            kind = JSONResponse if reader.finished else _EarlyResponse
            return kind({"error": error.detail}, error.status_code, error.headers)
        finally:
            self._admitted -= 1
        text = io.StringIO()
        write_json(text, Verdict._fields, verdicts)
        return Response(text.getvalue(), media_type="application/json")

    async def _on_worker(self, uploads: Sequence[Upload]) -> list[Verdict]:
        self._judging += 1
        try:
            return await asyncio.wrap_future(self._workers.submit(self._judge, uploads))
        finally:
            self._judging -= 1

    def _run(self, pixels: Pixels) -> Outputs:
        """One request on each core gives the most throughput, and all cores the least latency."""
        is_busy = self._judging >= self._cores
        return self._run_on_one_core(pixels) if is_busy else self._bundle.run(pixels)

    def _judge(self, uploads: Sequence[Upload]) -> list[Verdict]:
        """Judge all images of a request, or none of them if one is unreadable."""
        images = []
        for upload in uploads:
            try:
                file = io.BytesIO(upload.content)
                images.append(self._bundle.pixels(file, self._limits.max_pixels))
            except UnreadableError as error:
                name = "The body" if upload.source == _BODY else repr(upload.source)
                status = 413 if isinstance(error, TooLargeError) else 400
                raise HTTPException(status, f"{name} {error}.") from None
        verdicts: list[Verdict] = []
        for start in range(0, len(images), self._bundle.batch_size):
            rows = slice(start, start + self._bundle.batch_size)
            pixels = [np.stack(each) for each in zip(*images[rows], strict=True)]
            verdicts += self._bundle.verdicts(
                self._run(pixels), [each[:2] for each in uploads[rows]]
            )
        for verdict in verdicts:
            self._metrics.images.labels(str(verdict.ood).lower()).inc()
        if self._stream:
            observations = np.concatenate(
                [
                    observe(pixels[0], pixel_digest(pixels[0]), verdict.score, verdict.prediction)
                    for pixels, verdict in zip(images, verdicts, strict=True)
                ]
            )
            videos = groups_of_names([each.source for each in uploads])
            self._stream.update(
                observations if videos is None else observations[one_per_group(videos)]
            )
        return verdicts


async def _no_such_request(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    text = "The requests are POST /detect, GET /health, GET /drift and GET /metrics."
    return _EarlyResponse({"error": text}, error.status_code, error.headers)


class _Metrics:
    """The Prometheus metrics. No label takes its value from a request."""

    def __init__(self, stream: DriftStream | None) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "ood_requests", "Requests to /detect, by HTTP status.", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "ood_request_seconds",
            "Time to answer /detect.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.admitted = prometheus.Gauge(
            "ood_requests_in_progress", "Requests being read, queued or judged.", registry=registry
        )
        self.images = prometheus.Counter(
            "ood_images", "Images judged, by verdict.", ["ood"], registry=registry
        )
        for verdict in ("false", "true"):
            self.images.labels(verdict)
        if stream:
            prometheus.Gauge(
                "ood_drifted", "1 once the stream has drifted.", registry=registry
            ).set_function(lambda: stream.status().drifted)
            prometheus.Gauge(
                "ood_drift_images", "Independent images in the drift test.", registry=registry
            ).set_function(lambda: stream.status().images)

    def page(self, request: Request) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")


# Reading a request

_BODY = "body"
"""The `source` and `input` of an image that is the whole body."""


class _Reader:
    """Reads a request's images, and raises `HTTPException` as soon as it passes a limit."""

    def __init__(self, request: Request, limits: ServerLimits) -> None:
        self._request, self._limits = request, limits
        self._parts: list[Upload] = []
        self.finished = False
        """Whether the whole body was read."""

    def check_length(self) -> None:
        self._check_size(int(self._request.headers.get("content-length", 0)))

    async def uploads(self) -> list[Upload]:
        kind, options = parse_options_header(self._request.headers.get("content-type"))
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                if kind == b"multipart/form-data":
                    return await self._form(options.get(b"boundary"))
                return [Upload(_BODY, _BODY, b"".join([each async for each in self._chunks()]))]
        except TimeoutError:
            raise HTTPException(408, f"The body took over {_UPLOAD_SECONDS} s to arrive.") from None
        except ClientDisconnect:
            raise HTTPException(400, "The body is incomplete.") from None

    async def _chunks(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._request.stream():
            size += len(chunk)
            self._check_size(size)
            yield chunk
        self.finished = True

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body_mib * MIB:
            raise HTTPException(
                413, f"The body is larger than the limit of {self._limits.max_body_mib} MiB."
            )

    async def _form(self, boundary: bytes | None) -> list[Upload]:
        # Not Starlette's parser, which spools to disk and accepts a form that is cut short.
        ended, size = threading.Event(), self._limits.max_body_mib * MIB
        try:
            parser = FormParser(
                "multipart/form-data",
                self._add_field,
                self._add_file,
                ended.set,
                boundary,
                config={"MAX_MEMORY_FILE_SIZE": size, "MAX_FIELD_SIZE": size},
            )
            async for chunk in self._chunks():
                parser.write(chunk)
        except ValueError as error:
            raise HTTPException(400, f"The multipart form is malformed: {error}") from None
        if not (ended.is_set() and self._parts):
            raise HTTPException(400, "The multipart form is empty or cut short.")
        return self._parts

    def _add_field(self, field: Field) -> None:
        self._add(None, field.field_name, field.value or b"")

    def _add_file(self, file: File) -> None:
        file.file_object.seek(0)
        self._add(file.file_name, file.field_name, file.file_object.read())

    def _add(self, file_name: bytes | None, field_name: bytes | None, content: bytes) -> None:
        if len(self._parts) == self._limits.max_images:
            raise HTTPException(
                413, f"The form has more than the limit of {self._limits.max_images} images."
            )
        source, field = ((each or b"").decode(errors="replace") for each in (file_name, field_name))
        self._parts.append(Upload(source or field, field, content))


class _EarlyResponse(JSONResponse):
    """An answer before the end of the request's body, of which the rest is then discarded.

    Closing a socket with unread data resets it, and the client would never see the answer.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"type": "http.response.start", "status": self.status_code}
        await send(start | {"headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


# Running the service


class Server:
    """A detector's HTTP server. It runs in the background until `stop`, or the end of a `with`."""

    def __init__(
        self,
        bundle: Bundle,
        host: str,
        port: int,
        state: str | os.PathLike[str] | None,
        limits: ServerLimits,
        warn: Callable[[str], None],
    ) -> None:
        with ExitStack() as resources:
            listener = resources.enter_context(_listen(host, port))
            address, port = listener.getsockname()[:2]
            self._service = Service(bundle, limits, state, resources)
            if bundle.drift_reference is None:
                warn(NO_DRIFT_REFERENCE)
            if not ipaddress.ip_address(address).is_loopback:
                warn(
                    f"The server has no login: whoever can reach {address} can use the detector, "
                    "read its metrics, and raise a drift alarm."
                )
            config = uvicorn.Config(
                self._service.app, ws="none", lifespan="off", log_config=None, access_log=False
            )
            self._uvicorn = uvicorn.Server(config)
            self._resources = resources.pop_all()
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        """The server's address."""
        self._finished = threading.Event()
        threading.Thread(target=self._run, args=[listener], daemon=True).start()
        threading.Thread(target=self._keep_saving, daemon=True).start()
        atexit.register(self.stop)

    def stop(self) -> None:
        """Finish the requests in flight, save the drift state, and stop."""
        self._uvicorn.should_exit = True
        self._finished.wait()
        atexit.unregister(self.stop)
        self._resources.close()

    def wait(self, say: Callable[[str], None] = lambda text: None) -> None:
        """Serve until SIGTERM or Ctrl-C, and then `stop`. Only the main thread may call it.

        Args:
            say: Is given a line with the address, once SIGTERM is handled.
        """
        earlier = signal.signal(signal.SIGTERM, self._uvicorn.handle_exit)
        try:
            say(f"Listening on {self.url}")
            # In steps, since Windows delivers no signal during a wait.
            while not self._finished.wait(0.5):
                pass
        finally:
            self.stop()
            signal.signal(signal.SIGTERM, earlier)

    def _run(self, listener: socket.socket) -> None:
        try:
            self._uvicorn.run([listener])
        finally:
            self._finished.set()

    def _keep_saving(self) -> None:
        while not self._finished.wait(_SAVE_SECONDS):
            self._service.save_state()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"Detector at {self.url}"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(
            f"Cannot listen on port {port} of {host}: {getattr(error, 'strerror', None) or error}. "
            f"Give another {option('port')} or {option('host')}."
        ) from error
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
