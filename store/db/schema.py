"""The store's schema: creating it, documenting its views, and attaching an existing store.

The tables are in schema.sql and the public views in views.sql. The descriptions below are stored as
SQL COMMENTs, for any client to show.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from store.db.confinement import (
    Instance,
    literal,
    refuse_foreign_definitions,
    refuse_linked_logs,
    refuse_outside_paths,
)
from store.errors import UserError
from store.wording import option

FORMAT = 3

# DuckDB has no exception class for corruption, so these messages identify it.
_CORRUPTION_MESSAGES = ("Corrupt database file", "Could not read enough bytes")

_vetted: dict[Path, object] = {}


VIEW_COMMENTS = {
    "runs": "One row per run: a named ensemble.",
    "members": "One row per network of a run.",
    "training": "One row per epoch of training.",
    "datasets": "One row per scored dataset of a run.",
    "corruptions": "The shift datasets that were made by corrupting the dataset named id.",
    "samples": "One row per image of a dataset.",
    "images": "Every image that a run has seen: its datasets, and the images that it learned from.",
    "metadata": "Each image's metadata, from a manifest's other columns or from subfolders.",
    "feature_map": "The t-SNE coordinates of a sample of the images.",
    "skipped": "Unreadable files that were left out of a dataset.",
    "predictions": "The predicted class of each sample, by each member and by the ensemble.",
    "scores": "Every score of every sample, for each member and for the ensemble.",
    "counted_scores": "The scores that metrics use: those of samples that are not left out.",
    "classification": "Error and calibration on each labelled dataset.",
    "selective": "How well each score finds the wrong predictions of each labelled dataset.",
    "metrics": "How well each score separates each OOD dataset from the dataset named id.",
    "ablation": "The metrics of each ensemble score over subsets of the members.",
    "thresholds": "Thresholds saved by calibrate.",
    "class_thresholds": "The threshold of each predicted class, after calibrating per class.",
    "score_info": "One row per score of a run: its description, or why it is left out.",
}

_MACRO_COMMENTS = {
    "roc_points": "roc_points(of_run, of_dataset, of_score, of_member := NULL): the shares of id "
    "and of an OOD dataset at or above each threshold.",
    "threshold_counts": "threshold_counts(of_run, of_score, at_value, of_member := NULL): how "
    "many samples of each dataset are at or above a threshold.",
}

# A key is a column's name, or VIEW.COLUMN where one view gives the name another meaning.
_COLUMN_COMMENTS = {
    "run": "The run's name.",
    "method": "ensemble, oe, bnn, bayes-oe, registered, imported-logits or imported-scores.",
    "runs.members": "The number of members.",
    "classes": "The number of classes; 0 where only scores were imported.",
    "config": "The resolved settings, with seeds and library versions.",
    "created_at": "When it was stored, in UTC.",
    "class_names": "The class names; class index i is class_names[i + 1].",
    "scoring": "The settings of the scores, such as the temperature and the fit data.",
    "experiment": "The experiment that made the run, or NULL.",
    "arm": "The experiment's method entry; runs of one arm differ only in their seed.",
    "member": "Counts from 1; NULL for the ensemble.",
    "members.member": "Counts from 1.",
    "arch": "The architecture.",
    "parameters": "The number of the network's parameters.",
    "seed": "The seed of the chain that trained it.",
    "chain": "One independent training, counted from 1. A sampler's chain gives several members.",
    "epoch": "Counts from 1.",
    "undef_bias": "The curation likelihood's c, where it was trained with one.",
    "seconds_per_image": "The forward-pass time measured while scoring.",
    "weights": "The safetensors file, relative to the folder beside the database.",
    "network": "How to build the network, and its preprocessing.",
    "loss": "The mean training loss of the epoch.",
    "accuracy": "The accuracy on the epoch's augmented training batches.",
    "validation_accuracy": "The accuracy on the validation images after the epoch, or NULL.",
    "learning_rate": "The step size at the epoch's first step.",
    "seconds": "How long the epoch took.",
    "dataset": "The dataset's name.",
    "thresholds.dataset": "The dataset that the threshold was set on.",
    "role": "id, calibration, ood, shift, unlabelled, or validation: data that tuned the scores.",
    "samples": "The number of samples.",
    "classification.samples": "The number of labelled samples that are not left out.",
    "thresholds.samples": "The number of independent samples: a group counts once.",
    "ood_group": "A group such as near or far, or NULL.",
    "datasets.members": "How many members scored it: fewer than the run's until it is rescored.",
    "source": "Where it came from.",
    "corruption": "noise, blur, jpeg, brightness, contrast or pixelation.",
    "severity": "From 1, the mildest, to 5.",
    "sample": "Counts from 0 in the source's order.",
    "label": "The class index; NULL if unknown or OOD.",
    "key": "A column's heading, or folder, folder_2, ... for the levels of subfolders.",
    "metadata.value": "Its value, as text.",
    "x": "The horizontal coordinate, in arbitrary units.",
    "y": "The vertical coordinate, in arbitrary units.",
    "width": "The width in pixels before resizing.",
    "height": "The height in pixels before resizing.",
    "digest": "A hash of the decoded pixels: equal for equal pictures.",
    "group_id": "The first sample of its group of related images, which count once in intervals.",
    "group_name": "Its value in a group column such as patient_id, or its video; else NULL.",
    "samples.left_out": "Why no metric or threshold counts it, or NULL.",
    "images.left_out": "Why no metric or threshold counts it, or NULL.",
    "image_set": "A dataset's name, or a title such as the training data.",
    "images.role": "A dataset's role, or training, outliers, reviewed or tuning.",
    "reason": "Why it could not be read.",
    "prediction": "The most probable class index; for the ensemble, by mean probability.",
    "confidence": "The probability of the predicted class.",
    "score": "The score's name.",
    "value": "The score. Higher means more OOD.",
    "error": "The share of wrong predictions.",
    "top5_error": "The share whose label is not among the five most probable classes.",
    "nll": "The mean negative log-likelihood, in nats.",
    "brier": "The mean squared distance between the probabilities and the one-hot label.",
    "ece": "The expected calibration error over 15 equal-width bins of confidence.",
    "aurc": "The area under the risk-coverage curve: the mean error among the k lowest scores.",
    "error_auroc": "The AUROC of wrong against right predictions; NULL without some of each.",
    "auroc": "The area under the ROC curve; ties count half.",
    "auroc_low": "The lower end of the AUROC's 95% DeLong interval.",
    "auroc_high": "The upper end of the AUROC's 95% DeLong interval.",
    "fpr95_id_pos": "The share of OOD accepted when 95% of ID is accepted (Xia & Bouganis).",
    "fpr95_ood_pos": "The share of ID flagged when 95% of OOD is flagged (Wang & Aitchison).",
    "aupr_in": "The average precision with ID as the positive class.",
    "aupr_out": "The average precision with OOD as the positive class.",
    "size": "The number of members in the subset.",
    "ablation.members": "The members in the subset.",
    "thresholds.members": "The subset of members behind an ensemble score; NULL for all.",
    "threshold": "A sample is OOD when its score is at or above this.",
    "rank": "The threshold lies just above the rank-th smallest calibration score.",
    "false_alarm": "The guaranteed bound on the share of ID that is flagged.",
    "thresholds.confidence": "The probability that the bound holds.",
    "class": "The predicted class's index.",
    "class_name": "The predicted class's name.",
    "class_thresholds.members": "The subset of members behind an ensemble score; NULL for all.",
    "class_thresholds.rank": "As in thresholds; NULL where the class has the overall threshold.",
    "class_thresholds.samples": "The calibration samples that were predicted as this class.",
    "score_info.label": "The score's name in words.",
    "level": "member, average (of a member score) or ensemble.",
    "member_score": "The member score that it averages or is compared with, or NULL.",
    "version": "The version of a built-in score's definition; NULL for the user's own.",
    "left_out": "Why the run lacks the score, or NULL.",
    "split_seed": "The seed of the split of id that served for calibration, or NULL.",
}


class DamagedStoreError(UserError):
    """The database file is truncated or corrupt."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged, and cannot be rebuilt. Restore it from a backup. Or make its runs "
            f"again: repeat the first command or call with {option('overwrite', True)}, which sets "
            f"this file aside as {path.name}.damaged-N and starts a new store. Keep the folder "
            "beside it, whose finished training and logits are used again."
        )


