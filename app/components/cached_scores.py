"""A detection score that reads through the dashboard's caches."""

from store.analysis.detection_score import check_scored
from store.analysis.stored_scores import StoredScores
from store.stats.metrics import Values


class CachedScores(StoredScores):
    """Shares the page's scores."""

    def scores(self, dataset: str) -> Values:
        check_scored(self.run, self.detection, dataset)
        found = self.run.values(self.detection.series, [dataset])
        return found[dataset] if found else super().scores(dataset)
