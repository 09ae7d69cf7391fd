"""Running a line on a store as its user would, and following the remedy that a refusal prints."""

import contextlib
import io
import json
import re
import shlex
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np

from pipeline import Project, UserError
from pipeline.cli import main
from tests.app import headless

_NUMBER = r"(?<![\w.])-?\d+\.\d+(?:e-?\d+)?"
_PRINTED = r"ood-pipeline [^`\n]+|project[.\[][^`\n]+\)"
_RESULTS = (
    "SELECT value FROM scores ORDER BY run, dataset, score, member, sample",
    "SELECT prediction FROM predictions ORDER BY run, dataset, member, sample",
    "SELECT auroc FROM metrics ORDER BY run, dataset, score, member",
    "SELECT auroc FROM ablation ORDER BY run, dataset, score, members",
    "SELECT threshold FROM thresholds ORDER BY run, score, member, members",
    "SELECT threshold FROM class_thresholds ORDER BY run, score, class",
    "SELECT (digest % 9973)::INT FROM samples WHERE digest > 0 ORDER BY run, dataset, sample",
    "SELECT count(left_out)::INT FROM samples GROUP BY run, dataset ORDER BY run, dataset",
)


THRESHOLDS = 4
"""Their place among the results."""


class RefusedError(Exception):
    """The product's own, orderly refusal. Any other exception is a traceback."""


class _Killed(BaseException):
    pass


@dataclass
class User:
    """Someone at a shell and in Python, whose store is `db` and whose objects are `live`."""

    db: Path
    live: dict

    def run(self, line):
        """The numbers that a line shows."""
        if killed := re.fullmatch(r"killed at (\S+): (.*)", line):
            with mock.patch(killed[1], side_effect=_Killed), contextlib.suppress(_Killed):
                self.run(killed[2])
                raise AssertionError(f"{line} was not killed")
            return []
        if line.startswith("page "):
            return self._draw(line.removeprefix("page "))
        shown = self._call(line) if line.startswith("project") else self._type(line)
        if re.match(r"export |project.*\.export", line):
            manifest = json.loads(Path("bundle/bundle.json").read_text())
            return [manifest["threshold"], *(each["flagged"] for each in manifest["rates"])]
        return shown

    def _type(self, line):
        words = shlex.split(line)
        if words[0] != "ood-pipeline":
            words = ["ood-pipeline", *words, "--db", str(self.db)]
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.object(sys, "argv", words),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as stop:
                code = stop.code or 0
        if code:
            assert code == 2, err.getvalue()
            raise RefusedError(err.getvalue().partition("Error: ")[2])
        if words[1] == "audit":  # which may have to leave a check undone, but loses no finding
            return [len(row) for row in out.getvalue().splitlines() if ",finding," in row]
        return [float(each) for each in re.findall(_NUMBER, out.getvalue())]

    def _call(self, line):
        try:
            with warnings.catch_warnings(action="ignore"):
                result = eval(line, self.live | {"project": Project(self.db, quiet=True)})
        except UserError as error:
            raise RefusedError(str(error)) from error
        return result.ravel() if isinstance(result, np.ndarray) else []

    def _draw(self, view):
        module, address = headless.VIEWS.get(view, (view, {}))
        page = headless.draw(self.db, module, **address)
        said = [headless.advice(page), *(each.value for each in page.caption)]
        complaint = "damaged|There is no store|images are missing"
        if complaints := [each for each in said if re.search(complaint, each)]:
            shown = re.sub(r"`(--[\w-]+)`", r"\1", complaints[0])  # a page sets flags as code
            raise RefusedError(shown.replace("\\", "").replace("\u2060", ""))
        drawn = "".join(each.proto.body for each in page.get("html"))
        return [drawn.count("<img "), *map(float, re.findall(_NUMBER, drawn))]

    def results(self):
        """The store's numbers, as any DuckDB client reads them."""
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.execute(f"ATTACH '{self.db}' AS s (READ_ONLY); USE s")
            return [connection.sql(query).fetchnumpy().popitem()[1] for query in _RESULTS]


def overwriting(line):
    return f"{line[:-1]}, overwrite=True)" if line.startswith("project") else f"{line} --overwrite"


def remedy_lines(message, scene):
    """What a user types who reads a refusal: the command in it, or the one that it asks for."""
    message, first, making = message.splitlines()[0], scene.making[0], scene.making
    if printed := re.search(_PRINTED, message):
        line = printed[0]
        if asked := re.search(r"(\w+)'?[ =:]+(SOURCE|FILE)", line):
            line = line.replace(asked[2], scene.given[asked[1]])
        return [line]
    if re.search("Give it again with .*custom.score", message):
        return [line for line in making if re.search("custom.score", line)]
    if re.search("repeat its `register`|Register (it|the model) again", message):
        return [first]
    assert "overwrite" in message, f"No remedy in: {message}"
    return [overwriting(first), *making[1:]]
