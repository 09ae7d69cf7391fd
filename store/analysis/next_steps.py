"""The command that adds what a run lacks. An imported run takes others than one with networks."""

from store.records import RunRecord
from store.wording import FILE, SOURCE, command


def adding(run: RunRecord, *roles: str, overwrite: bool = False) -> str:
    """The command that scores or imports datasets of some roles, or that replaces them."""
    replacing = {"overwrite": overwrite or None}
    if run.method == "imported-scores":
        directions = run.config.get("higher", {})
        distinct = set(directions.values())
        higher = distinct.pop() if len(distinct) == 1 else directions or None
        return command("import_scores", run.run, FILE, higher=higher, **replacing)
    if run.method == "imported-logits":
        return command(
            "import_logits", run.run, **dict.fromkeys(roles or ["id"], FILE), **replacing
        )
    return command("score", run.run, **dict.fromkeys(roles, SOURCE), **replacing)
