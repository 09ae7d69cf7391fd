"""Images that two datasets share, which would make a result look better or worse than it is."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from pipeline.lineage import inherited_images
from pipeline.scores.settings import ScoreSettings
from pipeline.training_images import Digests, kept_digests, save_digests
from store.db.files import Files
from store.errors import UserError, counted
from store.records import RunRecord

TRAINING, OUTLIERS, TUNING = "training", "outliers", "tuning"

_REFUSED = (
    {"id", "ood"},
    {"calibration", "ood"},
    {"calibration", TRAINING},
    *({TUNING, role} for role in ("id", "calibration", "ood")),
)
_WARNED = (
    *_REFUSED,
    {"id", TRAINING},
    {"id", "calibration"},
    {"ood", TRAINING},
    {"ood", OUTLIERS},
)


@dataclass(frozen=True)
class Images:
    """A set of images and its role, which may also be TRAINING, OUTLIERS or TUNING."""

    title: str
    role: str
    fingerprint: str
    digests: NDArray[np.uint64] | None = None
    """Known only once the images are decoded."""


def training_images(files: Files, run: RunRecord) -> list[Images]:
    """The images that a run was trained on, if it was trained here, and those of its ancestors."""
    roles = {"data": ("the training data", TRAINING), "outliers": ("the outliers", OUTLIERS)}
    own = [
        Images(*roles[name], fingerprint, kept_digests(files, run.run, fingerprint))
        for name, fingerprint in run.config.get("fingerprints", {}).items()
    ]
    inherited = inherited_images(files, run)
    return own + [Images(e.title, e.role, e.fingerprint, e.digests) for e in inherited]


def tuning_images(files: Files, run: RunRecord) -> list[Images]:
    """The images that chose a run's settings, whether or not it still has their datasets."""
    return [
        Images(
            f"the set {each.name!r} that tuned the scores",
            TUNING,
            fingerprint,
            kept_digests(files, run.run, TUNING + fingerprint),
        )
        for fingerprint, each in ScoreSettings.model_validate(run.scoring).tuned_on.items()
    ]


def keep_tuning_images(files: Files, run: str, fingerprint: str, digests: Digests) -> None:
    """Remember those images of a dataset that tuning used, beside any that it used before."""
    if (earlier := kept_digests(files, run, TUNING + fingerprint)) is not None:
        digests = np.union1d(earlier, digests)
    save_digests(files, run, TUNING + fingerprint, digests)


def count_in_training(images: Images, sets: list[Images]) -> int:
    """How many of some decoded images are among the training images in `sets`."""
    assert images.digests is not None
    training = [each for each in sets if each.role == TRAINING]
    if any(each.fingerprint == images.fingerprint for each in training):
        return len(images.digests)
    known = [each.digests for each in training if each.digests is not None]
    return int(np.isin(images.digests, np.concatenate(known)).sum()) if known else 0


def check_overlap(sets: list[Images]) -> list[str]:
    """Refuse sets that are the same but must differ, and describe any lesser overlap."""
    warnings = []
    for one, other in combinations(sets, 2):
        roles, both = {one.role, other.role}, f"{one.title} and {other.title}"
        if roles not in _WARNED:
            continue
        same, shared = one.fingerprint == other.fingerprint, 0
        if not same and one.digests is not None and other.digests is not None:
            inside = [np.isin(one.digests, other.digests), np.isin(other.digests, one.digests)]
            shared = int(min(each.sum() for each in inside))
            # Calibrating on part of the training or tuning data is as void as on all of it.
            wholly = [
                i.all() or s.role in (TRAINING, TUNING)
                for i, s in zip(inside, (one, other), strict=True)
            ]
            same = bool(shared) and all(wholly)
        if same and roles in _REFUSED:
            raise UserError(
                f"{both} are the same images, so the result would mean nothing. Give separate "
                "ones: SOURCE::part=0-80% and SOURCE::part=80-100% split a source. In Python, "
                "so does dict(images=..., part='0-80%'); and where a dataset's transform makes "
                "other images of the same files, give dict(images=..., originals='none')."
            )
        if same or shared:
            count = f"share {counted(shared, 'image')}"
            warnings.append(f"{both} {'are the same images' if same else count}.")
    return list(dict.fromkeys(warnings))
