"""Checks that a run has the data for a chart or table. Errors name the command that adds it."""

from store.analysis.run_results import RunResults, series_title
from store.display import add_data_command
from store.errors import UserError
from store.records import ID, Series
from store.wording import NAME, SOURCE, Placeholder, command


def missing_data_message(run: RunResults, lack: str, *roles: str) -> str:
    """Return "The run NAME {lack}", with the command that adds datasets of these roles."""
    return f"The run {run.name} {lack}. Next: `{add_data_command(run.record, *roles)}`."


def missing_labels_message(run: RunResults, lack: str) -> str:
    """Return "The run NAME {lack}", with the command that adds labelled ID data."""
    if not run.record.has_classifier:
        return f"The run {run.name} {lack}: its network has no head, and predicts no classes."
    if run.record.method.startswith("imported"):
        step = command("import_logits", NAME, id=Placeholder("FILE.npz"))
        return f"The run {run.name} {lack}. Next: `{step}`, with `labels` in the file."
    step = command("score", run.name, id=SOURCE, overwrite=True)
    return f"The run {run.name} {lack}. Next: `{step}`, with a labelled source."


def require_scores(run: RunResults) -> None:
    """Raise `UserError` if the run has no scores."""
    if not run.labels:
        raise UserError(missing_data_message(run, "has no scores yet", ID, "ood"))


def require_detection(run: RunResults) -> None:
    """Raise `UserError` unless the run has an ID and an OOD dataset."""
    roles = {each.role for each in run.datasets.values()}
    if missing := [role for role in (ID, "ood") if role not in roles]:
        lack = f"has no {' and no '.join(role.upper() for role in missing)} dataset"
        raise UserError(missing_data_message(run, lack, *missing))


def require_metrics(run: RunResults) -> None:
    """Raise `UserError` unless some score exists on both ID and OOD data."""
    if not run.summary.rows:
        require_detection(run)
        raise UserError(missing_data_message(run, "has no score that ID and OOD datasets share"))


def require_ensemble(run: RunResults) -> None:
    """Raise `UserError` unless the run has at least two members."""
    if len(run.record.members) < 2:
        step = command("train", NAME, data=SOURCE, members=5)
        if not run.record.has_classifier:
            step = command("expand", run.name, NAME, by="views")
        raise UserError(
            f"The run {run.name} has no second member to compare with. Next: `{step}`, or register "
            "or import several."
        )


def unscored_members_warning(run: RunResults) -> str | None:
    """Return a warning if some members have not scored every dataset yet."""
    members = len(run.record.members)
    behind = {name: each.members for name, each in run.datasets.items() if each.members < members}
    if not behind or run.record.method == "imported-scores":
        return None
    counts = ", ".join(f"{name} by {n}" for name, n in behind.items() if name not in run.corrupted)
    return (
        f"Only some of the {members} members of {run.name} have scored: {counts}. "
        f"`{add_data_command(run.record)}` adds the others."
    )


def missing_score_note(run: RunResults, series: Series, among: list[str]) -> str | None:
    """Return a note that names the datasets that lack a score, if any do."""
    if lacking := [name for name in among if not run.has(name, series)]:
        return f"Left out, having no {series_title(run, series)}: {', '.join(lacking)}."
    return None
