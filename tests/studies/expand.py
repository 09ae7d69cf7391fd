"""Members from one network against a real ensemble, as Markdown tables for docs/results.md.

OOD_TEST_DATA=FOLDER python -m tests.studies.expand resnet|wrn STORE [--id N] [--ood N]

`resnet` expands the published ResNet-20. `wrn` first trains Wide ResNets with dropout, which takes
hours on a CPU. Either goes on from what its store holds.
"""

import argparse
import os
from pathlib import Path

from pipeline import Project
from tests import real

OOD = ("cifar100-2k", "textures", "mnist-2k")
SCORES = ("ens_entropy", "mutual_information", "avg_energy")


def resnet(project, data, _arguments):
    folder = data / "cifar10-resnets"
    models = [f"{folder}/nets.py:{name}={folder}/{name}.th" for name in real.NETWORKS]
    steps = {"size": 32, "mean": real.MEAN, "std": real.STD}
    one = project.register("resnet20", models[0], **steps)
    return [
        one,
        one.expand("resnet20 by laplace", by="laplace", fit=data / "cifar10-train-15k.npz"),
        one.expand("resnet20 by views", by="views"),
        project.register("four resnets", models, **steps),
    ]


def wrn(project, data, arguments):
    training = {"data": data / "cifar10-train-15k.npz", "arch": arguments.arch, "dropout": 0.3}
    one = project.train("wrn", members=1, epochs=arguments.epochs, **training)
    expanded = [one.expand(f"wrn by {by}", by=by) for by in ("dropout", "laplace", "views")]
    several = project.train("wrns", members=arguments.members, epochs=arguments.epochs, **training)
    return [one, *expanded, several]


def row(run):
    members = len(run.members())
    quality = run.classification(dataset="id", member=None).iloc[0]
    aurocs = run.metrics(member=None).groupby("score").auroc.mean()
    cells = [f"{100 * aurocs[name]:.1f}" if name in aurocs else "" for name in SCORES]
    return [run.name, str(members), f"{100 * quality.error:.1f}", f"{quality.nll:.3f}", *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", choices=["resnet", "wrn"])
    parser.add_argument("store")
    parser.add_argument("--id", type=int, help="Only the first N test images.")
    parser.add_argument("--ood", type=int, help="Only the first N of each OOD set.")
    parser.add_argument("--arch", default="wrn-16-2")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--members", type=int, default=4, help="Of the real ensemble.")
    arguments, data = parser.parse_args(), Path(os.environ["OOD_TEST_DATA"]).resolve()

    def source(name, count):
        return f"{data / name}.npz" + (f"::rows=0-{count}" if count else "")

    make = {"resnet": resnet, "wrn": wrn}[arguments.networks]
    runs = make(Project(arguments.store), data, arguments)
    ood = {name: source(name, arguments.ood) for name in OOD}
    for run in runs:
        run.score(id=source("cifar10-test", arguments.id), ood=ood, no_fit=True)
    header = ["Run", "Members", "Error, %", "NLL", *(f"`{name}`" for name in SCORES)]
    for cells in [header, ["---"] * len(header), *map(row, runs)]:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
