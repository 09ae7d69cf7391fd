"""The command's entry point.

It lies outside `pipeline`, so that it can report a user's own `pipeline.py` or `store.py` that
shadows our packages.
"""

import gc
import os
import signal
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_OUR_FILES = {"pipeline": "api/project.py", "store": "db/schema.sql"}


def shadowing(package: str) -> str | None:
    """An error message if the user's own module shadows one of our packages, else None."""
    spec = PathFinder.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    if (Path(spec.origin).parent / _OUR_FILES[package]).is_file():
        return None
    return (
        f"Your own {spec.origin} shadows ood-pipeline's package {package!r}. Rename it, or keep "
        "its folder off the import path: start Python with -P, and leave it out of PYTHONPATH."
    )


def _delay_garbage_collection() -> None:
    """Delay the first collection, which would only scan imported modules, past a short command."""
    usual = gc.get_threshold()

    def restore(*_: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(restore)

    gc.set_threshold(300_000)
    gc.callbacks.append(restore)


def main() -> None:
    """The `ood-pipeline` command."""
    # Until the command line takes over, there is nothing to clean up.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    if advice := shadowing("pipeline") or shadowing("store"):
        sys.stderr.write(f"Error: {advice}\n")
        sys.exit(2)
    _delay_garbage_collection()
    # Typer uses pydantic, which would read every installed package's metadata to find plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from pipeline import cli

    try:
        cli.main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()  # or the exit would search every object for garbage


if __name__ == "__main__":
    main()
