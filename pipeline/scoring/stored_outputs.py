"""A dataset's stored logits and features as whole arrays."""

import numpy as np

from pipeline.scoring.damage.remedies import naming_the_remedy
from pipeline.scoring.outputs import FEATURES, LOGITS, Array, Outputs
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError, counted, unknown
from store.records import Member, RunRecord
from store.wording import command


def stored_logits(store: Store, files: Files, run: str, dataset: str) -> Array:
    """Every member's logits, shaped (members, samples, classes)."""
    record = store.run(run)
    return np.stack(
        [_whole(store, files, record, each, LOGITS, dataset) for each in record.members]
    )


def stored_features(
    store: Store, files: Files, run: str, dataset: str, member: int, rows: Array | None = None
) -> Array:
    """One member's features, shaped (samples, width). `rows` are some samples, ascending."""
    record = store.run(run)
    chosen = next((each for each in record.members if each.member == member), None)
    if chosen is None:
        members = counted(len(record.members), "member")
        raise UserError(f"The run {run!r} has {members}, numbered from 1, and none is {member!r}.")
    if not chosen.network:
        raise UserError(f"The run {run!r} was imported without features.")
    if chosen.network.get("head") is None:
        raise UserError(f"Member {member} has no linear layer whose input would be its features.")
    return _whole(store, files, record, chosen, FEATURES, dataset, rows)


def _whole(
    store: Store,
    files: Files,
    run: RunRecord,
    member: Member,
    output: str,
    name: str,
    rows: Array | None = None,
) -> Array:
    datasets = {each.dataset: each for each in store.datasets(run.run)}
    if name not in datasets:
        raise unknown("dataset", str(name), datasets)
    dataset = datasets[name]
    if dataset.folder is None:
        raise UserError(f"Only the scores of {name!r} were imported, not its logits.")
    precision = run.scoring.get("precision", "float32")
    outputs = Outputs(files.root / dataset.folder, dataset.samples, precision, len(run.class_names))
    if member.member > dataset.members and not outputs.complete([member]):
        raise UserError(
            f"Member {member.member} has yet to score {name!r}. Compute its {output}: "
            f"{command('score', run.run)}"
        )
    with naming_the_remedy(run, dataset):
        return outputs.read_rows(
            member, np.arange(dataset.samples) if rows is None else rows, output
        )
