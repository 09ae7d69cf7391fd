"""Analysis of stored runs: summaries, comparisons, thresholds and pass/fail checks."""

__all__: list[str] = []
