"""The command that adds what a run lacks. An imported run takes others than one with networks."""

from store.records import RunRecord
from store.wording import FILE, SOURCE, command


def adding(run: RunRecord, *roles: str) -> str:
    """The command that scores or imports datasets of some roles."""
    if run.method == "imported-scores":
        return command("import_scores", run.run, FILE)
    if run.method == "imported-logits":
        return command("import_logits", run.run, **dict.fromkeys(roles or ["id"], FILE))
    return command("score", run.run, **dict.fromkeys(roles, SOURCE))
