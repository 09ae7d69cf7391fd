"""The dashboard: `streamlit run app/main.py -- --db PATH`, or `ood-pipeline app`."""

import sys
from importlib.util import find_spec
from pathlib import Path


def _find_packages() -> None:
    """Prepend the project root to `sys.path` if `app` or `store` is missing or shadowed."""
    root = Path(__file__).resolve().parents[1]
    for package in ("app", "store"):
        spec = find_spec(package)
        if not (spec and spec.origin and Path(spec.origin).resolve().parent == root / package):
            sys.path.insert(0, str(root))
            return


if __name__ == "__main__":
    _find_packages()

    from app.components.navigation import navigate

    navigate()
