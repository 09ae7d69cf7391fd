"""Builds a Typer command from a handler and the request class of the method that it calls."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from pipeline.api.arguments import parameters_of, scalar_type
from pipeline.api.database import DEFAULT_DATABASE, default_database
from pipeline.api.project import Project
from pipeline.commands.output import Console
from pipeline.flags import Argument, Flag
from store.db.files import Files
from store.wording import Flags, use_wording

_ABOUT = "Out-of-distribution detection for image classifiers: score, compare, calibrate, ship."
_DATABASE = Parameter(
    "db",
    Parameter.KEYWORD_ONLY,
    default=DEFAULT_DATABASE,
    annotation=Annotated[
        Path, typer.Option("--db", envvar="OOD_DB", help="The store's DuckDB file.")
    ],
)


@dataclass(frozen=True)
class Command:
    """A command of the CLI: the method that it calls, and a handler that prints the result.

    The command has a flag for each field of the method's request, one for each of the handler's
    own `Annotated` parameters, and `--db`. The handler gets the `Project`, and then all the others
    as keywords. The help is the handler's docstring, or else the summary of the method's.
    """

    method: Callable[..., Any]
    handler: Callable[..., None]
    panel: str
    uses_store: bool = True
    context_settings: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.method.__name__.replace("_", "-")

    @property
    def help(self) -> str:
        summary = (inspect.getdoc(self.method) or "").partition("\n\n")[0]
        return inspect.getdoc(self.handler) or summary

    def callback(self) -> Callable[..., None]:
        """Return a function whose signature Typer turns into the command's flags."""

        def run(db: Path = DEFAULT_DATABASE, **given: Any) -> None:
            # Some versions of Typer pass [] for a repeatable flag that was not given.
            arguments = {name: None if value == [] else value for name, value in given.items()}
            with _opened(db) as project:
                self.handler(project, **arguments)

        request = getattr(self.method, "request", None)
        declared = parameters_of(request) if request else []
        parameters = [_typer_parameter(request, *each) for each in declared]
        parameters += [
            each.replace(kind=Parameter.KEYWORD_ONLY)
            for each in inspect.signature(self.handler).parameters.values()
            if hasattr(each.annotation, "__metadata__")
        ]
        parameters += [_DATABASE] if self.uses_store else []
        parameters.sort(key=lambda each: each.name != "run")  # RUN is the first argument.
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run


def application(*commands: Command, with_flags: bool = True) -> typer.Typer:
    """Return a Typer application with these commands.

    With `with_flags=False`, the commands are stubs that serve only to be listed in `--help`.
    """
    app = typer.Typer(
        callback=lambda: None,  # Without one, a lone command would lose its name.
        cls=_TyperGroup,
        help=_ABOUT,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )
    for command in commands:
        app.command(
            command.name,
            cls=_TyperCommand,
            help=command.help,
            rich_help_panel=command.panel,
            context_settings=command.context_settings,
        )(command.callback() if with_flags else lambda: None)
    return app


def _typer_parameter(request: Any, parameter: Parameter, flag: Flag) -> Parameter:
    """Translate one field of a request into Typer's terms."""
    kind, default = flag.cli or scalar_type(parameter.annotation) or str, parameter.default
    shared: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar}
    if isinstance(flag, Argument):
        if flag.variadic and hasattr(request, parameter.name):  # It has a default: none at all.
            default = None
        info = typer.Argument(show_default=False, **shared)
    else:
        name = parameter.name.rstrip("_").replace("_", "-")
        if not flag.metavar and kind in (str, list[str], list[int]):  # Typer shows `<list[str]>`.
            shared["metavar"] = name.upper()
        has_negation = kind is bool and (default is not False or flag.negatable)
        info = typer.Option(
            f"--{name}/--no-{name}" if has_negation else f"--{name}",
            rich_help_panel=flag.panel,
            min=flag.min,
            max=flag.max,
            show_default=default is not None and default is not False,
            **shared,
        )
    annotation = Annotated[kind | None if default is None else kind, info]  # type: ignore[valid-type]
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


@contextmanager
def _opened(db: Path) -> Iterator[Project]:
    """Open the project. Commands that its messages suggest get `--db`, unless it is the default."""
    with use_wording(Flags()):
        project = Project(db)
    project._progress = Console()
    with use_wording(Flags(None if project.db == Files(default_database()).database else db)):
        yield project


class _TyperCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types_on_switches(super().get_params(ctx))


class _TyperGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types_on_switches(super().get_params(ctx))


def _without_types_on_switches(parameters: list[Any]) -> list[Any]:
    """Typer's help shows `<bool>` beside a switch that has no metavar, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
