"""Write the fixture of today's format: a small store, a bundle, and what they should give.

    python -m tests.formats.write

Run it once for each new format. A released format's fixture is never written again.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import duckdb
import numpy as np

from pipeline import Detector
from store.db.schema import FORMAT, VIEW_COMMENTS
from tests import samples
from tests.bundles import command, write_small_bundle
from tests.one_class import make_parts
from tests.synthetic import make_logits

FOLDER = Path(__file__).parent
DIGITS = "builtin:digits::classes=0-2"
CODE = f"{samples.NETS}\n\ndef spread(logits):\n    return -logits.std(-1)\n"
TRAINING = (
    "--method", "bayes-oe", "--data", f"{DIGITS}::part=0-30%", "--outliers",
    "builtin:digits::classes=3", "--size", 8, "--members", 2, "--epochs", 4,
    "--learning-rate", 0.05,
)  # fmt: skip
NEW_IMAGES = "builtin:digits::classes=9::sample=5"


def view_rows(database, columns=None):
    """Each view's column names and sorted rows, as text. `columns` names them, by view."""
    found = {}
    with duckdb.connect() as connection:
        connection.execute(f"ATTACH '{database}' AS s (READ_ONLY); USE s")
        for view in columns or VIEW_COMMENTS:
            names = columns[view] if columns else connection.sql(f"FROM {view}").columns
            texts = ", ".join(f'"{name}"::VARCHAR' for name in names)
            rows = connection.execute(f"SELECT {texts} FROM {view} ORDER BY ALL").fetchall()
            found[view] = {"columns": names, "rows": [list(row) for row in rows]}
    return found


def write_store(database):
    """A run of each origin, with a row in every view. Its inputs go in the working folder."""
    Path("nets.py").write_text(CODE)
    photos = samples.write_folder(Path("photos"), samples.make_images(2)[0], ["a.png", "b.png"])
    (photos / "broken.png").touch()
    command(database, "train", "trained", *TRAINING, "--arch", "nets.py:Tiny")
    command(
        database, "score", "trained", "--knn-k", 3, "--custom-score", "nets.py:spread",
        "--id", f"{DIGITS}::part=30-50%::sample=12",
        "--calibration", f"{DIGITS}::part=50-100%::sample=60",
        "--ood", "photos::group=far", "--skip-unreadable",
    )  # fmt: skip
    command(
        database, "calibrate", "trained", "--score", "avg_energy", "--per-class",
        "--false-alarm", 0.3,
    )  # fmt: skip
    command(
        database, "train", "frozen", "--init", "trained", "--frozen", "--members", 2,
        "--data", f"{DIGITS}::part=0-30%", "--validation", f"{DIGITS}::part=30-40%",
    )  # fmt: skip
    batch = samples.write_folder(Path("batch"), samples.make_images(2)[0], ["x/a.png", "y/b.png"])
    command(
        database, "score", "frozen", "--id", f"{DIGITS}::part=40-50%::sample=12",
        "--unlabelled", batch, "--with", "she", "--corrupt", "blur",
    )  # fmt: skip
    command(database, "map", "frozen")
    for seed, name in enumerate(("id", "far")):
        np.save(f"{name}.npy", make_logits(2, 10, 3, 5 - 4 * seed, seed)[0])
    command(database, "import-logits", "logits", "--id", "id.npy", "--ood", "far.npy")
    Path("scores.csv").write_text("is_ood,energy\n0,-3.5\n0,-2.5\n1,-2.75\n1,-0.5\n")
    command(database, "import-scores", "scores", "scores.csv", "--higher", "ood")


def defects():
    return make_parts(2, 1, defective=True)


def write_one_class(database, bundle):
    """A run with patch scores and reviewed outliers, and its ONNX bundle. Returns its results."""
    np.save("good.npy", make_parts(80))
    np.save("bad.npy", make_parts(3, 2, defective=True))
    command(
        database, "auto", "parts", "--data", "good.npy", "--outliers", "bad.npy",
        "--arch", samples.write_backbone(Path()), "--size", 6, "--mean", 0.5, "--std", 0.25,
        "--false-alarm", 0.1, "--confidence", 0.8, "--export", bundle,
    )  # fmt: skip
    found = Detector(bundle).detect(defects(), heatmaps=True)
    return {"score": found.score.tolist(), "heatmaps": np.round(found.heatmaps, 5).tolist()}


def main():
    target = FOLDER / f"format-{FORMAT}.tar.xz"
    if target.exists():
        sys.exit(f"{target} exists, and stands for what users have stored.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        kept = Path(scratch, "kept")
        kept.mkdir()
        database = kept / "ood.duckdb"
        write_store(database)
        found = Detector(write_small_bundle(database, kept / "bundle", run="trained")).detect(
            NEW_IMAGES
        )
        verdicts = {name: getattr(found, name).tolist() for name in ("prediction", "score", "ood")}
        one_class = write_one_class(database, kept / "parts")
        expected = {"views": view_rows(database), "verdicts": verdicts, "one_class": one_class}
        (kept / "expected.json").write_text(json.dumps(expected))
        with tarfile.open(target, "w:xz") as archive:
            archive.add(kept, ".")


if __name__ == "__main__":
    main()
