"""`project.plot`: the charts of several runs, and of an experiment."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.arguments import Names, Numbers, plain_arguments
from pipeline.api.database import open_store
from pipeline.api.plots import list_of_charts
from pipeline.api.run import Runs, run_names
from pipeline.progress import Progress
from store.display import METRICS
from store.errors import UserError, comma_list
from store.wording import FILE, command

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from store.analysis.experiments import Experiment
    from store.db.reader import Store


@plain_arguments
class ProjectPlots:
    """The charts of several runs or of an experiment. Those of one run are in `Run.plot`."""

    def __init__(self, database: Path, progress: Progress) -> None:
        self._database, self._progress = database, progress

    def __repr__(self) -> str:
        return list_of_charts(self)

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
        from pipeline.api.plot_selection import curve_chart, open_runs

        with open_runs(self._database, self._progress, run_names(self._database, runs)) as found:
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
        from pipeline.api.plot_selection import curve_chart, open_runs

        with open_runs(self._database, self._progress, run_names(self._database, runs)) as found:
            chosen = score, dataset, member, positive, log_x, band
            return curve_chart(found, "pr", *chosen, self._progress).figure()

    def methods(
        self, experiment: str | None = None, *, score: str | None = None, metric: str = "auroc"
    ) -> "go.Figure":
        """An experiment's methods side by side, with standard errors over its repeats.

        Args:
            experiment: The experiment's name. Optional if the store has only one.
            score: An ensemble score. Default: total uncertainty, `ens_entropy`.
            metric: `auroc`, `fpr95_id_pos`, `fpr95_ood_pos`, `aupr_in` or `aupr_out`.

        Example:
            ```python
            project.plot.methods("demo", metric="fpr95_ood_pos")
            ```
        """
        from pipeline.api.plot_selection import one_of
        from store.figures.metrics import method_bars, score_titles

        one_of("metric", metric, METRICS)
        with open_store(self._database) as store:
            found = _experiment(store, experiment)
            titles = score_titles(store, found)
        score = one_of("score", score or next(iter(titles)), titles)
        return method_bars(found, score, metric, titles[score]).figure()

    def uncertainty(self, experiment: str | None = None) -> "go.Figure":
        """Each method's total uncertainty on each dataset, split into aleatoric and epistemic.

        Args:
            experiment: The experiment's name. Optional if the store has only one.
        """
        from store.figures.metrics import uncertainty_parts

        with open_store(self._database) as store:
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
            raise UserError(f"Name one of this store's experiments: {comma_list(known, 20)}.")
        [name] = known
    return summarise_experiment(store, name)
