"""Making a run of results from elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, ProjectBase
from store.errors import listed
from store.wording import command

if TYPE_CHECKING:
    from pipeline.api.run import Run


class Importing(ProjectBase):
    """Making a run of results from elsewhere."""

    def import_logits(
        self,
        run: str,
        *,
        id: Any = None,  # noqa: A002
        ood: Any = None,
        shift: Any = None,
        calibration: Any = None,
        fit: Any = None,
        classes: PathLike | Iterable[str] | None = None,
        probabilities: bool = False,
        overwrite: bool = False,
    ) -> "Run":
        """Score logits and features that were computed elsewhere. A later call adds to the run.

        A dataset is an array, a tensor or an `.npy` file shaped (members, samples, classes) or
        (samples, classes); a list with an array for each member; or a dict or an `.npz` file
        with `logits`, and optionally `labels`, `classes` and `features`. Any one dict or file can
        also hold the last linear layer's `weight` and `bias`, for scores such as ViM and ReAct.

        Args:
            run: The run's name.
            id: The in-distribution test set.
            ood: Sets of other classes: one dataset, a dict of them by name, or a list of files.
            shift: Sets of changed images of known classes, given as `ood` is.
            calibration: Held-out ID images, for thresholds.
            fit: The training data that feature scores are fitted on: a dict or an `.npz` file with
                `features` and `labels`, or the features alone.
            classes: The class names in the logits' order, or a file of them.
            probabilities: The rows are probabilities or their logs. Scores that need logits are
                then left out.
            overwrite: Replace the run's datasets of these names, and its fit data.

        Returns:
            The run.

        Example:
            ```python
            run = project.import_logits(
                "mine", id={"logits": logits, "labels": labels}, ood={"svhn": svhn_logits}
            )
            ```
        """
        from pipeline.api.import_arguments import fit_input, logit_inputs
        from pipeline.device import own_torch_settings
        from pipeline.imports.logits import LogitImport, import_logits

        inputs = logit_inputs({"id": id, "calibration": calibration, "ood": ood, "shift": shift})
        job = LogitImport(
            run, list(inputs), fit_input(fit), _class_names(classes), probabilities, overwrite
        )
        with own_torch_settings():
            return self._imported(run, import_logits(job, self._files, self._progress))

    def import_scores(
        self,
        run: str,
        files: Any = None,
        *,
        higher: str | Mapping[Any, str] | Sequence[Any] | None = None,
        id: Any = None,  # noqa: A002
        calibration: Any = None,
        shift: Any = None,
        ood: Any = None,
        skip: str | Sequence[str] | None = None,
        score: str | Sequence[str] | Mapping[str, str] | None = None,
        column: str | Sequence[str] | Mapping[str, str | None] | None = None,
        ignore: str | Sequence[str] | None = None,
        decimal: str | None = None,
        member: str | int | None = None,
        classes: PathLike | Iterable[str] | None = None,
        overwrite: bool = False,
    ) -> "Run":
        """Evaluate scores that were computed elsewhere. A later call adds to the run.

        Data is a DataFrame, a dict of columns, an array or tensor with one score for each sample,
        a CSV, TSV, Parquet or `.npy` file, or OpenOOD's `.npz` file.

        Args:
            run: The run's name.
            files: Data, a folder of files, a list of these, or a dict of data by dataset name. A
                dict counts as one table if it has a column such as `dataset` or `is_ood`.
            higher: What a higher value means: `"ood"` or `"id"`, or a dict by score, in which the
                key `None` stands for the others. Only OpenOOD's files can do without it.
            id: The in-distribution test set: its name in `files`, or its data.
            calibration: Held-out ID samples, given as `id` is.
            shift: Changed samples of known classes, given as `ood` is.
            ood: Samples of other classes, which is the default role: names in `files`, data, or
                a dict of data by dataset name.
            skip: The datasets to leave out.
            score: The only scores to take: their headings, or a dict from new name to heading.
            column: The heading that plays each part, such as `{"dataset": "origin"}`. `None` says
                that no column does.
            ignore: The columns to leave out.
            decimal: `"point"` or `"comma"`, where a text file leaves it open.
            member: The member of an ensemble that these scores are of.
            classes: The class names in the order of their numbers, or a file of them.
            overwrite: Replace the values that the run already has.

        Returns:
            The run.

        Example:
            ```python
            run = project.import_scores("mine", frame, id="cifar10", higher="ood")
            run = project.import_scores("msp", id=test, ood={"svhn": far}, higher="id")
            ```
        """
        from pipeline.api import import_arguments as parse
        from pipeline.imports.inputs import ScoreImport
        from pipeline.imports.scores import import_scores
        from pipeline.runs import check_name

        if member is not None:
            check_name("member", str(member))
        columns = parse.column_parts(column)
        inputs, roles = parse.score_inputs(
            files, {"id": id, "calibration": calibration, "ood": ood, "shift": shift}, columns
        )
        job = ScoreImport(
            run,
            inputs,
            higher=parse.directions(higher),
            scores=parse.score_names(score),
            columns=columns,
            ignored=list(map(str, parse.several(ignore))),
            member=None if member is None else str(member),
            decimal=parse.decimal_mark(decimal),
            roles=roles,
            skipped=list(map(str, parse.several(skip))),
            classes=_class_names(classes),
            overwrite=overwrite,
        )
        return self._imported(run, import_scores(job, self._files, self._progress))

    def _imported(self, run: str, changed: list[str]) -> "Run":
        steps = f"`{command('report', run)}`, or `{command('app')}`"
        stored = f"Stored {listed(changed, 12)} in {run!r}. Next: {steps}"
        self._progress.note(stored if changed else f"The run {run!r} is up to date.")
        return self[run]


def _class_names(given: PathLike | Iterable[str] | None) -> list[str] | None:
    from pipeline.data.classes import class_names_of

    if given is None or (isinstance(given, str) and not given):
        return None
    return class_names_of(given)
