"""The docs' tables of the scores and of their settings, as Markdown."""

from collections.abc import Iterable, Sequence

from pipeline.scores.declaration import Score
from pipeline.scores.registry import SCORES, SETTINGS
from store.wording import Flags


def scores_table() -> str:
    """Every score, with its inputs, definition, paper and version."""
    rows = [
        (f"`{name}`", _inputs(score), score.definition, score.paper, str(score.version))
        for name, score in SCORES.items()
    ]
    return _table(("Score", "From", "Value", "Paper", "Version"), rows)


def settings_table() -> str:
    """Every setting, as a flag and as a keyword."""
    rows = [
        (f"`{Flags().option(name, None)}`", f"`{name}`", setting.help)
        for name, setting in SETTINGS.items()
    ]
    return _table(("Flag", "Keyword and TOML key", "Meaning"), rows)


def _inputs(score: Score) -> str:
    if score.level == "ensemble":
        return "the ensemble"
    return ", ".join(name for name in ("logits", "features", "head") if name in score.needs)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )
