"""Holding a run's metrics against bounds."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from pipeline.api.base import RunBase
from pipeline.api.keywords import Names, names
from store.errors import UserError

if TYPE_CHECKING:
    from pipeline.api.gate_result import GateResult

Bounds = Mapping[str, float] | str | Iterable[str] | None


class Gating(RunBase):
    """Holding a run's metrics against bounds."""

    def gate(
        self,
        score: str,
        *,
        min: Bounds = None,  # noqa: A002
        max: Bounds = None,  # noqa: A002
        dataset: Names = None,
        mean: bool = False,
        member: int | None = None,
    ) -> "GateResult":
        """Hold a score's metrics against bounds. A check that cannot be made is an error.

        Args:
            score: The score, such as `avg_energy`.
            min: Lower bounds, as `{"auroc": 0.9}` or `"auroc=0.9"`.
            max: Upper bounds, such as `{"fpr95_id_pos": 0.4}`.
            dataset: Check only these OOD datasets. Default: all.
            mean: Bound the datasets' mean instead of each one.
            member: The member whose own score it is, counted from 1.

        Returns:
            The checks, which are falsy if any failed. `to_frame()` lists them.

        Example:
            ```python
            assert run.gate("avg_energy", min={"auroc": 0.9})
            ```
        """
        from pipeline.api.gate_result import GateResult
        from store.analysis.gate import Bound, check_bounds
        from store.analysis.run_results import RunResults
        from store.analysis.thresholds import resolve_score

        bounds = [Bound(*each, is_minimum=True) for each in _bounds(min)]
        bounds += [Bound(*each, is_minimum=False) for each in _bounds(max)]
        with self._open() as store:
            run = RunResults(store, self.name)
            detection = resolve_score(run, score, member)
            return GateResult(tuple(check_bounds(run, detection, bounds, names(dataset), mean)))


def _bounds(given: Bounds) -> list[tuple[str, float]]:
    if isinstance(given, Mapping):
        given = [f"{metric}={value}" for metric, value in given.items()]
    bounds = []
    for text in names(given):
        metric, _, value = text.partition("=")
        try:
            bounds.append((metric.strip(), float(value)))
        except ValueError as error:
            raise UserError(f"A bound is METRIC=VALUE, such as auroc=0.9; not {text!r}.") from error
    return bounds
