"""The metric table, and the commands that only read."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from pipeline.runs import publishing
from store.db.files import Files
from tests.benchmarks.measure import compare, measure
from tests.synthetic import add_run

SERIES, OOD_SETS, SAMPLES = 50, 9, 10_000


def _scores():
    rng = np.random.default_rng(0)
    return rng.normal(np.arange(OOD_SETS + 1)[:, None] / 4, 1, (SERIES, OOD_SETS + 1, SAMPLES))


def _our_table(clock):
    from store.stats.metrics import Sorted, detection_metrics

    scores, cells = _scores(), []
    with clock.running():
        for ids, *others in scores:
            inliers = Sorted(ids)
            cells += [detection_metrics(inliers, Sorted(oods)) for oods in others]
    return [[c.auroc, c.fpr95_id_pos, c.fpr95_ood_pos, c.aupr_in, c.aupr_out] for c in cells]


def _scikit_learn_table(clock):
    from sklearn.metrics import auc, average_precision_score, roc_curve

    scores, cells, is_ood = _scores(), [], np.arange(2 * SAMPLES) >= SAMPLES
    with clock.running():
        for ids, *others in scores:
            for oods in others:
                both = np.concatenate([ids, oods])
                fpr, tpr, _ = roc_curve(is_ood, both, drop_intermediate=False)
                last_id = np.searchsorted(fpr, 0.05, "right")
                cells.append(
                    [
                        auc(fpr, tpr),
                        1 - tpr[last_id - 1],
                        fpr[np.searchsorted(tpr, 0.95)],
                        average_precision_score(~is_ood, -both),
                        average_precision_score(is_ood, both),
                    ]
                )
    return cells


def metrics(_):
    print(f"  {SERIES * OOD_SETS} cells of 5 metrics, each over {2 * SAMPLES:,} samples")
    ours, theirs = measure(_our_table), measure(_scikit_learn_table)
    np.testing.assert_allclose(ours.result, theirs.result, atol=1e-9)
    compare(ours, theirs, "scikit-learn loops", 20)


def _seconds(arguments):
    started = time.perf_counter()
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def startup(folder):
    db, program = folder / "ood.duckdb", Path(sys.executable).with_name("ood-pipeline")
    datasets = {"id": ("id", 7, None)} | {f"ood {i}": ("ood", 2, None) for i in range(OOD_SETS)}
    add_run(db, members=5, samples=SAMPLES, datasets=datasets)
    with publishing(Files(db), "run"):
        pass  # as every command ends that changes a run
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [program, "--help"],
        "report": [program, "report", "--db", db],
        "sql": [program, "sql", "SELECT score, avg(auroc) FROM metrics GROUP BY 1", "--db", db],
    }
    rounds = [[_seconds(each) for each in commands.values()] for _ in range(7)]
    torch, *others = map(statistics.median, zip(*rounds, strict=True))
    print(f"  import torch: {torch:.2f} s")
    for name, seconds in zip(list(commands)[1:], others, strict=True):
        print(f"  => {name}: {seconds:.2f} s, {seconds / torch:.2f} of that (target under 0.5)")
