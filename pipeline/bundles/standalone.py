"""The files with which a bundle runs by itself: `detect.py`, the runtime and its requirements."""

import shutil
from importlib import import_module
from pathlib import Path

from pipeline import runtime
from store import errors, framing, heatmaps, wording
from store.stats import excess, groups, two_sample

SCRIPT, PACKAGE, REQUIREMENTS = "detect.py", "ood_runtime", "requirements.txt"

_RE_EXPORTED = (errors, excess, framing, groups, heatmaps, two_sample, wording)
"""Each replaces the runtime's module of the same name, which only imports from it."""

_PINNED = {"onnxruntime": "onnxruntime", "pillow": "PIL", "pillow-heif": "pillow_heif"}
"""Packages that can change scores, with their modules. A bundle asks for the export's versions."""

_OTHER_REQUIREMENTS = (
    "numpy>=2.0.1",
    "prometheus-client>=0.20,<1",
    "python-multipart>=0.0.20,<1",
    "starlette>=0.46,<2",
    "uvicorn>=0.30,<1",
)

_SCRIPT = f'''"""Run this detector: `python {SCRIPT} --help`. Install `{REQUIREMENTS}` first."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):
        sys.exit("This detector needs Python 3.11 or later.")
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))  # which -I and -P leave out
    try:
        from {PACKAGE}.script import main

        sys.exit(main(folder))
    except ModuleNotFoundError as error:
        sys.exit(f"{{error}}. Run: pip install -r '{{folder / '{REQUIREMENTS}'}}'")
'''


def write_standalone(folder: Path) -> None:
    """Write the script, a copy of `pipeline.runtime` and the requirements into a bundle."""
    (folder / PACKAGE).mkdir()
    sources = [*Path(runtime.__file__).parent.glob("*.py")]
    for source in (*sources, *(Path(each.__file__ or "") for each in _RE_EXPORTED)):
        shutil.copyfile(source, folder / PACKAGE / source.name)
    (folder / SCRIPT).write_text(_SCRIPT, encoding="utf-8")
    lines = [f"{name}=={import_module(module).__version__}" for name, module in _PINNED.items()]
    text = "".join(f"{line}\n" for line in sorted([*lines, *_OTHER_REQUIREMENTS]))
    (folder / REQUIREMENTS).write_text(text, encoding="utf-8")
