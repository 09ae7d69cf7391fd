"""Scoring images, and scoring again from stored outputs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, RunBase
from pipeline.api.keywords import Names, names
from pipeline.scores.registry import with_score_keywords
from store.corruptions import corruptions_named
from store.errors import UserError
from store.wording import option

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pipeline.api.run import Run


class Scoring(RunBase):
    """Scoring images, and scoring again from stored outputs."""

    @with_score_keywords
    def score(
        self,
        *,
        id: Any = None,  # noqa: A002
        ood: Any = None,
        shift: Any = None,
        unlabelled: Any = None,
        corrupt: Names = None,
        calibration: Any = None,
        fit: Any = None,
        no_fit: bool = False,
        benchmark: PathLike | None = None,
        data_root: PathLike = ".",
        skip_unreadable: bool = False,
        ignore_labels: bool = False,
        with_: Names = None,
        custom_score: Any = None,
        custom_setting: Any = None,
        precision: str | None = None,
        batch_size: int | None = None,
        compile: bool = False,  # noqa: A002
        engine: str = "auto",
        device: str = "auto",
        overwrite: bool = False,
        **settings: Any,
    ) -> "Run":
        """Score images with every member. Call it again to add datasets, or to resume.

        Images are a SOURCE, a path, an array, or a torch `Dataset` or `DataLoader`. Float tensors
        from those two are the network's input as they stand; all else gets the run's
        preprocessing. Without any, the run's own datasets are brought up to date, and all its files
        are checked: those that are missing or damaged are rebuilt.

        Args:
            id: The in-distribution test images.
            ood: Images of other classes: a dict of names, a list, or one dataset. A text may be
                `NAME=SOURCE`.
            shift: Changed images of known classes, to be accepted. Given like `ood`.
            unlabelled: Images of which nothing is known, such as a day's inputs. Given like `ood`.
                They enter no metric; `drift` tests them.
            corrupt: Also score `id` degraded by these, at five severities: `noise`, `blur`, `jpeg`,
                `brightness`, `contrast`, `pixelation` or `all`. These sets then follow `id`.
            calibration: Held-out in-distribution images, for `calibrate`.
            fit: The training images, for the feature scores. A run trained on files knows them.
            no_fit: Leave out the feature scores that need fitting.
            benchmark: A benchmark's name or TOML file. All its sets that are present are scored.
            data_root: The benchmark's data folder.
            skip_unreadable: Leave out unreadable images, and record them.
            ignore_labels: Treat these images as unlabelled.
            with_: Opt-in scores to add, such as `"odin"`, or `"all"`. The run keeps them.
            custom_score: Scores of your own: a function, a class or an object, a
                `[NAME=]FILE.py:FUNCTION`, a list of those, or a dict of names.
            custom_setting: Their settings, as `{"SCORE.SETTING": value}`.
            precision: `"float32"` or `"bfloat16"`. The run keeps it; a new run has float32.
            batch_size: Images in a forward pass. Default: to suit the device.
            compile: Use `torch.compile`.
            engine: On the CPU, `"auto"` tries the engines before a long job, `"fastest"` before
                any, and `"quick"` never.
            device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
            overwrite: Let other images replace a dataset of the same name.
            **settings: The scores' settings, such as `temperature` or `knn_k`. The run keeps
                them, and applies them to all of its datasets.

        Returns:
            This run.

        Example:
            ```python
            run.score(id=test_loader, ood={"strangers": dataset}, fit=train_loader)
            run.score(ood=["gaussian", "digits=mnist::split=test"])
            ```
        """
        from pipeline.data.references import data_ref
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.scoring.job import score_run
        from pipeline.scoring.publish import note_changes
        from pipeline.scoring.requests import (
            Changes,
            ScoreJob,
            benchmark_requests,
            dataset_requests,
            optional_names,
        )

        if no_fit and fit is not None:
            both = f"{option('fit')} and {option('no_fit', True)}"
            raise UserError(f"{both} contradict each other. Give one.")
        with own_torch_settings(), join_process_group() as ranks:
            requests = dataset_requests(
                {
                    "id": id,
                    "calibration": calibration,
                    "ood": ood,
                    "shift": shift,
                    "unlabelled": unlabelled,
                }
            )
            fit_data = None if fit is None else data_ref(fit)
            if benchmark:
                theirs, their_fit_data = benchmark_requests(
                    os.fspath(benchmark), Path(data_root), self._progress
                )
                taken = {request.name for request in requests}
                requests += [request for request in theirs if request.name not in taken]
                if fit_data is None and not no_fit:
                    fit_data = their_fit_data
            if precision is not None:
                settings["precision"] = precision
            if no_fit or fit_data is not None:
                settings["use_fit"] = not no_fit
            added = optional_names(names(with_))
            changes = Changes(settings, custom_score, added=added, custom_settings=custom_setting)
            job = ScoreJob(
                self.name,
                requests,
                Compute(choose_device(device, self._progress), batch_size, compile, engine),
                fit_data,
                changes,
                overwrite,
                skip_unreadable,
                ignore_labels,
                corrupt=corruptions_named(names(corrupt)),
            )
            changed = score_run(job, self._files, ranks, self._progress)
        note_changes(self.name, changed, self._progress)
        return self._project[self.name]

    @with_score_keywords
    def rescore(
        self,
        *,
        as_: str | None = None,
        with_: Names = None,
        custom_score: Any = None,
        custom_setting: Any = None,
        drop_score: str | Sequence[str] | None = None,
        overwrite: bool = False,
        device: str = "auto",
        **settings: Any,
    ) -> "Run":
        """Score again from stored logits and features, without images or a forward pass.

        The run moves to the newest version of each score, and gains the scores that are new.

        Args:
            as_: Leave this run as it is, and change a copy of this name.
            with_: Opt-in scores to add, or `"all"`. Only `score` adds `odin` and `adascale`.
            custom_score: Scores of your own to add, given as to `score`.
            custom_setting: Their settings, as `{"SCORE.SETTING": value}`.
            drop_score: The names of custom or opt-in scores to remove.
            overwrite: Let the copy replace a run of its name.
            device: Where the feature scores are fitted and computed: `"auto"`, `"cpu"` or `"cuda"`.
            **settings: The scores' settings, such as `temperature` or `knn_k`.

        Returns:
            The run that was changed: this one, or the copy.

        Example:
            ```python
            warm = run.rescore(as_="warm", temperature=2, knn_k=10)
            ```
        """
        from pipeline.device import choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.scoring.job import RescoreJob, check_outputs, rescore_run
        from pipeline.scoring.publish import note_changes
        from pipeline.scoring.requests import Changes, from_stored_outputs
        from store.db.reader import Store

        dropped = [drop_score] if isinstance(drop_score, str) else drop_score or []
        with Store.open(self._files.database) as store:
            check_outputs(record := store.run(self.name), store.datasets(self.name))
        added = from_stored_outputs(record, names(with_), settings, self._progress)
        changes = Changes(settings, custom_score, dropped, True, added, custom_setting)
        with own_torch_settings(), join_process_group() as ranks:
            where = choose_device(device, self._progress)
            job = RescoreJob(self.name, changes, as_, overwrite, where)
            changed = rescore_run(job, self._files, ranks, self._progress)
        note_changes(job.target, changed, self._progress)
        return self._project[job.target]

    def logits(self, dataset: str) -> "NDArray[Any]":
        """The members' stored logits of a dataset, before any temperature.

        Args:
            dataset: The dataset's name, such as `"id"`.

        Returns:
            An array shaped (members, samples, classes).

        Example:
            ```python
            predictions = run.logits("id").argmax(-1)
            ```
        """
        from pipeline.scoring.outputs import stored_logits

        with self._open() as store:
            return stored_logits(store, self._files, self.name, dataset)

    def features(self, dataset: str, member: int = 1) -> "NDArray[Any]":
        """One member's stored features of a dataset: the input of its last linear layer.

        Args:
            dataset: The dataset's name, such as `"id"`.
            member: The member's number, counted from 1.

        Returns:
            An array shaped (samples, width).

        Example:
            ```python
            centre = run.features("id", member=2).mean(0)
            ```
        """
        from pipeline.scoring.outputs import stored_features

        with self._open() as store:
            return stored_features(store, self._files, self.name, dataset, member)