def is_corruption_error(error: BaseException | None) -> bool:
    """Whether DuckDB raised this error for a truncated or corrupt block."""
    return isinstance(error, duckdb.Error) and any(
        each in str(error) for each in _CORRUPTION_MESSAGES
    )


def is_confinement_error(error: duckdb.Error) -> bool:
    """Whether DuckDB raised this error for access to a forbidden file or setting."""
    is_locked = "the configuration has been locked" in str(error)
    return is_locked or isinstance(error, duckdb.PermissionException)


@contextmanager
def translating_errors(path: Path) -> Iterator[None]:
    """Turn DuckDB's corruption and permission errors into a `UserError` about the store.

    DuckDB verifies each block as it reads it, so any query may be the first to find damage.
    """
    try:
        yield
    except duckdb.Error as error:
        if is_corruption_error(error):
            raise DamagedStoreError(path) from error
        if is_confinement_error(error):
            raise UserError(
                f"{path} was changed by another program: one of its views or macros tries to reach "
                "other files or settings, and was stopped. Restore it from a backup."
            ) from error
        raise


def without_progress_bar(connection: DuckDBPyConnection) -> DuckDBPyConnection:
    """Turn off the progress bar that DuckDB shows in interactive Python."""
    # In a notebook without ipywidgets, even disabling the progress bar raises.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    return connection


