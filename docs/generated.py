"""Macros that generate the references of commands, views and scores from the code."""

import html
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))


def _cell(text: str) -> str:
    return html.escape(text, quote=False).replace("|", "&#124;").replace("_", "&#95;")


def commands() -> str:
    """A section for each command, with its arguments and flags."""
    import typer.main

    from pipeline.cli import cli

    lines = []
    for name, command in typer.main.get_command(cli).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = " ".join(["ood-pipeline", name, *(a.metavar or a.name.upper() for a in arguments)])
        lines += [f"## {name}", "", f"```text\n{usage} [FLAGS]\n```", "", command.help, ""]
        lines += ["| Argument or flag | Meaning |", "|---|---|"]
        lines += [_row(each, typer.Context(command)) for each in command.params]
        lines.append("")
    return "\n".join(lines)


def _row(parameter: Any, context: Any) -> str:
    meaning = parameter.help or ""
    if parameter.param_type_name == "argument":
        form = parameter.metavar or parameter.name.upper()
    else:
        form, _ = parameter.get_help_record(context)
        if parameter.multiple:
            form += " ..."
        if parameter.default is not None and not parameter.is_flag:
            meaning += f" Default: `{parameter.default}`."
    return f"| <code>{_cell(form)}</code> | {_cell(meaning)} |"


def views() -> str:
    """A section for each SQL view, from the comments that a new store gets."""
    import duckdb

    from store.db import schema

    lines = []
    with duckdb.connect() as connection:
        schema.create(connection)
        for view, meaning in sorted(schema.VIEW_COMMENTS.items()):
            columns = connection.execute(
                "SELECT column_name, comment FROM duckdb_columns() "
                "WHERE schema_name = 'main' AND table_name = ? ORDER BY column_index",
                [view],
            ).fetchall()
            rows = [(f"`{name}`", _cell(comment)) for name, comment in columns]
            lines += [f"## {view}", "", meaning, "", _table(("Column", "Meaning"), rows), ""]
    return "\n".join(lines)


def scores_table() -> str:
    """Every score, with its inputs, definition, paper and version."""
    from pipeline.scores.registry import ALL_SCORES

    rows = [
        (_name(score), _inputs(score), score.definition, score.paper, str(score.version))
        for name, score in ALL_SCORES.items()
    ]
    return _table(("Score", "From", "Value", "Paper", "Version"), rows)


def settings_table() -> str:
    """Every setting, as a flag and as a keyword."""
    from pipeline.scores.registry import SETTINGS
    from store.wording import Flags

    rows = [
        (f"`{Flags().option(name, None)}`", f"`{name}`", setting.help, _candidates(setting))
        for name, setting in SETTINGS.items()
    ]
    return _table(("Flag", "Keyword and TOML key", "Meaning", "`tune` tries"), rows)


def _candidates(setting: Any) -> str:
    return ", ".join(f"{value:g}" for value in setting.candidates)


def _name(score: Any) -> str:
    return f"`{score.name}` (opt-in)" if score.optional else f"`{score.name}`"


def _inputs(score: Any) -> str:
    if score.level == "ensemble":
        return "the ensemble"
    inputs = ("images", "logits", "features", "head")
    return ", ".join(name for name in inputs if name in score.needs)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def define_env(env: Any) -> None:
    """Register the macros. Zensical calls this function."""
    for macro in (commands, views, scores_table, settings_table):
        env.macro(macro)
