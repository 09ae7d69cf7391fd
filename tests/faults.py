"""Runs commands in forked processes that fail at a chosen moment.

It is a server, so that torch is imported once: each line of stdin is a JSON request, and each
line of stdout the outcome. A moment is the n-th time that the command touches the disk.
"""

import errno
import json
import os
import signal
import sys
import tempfile
import traceback

# Each forked process would otherwise import these on first use.
import pandas  # noqa: F401
import pyarrow.dataset  # noqa: F401
import torch._dynamo  # noqa: F401

import pipeline.imports.logits
import pipeline.scoring.job
import pipeline.training.job  # noqa: F401
from pipeline.cli import main
from store.db.writer import Writer

MOMENTS = [(os, "fsync"), (os, "replace"), (os, "unlink"), (os, "rmdir"), (Writer, "_append")]


def fail(fault, frees_space):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "interrupt":
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            raise RuntimeError("Query interrupted") from error  # as DuckDB and others turn it
    if not frees_space:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def child(request, log):
    touched = []

    def watched(name, function):
        def call(*arguments, **options):
            touched.append(name)
            if len(touched) == request.get("moment"):
                fail(request["fault"], name in ("unlink", "rmdir"))
            return function(*arguments, **options)

        return call

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    if limit := request.get("file_size_limit"):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    for owner, name in MOMENTS:
        setattr(owner, name, watched(name, getattr(owner, name)))
    sys.argv, code = ["ood-pipeline", *request["arguments"]], 1
    try:
        main()
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    print(f"\nmoments {len(touched)}", flush=True)
    os._exit(code)


def serve():
    for line in sys.stdin:
        started = []
        for request in json.loads(line):
            log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            if not (pid := os.fork()):
                child(request, log)
            started.append((pid, log))
        outcomes = []
        for pid, log in started:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with log:
                log.seek(0)
                outcomes.append({"code": code, "log": log.read()})
        print(json.dumps(outcomes), flush=True)


if __name__ == "__main__":
    serve()
