"""A detection score that reads through the dashboard's caches."""

from weakref import WeakKeyDictionary

from store.analysis.detection_score import check_scored
from store.analysis.run_results import RunResults
from store.analysis.stored_scores import Draws, StoredScores
from store.stats.metrics import Values

_DRAWS: WeakKeyDictionary[RunResults, dict[str, Draws]] = WeakKeyDictionary()


class CachedScores(StoredScores):
    """Shares the page's scores, and finds a run's videos once for all of its scores."""

    def scores(self, dataset: str) -> Values:
        check_scored(self.run, self.detection, dataset)
        found = self.run.values(self.detection.series, [dataset])
        return found[dataset] if found else super().scores(dataset)

    def draws(self, dataset: str) -> Draws:
        known = _DRAWS.setdefault(self.run, {})
        if dataset not in known:
            known[dataset] = super().draws(dataset)
        return known[dataset]
