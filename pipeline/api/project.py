"""`Project`: a store of runs, with a method for each command that isn't about one existing run."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.arguments import PathLike, plain_arguments, takes
from pipeline.api.database import default_database, open_store
from pipeline.api.progress import python_progress
from pipeline.api.project_plots import ProjectPlots
from pipeline.api.project_requests import (
    AppRequest,
    AutoRequest,
    DemoRequest,
    DetectRequest,
    ExperimentRequest,
    ImportLogitsRequest,
    ImportScoresRequest,
    ProjectCompareRequest,
    ProjectReportRequest,
    RegisterRequest,
    RemoveRequest,
    ServeRequest,
    SqlRequest,
    TrainRequest,
)
from pipeline.api.reports import (
    ComparisonReport,
    Report,
    SliceReport,
    compare_runs,
    make_report,
    metrics_report,
)
from pipeline.api.results import html_summary
from pipeline.api.run import Run, run_name, run_names
from pipeline.api.run_requests import ReportRequest
from pipeline.progress import Outline
from pipeline.reports.output_files import write_text
from store.db.files import Files
from store.display import collapse_corrupted
from store.errors import DetectorWarning, UserError, comma_list, plural
from store.wording import NAME, SOURCE, command, option

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.api.auto_result import AutoResult
    from pipeline.api.dashboard import Dashboard
    from pipeline.bundles.detector import Detections
    from pipeline.runtime.drift_check import DriftCheck
    from pipeline.runtime.server import Server
    from pipeline.runtime.verdicts import Verdicts
    from pipeline.training.plan import TrainOptions
    from store.db.reader import Store

RUN_COLUMNS = ("run", "method", "members", "classes", "datasets", "created_at")


@plain_arguments
class Project:
    """A store of runs. The first run creates its file, which the command line can use as well.

    Args:
        db: The store's DuckDB file. Default: `$OOD_DB`, else `ood.duckdb`.
        quiet: Show no progress and no notes. Warnings are still raised.

    Example:
        ```python
        project = Project("ood.duckdb")
        run = project.train("pets", data="photos", members=5)
        run = project["pets"]
        ```
    """

    def __init__(self, db: PathLike | None = None, *, quiet: bool = False) -> None:
        database = Path(db or default_database())
        if str(database).startswith(":memory:"):
            raise UserError(
                f"A store cannot be kept in memory, since it has a folder of files. Give "
                f"{option('db')} a path; for a throwaway store, one in a temporary folder."
            )
        self._files, self._progress = Files(database), python_progress(quiet)

    @property
    def db(self) -> Path:
        """The store's file, as an absolute path."""
        return self._files.database

    # Making runs

    @takes(AutoRequest)
    def auto(self, request: AutoRequest) -> "AutoResult":
        """Make a calibrated detector from labelled or normal images. Repeat it to resume.

        It splits the images, keeping related ones together, trains heads on a frozen backbone,
        learns from any confirmed outliers, calibrates, audits the run and exports it. Images with
        no labels, or of one class, give a one-class detector, which has no heads. To update a
        detector, repeat it under a new name with more images: the backbone sees only the new
        ones, test images stay test images, and the two detectors are compared.

        Returns:
            The `run`, `score`, `threshold`, `warnings` and `detector`. It displays as a summary.

        Example:
            ```python
            result = project.auto("pets", data="photos", export="detector")
            result.detector.detect("new-photos").to_frame()
            project.auto("pets-v2", data="photos", outliers="foxes").comparison
            ```
        """
        from pipeline.api.auto_result import AutoResult
        from pipeline.auto.job import AutoJob, auto_precision, run_auto
        from pipeline.auto.summary import summarise
        from pipeline.data.references import data_ref
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.models.engines.int8 import device_for
        from pipeline.scoring.requests import reviewed_refs
        from store.stats.guarantee import FalseAlarmBound

        folder = None if request.export is None else Path(request.export).expanduser()
        with own_torch_settings(), join_process_group() as ranks:
            options = _auto_options(request)
            precision = auto_precision(
                self._files, request.run, request.precision, request.overwrite
            )
            job = AutoJob(
                request.run,
                data_ref(request.data),
                options,
                FalseAlarmBound(request.false_alarm, request.confidence),
                Compute(choose_device(device_for(precision, request.device), self._progress)),
                folder,
                request.overwrite,
                reviewed_refs(request.outliers),
                reviewed_refs(request.inliers),
                precision,
            )
            outcome = run_auto(job, self._files, ranks, self._progress)
        bundle = folder.absolute() if folder else None
        return AutoResult(
            self[request.run], outcome.warnings, outcome, summarise(job, outcome), bundle
        )

    @takes(DemoRequest)
    def demo(self, request: DemoRequest) -> Report:
        """Train and score a small example on scikit-learn's digits, with no download.

        Returns:
            The ensemble's best scores, and the four methods side by side.

        Example:
            ```python
            project.demo()
            project["demo/ensemble/0"].plot.roc()
            ```
        """
        from pipeline.experiments.definition import SHIPPED

        # Each run takes seconds, so its epochs and notes would only bury the result.
        brief = copy(self)
        brief._progress = Outline(self._progress)
        methods = brief.experiment(
            SHIPPED / "demo.toml", device=request.device, overwrite=request.overwrite
        )
        scores = metrics_report(self.db, self._progress, ReportRequest(), ["demo/ensemble/0"])
        if request.open:
            self._progress.note(f"Explore it in the dashboard: {self.app().url}")
        return scores + methods

    @takes(TrainRequest)
    def train(self, request: TrainRequest) -> Run:
        """Train an ensemble, or sample a Bayesian network. Repeat it to resume, or to add members.

        A setting that is left out takes the stored run's value, or else the method's default.

        Returns:
            The trained run.

        Example:
            ```python
            run = project.train("pets", data="photos", members=5)
            project.train("few", data="photos", arch="hf:facebook/dinov2-small", frozen=True)
            tuned = project.train("tuned", data="photos", method="oe", outliers="others", init=run)
            ```
        """
        from pipeline.device import choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.training.job import TrainJob, train_run
        from pipeline.training.loop import TrainCompute

        run = request.run
        with own_torch_settings(), join_process_group() as ranks:
            options = _train_options(request, self.db)
            device = choose_device(request.device, self._progress)
            compute = TrainCompute(device, request.compile, request.cache_decoded)
            job = TrainJob(run, options, compute, request.overwrite)
            trained = train_run(job, self._files, ranks, self._progress)
        step = command("score", run, id=SOURCE, ood=SOURCE)
        self._progress.note(
            f"The run {run!r} has {plural(len(trained.members), 'member')}. Next: {step}"
        )
        in_memory = "data" in options.images and options.images["data"].in_memory
        if in_memory and not trained.fitting.fit:
            self._progress.note(
                f"For the feature scores, give the training data again there, as {option('fit')}."
            )
        return self[run]

    @takes(RegisterRequest)
    def register(self, request: RegisterRequest) -> Run:
        """Make a run from your own networks or checkpoints, or from pretrained networks.

        The store gets a copy of each network, and your modules stay as they are. Repeating the
        call changes nothing, and appending models adds members. From `size` to `weights`, an
        argument is one value for all members, or a list with one for each.

        Images need the `size`, `mean` and `std` that the network was trained with, unless its
        library states them. Float tensors need none.

        Returns:
            The run.

        Example:
            ```python
            run = project.register(
                "pets", [net1, net2], classes=["cat", "dog"], size=32, mean=0.5, std=0.25
            )
            ```
        """
        from pipeline.api.register_arguments import parse_models
        from pipeline.data.classes import class_names_of
        from pipeline.data.normalisation import PLACEHOLDERS, unknown_settings
        from pipeline.device import own_torch_settings
        from pipeline.models.members import member_spec
        from pipeline.models.registration import RegisterJob, register_run, state_preprocessing

        run = request.run
        models, preprocessing = parse_models(request)
        classes = None if request.classes is None else class_names_of(request.classes)
        with own_torch_settings():
            if models:
                job = RegisterJob(run, models, classes, request.overwrite)
                made = register_run(job, self._files, self._progress)
            else:
                made = state_preprocessing(run, preprocessing, self._files, self._progress)
        fit = None if made.has_classifier else SOURCE
        step = command("score", run, fit=fit, id=SOURCE, ood=SOURCE)
        if unknown := unknown_settings([member_spec(each).preprocess for each in made.members]):
            step = command("register", run, **{name: PLACEHOLDERS[name] for name in unknown})
        if member_spec(made.members[0]).varies:
            step = command("expand", run, NAME, by="dropout")
        self._progress.note(
            f"The run {run!r} has {plural(len(made.members), 'member')} and "
            f"{len(made.class_names) or 'no'} classes. Next: {step}"
        )
        return self[run]

    @takes(ExperimentRequest)
    def experiment(self, request: ExperimentRequest) -> Report:
        """Train and score methods × seeds × datasets, and compare them. Repeat it to resume.

        Returns:
            Each method's mean ± standard error over the seeds. The runs are named `NAME/ARM/SEED`.

        Example:
            ```python
            project.experiment("mine.toml", seed=[0, 1]).to_frame()
            ```
        """
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.experiments.definition import find_definition, read_definition
        from pipeline.experiments.job import ExperimentJob, run_experiment

        seed = request.seed
        seeds = None if seed is None else list(seed) if isinstance(seed, Iterable) else [seed]
        root = None if request.data_root is None else Path(request.data_root).expanduser()
        definition = read_definition(find_definition(os.fspath(request.file)), root, seeds)
        with own_torch_settings(), join_process_group() as ranks:
            device = choose_device(request.device, self._progress)
            compute = Compute(device, compiled=request.compile)
            job = ExperimentJob(definition, compute, request.overwrite, request.skip_unreadable)
            run_experiment(job, self._files, ranks, self._progress)
        return metrics_report(self.db, self._progress, ReportRequest(), [], definition.name)

    @takes(ImportLogitsRequest)
    def import_logits(self, request: ImportLogitsRequest) -> Run:
        """Score logits and features that were computed elsewhere. A later call adds to the run.

        A dataset is an array, a tensor or an `.npy` file shaped (members, samples, classes) or
        (samples, classes); a list with an array for each member; or a dict or an `.npz` file
        with `logits`, and optionally `labels`, `classes` and `features`. Any one dict or file can
        also hold the last linear layer's `weight` and `bias`, for scores such as ViM and ReAct.

        Returns:
            The run.

        Example:
            ```python
            run = project.import_logits(
                "mine", id={"logits": logits, "labels": labels}, ood={"svhn": svhn_logits}
            )
            ```
        """
        from pipeline.api.import_arguments import class_names, fit_input, logit_inputs, roles_of
        from pipeline.device import own_torch_settings
        from pipeline.imports.logits import LogitImport, import_logits

        job = LogitImport(
            request.run,
            list(logit_inputs(roles_of(request))),
            fit_input(request.fit),
            class_names(request.classes),
            request.probabilities,
            request.overwrite,
        )
        with own_torch_settings():
            return self._imported(request.run, import_logits(job, self._files, self._progress))

    @takes(ImportScoresRequest)
    def import_scores(self, request: ImportScoresRequest) -> Run:
        """Evaluate scores that were computed elsewhere. A later call adds to the run.

        Data is a DataFrame, a dict of columns, an array or tensor with one score for each sample,
        a CSV, TSV, Parquet or `.npy` file, or OpenOOD's `.npz` file.

        Returns:
            The run.

        Example:
            ```python
            run = project.import_scores("mine", frame, id="cifar10", higher="ood")
            run = project.import_scores("msp", id=test, ood={"svhn": far}, higher="id")
            ```
        """
        from pipeline.api.import_arguments import score_import
        from pipeline.imports.scores import import_scores

        changed = import_scores(score_import(request), self._files, self._progress)
        return self._imported(request.run, changed)

    # Reading results

    @takes(ProjectReportRequest)
    def report(self, request: ProjectReportRequest) -> Report | SliceReport:
        """Report each score's metrics, which score is best, and whether its lead is significant.

        Returns:
            Tables that convert to a DataFrame, and to CSV, JSON, Markdown, LaTeX or HTML.

        Example:
            ```python
            project.report("pets", metric="auroc").save("table.tex")
            project.report(experiment="demo").to_frame()
            ```
        """
        runs = run_names(self.db, request.runs)
        return make_report(self.db, self._progress, request, runs, request.experiment)

    @takes(ProjectCompareRequest)
    def compare(self, request: ProjectCompareRequest) -> ComparisonReport:
        """Rank scores by AUROC, and show which are statistically tied with the best.

        Returns:
            The ranking as tables, which convert to a DataFrame, a figure or text.

        Example:
            ```python
            project.compare("resnets", "tuned", score=["avg_energy", "avg_knn"])
            ```
        """
        return compare_runs(self.db, self._progress, request, run_names(self.db, request.runs))

    @property
    def plot(self) -> ProjectPlots:
        """Plotly figures of several runs or of an experiment: `project.plot.methods("demo")`."""
        return ProjectPlots(self.db, self._progress)

    @takes(AppRequest)
    def app(self, request: AppRequest) -> "Dashboard":
        """Start the dashboard in the background. It updates as results arrive.

        Returns:
            The running server, with its `url` and a method `stop`.
        """
        from pipeline.api.dashboard import start_dashboard

        return start_dashboard(
            self.db, self._progress, request.port, request.host, request.no_browser
        )

    @takes(SqlRequest)
    def sql(self, request: SqlRequest) -> "pd.DataFrame":
        """Query the store's views, read-only.

        Example:
            ```python
            project.sql("SELECT score, avg(auroc) FROM metrics GROUP BY score ORDER BY 2 DESC")
            ```
        """
        from store.sql.query import query_frame

        with self._open_for(request.query) as store:
            return query_frame(store, request.query)

    # Running an exported detector

    @takes(DetectRequest)
    def detect(self, request: DetectRequest) -> "Detections":
        """Classify new images with a bundle, and flag those that are out of distribution.

        It needs no store. For several batches, load the bundle once with `Detector`.

        Returns:
            Each image's predicted class, score and verdict.

        Example:
            ```python
            project.detect("detector", "new-photos").to_frame()
            ```
        """
        from pipeline.bundles.detector import Detections

        with self._verdicts(request) as (verdicts, drift):
            found = Detections._of(verdicts, drift, bool(request.heatmaps))
        if (request.fail_on_excess and found.excess) or (request.fail_on_drift and drift.drifted):
            raise UserError(found._summary())
        return found

    @takes(ServeRequest)
    def serve(self, request: ServeRequest) -> "Server":
        """Serve a bundle over HTTP, with a drift test and Prometheus metrics.

        Returns:
            The server, which runs in the background, with its `url` and a method `stop`.

        Example:
            ```python
            with project.serve("detector", port=0) as server:
                requests.post(f"{server.url}/detect", data=Path("a.jpg").read_bytes()).json()
            ```
        """
        from pipeline.bundles.loading import job_device, open_bundle
        from pipeline.runtime.limits import ServerLimits
        from pipeline.runtime.server import Server

        folder, limits = Path(request.folder).expanduser(), ServerLimits.of(request)
        with job_device(folder, request.device, self._progress) as device:
            bundle = open_bundle(folder, device, self._progress, request.trust_code)
        return Server(
            bundle,
            request.host,
            request.port,
            request.state,
            limits,
            lambda text: self._progress.warn(text, DetectorWarning),
        )

    # Managing runs

    def runs(self) -> "pd.DataFrame":
        """List the store's runs, oldest first."""
        import pandas as pd

        return pd.DataFrame(self._run_rows() if self.db.exists() else [], columns=RUN_COLUMNS)

    @takes(RemoveRequest)
    def remove(self, request: RemoveRequest) -> None:
        """Delete a run with its weights and results, or some of its datasets."""
        run = Run(self._files, self._progress, run_name(self.db, request.run))
        run.remove(dataset=request.dataset)

    def __getitem__(self, run: str | Run) -> Run:
        """Return the run of that name."""
        name = run_name(self.db, run)
        with open_store(self.db) as store:
            store.run_id(name)
        return Run(self._files, self._progress, name)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the runs' names, oldest first."""
        if not self.db.exists():
            return iter(())
        with open_store(self.db) as store:
            return iter(store.run_names())

    def __len__(self) -> int:
        """Return the number of runs."""
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        """True even without runs, so that `project or Project()` never switches stores."""
        return True

    def __contains__(self, run: object) -> bool:
        """Whether the store has this run, or one of this name."""
        if isinstance(run, Run):
            return run._files.database == self.db and run.name in self
        return any(name == run for name in self)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"Project({os.fspath(self.db)!r})"

    def _repr_html_(self) -> str:
        rows = self._run_rows() if self.db.exists() else []
        return html_summary(f"{self.db}: {plural(len(rows), 'run')}", RUN_COLUMNS, rows)

    def _imported(self, run: str, changed: list[str]) -> Run:
        steps = f"`{command('report', run)}`, or `{command('app')}`"
        stored = f"Stored {comma_list(changed, 12)} in {run!r}. Next: {steps}"
        self._progress.note(stored if changed else f"The run {run!r} is up to date.")
        return self[run]

    # The command line uses the next three as well, to stream rows without pandas.

    def _run_rows(self) -> list[tuple[Any, ...]]:
        with open_store(self.db) as store:
            return [
                (
                    run.run,
                    run.method,
                    len(run.members),
                    len(run.class_names),
                    ", ".join(e.dataset for e in collapse_corrupted(store.datasets(run.run))),
                    run.created_at,
                )
                for run in store.runs()
            ]

    @contextmanager
    def _open_for(self, query: str) -> Iterator["Store"]:
        """Open the store, with a note if the query names a user's table that hides a view."""
        from store.sql.query import open_for_query

        with open_for_query(self.db, query) as store:
            for view in store.displaced_views:
                if re.search(rf"(?<![\w.]){view}\b", query, re.IGNORECASE):
                    self._progress.note(f"{view} is your own table. The built-in is _store.{view}.")
            yield store

    @contextmanager
    def _verdicts(self, request: DetectRequest) -> Iterator[tuple["Verdicts", "DriftCheck"]]:
        """Open the bundle, and provide the results of `detect` one image at a time."""
        from pipeline.bundles.detector import open_inputs
        from pipeline.bundles.loading import job_device, open_bundle
        from pipeline.runtime.drift_check import DriftCheck
        from pipeline.runtime.heatmap_results import HeatmapFiles
        from pipeline.runtime.verdicts import Verdicts

        batch_size, html, progress = request.batch_size, request.html, self._progress
        if batch_size is not None and batch_size < 1:
            raise UserError(f"{option('batch_size')} is at least 1; not {batch_size}.")
        if html is not None and Path(html).suffix.lower() not in (".html", ".htm"):
            raise UserError(f"{option('html')} names the page to write, so it must end in .html.")
        folder, skip = Path(request.folder).expanduser(), request.skip_unreadable
        with job_device(folder, request.device, progress) as device:
            bundle = open_bundle(folder, device, progress, request.trust_code)
            inputs = open_inputs(request.sources, bundle.manifest, progress, skip_unreadable=skip)
            verdicts = Verdicts(bundle, inputs, batch_size)
            if html is not None:
                from pipeline.bundles.gallery import Gallery

                gallery = Gallery(verdicts)
            maps = None
            if isinstance(request.heatmaps, str | os.PathLike):
                maps = HeatmapFiles(verdicts, request.heatmaps)
            yield verdicts, DriftCheck(bundle, request.state, request.fail_on_drift)
            if maps:
                progress.note(str(maps))
            if html is not None:
                progress.note(f"Wrote {write_text(html, gallery.page())}.")


