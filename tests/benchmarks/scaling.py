"""Ten times the samples: the time should follow, and the memory should not."""

import numpy as np

from store.db.reader import Store
from tests.benchmarks.measure import command, measure
from tests.samples import write_models


def _score(folder, samples):
    folder.mkdir()
    rng, db = np.random.default_rng(0), folder / "db"
    for name, brightest in [("id", 256), ("far", 200)]:
        np.save(folder / f"{name}.npy", rng.integers(0, brightest, (samples // 2, 8, 8, 3), "u1"))
    models = write_models(folder, 5, classes=10)[1][:10]
    preprocess = ["--size", 8, "--mean", 0.5, "--std", 0.25]
    measure(command, "register", "run", *models, *preprocess, "--db", db)
    sets = ["--id", folder / "id.npy", "--ood", folder / "far.npy"]
    measured = measure(command, "score", "run", *sets, "--db", db)
    with Store.open(db) as store:
        assert store.rows("SELECT count(*) FROM scores") == [(40 * samples,)]
    return measured


def million(folder):
    print("  `score` with 5 tiny members at 8 px, so that the cost is the pipeline's own")
    # The short one runs before and after the long one, since a shared machine's speed drifts.
    small, large = _score(folder / "before", 100_000), _score(folder / "large", 1_000_000)
    small.seconds = (small.seconds + _score(folder / "after", 100_000).seconds) / 2
    print(f"  100,000 samples: {small}\n  1,000,000 samples: {large}")
    print(f"  => {large.seconds / small.seconds:.1f} times the time (target at most 11)")
    print(f"  => {large.megabytes / small.megabytes:.2f} times the memory (target at most 1.5)")
