"""The `map` job: embed a run's features in two dimensions with scikit-learn's t-SNE."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from pipeline.progress import Progress
from pipeline.runs import lock_run
from pipeline.scoring.outputs import stored_features
from store.analysis.requirements import require_scores
from store.analysis.run_results import RunResults
from store.analysis.thresholds import CalibrationSplit
from store.db.files import Files
from store.db.publish import publish
from store.db.reader import Store
from store.errors import UserError, plural
from store.wording import command, option

MOST_SAMPLES = 20_000
_MIN_SAMPLES, _PCA_COMPONENTS = 10, 50


@dataclass(frozen=True)
class MapJob:
    """A request to map a run's features."""

    run: str
    member: int
    samples: int
    seed: int


def map_run(job: MapJob, files: Files, progress: Progress) -> None:
    """Embed a seeded sample of every dataset, and store it as the run's map."""
    if not _MIN_SAMPLES <= job.samples <= MOST_SAMPLES:
        raise UserError(f"{option('samples')} is from {_MIN_SAMPLES} to {MOST_SAMPLES:,}.")
    if not 0 <= job.seed < 2**32:
        raise UserError(f"{option('seed')} is from 0 to {2**32 - 1:,}.")
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with lock_run(files, job.run, progress):
        with Store.open(files.database) as store:
            run = RunResults(store, job.run)
            require_scores(run)
            sizes = {name: run.datasets[name].samples for name in run.named()}
            rows = {
                name: np.flatnonzero(CalibrationSplit(count, job.seed).mask(sizes[name]))
                for name, count in _samples_per_dataset(sizes, job.samples).items()
                if count
            }
            features = [
                stored_features(store, files, job.run, n, job.member, rows[n]) for n in rows
            ]
        count = sum(map(len, features))
        if count < _MIN_SAMPLES:
            raise UserError(f"A map needs {_MIN_SAMPLES} images, and the run has {count}.")
        progress.note(f"Mapping {plural(count, 'image')} of {sum(sizes.values()):,}.")
        points = _tsne(np.concatenate(features), job.seed)
        parts = np.split(points, np.cumsum([len(each) for each in features])[:-1])
        with publish(files.database) as writer:
            writer.put_map(
                job.run,
                {
                    name: {"sample": rows[name], "x": each[:, 0].copy(), "y": each[:, 1].copy()}
                    for name, each in zip(rows, parts, strict=True)
                },
            )
    progress.note(f"Stored the map. See it on the dashboard's Samples page: {command('app')}")


def _samples_per_dataset(sizes: Mapping[str, int], total: int) -> dict[str, int]:
    """Divide `total` equally among the datasets. What a small one cannot use goes to the others."""
    shares = {}
    for place, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[name] = min(sizes[name], total // (len(sizes) - place))
        total -= shares[name]
    return {name: shares[name] for name in sizes}


def _tsne(features: np.ndarray, seed: int) -> np.ndarray:
    vectors = normalize(features)
    if not np.ptp(vectors, axis=0).any():
        raise UserError("All images have the same features, so there is nothing to map.")
    if min(vectors.shape) > _PCA_COMPONENTS:
        vectors = PCA(_PCA_COMPONENTS, random_state=seed).fit_transform(vectors)
    perplexity = min(30, (len(vectors) - 1) / 3)
    start = "pca" if vectors.shape[1] > 1 else "random"
    tsne = TSNE(perplexity=perplexity, init=start, max_iter=500, random_state=seed)
    return np.asarray(tsne.fit_transform(vectors), np.float32)
