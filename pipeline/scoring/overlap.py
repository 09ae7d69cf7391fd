"""Groups of related images within a dataset, and leaks between datasets.

Related images form a group, which counts as one sample in intervals and guarantees. An image that
is also in a set with a conflicting role is left out of its dataset's statistics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data import related
from pipeline.data.source import Source
from pipeline.scoring.datasets import PlannedDataset
from pipeline.scoring.seen_images import ImageSet, cached_signatures, unknown_images
from store.db.reader import Store
from store.errors import UserError, plural
from store.records import CALIBRATION, FIT_DATA, ID, OUTLIERS, REVIEWED, TRAINING, TUNING, RunRecord
from store.stats.groups import Groups, Sampling, renumbered
from store.wording import command, option

_LEARNED = (TRAINING, OUTLIERS, REVIEWED, TUNING)
_CONFLICTS = {
    CALIBRATION: _LEARNED,
    ID: (*_LEARNED, CALIBRATION, "ood"),
    "ood": (*_LEARNED, CALIBRATION, ID),
    "shift": (TRAINING, REVIEWED),
}
"""For each role, the roles whose images are left out of it.

Calibration keeps an image that is also OOD, since that can only raise the threshold.
"""

_IN_DISTRIBUTION = {TRAINING, CALIBRATION, ID}
"""Between these roles, and for reviewed outliers, edited copies and shared groups are leaks too.

Other pairs are exempt, since OOD and shift sets are often made by editing ID images.
"""

_MAX_LEFT_OUT_SHARE = 0.5
_MAX_JOINT_GROUPING = 20_000
"""Two sets with more images in total are searched for copies, but not for shots of one scene."""


class Findings(NamedTuple):
    """The fields of a `PlannedDataset` that are known only after decoding its images."""

    known_sampling: Sampling
    overlap_checked: bool


def check_overlap(
    run: str,
    datasets: Sequence[PlannedDataset],
    seen: Sequence[ImageSet],
    imported: bool = False,
) -> None:
    """Raise if one set has two conflicting roles. It compares fingerprints, without decoding."""
    sets = [ImageSet(repr(each.name), each.role, each.fingerprint) for each in datasets]
    for dataset, one in zip(datasets, sets, strict=True):
        for other in [*seen, *sets]:
            if other.role in _CONFLICTS.get(one.role, ()) and one.fingerprint == other.fingerprint:
                raise _overlap_error(run, dataset, replace(other, imported=imported))


def find_sampling(
    store: Store,
    run: RunRecord,
    datasets: Sequence[PlannedDataset],
    sources: Mapping[str, Source],
    seen: Sequence[ImageSet],
) -> dict[str, Findings]:
    """Find each dataset's groups and left-out samples. `sources` are those that the job opened."""
    originals = [each for each in datasets if not each.is_corrupted]
    sets = {e.name: _dataset_images(store, run, e, sources.get(e.name)) for e in originals}
    check_reviewed([*seen, *sets.values()])
    found = {}
    for dataset in originals:
        own, source, sampling = sets[dataset.name], sources.get(dataset.name), dataset.sampling
        conflicts = _CONFLICTS.get(dataset.role, ())
        others = [each for each in [*seen, *sets.values()] if each.role in conflicts]
        if dataset.known_sampling is None and dataset.role in _IN_DISTRIBUTION:
            _check_known(run.run, others)
        if source is not None and own.is_new:
            sampling = replace(sampling, groups=_groups(own, source), names=own.group_names or None)
        checked = dataset.overlap_checked or all(each.digests is not None for each in others)
        if not dataset.overlap_checked or any(each.is_new for each in [own, *others]):
            # If the fit data was replaced, the network was still trained on the earlier set.
            earlier = {n: why for n, why in sampling.left_out.items() if why.endswith(FIT_DATA)}
            earlier = {} if dataset.independent else earlier
            left_out = earlier | _left_out(run.run, dataset, own, others)
            sampling = replace(sampling, left_out=left_out)
        found[dataset.name] = Findings(sampling, checked)
    # Corrupted copies of `id` reuse its groups and excluded samples, if the run still has it.
    return {e.name: found.get(ID, Findings(e.sampling, True)) for e in datasets} | found