def _train_options(request: TrainRequest, database: Path) -> "TrainOptions":
    """Merge the keywords over the config file, and set Python objects apart from plain values."""
    from pipeline.data.references import data_ref
    from pipeline.models.architectures import architecture_of
    from pipeline.settings import with_underscores
    from pipeline.training.plan import TrainOptions
    from pipeline.training.settings import IMAGE_SETTINGS, TrainSettings, read_config

    config = request.config or {}
    settings = (
        with_underscores(config) if isinstance(config, Mapping) else read_config(Path(config))
    )
    for name in (*TrainSettings.model_fields, "preset"):
        if (value := getattr(request, name)) is not None:
            settings[name] = value
    images, architecture = {}, None
    for name, value in settings.items():
        if isinstance(value, str | os.PathLike):
            settings[name] = os.fspath(value)
        elif name in IMAGE_SETTINGS:
            images[name] = data_ref(value)
            settings[name] = str(images[name])
        elif name == "arch":
            architecture = architecture_of(value)
            settings[name] = architecture.name
        elif isinstance(value, Run):
            if value._files.database != database:
                raise UserError(f"{option(name)} must be a run of this project.")
            settings[name] = value.name
        else:
            settings[name] = _to_list(value)
    return TrainOptions(settings, images, architecture, request.skip_unreadable)


def _auto_options(request: AutoRequest) -> "TrainOptions":
    from pipeline.models.architectures import architecture_of
    from pipeline.training.plan import TrainOptions

    live = None if isinstance(request.arch, str | None) else architecture_of(request.arch)
    given: dict[str, Any] = {"arch": live.name if live else request.arch, "seed": request.seed}
    given |= {"size": request.size, "mean": request.mean, "std": request.std}
    settings = {name: _to_list(value) for name, value in given.items() if value is not None}
    return TrainOptions(settings, architecture=live, skip_unreadable=request.skip_unreadable)


def _to_list(value: Any) -> Any:
    """Convert a NumPy or torch array to a list, or such a scalar to a number."""
    return value.tolist() if hasattr(value, "tolist") else value
