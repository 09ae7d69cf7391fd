"""The order of several scores by their paired AUROCs, as plain numbers that JSON can hold."""

from typing import TypedDict

import numpy as np

from store.stats.delong import Aurocs


class Place(TypedDict):
    """One score's mean AUROC and its difference from the best, each with its interval's ends."""

    index: int
    auroc: list[float]
    difference: list[float]
    p_value: float
    p_corrected: float
    tied: bool


class LeftOut(TypedDict):
    """On one dataset: the score that is best on the others, and the dataset's own best."""

    chosen: int
    auroc: float
    best: int
    best_auroc: float
    held: bool


class PairedTests(TypedDict):
    """The scores, best first, and each dataset in turn left out, if there are several."""

    places: list[Place]
    left_out: list[LeftOut]


def paired_tests(mean: Aurocs, by_dataset: list[Aurocs]) -> PairedTests:
    """Rank by the `mean` over the datasets, and test each score against the best."""
    places = [
        Place(
            index=index,
            auroc=[float(mean.values[index]), *mean.interval(index)],
            difference=[*mean.difference(index, mean.best)],
            p_value=float(mean.p_values[index, mean.best]),
            p_corrected=float(mean.corrected[index, mean.best]),
            tied=mean.tied(index),
        )
        for index in (-mean.values.round(12)).argsort(kind="stable").tolist()
    ]
    return PairedTests(places=places, left_out=_leave_one_out(by_dataset))


def _leave_one_out(by_dataset: list[Aurocs]) -> list[LeftOut]:
    rows = []
    for own in by_dataset:
        if others := [each.values for each in by_dataset if each is not own]:
            chosen = int(np.mean(others, 0).round(12).argmax())
            rows.append(
                LeftOut(
                    chosen=chosen,
                    auroc=float(own.values[chosen]),
                    best=own.best,
                    best_auroc=float(own.values[own.best]),
                    held=own.tied(chosen),
                )
            )
    return rows
