"""A run's stored results as DataFrames, with the columns of the SQL views of the same names."""

from typing import TYPE_CHECKING, Any

from pipeline.api.base import RunBase

if TYPE_CHECKING:
    import pandas as pd


class Reading(RunBase):
    """A run's rows of each view."""

    def metrics(self, **narrowing: Any) -> "pd.DataFrame":
        """How well each score tells each OOD dataset from `id`. Rates are fractions.

        Args:
            **narrowing: A value for any column, or a list of values. `member=None` keeps the
                ensemble's rows. All the methods that return a view take these.

        Returns:
            One row for each dataset, score and member.

        Example:
            ```python
            run.metrics(member=None).pivot(index="score", columns="dataset", values="auroc")
            ```
        """
        return self._view("metrics", narrowing)

    def scores(self, **narrowing: Any) -> "pd.DataFrame":
        """Every score of every sample. Higher means more OOD.

        Example:
            ```python
            run.scores(dataset="id", score="avg_energy").nlargest(10, "value")
            ```
        """
        return self._view("scores", narrowing)

    def samples(self, **narrowing: Any) -> "pd.DataFrame":
        """Each image's origin, label, size and hash."""
        return self._view("samples", narrowing)

    def metadata(self, **narrowing: Any) -> "pd.DataFrame":
        """What a manifest's other columns, and its subfolders, say of each image."""
        return self._view("metadata", narrowing)

    def feature_map(self, **narrowing: Any) -> "pd.DataFrame":
        """The places that `map` gave some of the images."""
        return self._view("feature_map", narrowing)

    def predictions(self, **narrowing: Any) -> "pd.DataFrame":
        """Each sample's predicted class and confidence, by each member and by the ensemble."""
        return self._view("predictions", narrowing)

    def classification(self, **narrowing: Any) -> "pd.DataFrame":
        """Error and calibration on each labelled dataset."""
        return self._view("classification", narrowing)

    def selective(self, **narrowing: Any) -> "pd.DataFrame":
        """How well each score finds the wrong predictions of each labelled dataset.

        Example:
            ```python
            run.selective(dataset="id", member=None).sort_values("aurc")
            ```
        """
        return self._view("selective", narrowing)

    def corruptions(self, **narrowing: Any) -> "pd.DataFrame":
        """The corruption and the severity of each dataset that `score(corrupt=...)` made."""
        return self._view("corruptions", narrowing)

    def ablation(self, **narrowing: Any) -> "pd.DataFrame":
        """The metrics of each ensemble score over subsets of the members."""
        return self._view("ablation", narrowing)

    def datasets(self, **narrowing: Any) -> "pd.DataFrame":
        """The scored datasets, with their roles and sizes."""
        return self._view("datasets", narrowing)

    def members(self, **narrowing: Any) -> "pd.DataFrame":
        """The networks of the ensemble."""
        return self._view("members", narrowing)

    def training(self, **narrowing: Any) -> "pd.DataFrame":
        """What each epoch of training measured."""
        return self._view("training", narrowing)

    def thresholds(self, **narrowing: Any) -> "pd.DataFrame":
        """The thresholds that `calibrate` saved."""
        return self._view("thresholds", narrowing)

    def class_thresholds(self, **narrowing: Any) -> "pd.DataFrame":
        """Each predicted class's threshold, where `calibrate` saved them per class."""
        return self._view("class_thresholds", narrowing)

    def skipped(self, **narrowing: Any) -> "pd.DataFrame":
        """The unreadable files that were left out, with the reasons."""
        return self._view("skipped", narrowing)

    def score_info(self, **narrowing: Any) -> "pd.DataFrame":
        """Each score's level and version, or the reason why it is left out."""
        return self._view("score_info", narrowing)

    def _view(self, view: str, narrowing: dict[str, Any]) -> "pd.DataFrame":
        from store.sql.query import view_frame

        with self._open() as store:
            return view_frame(store, view, self.name, narrowing)