def create(connection: DuckDBPyConnection) -> None:
    """Create the current format's tables and views in an empty database."""
    tables = _sql("schema.sql")
    connection.execute(f"BEGIN; {tables}; INSERT INTO _store.meta VALUES ({FORMAT}); COMMIT")
    create_views(connection)


def create_views(connection: DuckDBPyConnection) -> None:
    """Create the public views and macros. A view whose name a user's table has goes in `_store`."""
    taken = connection.execute(
        "SELECT lower(table_name) FROM information_schema.tables "
        "WHERE table_catalog = current_database() AND table_schema = 'main'"
    ).fetchall()
    places = {view: f"_store.{view}" if (view,) in taken else view for view in VIEW_COMMENTS}
    connection.begin()  # each of some 150 statements would otherwise be flushed to the disk
    connection.execute(
        re.sub(r"(?<=CREATE VIEW )\w+", lambda view: places[view[0]], _sql("views.sql"))
    )
    comments = {f"MACRO TABLE {macro}": meaning for macro, meaning in _MACRO_COMMENTS.items()}
    for view, place in places.items():
        comments[f"VIEW {place}"] = VIEW_COMMENTS[view]
        for column in connection.sql(f"FROM {place}").columns:
            text = _COLUMN_COMMENTS.get(f"{view}.{column}") or _COLUMN_COMMENTS[column]
            comments[f'COLUMN {place}."{column}"'] = text
    connection.execute(";".join(f"COMMENT ON {on} IS {literal(t)}" for on, t in comments.items()))
    connection.commit()


def attach(path: Path, start: Callable[[Path], Instance] = Instance) -> tuple[Instance, int]:
    """Attach a store read-only, and return the instance and the format. Refuses other files.

    `duckdb.connect(path)` would keep serving a replaced file for as long as any connection to
    that path lives in the process, so the file is attached to an in-memory database.
    """
    # If a writer publishes while DuckDB opens the file, it can read parts of both versions.
    while True:
        before = file_version(path)
        try:
            instance, version = _attach_once(path, start)
        except UserError:
            if file_version(path) == before:
                raise
            continue
        if file_version(path) == before:
            remember_as_vetted(path, before)
            return instance, version
        instance.close()


def file_version(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes whenever the store is published, or None without a file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def remember_as_vetted(path: Path, version: object) -> None:
    """Skip the safety checks for this version of a store: they take longer than opening it."""
    _vetted[path] = version


def file_in_use_error(path: Path) -> UserError:
    """Build the error for a file that another program has open read-write."""
    return UserError(
        f"A DuckDB shell or connection has {path} open read-write. Close it, or open it "
        "read-only, and repeat this command: finished work is kept."
    )


def _sql(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _attach_once(path: Path, start: Callable[[Path], Instance]) -> tuple[Instance, int]:
    not_ours = UserError(
        f"{path} is not an ood-pipeline store, and was left untouched. Give another {option('db')}."
    )
    if not path.is_file():
        raise not_ours
    if not os.access(path, os.R_OK):
        raise UserError(
            f"You may not read {path}. Change its permissions, or give another {option('db')}."
        )
    refuse_linked_logs(path)
    instance = start(path)
    connection = instance.connection
    try:
        connection.execute(f"ATTACH {literal(path)} AS store (READ_ONLY, TYPE duckdb)")
        # Read the version after attaching, so that it is never older than the attached file.
        is_new = _vetted.get(path) != file_version(path) or Path(f"{path}.wal").exists()
        if is_new:
            refuse_foreign_definitions(connection, path)
        [(version,)] = connection.execute("SELECT format FROM store._store.meta").fetchall()
        if version > FORMAT:
            raise UserError(
                f"{path} has format {version}, and this release reads up to format {FORMAT}. "
                "It was left untouched. Upgrade ood-pipeline."
            )
        if is_new:
            refuse_outside_paths(connection, path)
        connection.execute("USE store")
    except UserError:
        instance.close()
        raise
    except (duckdb.Error, ValueError, TypeError, KeyError, AttributeError) as error:
        instance.close()
        if isinstance(error, duckdb.ResourceInUseException) or "Could not set lock" in str(error):
            raise file_in_use_error(path) from error
        is_other_kind = "not a valid DuckDB" in str(error)
        # An invalid file counts as a damaged store only if its NAME.files folder exists.
        if (is_corruption_error(error) or is_other_kind) and Path(f"{path}.files").is_dir():
            raise DamagedStoreError(path) from error
        if is_corruption_error(error) or (
            isinstance(error, duckdb.IOException) and not is_other_kind
        ):
            raise UserError(f"Cannot open {path}; it was left untouched. {error}") from error
        raise not_ours from error
    return instance, version
