"""Whether original size alone tells an OOD set from the ID set.

Enlarging blurs and shrinking sharpens, so a detector may then react to the resizing and not to
the content.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.audit.image_sets import IMPORTED, TRANSFORMED
from pipeline.audit.results import CheckResult, Status
from pipeline.data.reader import open_source
from pipeline.data.references import hid_originals
from pipeline.data.source_types import BUILT_INS, SourceType
from pipeline.data.spec import BUILT_IN, parse_source
from store.analysis.image_sizes import original_sizes
from store.db.reader import Store
from store.records import ID, Dataset, Metrics
from store.stats.metrics import Sorted, detection_metrics

SIZES = "original size"

LEAST_AUROC = 0.8
LEAST_RATIO = 1.1
"""33 pixels against 32 has an AUROC of 1, and leaves no trace to speak of."""


def size_gaps(store: Store, run: str, datasets: Sequence[Dataset]) -> Iterator[CheckResult]:
    """Each OOD set against the ID set."""
    ood_sets = [each for each in datasets if each.role == "ood"]
    if not ood_sets or datasets[0].role != ID:
        yield CheckResult(SIZES, Status.UNCHECKED, "datasets", "It needs a scored ID and OOD set.")
        return
    id_sizes = original_sizes(store, run, ID)
    for dataset in ood_sets:
        subject, sizes = f"{ID} and {dataset.dataset}", original_sizes(store, run, dataset.dataset)
        if id_sizes is None or sizes is None:
            yield CheckResult(SIZES, Status.UNCHECKED, subject, IMPORTED)
        elif _has_no_size(dataset) or _has_no_size(datasets[0]):
            detail = "Generated at the network's input size, and never resized."
            yield CheckResult(SIZES, Status.INAPPLICABLE, subject, detail)
        elif hid_originals(dataset.source) or hid_originals(datasets[0].source):
            yield CheckResult(SIZES, Status.UNCHECKED, subject, TRANSFORMED)
        else:
            yield compare_sizes(subject, id_sizes, sizes)


def _has_no_size(dataset: Dataset) -> bool:
    location = dataset.source.split("::")[0]
    if BUILT_INS.get(location.removeprefix(BUILT_IN)) is not SourceType.GENERATED:
        return False
    return open_source(parse_source(location)).inputs(np.zeros(1, np.int64), (1, 1)) is not None


def compare_sizes(
    subject: str, id_sizes: NDArray[np.int32], ood_sizes: NDArray[np.int32]
) -> CheckResult:
    """Whether two sets of widths and heights are told apart by size."""
    # The short side is what sets the factor of the resizing.
    ids, oods = (np.log(sizes.min(axis=1), dtype=np.float64) for sizes in (id_sizes, ood_sizes))
    centre = np.median(ids)
    # The last finds a set that is partly smaller and partly larger.
    detectors = [(ids, oods), (-ids, -oods), (abs(ids - centre), abs(oods - centre))]
    found = [detection_metrics(Sorted(one), Sorted(other)) for one, other in detectors]
    best: Metrics = max(found, key=lambda metrics: metrics.auroc)
    medians = ("{:g}×{:g}".format(*np.median(sizes, axis=0)) for sizes in (id_sizes, ood_sizes))
    detail = (
        f"Size alone has an AUROC of {best.auroc:.1%}; the medians are {' and '.join(medians)}."
    )
    status = Status.CLEAN
    if best.auroc >= LEAST_AUROC and np.median(abs(oods - centre)) >= np.log(LEAST_RATIO):
        status = Status.FINDING
        if best.auroc_low <= 0.5:
            status, detail = Status.UNCHECKED, f"{detail} There are too few samples to tell."
    return CheckResult(SIZES, status, subject, detail, auroc=best.auroc)
