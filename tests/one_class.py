"""A small run with no classifier: folders of good and of defective parts, and a tiny backbone."""

import numpy as np

from tests import samples

RUN, SCORE = "parts", "avg_mahalanobis_norm"
PREPROCESS = {"size": 16, "mean": 0.5, "std": 0.25}


def make_parts(count, seed=0, defective=False):
    """Reddish, noisy 16 px images. A defective one has a green square of 6 px somewhere."""
    images, _ = samples.make_images(count, seed, classes=1)
    corners = np.random.default_rng(seed).integers(0, 11, (count, 2))
    for image, (top, left) in zip(images, corners, strict=True):
        if defective:
            image[top : top + 6, left : left + 6] = 0, 255, 0
    return images


def write_parts(folder, count, seed=0, defective=False):
    """A flat folder of `make_parts`."""
    names = [f"{seed}-{n:03d}.png" for n in range(count)]
    return samples.write_folder(folder, make_parts(count, seed, defective), names)


def backbone():
    """`samples.tiny_network` without its head. It returns 12 features."""
    from torch import nn

    network = samples.tiny_network(0)
    network.fc = nn.Identity()
    return network


def write_store(folder):
    """Score the folders fit, id, calibration, defects (OOD) and monday (unlabelled), and calibrate.

    Returns the database, which lies beside them.
    """
    from pipeline import Project

    run = Project(folder / "ood.duckdb").register(RUN, backbone(), **PREPROCESS)
    run.score(
        fit=write_parts(folder / "fit", 130, 1),
        id=write_parts(folder / "id", 40, 2),
        calibration=write_parts(folder / "calibration", 59, 3),
        ood=write_parts(folder / "defects", 30, 4, defective=True),
        unlabelled=write_parts(folder / "monday", 40, 5),
    )
    run.calibrate(score=SCORE)
    return folder / "ood.duckdb"