def imported_sampling(
    run: str, dataset: PlannedDataset, own: ImageSet, sets: Sequence[ImageSet]
) -> Sampling:
    """Like `find_sampling` for imported outputs, where only exact duplicates can be found."""
    assert own.digests is not None
    others = [each for each in sets if each.role in _CONFLICTS.get(dataset.role, ())]
    return Sampling(renumbered(own.digests.view(np.int64)), _left_out(run, dataset, own, others))


def shared_images(
    one: ImageSet, other: ImageSet, only_identical: bool = False
) -> tuple[NDArray[np.int64], dict[int, str]]:
    """Match the images of `one` in `other`.

    Returns each image's row in `other` or -1, and the kind of each match by row in `one`.
    """
    if one.digests is None or other.digests is None:
        return np.empty(0, np.int64), {}
    kinds = [(f"also in {other.title}", _rows_in(one.digests, other.digests))]
    roles = {one.role, other.role}
    if (roles <= _IN_DISTRIBUTION or REVIEWED in roles) and not only_identical:
        copies = related.find_copies(one.described(), other.described())
        kinds.append((f"copied from {other.title}", copies))
        if one.group_names and other.group_names:
            names = np.array(one.group_names)
            rows = np.where(names == "", -1, _rows_in(names, np.array(other.group_names)))
            kinds.append((f"in a group of {other.title}", rows))
        if len(one.digests) + len(other.digests) <= _MAX_JOINT_GROUPING:
            groups = related.find_groups(_concatenate(other.with_outputs(), one.with_outputs()))
            theirs, ours = np.split(groups, [len(other.digests)])
            kinds.append((f"related to an image of {other.title}", _rows_in(ours, theirs)))
    matches, reasons = np.full(len(one.digests), -1), dict[int, str]()
    for reason, rows in kinds:
        new = np.flatnonzero((matches < 0) & (rows >= 0))
        matches[new] = rows[new]
        reasons |= dict.fromkeys(new.tolist(), reason)
    return matches, reasons


def _dataset_images(
    store: Store, run: RunRecord, dataset: PlannedDataset, source: Source | None
) -> ImageSet:
    """Return a dataset's `ImageSet`, marked as new unless the store has checked these images."""
    outputs, name = dataset.outputs(store.files, run), dataset.name
    decode = partial(cached_signatures, store.files, run, dataset.fingerprint, lambda: source)
    images = ImageSet(
        repr(name),
        dataset.role,
        dataset.fingerprint,
        outputs=outputs,
        labels=dataset.labels,
        member=run.members[0],
        decode_signatures=decode,
    )
    if dataset.known_sampling is None:
        images = replace(images, digests=outputs.digests())
    else:
        stored = store.dataset(run.run, name)
        is_same = (stored.source, stored.role) == (dataset.source, dataset.role)
        images = replace(
            images,
            digests=store.digests(run.run, name),
            names=list(store.sources(run.run, name)),
            group_names=dataset.known_sampling.names or (),
            is_new=source is not None and not (is_same and outputs.has_signatures),
        )
    return images if source is None else images.with_names(source)


def _check_known(run: str, sets: Sequence[ImageSet]) -> None:
    """Raise if the training images' hashes are missing, since leakage could not be detected."""
    for each in sets:
        if each.digests is None and each.role == TRAINING and each.used_for != "scores":
            raise UserError(unknown_images(run, each))


def check_reviewed(sets: Sequence[ImageSet]) -> None:
    """Raise if a reviewed outlier is identical to an image that is given as in-distribution."""
    for outliers, other in product(sets, sets):
        is_new = outliers.is_new or other.is_new
        if outliers.role == REVIEWED and other.role in _IN_DISTRIBUTION and is_new:
            matches, reasons = shared_images(outliers, other, only_identical=True)
            if reasons:
                first = min(reasons)
                raise UserError(
                    f"An outlier cannot also be a normal image, but {outliers.title} and "
                    f"{other.title} share {plural(len(reasons), 'image')}: "
                    f"{outliers.name(first)} is {other.name(int(matches[first]))}. Remove each "
                    "from the wrong set."
                )


