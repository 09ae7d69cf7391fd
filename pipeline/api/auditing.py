"""Looking for reasons to distrust a run's results."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from pipeline.api.base import RunBase
from pipeline.audit.results import Status
from store.errors import UserError, counted, listed

if TYPE_CHECKING:
    import pandas as pd


class FindingsError(UserError):
    """A strict audit found something. `results` is the table that it would have returned."""

    def __init__(self, message: str, results: "pd.DataFrame") -> None:
        super().__init__(message)
        self.results = results


class Auditing(RunBase):
    """Looking for reasons to distrust a run's results."""

    def audit(self, *, strict: bool = False, stored_only: bool = False) -> "pd.DataFrame":
        """Look for leaks between sets, duplicates, bad files, twin members and size shortcuts.

        It changes nothing and runs no network.

        Args:
            strict: Raise a `UserError` if there is a finding. Its `results` hold the table.
            stored_only: Open no source: quick, with fewer checks.

        Returns:
            A row for each check and subject, findings first, with the columns `check`, `status`,
            `subject`, `detail`, `count`, `auroc` and `examples`.

        Example:
            ```python
            run.audit().query("status == 'finding'")
            ```
        """
        import pandas as pd

        from pipeline.audit.checks import audit_run

        with self._open() as store:
            results = audit_run(store, self.name, not stored_only, self._progress)
        rows = [
            asdict(each) | {"status": each.status.value, "examples": list(each.examples)}
            for each in results
        ]
        table = pd.DataFrame(rows).astype({"count": "Int64", "auroc": "float64"})
        findings = [each for each in results if each.status is Status.FINDING]
        if strict and findings:
            named = listed(f"{each.check} ({each.subject})" for each in findings)
            count = counted(len(findings), "finding")
            raise FindingsError(f"The audit of {self.name!r} has {count}: {named}.", table)
        return table
