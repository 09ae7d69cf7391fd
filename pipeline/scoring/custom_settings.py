"""Changing the settings of a run's custom scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.progress import Progress
from pipeline.scores.settings import CustomScore
from pipeline.scoring.custom_code import KeptFunction
from pipeline.scoring.custom_forms import setting_value
from store.errors import UserError, listed, unknown
from store.wording import Placeholder, option

CustomSettings = str | Sequence[str] | Mapping[str, Any] | None
"""SCORE.SETTING=VALUE texts, or a dict of values by SCORE.SETTING."""


def keeping_settings(
    old: Mapping[str, CustomScore], added: Mapping[str, CustomScore], progress: Progress
) -> dict[str, CustomScore]:
    """The scores of both. One that is given again unchanged keeps its settings."""
    scores = {**old, **added}
    for name in added.keys() & old.keys():
        if old[name].digest == added[name].digest:
            scores[name] = added[name].model_copy(update={"settings": old[name].settings})
        elif old[name].settings:
            progress.note(
                f"The score {name!r} has changed, so these go back to its defaults: "
                f"{listed(old[name].settings)}."
            )
    return scores


def with_custom_settings(
    scores: Mapping[str, CustomScore], given: CustomSettings, run_folder: Path
) -> dict[str, CustomScore]:
    """The scores with some new settings, each checked against its code."""
    changed = dict(scores)
    for whole, text in _pairs(given):
        name, _, setting = whole.rpartition(".")
        if not name or text is None:
            form = {Placeholder("SCORE.SETTING"): Placeholder("VALUE")}
            raise UserError(f"Give {option('custom_setting', form)}, not {whole!r}.")
        if name not in changed:
            raise unknown("custom score", name, changed)
        code = KeptFunction(name, changed[name], run_folder).function
        values = changed[name].settings | {setting: setting_value(name, code, setting, text)}
        changed[name] = changed[name].model_copy(update={"settings": values})
    return changed


def _pairs(given: CustomSettings) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), value) for name, value in given.items()]
    parts = [
        str(each).partition("=") for each in ([given] if isinstance(given, str) else given or [])
    ]
    return [(name, value if equals else None) for name, equals, value in parts]
