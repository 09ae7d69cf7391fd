"""The tutorial's commands, run as they are written."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import torch

from tests import samples

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"
CLASSES = ("cat", "dog", "rabbit")


def write_what_the_reader_has(folder):
    (folder / "nets.py").write_text(f"{samples.NETS}\nbuild = Tiny\n")
    for seed in (1, 2):
        torch.save(samples.tiny_network(seed).state_dict(), folder / f"seed{seed}.pt")
    for seed, (name, count) in enumerate({"train": 240, "val": 90, "test": 60}.items()):
        images, labels = samples.make_images(count, seed, 32)
        names = [f"{CLASSES[label]}/{place}.png" for place, label in enumerate(labels)]
        samples.write_folder(folder / name, images, names)
    static = np.random.default_rng(0).integers(0, 256, (20, 40, 40, 3), np.uint8)
    samples.write_folder(folder / "strangers", static, [f"{place}.png" for place in range(20)])


def test_it_leads_from_checkpoints_to_a_detector(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_what_the_reader_has(tmp_path)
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
    assert flagged == names["found"].ood.tolist() == [True] * 20
    assert "avg_knn" in Path("report.html").read_text()
