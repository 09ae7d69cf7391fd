"""Stores that lack something, or whose names look like markup."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from store.db.publish import publish
from store.records import Dataset, DatasetRows, Member, RunRecord, Series
from tests.synthetic import DATASETS, add_run

ODD = '=<b>it\'s</b> $x$ *a* _b_ "c" 5% :smile: [d](e) `f`'


def _series(given):
    return Series(given) if isinstance(given, str) else Series(*given)


def add_scores(database, run, datasets, members=1, classes=()):
    """Publish scores alone. `datasets` maps each name to its role and its series.

    A series is a score and a member, or only the name of an ensemble score.
    """
    rng = np.random.default_rng(0)
    with publish(database) as writer:
        numbers = [Member(m + 1) for m in range(members)]
        writer.put_run(RunRecord(run, "imported-scores", list(classes), numbers))
        for name, (role, series) in datasets.items():
            rows = DatasetRows(
                [pa.record_batch({"source": [f"{name} {i}" for i in range(40)]})],
                {_series(each): rng.normal(role == "ood", 1, 40) for each in series},
            )
            writer.put_dataset(run, Dataset(name, role, 40, members, name, name), rows)


def add_awkward_runs(database):
    """One run for each kind of gap, named after it."""
    small = {"samples": 40, "members": 2}
    add_run(database, "one member", members=1, samples=40)
    add_run(database, "one sample", members=2, samples=1)
    add_run(database, "no labels", labelled=False, **small)
    add_run(database, "no ood", datasets={"id": DATASETS["id"]}, **small)
    add_run(database, "no id", datasets={"far": DATASETS["far"]}, **small)
    add_run(database, "no datasets", datasets={}, **small)
    add_run(database, "behind", **small)
    with publish(database) as writer:
        run = writer.run("behind")
        writer.put_run(replace(run, members=[*run.members, Member(3)]))
    mine, first, second = Series("mine"), Series("mine", 1), Series("mine", 2)
    add_scores(database, "member 1", {"id": ("id", [first]), "far": ("ood", [first])})
    add_scores(database, "ensemble rows", {"id": ("id", [mine]), "far": ("ood", [mine])}, 0)
    add_scores(database, "nothing shared", {"id": ("id", [mine]), "far": ("ood", [Series("x")])})
    gaps = {
        "id": ("id", [first, second, mine, Series("x")]),
        "near": ("ood", [first, mine]),
        "far": ("ood", [first, second, Series("x")]),
    }
    add_scores(database, "gaps", gaps, 2)


def add_odd_run(database):
    """A run whose every name is `ODD`."""
    series = [Series(ODD, 1), Series(ODD, 2), Series(f"avg_{ODD}")]
    add_scores(database, ODD, {"id": ("id", series), ODD: ("ood", series)}, 2)