def check_reviewed_files(outliers: Sequence[Source], normal: Sequence[Source]) -> None:
    """Like `check_reviewed`, before anything is decoded: it compares hashes of the stored bytes."""

    def hashed(source: Source, role: str) -> ImageSet:
        hashes = [hash(source.digest(row)) for row in np.arange(len(source))[:, None]]
        digests = np.array(hashes, np.int64).view(np.uint64)
        return ImageSet(source.name, role, source.fingerprint, digests).with_names(source)

    if outliers:
        sets = [hashed(each, REVIEWED) for each in outliers]
        check_reviewed(sets + [hashed(each, TRAINING) for each in normal])


def _groups(images: ImageSet, source: Source) -> Groups:
    if source.independent:
        images = ImageSet(images.title, images.role, images.fingerprint, images.digests)
    return related.find_groups(replace(images.with_outputs(), groups=source.groups))


def _left_out(
    run: str, dataset: PlannedDataset, own: ImageSet, others: Sequence[ImageSet]
) -> dict[int, str]:
    """Map each sample that is also in another set to the reason. Raises if there are too many."""
    left_out: dict[int, str] = {}
    for other in others:
        matches, reasons = shared_images(own, other, dataset.independent or own.imported)
        for sample, reason in reasons.items():
            left_out.setdefault(sample, reason)
        if len(left_out) > _MAX_LEFT_OUT_SHARE * dataset.samples:
            sample, reason = next(iter(reasons.items()))
            example = f"{own.name(sample)} is {reason}, as {other.name(int(matches[sample]))}"
            extent = f", or largely so ({len(left_out):,} of {dataset.samples:,}: {example})"
            raise _overlap_error(
                run, dataset, other, extent, in_doubt=not reason.startswith("also")
            )
    return left_out


def _concatenate(first: related.Images, second: related.Images) -> related.Images:
    """Concatenate two sets, keeping only the columns that both have."""

    def both(name: str) -> Any:
        columns = getattr(first, name), getattr(second, name)
        return None if any(each is None for each in columns) else np.concatenate(columns)

    # If a file name is in both sets, they are numbered separately, so names are no evidence.
    names_are_distinct = (
        len(first.names) and len(second.names) and set(first.names).isdisjoint(second.names)
    )
    names = [*first.names, *second.names] if names_are_distinct else ()
    arrays = ("digests", "signatures", "features", "labels", "predictions")
    return related.Images(names, **{name: both(name) for name in arrays})


def _rows_in(keys: NDArray[Any], among: NDArray[Any]) -> NDArray[np.int64]:
    """Return the first row of `among` that equals each key, or -1."""
    distinct, first = np.unique(among, return_index=True)
    places = distinct.searchsorted(keys).clip(max=len(distinct) - 1)
    return np.where(distinct[places] == keys, first[places], -1)


def _overlap_error(
    run: str, dataset: PlannedDataset, other: ImageSet, extent: str = "", in_doubt: bool = False
) -> UserError:
    remedy = (
        "Give separate images: SOURCE::part=0-80% and SOURCE::part=80-100% split a source, as "
        "dict(images=..., part='0-80%') does in Python. Where a torch dataset's transform makes "
        "other images of the same files, give dict(images=..., originals='none')."
    )
    if other.imported:
        remedy = "Save the outputs on separate images."
    elif in_doubt:
        remedy = (
            "Split the images so that related ones stay together: `auto` does, and so does ::part= "
            "with a column of groups or ::together=folder. If they really are unrelated, give "
            f"their groups different names, or score {dataset.name!r} with ::together=none."
        )
    sentences = [
        f"{dataset.name!r} and {other.title} are the same images{extent}, so the result would mean "
        "nothing.",
        remedy,
    ]
    if {dataset.role, other.role} == {ID, CALIBRATION}:
        sentences.append(f"With id alone, `calibrate` takes {option('split', '50%')}.")
    elif other.role == TRAINING and not other.imported:
        sentences.append(f"{option('unlabelled')} scores any images, and computes no metrics.")
    # Only a dataset that is already in the store can be removed.
    if dataset.known_sampling:
        dropping = command("remove", run, dataset=dataset.name)
        sentences.append(f"To drop {dataset.name!r} from the run: {dropping}")
    return UserError(" ".join(sentences))
