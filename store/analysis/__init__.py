"""Questions about stored runs: summaries, comparisons, thresholds and the gate."""

__all__: list[str] = []
