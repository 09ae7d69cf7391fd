"""The docs' tables of the scores and of their settings, as Markdown."""

from collections.abc import Iterable, Sequence

from pipeline.scores.declaration import Score, Setting
from pipeline.scores.registry import ALL_SCORES, SETTINGS
from store.wording import Flags


def scores_table() -> str:
    """Every score, with its inputs, definition, paper and version."""
    rows = [
        (_name(score), _inputs(score), score.definition, score.paper, str(score.version))
        for name, score in ALL_SCORES.items()
    ]
    return _table(("Score", "From", "Value", "Paper", "Version"), rows)


def settings_table() -> str:
    """Every setting, as a flag and as a keyword."""
    rows = [
        (f"`{Flags().option(name, None)}`", f"`{name}`", setting.help, _candidates(setting))
        for name, setting in SETTINGS.items()
    ]
    return _table(("Flag", "Keyword and TOML key", "Meaning", "`tune` tries"), rows)


def _candidates(setting: Setting) -> str:
    return ", ".join(f"{value:g}" for value in setting.candidates)


def _name(score: Score) -> str:
    return f"`{score.name}` (opt-in)" if score.optional else f"`{score.name}`"


def _inputs(score: Score) -> str:
    if score.level == "ensemble":
        return "the ensemble"
    inputs = ("images", "logits", "features", "head")
    return ", ".join(name for name in inputs if name in score.needs)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )
