"""What must work where a user's own `pipeline.py` or `store.py` is found before our packages.

This holds the command's entry point, and the hook that `_ood_pipeline.pth` installs. It is
imported whenever Python starts, so it imports next to nothing.
"""

import os
import sys
from importlib.machinery import PathFinder

_OUR_FILES = {"pipeline": "api/project.py", "store": "db/schema.sql"}
_OUR_NAMES = ("Detector", "Project", "ResultWarning", "Run", "UserError")


def shadowing(package: str) -> str | None:
    """What to tell a user whose own module takes the place of one of our packages."""
    spec = PathFinder.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    if os.path.isfile(os.path.join(os.path.dirname(spec.origin), _OUR_FILES[package])):
        return None
    return (
        f"Your own {spec.origin} shadows ood-pipeline's package {package!r}. Rename it, or keep "
        "its folder off the import path: start Python with -P, and leave it out of PYTHONPATH."
    )


class _Watcher:
    """Imports nothing. Once a foreign `pipeline` is imported, it explains a failure to use ours."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "pipeline" or not (advice := shadowing(name)):
            return
        earlier = sys.excepthook

        def explain(kind: type[BaseException], error: BaseException, trace: object) -> None:
            text = str(error)
            if "'pipeline'" in text and any(repr(each) in text for each in _OUR_NAMES):
                error.add_note(advice)
            earlier(kind, error, error.__traceback__)

        sys.excepthook = explain


def watch() -> None:
    """Explain `from pipeline import Project` where it fails, though none of our code would run."""
    if not any(isinstance(each, _Watcher) for each in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _put_off_collecting() -> None:
    """Delay the first search for garbage, which would find only modules, past a short command."""
    import gc

    usual = gc.get_threshold()

    def as_usual(*_: object) -> None:
        gc.set_threshold(*usual)
        gc.callbacks.remove(as_usual)

    gc.set_threshold(300_000)
    gc.callbacks.append(as_usual)


def main() -> None:
    """The `ood-pipeline` command."""
    import gc
    import signal

    # Until the command line takes over, there is nothing to clean up.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    if advice := shadowing("pipeline") or shadowing("store"):
        sys.stderr.write(f"Error: {advice}\n")
        sys.exit(2)
    _put_off_collecting()
    from pipeline import cli

    try:
        cli.main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.freeze()  # or the exit would search every object for garbage
