"""What bfloat16 does to AUROC and to false alarms, as a Markdown table for docs/performance.md.

OOD_TEST_DATA=FOLDER python -m tests.studies.precision STORE

It takes minutes on a CPU without bfloat16 instructions.
"""

import os
import sys
from pathlib import Path

from pipeline import Project
from tests import real

PRECISIONS = ("float32", "bfloat16")
SCORES = ("avg_energy", "avg_knn", "avg_fused")


def scored(project, data, precision):
    folder, test = data / "cifar10-resnets", data / "cifar10-test.npz"
    model = f"{folder}/nets.py:resnet20={folder}/resnet20.th"
    run = project.register(precision, model, size=32, mean=real.MEAN, std=real.STD)
    return run.score(
        id=f"{test}::rows=0-1500",
        calibration=f"{test}::rows=1500-2500",
        ood={name: f"{data / name}.npz::rows=0-400" for name in ("cifar100-2k", "textures")},
        fit=f"{data}/cifar10-train-15k.npz::rows=0-1000",
        precision=precision,
    )


def row(runs, score):
    aurocs = [run.metrics(score=score, member=None).auroc.mean() for run in runs]
    flagged = [
        run.scores(dataset="id", score=score).sort_values("sample").value.to_numpy()
        >= run.calibrate(score).threshold
        for run in runs
    ]
    return [
        f"`{score}`",
        " → ".join(f"{100 * each:.2f}" for each in aurocs),
        " → ".join(f"{100 * each.mean():.2f}" for each in flagged),
        f"{(flagged[0] != flagged[1]).sum()} of {len(flagged[0]):,}",
    ]


def main(store):
    data = Path(os.environ["OOD_TEST_DATA"]).resolve()
    runs = [scored(Project(store), data, precision) for precision in PRECISIONS]
    header = ["Score", "Mean AUROC, %", "False alarms, %", "ID verdicts that differ"]
    for cells in [header, ["---"] * len(header), *(row(runs, score) for score in SCORES)]:
        print(f"| {' | '.join(cells)} |")
    exact, reduced = (run.metrics(member=None).set_index(["dataset", "score"]) for run in runs)
    change = 100 * (exact.auroc - reduced.auroc).abs()
    print(f"The largest change of an AUROC: {change.max():.2f} points, for {change.idxmax()}")


if __name__ == "__main__":
    main(sys.argv[1])
