"""The nearest training images of each unlabelled image, for the dashboard.

Distances are between the first member's L2-normalised features.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pyarrow as pa
import torch

from pipeline.data.batches import load_pixels
from pipeline.data.references import stored_ref
from pipeline.data.source import Indices, Source
from pipeline.models.members import member_spec
from pipeline.progress import Progress
from pipeline.scores.fit import unit
from pipeline.scoring.member_scores import fit_outputs, read_fit_labels, seeded_rows
from pipeline.scoring.outputs import FEATURES, Outputs, make_thumbnails
from pipeline.scoring.plan import ScoringPlan
from store.db import thumbnails
from store.db.array_files import Neighbours, neighbours_path, read_neighbours, write_neighbours
from store.db.files import SHARD, Files, cached
from store.errors import UserError
from store.records import NO_LABEL, Member
from store.run_config import FitData
from store.wording import SOURCE, option

_NEIGHBOURS = 3
_MAX_SEARCHED = 50_000
"""With more fit images than this, a seeded sample is searched."""


def save_neighbours(files: Files, plan: ScoringPlan, progress: Progress) -> None:
    """Store any missing neighbours of the unlabelled datasets, and thumbnails of them."""
    run = plan.run
    if (fit := run.active_fit) is None:
        return
    member, training = run.members[0], fit_outputs(files, fit, run.scoring.precision)
    images = cache(lambda: plan.fit.source if plan.fit else _reopen_fit_data(fit, progress))

    def search(outputs: Outputs) -> Neighbours:
        rows, source = _nearest(outputs, training, member), images()
        is_named = fit.labels and run.has_classifier
        labels = read_fit_labels(files, fit) if is_named else np.full(fit.samples, NO_LABEL)
        described = {
            row: (source.origin(row) if source else f"fit image {row}", int(labels[row]))
            for row in np.unique(rows).tolist()
        }
        return Neighbours(rows, described)

    for dataset in plan.datasets:
        outputs = dataset.outputs(files, run)
        if dataset.role == "unlabelled" and (path := neighbours_path(outputs.folder, run)):
            read = partial(read_neighbours, samples=dataset.samples)
            found = cached(path, read, partial(search, outputs), write_neighbours)
            _save_thumbnails(training, np.unique(found.rows), member, images)


def _nearest(outputs: Outputs, training: Outputs, member: Member) -> Indices:
    """Return the rows of each sample's nearest fit images, by the distance that `knn` uses."""
    searched = seeded_rows(training.samples, _MAX_SEARCHED)
    bank = unit(torch.from_numpy(training.read_rows(member, searched, FEATURES)).float())
    places = []
    for shard in outputs.shards:
        features = unit(torch.from_numpy(outputs.read(member, shard, FEATURES)).float())
        count = min(_NEIGHBOURS, len(bank))
        places += [(part @ bank.T).topk(count).indices for part in features.split(256)]
    found: Indices = searched[torch.cat(places).numpy()]
    return found


def _reopen_fit_data(fit: FitData, progress: Progress) -> Source | None:
    try:
        if (ref := stored_ref(fit.source)) is None:
            return None
        source = ref.open(skip_unreadable=bool(fit.skipped))
        if source.fingerprint == fit.fingerprint:
            return source
        cause = "The fit data has changed."
    except UserError as error:
        cause = str(error)
    progress.note(
        f"The nearest training images get no pictures. {cause} Give it with "
        f"{option('fit', SOURCE)}."
    )
    return None


def _save_thumbnails(
    training: Outputs, rows: Indices, member: Member, images: Callable[[], Source | None]
) -> None:
    """Add the thumbnails of `rows`, which the forward pass over the fit data skips."""
    preprocess = member_spec(member).preprocess
    for shard in np.unique(rows // SHARD).tolist():
        table = training.read_thumbnails(shard)
        jpegs = table["jpeg"].to_pylist()
        lacking = [row for row in rows[rows // SHARD == shard].tolist() if not jpegs[row % SHARD]]
        if not lacking or (source := images()) is None:
            continue
        for part in np.array_split(np.array(lacking), -(-len(lacking) // 64)):
            [pixels] = load_pixels(source, part, [preprocess])
            for row, jpeg in zip(part, make_thumbnails(pixels, source, preprocess), strict=True):
                jpegs[row % SHARD] = jpeg
        columns = {name: table[name] for name in table.column_names} | {"jpeg": jpegs}
        thumbnails.write_shard(training.folder, shard, pa.table(columns, schema=thumbnails.SCHEMA))
