"""One core, two front ends: they offer the same, and only they speak to the user."""

import ast
import inspect
import keyword
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import pipeline
from pipeline import Project, Run, UserError
from pipeline.api.plots import RunPlots
from pipeline.api.project_plots import ProjectPlots
from pipeline.cli import cli as typer_app
from pipeline.scores.registry import SETTINGS
from store.wording import SOURCE, Flags, command, option, use_wording
from tests import samples
from tests.synthetic import add_run

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(typer_app).commands
ONLY_SHAPE_OUTPUT = {"--format", "--spreadsheet"}
SPEAKERS = (
    "pipeline/runtime/script.py",
    "pipeline/bundles/standalone.py",
    "pipeline/cli.py",
    "pipeline/commands/",
    "pipeline/api/",
    "pipeline/bundles/card.py",  # which documents the bundle's script
    "pipeline/runtime/rows.py",  # which writes the rows of `detect` and of that script
    "store/sql/sandbox_worker.py",
)
CORE = [
    path.relative_to(ROOT).as_posix()
    for package in ("pipeline", "store")
    for path in sorted((ROOT / package).rglob("*.py"))
    if not path.relative_to(ROOT).as_posix().startswith(SPEAKERS)
]


def keyword_of(flag):
    name = flag.removeprefix("--").replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_a_method_and_each_flag_a_keyword(name):
    methods = [getattr(owner, keyword_of(name), None) for owner in (Project, Run)]
    flags = {each.opts[0] for each in COMMANDS[name].params if each.opts[0].startswith("--")}
    flags -= {"--all"} if name == "detect" else set()  # which only prints more columns
    wanted = {keyword_of(flag) for flag in flags - ONLY_SHAPE_OUTPUT - {"--db"}}
    assert any(methods)
    lacking = [wanted - set(inspect.signature(each).parameters) for each in methods if each]
    assert min(lacking, key=len) == set()
    assert "db" in inspect.signature(Project).parameters


def test_the_core_names_no_flag_or_command_and_neither_prints_nor_exits():
    # --local-dir and --cache-dir belong to Hugging Face's own command, which remedies quote.
    flag_or_command = re.compile(
        rf"(?<![\w-])--(?!\w+-dir )[a-z]|ood-pipeline ({'|'.join(COMMANDS)})\b"
    )
    speaking_code = re.compile(r"(print|exit|quit|sys\.(exit|stdout|stderr)|os\._exit)")
    found = []
    for name in CORE:
        text = (ROOT / name).read_text()
        if name != "store/wording.py":
            found += [(name, line) for line in text.splitlines() if flag_or_command.search(line)]
        if name == "pipeline/reports/output_files.py":  # which may write to /dev/stdout
            text = text.replace("sys.stdout.flush()", "pass")
        names = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Name | ast.Attribute)]
        if name != "pipeline/runtime/prefetching.py":  # whose worker processes go silent, and end
            found += [(name, n.lineno) for n in names if speaking_code.fullmatch(ast.unparse(n))]
        found += [(name, "raise SystemExit")] if "raise SystemExit" in text else []
    assert len(CORE) > 100
    assert found == []


def test_every_option_and_command_that_a_message_names_exists():
    keywords = {keyword_of(flag) for c in COMMANDS.values() for p in c.params for flag in p.opts}
    for owner in (pipeline.Detector, Project, Run, RunPlots, ProjectPlots):
        for _, method in inspect.getmembers(owner, inspect.isfunction):
            keywords |= set(inspect.signature(method).parameters)
    checked = 0
    for path in [p for name in ("app", "pipeline", "store") for p in (ROOT / name).rglob("*.py")]:
        for call in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(call, ast.Call) and call.args):
                continue
            function, first = ast.unparse(call.func), getattr(call.args[0], "value", None)
            if function == "option" and isinstance(first, str):
                assert first in keywords, (path, first)
                checked += 1
            elif function == "command" and isinstance(first, str):
                own = COMMANDS[first.replace("_", "-")].params
                named = {each.arg for each in call.keywords if each.arg}
                assert named <= {keyword_of(flag) for p in own for flag in p.opts}, (path, first)
    assert checked > 50


