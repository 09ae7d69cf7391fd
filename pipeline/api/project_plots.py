"""`project.plot`: the charts of several runs, and of an experiment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pipeline.api.base import Handle
from pipeline.api.keywords import Names, Numbers, Runs, run_names
from pipeline.api.plain_values import PlainArguments
from store.display import METRICS
from store.errors import DataWarning, UserError, listed
from store.wording import FILE, command

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from store.analysis.experiments import Experiment
    from store.analysis.run_results import RunResults
    from store.db.reader import Store


class Plots(PlainArguments):
    """Methods that each return a Plotly figure with its title, axes and legend."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._progress = handle, handle._progress

    def __repr__(self) -> str:
        charts = sorted(name for name in dir(self) if not name.startswith("_"))
        return f"Plotly figures: {', '.join(f'{name}()' for name in charts)}"

    @contextmanager
    def _runs(self, names: list[str]) -> "Iterator[list[RunResults]]":
        """Some runs, or all, with a warning for each whose members have not all scored."""
        from store.analysis import run_results
        from store.analysis.requirements import unscored_members_warning

        try:
            with self._handle._open() as store:
                runs = [run_results.RunResults(store, name) for name in names or store.run_names()]
                if not runs:
                    raise UserError(f"{store.files.database} has no runs to plot.")
                for warning in filter(None, map(unscored_members_warning, runs)):
                    self._progress.warn(warning, DataWarning)
                yield runs
        finally:
            run_results.clear_score_cache()


class ProjectPlots(Plots):
    """The charts of several runs or of an experiment. Those of one run are in `Run.plot`."""

    def roc(
        self,
        *runs: Runs,
        score: Names = None,
        dataset: Names = None,
        member: Numbers = None,
        positive: str = "ood",
        log_x: bool = False,
        band: bool = False,
    ) -> "go.Figure":
        """ROC curves of some runs, by default all. The keywords are those of `RunPlots.roc`.

        Example:
            ```python
            project.plot.roc("resnets", "tuned", score="avg_energy")
            ```
        """
        from pipeline.api.plot_keywords import curve_chart

        with self._runs(run_names(self._handle, runs)) as found:
            chosen = score, dataset, member, positive, log_x, band
            return curve_chart(found, "roc", *chosen, self._progress).figure()

    def precision_recall(
        self,
        *runs: Runs,
        score: Names = None,
        dataset: Names = None,
        member: Numbers = None,
        positive: str = "ood",
        log_x: bool = False,
        band: bool = False,
    ) -> "go.Figure":
        """Precision-recall curves of some runs. The arguments are those of `roc`."""
        from pipeline.api.plot_keywords import curve_chart

        with self._runs(run_names(self._handle, runs)) as found:
            chosen = score, dataset, member, positive, log_x, band
            return curve_chart(found, "pr", *chosen, self._progress).figure()

    def methods(
        self, experiment: str | None = None, *, score: str | None = None, metric: str = "auroc"
    ) -> "go.Figure":
        """An experiment's methods side by side, with standard errors over its repeats.

        Args:
            experiment: Its name. A store with only one needs none.
            score: An ensemble score. Default: total uncertainty, `ens_entropy`.
            metric: `auroc`, `fpr95_id_pos`, `fpr95_ood_pos`, `aupr_in` or `aupr_out`.

        Example:
            ```python
            project.plot.methods("demo", metric="fpr95_ood_pos")
            ```
        """
        from pipeline.api.plot_keywords import one_of
        from store.figures.metrics import method_bars, score_titles

        one_of("metric", metric, METRICS)
        with self._handle._open() as store:
            found = _experiment(store, experiment)
            titles = score_titles(store, found)
        score = one_of("score", score or next(iter(titles)), titles)
        return method_bars(found, score, metric, titles[score]).figure()

    def uncertainty(self, experiment: str | None = None) -> "go.Figure":
        """Each method's total uncertainty on each dataset, split into aleatoric and epistemic.

        Args:
            experiment: Its name. A store with only one needs none.
        """
        from store.figures.metrics import uncertainty_parts

        with self._handle._open() as store:
            return uncertainty_parts(_experiment(store, experiment)).figure()


def _experiment(store: "Store", name: str | None) -> "Experiment":
    from store.analysis.experiments import experiment_names, summarise_experiment

    if name is None:
        known = experiment_names(store)
        if not known:
            raise UserError(
                f"This store has no experiment. `{command('experiment', FILE)}` runs one."
            )
        if len(known) > 1:
            raise UserError(f"Name one of this store's experiments: {listed(known, 20)}.")
        [name] = known
    return summarise_experiment(store, name)
