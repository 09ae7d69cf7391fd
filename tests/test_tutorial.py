"""The tutorial's commands, run as they are written."""

import csv
import re
import shlex
from pathlib import Path

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_it_leads_from_nothing_to_a_detector(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for kind, block in re.findall(r"```(sh|python)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if kind == "python":
            exec(block, names)
            continue
        for line in block.replace("\\\n", "").splitlines():
            command, _, target = line.partition(" > ")
            program, *arguments = shlex.split(command)
            assert program == "ood-pipeline"
            printed = cli(*arguments).out
            if target:
                Path(target).write_text(printed)
    with Path("verdicts.csv").open() as file:
        flagged = [row["ood"] == "true" for row in csv.DictReader(file)]
    assert flagged == names["found"].ood.tolist()
    assert sum(flagged) > len(flagged) / 2
    assert "avg_fused" in Path("report.html").read_text()
