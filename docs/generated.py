"""A MkDocs hook that fills in the parts of the manual that the code decides."""

import html
import sys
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
            meaning += f" Default: {parameter.default}."
    return f"| <code>{_cell(form)}</code> | {_cell(meaning)} |"


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Put each generated part in the place of its comment."""
    from pipeline.scores.table import scores_table, settings_table

    parts = {
        "<!-- commands -->": commands,
        "<!-- scores -->": scores_table,
        "<!-- score settings -->": settings_table,
    }
    for comment, part in parts.items():
        if comment in markdown:
            markdown = markdown.replace(comment, part())
    return markdown
