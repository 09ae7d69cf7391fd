"""`Run`: one ensemble and its results, with a method for each command that works on a run."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.arguments import member_subset, names, plain_arguments, takes
from pipeline.api.database import open_store
from pipeline.api.plots import RunPlots
from pipeline.api.reports import ComparisonReport, Report, SliceReport, compare_runs, make_report
from pipeline.api.results import (
    CalibrationResult,
    DriftResult,
    FindingsError,
    GateResult,
    TuningResult,
    html_summary,
)
from pipeline.api.run_requests import (
    AuditRequest,
    Bounds,
    CalibrateRequest,
    CompareRequest,
    DriftRequest,
    ExpandRequest,
    ExportRequest,
    GateRequest,
    MapRequest,
    ReportRequest,
    RescoreRequest,
    ScoreRequest,
    TuneRequest,
    score_settings,
)
from pipeline.progress import Progress
from store.corruptions import corruptions_named
from store.db.files import Files
from store.display import collapse_corrupted
from store.errors import UserError, comma_list, plural
from store.wording import option

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray

    from pipeline.api.review import Review
    from pipeline.bundles.detector import Detector
    from pipeline.scoring.requests import ScoreJob
    from store.db.reader import Store


@plain_arguments
class Run:
    """A named ensemble in a project. Every method sees the store as it is at that moment.

    Get one from `Project.register`, `Project.train` or `project[name]`.
    """

    def __init__(self, files: Files, progress: Progress, name: str) -> None:
        self._files, self._progress = files, progress
        self.name = name
        """The run's name."""

    # Scoring

    @takes(ScoreRequest, suggest_keywords=True)
    def score(self, request: ScoreRequest) -> "Run":
        """Score images with every member. Repeat it to add datasets, or to resume.

        Images are a SOURCE, a path, an array, or a torch `Dataset` or `DataLoader`. Float tensors
        from those two go to the network unchanged; everything else gets the run's preprocessing.
        Without any images, the run's own datasets are brought up to date, and missing or damaged
        files are rebuilt. The run keeps opt-in scores and the scores' settings, such as
        `temperature`, and applies them to all of its datasets.

        Returns:
            This run.

        Example:
            ```python
            run.score(id=test_loader, ood={"svhn": dataset}, fit=train_loader)
            run.score(ood=["gaussian", "digits=mnist::split=test"])
            run.score(outliers="confirmed")  # adds few_shot
            ```
        """
        from pipeline.device import own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.scoring.job import score_run
        from pipeline.scoring.publish import note_changes

        if request.no_fit and request.fit is not None:
            both = f"{option('fit')} and {option('no_fit', True)}"
            raise UserError(f"{both} contradict each other. Give one.")
        with self._open() as store:
            precision = request.precision or store.run(self.name).scoring.precision
        with own_torch_settings(), join_process_group() as ranks:
            job = _score_job(self.name, request, precision, self._progress)
            changed = score_run(job, self._files, ranks, self._progress)
        note_changes(self.name, changed, self._progress)
        return self._named(self.name)

    @takes(RescoreRequest, suggest_keywords=True)
    def rescore(self, request: RescoreRequest) -> "Run":
        """Score again from stored logits and features, without images or a forward pass.

        The run moves to the newest version of each score, and gains any new scores. `odin` and
        `adascale` need images, so only `score` can add them.

        Returns:
            The run that was changed: this one, or the new one named by `as_`.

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

        settings, dropped = score_settings(request), names(request.drop_score)
        with self._open() as store:
            check_outputs(record := store.run(self.name), store.datasets(self.name))
        added = from_stored_outputs(record, names(request.with_), settings, self._progress)
        changes = Changes(
            settings, request.custom_score, dropped, True, added, request.custom_setting
        )
        with own_torch_settings(), join_process_group() as ranks:
            device = choose_device(request.device, self._progress)
            job = RescoreJob(self.name, changes, request.as_, request.overwrite, device)
            changed = rescore_run(job, self._files, ranks, self._progress)
        note_changes(job.target, changed, self._progress)
        return self._named(job.target)

    @takes(TuneRequest)
    def tune(self, request: TuneRequest) -> TuningResult:
        """Search each score's settings on validation data, and score again with the best.

        The search maximises AUROC, and uses no test or calibration image. A threshold whose scores
        change is deleted, with a warning. `batch_size` and `device` matter only for `odin`.

        Returns:
            Each setting before and after. `to_frame()` lists them, and `trials` every candidate.

        Example:
            ```python
            run.score(ood={"tiny": "tiny-imagenet"}, with_="all")
            run.tune(ood="tiny")
            ```
        """
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.tuning.job import TuneJob, tune_run

        with own_torch_settings():
            compute = Compute(choose_device(request.device, self._progress), request.batch_size)
            job = TuneJob(self.name, compute, names(request.ood), request.id, names(request.score))
            return TuningResult(self.name, tune_run(job, self._files, self._progress))

    @takes(ExpandRequest)
    def expand(self, request: ExpandRequest) -> "Run":
        """Make an ensemble from a run of one network, without training.

        Repeat it with more `members` to add some. This run stays as it is.

        Returns:
            The new run, which has not been scored yet.

        Example:
            ```python
            drawn = run.expand("drawn", by="laplace", fit=train_loader)
            drawn.score(id=test_loader, ood={"svhn": dataset})
            ```
        """
        from pipeline.data.references import data_ref
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.expansion.job import ExpandJob, expand_run
        from pipeline.expansion.settings import ExpandSettings

        given = ("by", "members", "seed", "dropout", "mirror")
        settings = ExpandSettings.parse({name: getattr(request, name) for name in given})
        with own_torch_settings():
            job = ExpandJob(
                self.name,
                request.new,
                settings,
                Compute(choose_device(request.device, self._progress)),
                None if request.fit is None else data_ref(request.fit),
                request.skip_unreadable,
                request.ignore_labels,
                request.overwrite,
            )
            expand_run(job, self._files, self._progress)
        return self._named(request.new)

    # Evaluating

    @takes(ReportRequest)
    def report(self, request: ReportRequest) -> Report | SliceReport:
        """Report each score's metrics, which score is best, and whether its lead is significant.

        Returns:
            Tables that convert to a DataFrame, and to CSV, JSON, Markdown, LaTeX or HTML.

        Example:
            ```python
            run.report().save("report.html")
            ```
        """
        return make_report(self._files.database, self._progress, request, [self.name])

    @takes(CompareRequest)
    def compare(self, request: CompareRequest) -> ComparisonReport:
        """Rank the run's scores by AUROC, and show which are statistically tied with the best.

        Returns:
            The ranking as tables, which convert to a DataFrame, a figure or text.

        Example:
            ```python
            tied = run.compare().to_frame().query("tied")
            ```
        """
        return compare_runs(self._files.database, self._progress, request, [self.name])

    @property
    def plot(self) -> RunPlots:
        """The dashboard's charts as Plotly figures: `run.plot.roc()`."""
        return RunPlots(self._files.database, self._progress, self.name)

    @takes(AuditRequest)
    def audit(self, request: AuditRequest) -> "pd.DataFrame":
        """Check a run for data leaks, duplicates, bad files, identical members and size bias.

        It changes nothing and runs no network.

        Returns:
            A row for each check and subject, findings first, with the columns `check`, `status`,
            `subject`, `detail`, `count`, `auroc` and `examples`.

        Example:
            ```python
            run.audit().query("status == 'finding'")
            ```
        """
        import pandas as pd

        from pipeline.audit.checks import audit_run
        from pipeline.audit.results import Status

        with self._open() as store:
            results = audit_run(store, self.name, not request.stored_only, self._progress)
        rows = [
            asdict(each) | {"status": each.status.value, "examples": list(each.examples)}
            for each in results
        ]
        table = pd.DataFrame(rows).astype({"count": "Int64", "auroc": "float64"})
        findings = [each for each in results if each.status is Status.FINDING]
        if request.strict and findings:
            named = comma_list(f"{each.check} ({each.subject})" for each in findings)
            count = plural(len(findings), "finding")
            raise FindingsError(f"The audit of {self.name!r} has {count}: {named}.", table)
        return table

    @takes(DriftRequest)
    def drift(self, request: DriftRequest) -> DriftResult:
        """Test each unlabelled dataset for drift from the calibration set.

        It compares the scores, the predicted classes and the features.

        Returns:
            For each dataset, whether it has drifted at the 1% level, and what changed.

        Example:
            ```python
            run.score(unlabelled={"monday": "inbox/monday"})
            run.drift().to_frame()
            ```
        """
        from pipeline.monitoring.drift import find_drift
        from store.analysis.run_results import RunResults

        with self._open() as store:
            run, datasets = RunResults(store, self.name), names(request.dataset)
            found = find_drift(run, datasets, request.score, request.member, self._progress)
        result = DriftResult(found)
        if request.fail_on_drift and result.drifted:
            raise UserError(" ".join(result.verdict))
        return result

    def review(self, dataset: str | None = None, *, near: int = 20) -> "Review":
        """List what the saved detector flags in an unlabelled set, to mark it and learn from it.

        Args:
            dataset: The unlabelled set. Default: the newest.
            near: How many images just under the threshold to list as well.

        Returns:
            The images, with methods that mark them. Its `outliers` and `inliers` are SOURCEs.

        Example:
            ```python
            review = run.review("monday")
            review.mark_ood(["0412.jpg", "0977.jpg"])
            run.score(outliers=review.outliers)
            ```
        """
        from pipeline.api.review import Review

        return Review(self._files.database, self._progress, self.name, dataset, near)

    @takes(MapRequest)
    def map(self, request: MapRequest) -> "Run":
        """Embed the features in two dimensions with t-SNE, for the dashboard's Samples page.

        Returns:
            This run.

        Example:
            ```python
            run.map().plot.map(by="class")
            ```
        """
        from pipeline.monitoring.feature_map import MapJob, map_run

        job = MapJob(self.name, request.member, request.samples, request.seed)
        map_run(job, self._files, self._progress)
        return self._named(self.name)

    # Shipping a detector

    @takes(CalibrateRequest)
    def calibrate(self, request: CalibrateRequest) -> CalibrationResult:
        """Save a threshold with a guaranteed bound on false alarms, and measure what it flags.

        Returns:
            The `threshold`, its `guarantee`, and the DataFrames `rates` and `by_class`.

        Example:
            ```python
            run.calibrate("avg_knn", false_alarm=0.05).rates
            ```
        """
        from pipeline.calibration import CalibrationJob, calibrate_run, split_size
        from store.stats.guarantee import FalseAlarmBound

        if request.seed and (request.split is None or not 0 <= request.seed < 1 << 63):
            raise UserError(
                f"{option('seed')} is a whole number from 0, and goes with {option('split')}."
            )
        job = CalibrationJob(
            self.name,
            request.score,
            FalseAlarmBound(request.false_alarm, request.confidence),
            request.member,
            member_subset(request.members),
            None if request.split is None else split_size(request.split),
            request.seed or 0,
            request.per_class,
        )
        return CalibrationResult(self.name, calibrate_run(job, self._files, self._progress))

    @takes(ExportRequest)
    def export(self, request: ExportRequest) -> "Detector":
        """Write a calibrated score and its networks as a bundle that runs without the store.

        Returns:
            The bundle, loaded on the CPU.

        Example:
            ```python
            run.export("detector", "avg_knn").detect("new-photos")
            ```
        """
        from pipeline.bundles.detector import Detector
        from pipeline.bundles.export import ExportJob, export_run
        from pipeline.device import own_torch_settings

        job = ExportJob(
            self.name,
            Path(request.folder).expanduser(),
            request.score,
            request.member,
            member_subset(request.members),
            request.onnx,
            request.overwrite,
        )
        with own_torch_settings():
            return Detector._of(export_run(job, self._files, self._progress))

    @takes(GateRequest)
    def gate(self, request: GateRequest) -> GateResult:
        """Check a score's metrics against bounds. A check that cannot be made is an error.

        Returns:
            The checks, which are falsy if any failed. `to_frame()` lists them.

        Example:
            ```python
            assert run.gate("avg_energy", min={"auroc": 0.9})
            ```
        """
        from store.analysis.gate import Bound, check_bounds
        from store.analysis.run_results import RunResults
        from store.analysis.thresholds import resolve_score

        bounds = [Bound(*each, is_minimum=True) for each in _parse_bounds(request.min)]
        bounds += [Bound(*each, is_minimum=False) for each in _parse_bounds(request.max)]
        with self._open() as store:
            run = RunResults(store, self.name)
            detection = resolve_score(run, request.score, request.member)
            checks = check_bounds(run, detection, bounds, names(request.dataset), request.mean)
            return GateResult(tuple(checks))

    # Reading stored results. Each DataFrame has the columns of the SQL view of the same name.

    @property
    def classes(self) -> list[str]:
        """The class names, in the order that labels and predictions index them."""
        with self._open() as store:
            return list(store.run(self.name).class_names)

    def metrics(self, **filters: Any) -> "pd.DataFrame":
        """AUROC, FPR and AUPR of each score on each OOD dataset. Rates are fractions.

        Args:
            **filters: A value for any column, or a list of values. `member=None` keeps the
                ensemble's rows. All the methods that return a view take these.

        Returns:
            One row for each dataset, score and member.

        Example:
            ```python
            run.metrics(member=None).pivot(index="score", columns="dataset", values="auroc")
            ```
        """
        return self._view("metrics", filters)

    def scores(self, **filters: Any) -> "pd.DataFrame":
        """Every score of every sample. Higher means more OOD.

        Example:
            ```python
            run.scores(dataset="id", score="avg_energy").nlargest(10, "value")
            ```
        """
        return self._view("scores", filters)

    def samples(self, **filters: Any) -> "pd.DataFrame":
        """Each image's origin, label, size and hash."""
        return self._view("samples", filters)

    def metadata(self, **filters: Any) -> "pd.DataFrame":
        """Each image's metadata, from a manifest's extra columns or from subfolders."""
        return self._view("metadata", filters)

    def feature_map(self, **filters: Any) -> "pd.DataFrame":
        """The t-SNE coordinates that `map` stored."""
        return self._view("feature_map", filters)

    def predictions(self, **filters: Any) -> "pd.DataFrame":
        """Each sample's predicted class and confidence, by each member and by the ensemble."""
        return self._view("predictions", filters)

    def classification(self, **filters: Any) -> "pd.DataFrame":
        """Error and calibration on each labelled dataset."""
        return self._view("classification", filters)

    def selective(self, **filters: Any) -> "pd.DataFrame":
        """How well each score detects misclassifications, on each labelled dataset.

        Example:
            ```python
            run.selective(dataset="id", member=None).sort_values("aurc")
            ```
        """
        return self._view("selective", filters)

    def corruptions(self, **filters: Any) -> "pd.DataFrame":
        """The corruption and the severity of each dataset that `score(corrupt=...)` made."""
        return self._view("corruptions", filters)

    def ablation(self, **filters: Any) -> "pd.DataFrame":
        """The metrics of each ensemble score over subsets of the members."""
        return self._view("ablation", filters)

    def datasets(self, **filters: Any) -> "pd.DataFrame":
        """The scored datasets, with their roles and sizes."""
        return self._view("datasets", filters)

    def members(self, **filters: Any) -> "pd.DataFrame":
        """The networks of the ensemble."""
        return self._view("members", filters)

    def training(self, **filters: Any) -> "pd.DataFrame":
        """Loss, accuracy and learning rate of each training epoch."""
        return self._view("training", filters)

    def thresholds(self, **filters: Any) -> "pd.DataFrame":
        """The thresholds that `calibrate` saved."""
        return self._view("thresholds", filters)

    def class_thresholds(self, **filters: Any) -> "pd.DataFrame":
        """Each predicted class's threshold, where `calibrate` saved them per class."""
        return self._view("class_thresholds", filters)

    def skipped(self, **filters: Any) -> "pd.DataFrame":
        """The unreadable files that were left out, with the reasons."""
        return self._view("skipped", filters)

    def score_info(self, **filters: Any) -> "pd.DataFrame":
        """Each score's level and version, or the reason why it is left out."""
        return self._view("score_info", filters)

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

    def remove(self, *, dataset: str | Sequence[str] | None = None) -> None:
        """Delete this run with its weights and results, or only the datasets in `dataset`."""
        from pipeline.runs import remove_datasets, remove_run

        if dataset is None:
            remove_run(self._files, self.name, self._progress)
            self._progress.note(f"Removed the run {self.name!r}.")
        elif datasets := names(dataset):
            remove_datasets(self._files, self.name, datasets, self._progress)
            self._progress.note(f"Removed {comma_list(datasets)} from the run {self.name!r}.")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Run)
            and self.name == other.name
            and self._files.database == other._files.database
        )

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        title, datasets = self._summary()
        scored = (
            f"; scored on {comma_list((name for name, *_ in datasets), 12)}" if datasets else ""
        )
        return f"<{title}{scored}>"

    def _repr_html_(self) -> str:
        title, datasets = self._summary()
        return html_summary(title, ("dataset", "role", "samples"), datasets)

    def _summary(self) -> tuple[str, list[tuple[str, str, int]]]:
        try:
            with self._open() as store:
                run, datasets = store.run(self.name), collapse_corrupted(store.datasets(self.name))
        except UserError:
            return f"Run {self.name!r}, which is not in the store", []
        members, classes = plural(len(run.members), "member"), len(run.class_names) or "no"
        title = f"Run {self.name!r}: {run.method}, {members}, {classes} classes"
        return title, [(each.dataset, each.role, each.samples) for each in datasets]

    def _open(self) -> "Store":
        return open_store(self._files.database)

    def _named(self, name: str) -> "Run":
        return Run(self._files, self._progress, name)

    def _view(self, view: str, filters: dict[str, Any]) -> "pd.DataFrame":
        from store.sql.query import view_frame

        with self._open() as store:
            return view_frame(store, view, self.name, filters)


