"""Saying when the best score is known only from generated noise."""

from collections.abc import Iterable

from store.errors import listed
from store.records import Dataset

_NOISE = {f"builtin:{name}" for name in ("gaussian", "rademacher", "blobs", "noise")}


def noise_alone(datasets: Iterable[Dataset]) -> list[str]:
    """A note, if all the OOD sets among those that rank the scores are generated noise."""
    sources = {each.dataset: each.source for each in datasets if each.role == "ood"}
    if not sources or any(text.partition("::")[0] not in _NOISE for text in sources.values()):
        return []
    return [
        f"Which score is best rests on generated noise alone ({listed(sources)}), and the winner "
        "on noise is often poor on real images. Score real images of other classes before you "
        "choose. Until then, take avg_fused, or avg_energy where the run lacks that."
    ]