def test_one_message_in_two_wordings():
    def message():
        ood = {"a b": "x.npz"}
        return option("knn_k", 5), command("score", "it's", id=SOURCE, ood=ood, overwrite=True)

    assert message() == (
        "knn_k=5",
        """project["it's"].score(id=SOURCE, ood={'a b': 'x.npz'}, overwrite=True)""",
    )
    with use_wording(Flags(Path("my store.duckdb"))):
        flag, line = message()
    assert flag == "--knn-k 5"
    assert shlex.split(line) == [
        "ood-pipeline", "score", "it's", "--id", "SOURCE", "--ood", "a b=x.npz", "--overwrite",
        "--db", "my store.duckdb",
    ]  # fmt: skip


def test_an_error_speaks_of_keywords_in_python_and_of_flags_in_the_shell(cli, project):
    add_run(project.db)
    with pytest.raises(UserError, match="split=") as raised:
        project["run"].calibrate("avg_energy")
    assert "--" not in str(raised.value)
    assert "--split" in cli("calibrate", "run", "--score", "avg_energy", code=2).err


def test_control_characters_in_a_name_do_not_reach_the_terminal(cli, tmp_path):
    message = cli("detect", tmp_path, "\x1b[2Jgone\x07", code=2).err
    assert message.rstrip("\n").isprintable()


@pytest.mark.parametrize("words", [[], ["score"], ["import-logits"], ["export"]])
def test_the_help_shows_no_type_beside_a_switch(cli, words):
    text = cli(*words, "--help").out
    assert "--help" in text
    assert "bool" not in text.lower()


def test_the_public_names():
    assert all(getattr(pipeline, name).__name__ == name for name in pipeline.__all__)
    assert {"Detector", "UserError"} <= set(pipeline.__all__)


def test_the_commands_that_only_read_need_no_heavy_library(db):
    add_run(db, members=1, samples=20)
    script = (
        "import sys; from pipeline.cli import cli\n"
        "for words in (['--help'], ['score', '--help'], ['report'], ['sql', 'FROM runs']):\n"
        "    cli(words, standalone_mode=False)\n"
        "sys.exit(str({'torch', 'sklearn', 'scipy', 'pandas', 'plotly'} & set(sys.modules)))"
    )
    variables = samples.ENVIRONMENT | {"OOD_DB": str(db)}
    done = subprocess.run([sys.executable, "-P", "-c", script], env=variables, capture_output=True)
    assert done.stderr == b"set()\n"


@pytest.mark.parametrize("method", [Project.report, Project.compare, Run.score, Run.rescore])
def test_an_init_written_for_type_checkers_has_the_requests_fields(method):
    tree = ast.parse(inspect.getsource(method.request))
    [stub] = [node.args for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    defaults = map(ast.literal_eval, stub.kw_defaults)
    written = {each.arg: default for each, default in zip(stub.kwonlyargs, defaults, strict=True)}
    assert written == {
        name: each.default
        for name, each in inspect.signature(method).parameters.items()
        if each.kind is each.KEYWORD_ONLY and name not in SETTINGS
    }


def test_the_docstring_and_the_flag_share_their_help():
    [flag] = [each for each in COMMANDS["train"].params if each.opts == ["--outlier-weight"]]
    assert "Args:\n    run: " in Project.train.__doc__
    assert f"\n    outlier_weight: {flag.help}\n" in Project.train.__doc__


def test_a_training_setting_at_its_default_changes_no_hash():
    """So declaring a new setting leaves stored runs as they are."""
    from pipeline.training.settings import TrainSettings

    usual, stated, changed = (
        TrainSettings.resolve({"data": "digits"} | given).deciding
        for given in ({}, {"dropout": 0}, {"dropout": 0.5})
    )
    assert "dropout" not in usual
    assert stated == usual
    assert changed == usual | {"dropout": 0.5}