Runs = str | Run | Iterable[str | Run]


def run_name(database: Path, given: object) -> str:
    """Return the name of a run given as a name or a `Run`. Refuse a run of another store."""
    if isinstance(given, str):
        return given
    if not isinstance(given, Run):
        raise UserError(f"Give a run or its name, not {given!r}.")
    if given._files.database != database:
        raise UserError(
            f"The run {given.name!r} is of another project, {given._files.database}. Give a run "
            f"of this project, {database}."
        )
    return given.name


def run_names(database: Path, given: object) -> list[str]:
    """Return the distinct names of a run, or of nested sequences of runs."""
    # A Project iterates over its runs' names, but those may mean other runs in this store.
    if isinstance(given, str) or hasattr(given, "_files") or not isinstance(given, Iterable):
        return [run_name(database, given)]
    return list(dict.fromkeys(name for each in given for name in run_names(database, each)))


def _score_job(run: str, request: ScoreRequest, precision: str, progress: Progress) -> "ScoreJob":
    from pipeline.data.references import data_ref
    from pipeline.device import Compute, choose_device
    from pipeline.models.engines.int8 import device_for
    from pipeline.scoring.requests import (
        Changes,
        ScoreJob,
        benchmark_requests,
        dataset_requests,
        optional_names,
        reviewed_refs,
    )

    datasets = dataset_requests(
        {
            "id": request.id,
            "calibration": request.calibration,
            "ood": request.ood,
            "shift": request.shift,
            "unlabelled": request.unlabelled,
        }
    )
    fit = None if request.fit is None else data_ref(request.fit)
    if request.benchmark:
        benchmark_datasets, benchmark_fit = benchmark_requests(
            os.fspath(request.benchmark), Path(request.data_root), progress
        )
        taken = {each.name for each in datasets}
        datasets += [each for each in benchmark_datasets if each.name not in taken]
        if fit is None and not request.no_fit:
            fit = benchmark_fit
    settings = score_settings(request)
    if request.precision is not None:
        settings["precision"] = request.precision
    if request.no_fit or fit is not None:
        settings["use_fit"] = not request.no_fit
    added = optional_names(names(request.with_))
    changes = Changes(
        settings, request.custom_score, added=added, custom_settings=request.custom_setting
    )
    device = choose_device(device_for(precision, request.device, request.compile), progress)
    return ScoreJob(
        run,
        datasets,
        Compute(device, request.batch_size, request.compile, request.engine),
        fit,
        changes,
        request.overwrite,
        request.skip_unreadable,
        request.ignore_labels,
        corrupt=corruptions_named(names(request.corrupt)),
        outliers=reviewed_refs(request.outliers),
    )


def _parse_bounds(given: Bounds) -> list[tuple[str, float]]:
    if isinstance(given, Mapping):
        given = [f"{metric}={value}" for metric, value in given.items()]
    bounds = []
    for text in names(given):
        metric, _, value = text.partition("=")
        try:
            bounds.append((metric.strip(), float(value)))
        except ValueError as error:
            raise UserError(f"A bound is METRIC=VALUE, such as auroc=0.9; not {text!r}.") from error
    return bounds
