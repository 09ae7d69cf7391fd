"""Every command that the analyses and the pages print for an unfinished run works as printed.

Each test starts from one state of a store, gathers what all its reading commands and pages print,
and runs each printed command on a fresh copy.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline import Project
from tests.app.headless import draw
from tests.samples import make_images, write_models, write_noise, write_npz
from tests.stored import copy_store
from tests.synthetic import make_logits

PRINTED = re.compile(r"`ood-pipeline ([^`]+)`|(?<![`\w])ood-pipeline ([^`\n]+)$", re.M)
IMAGES = {
    "--id": "test.npz", "--calibration": "held.npz", "--fit": "train.npz", "--data": "train.npz",
    "--ood": "other.npy", "--unlabelled": "other.npy",
}  # fmt: skip
READING = [
    "report", "report run", "report run --by class", "compare run", "drift run",
    "audit run --format csv", "gate run --score avg_msp --min auroc=0", "rescore run",
    "calibrate run --score avg_msp", "export run detector --score avg_msp --no-onnx", "score run",
    "rescore run --with odin", "rescore run --with all",
]  # fmt: skip
PAGES = [
    ("overview", {}), ("curves", {}), ("distributions", {"split": "right"}), ("ensemble", {}),
    ("threshold", {}), ("reliability", {}), ("reliability", {"reliability": "corruptions"}),
    ("samples", {}), ("slices", {}), ("unlabelled", {}), ("review", {}), ("map", {}),
]  # fmt: skip


def registered(project, **scored):
    run = project.register("run", write_models(Path(), 1)[0], size=16, mean=0.5, std=0.25)
    if scored:
        run.score(**scored)


def without_labels(project):
    np.save("bare.npy", make_images(120, 1)[0])
    registered(project, id="bare.npy", ood="far.npy", unlabelled={"new": "other.npy"})


def grown(project):
    """Its second member has yet to score."""
    asked = {"data": "train.npz", "arch": "nets.py:Tiny", "size": 16, "epochs": 1}
    project.train("run", members=1, **asked).score(id="test.npz", ood="far.npy")
    project.train("run", members=2, **asked)


STATES = {
    "unscored": registered,
    "without labels": without_labels,
    "grown": grown,
    "logits": lambda p: p.import_logits("run", ood={"far": "--ood.npy"}),
    "scores": lambda p: p.import_scores("run", "id.csv", higher="ood"),
    "bare scores": lambda p: p.import_scores("run", ood="far.txt", score="msp", higher="ood"),
}


def write_inputs():
    for seed, name in enumerate(("train", "test", "held")):
        write_npz(f"{name}.npz", 30, seed)
    write_noise("far.npy")
    write_noise("other.npy", seed=5)
    for seed, flag in enumerate(("--id", "--calibration", "--ood")):
        np.save(f"{flag}.npy", make_logits(1, 130, 3, 5, seed)[0])
    logits, labels = make_logits(1, 130, 3, 5, 9)
    np.savez("labelled.npz", logits=logits, labels=labels)
    values = np.random.default_rng(0).random(130)
    Path("id.csv").write_text("dataset,msp\n" + "".join(f"id,{v}\n" for v in values))
    np.savetxt("far.txt", 2 + values)
    np.savetxt("bare.txt", values / 2)
    Path("more.csv").write_text("dataset,msp\n" + "".join(f"far,{1 + v}\n" for v in values))


def filled(line):
    """The words of a printed command, with a value for each placeholder."""
    words = shlex.split(line)
    values = {"NAME": "new", "RUN": "new", "FILE.npz": "labelled.npz"}
    for place, (flag, word) in enumerate(zip(["", *words], words, strict=False)):
        if word == "SOURCE":
            words[place] = IMAGES[flag]
        elif word == "FILE":
            table = "more.csv" if flag in ("run", "--ood") else "bare.txt"
            own = {"import-scores": table, "register": "nets.py:Tiny=m0.pt"}
            words[place] = own.get(words[0], f"./{flag}.npy")
    words += {"app": ["--help"], "train": ["--epochs", "1"]}.get(words[0], [])  # to end soon
    return [values.get(word, word) for word in words]


def on_page(db, module, address):
    page = draw(db, module, **address)
    texts = [each.value for each in (*page.info, *page.warning, *page.caption, *page.code)]
    return "\n".join(texts)


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
@pytest.mark.parametrize("state", STATES)
def test_every_printed_command_runs(state, cli, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    write_models(Path(), 1)
    STATES[state](Project(db, quiet=True))
    copy_store(db, kept := tmp_path / "kept")
    content = kept.read_bytes()

    def restore():
        shutil.rmtree("detector", ignore_errors=True)
        if db.read_bytes() != content:
            db.unlink()
            shutil.rmtree(f"{db}.files")
            copy_store(kept, db)

    texts = [on_page(db, *each) for each in PAGES]
    for line in READING:
        result = cli(*line.split(), code=None)
        texts += [result.out, result.err]
        restore()
    lines = {a or b for text in texts for a, b in PRINTED.findall(text)}
    lines = {line.partition(" --db")[0] for line in lines if " " in line.partition(" --db")[0]}
    assert len(lines) >= 4
    if state != "without labels":  # thirty corrupted sets are scored once
        lines = {line for line in lines if "--corrupt" not in line}
    # The steps after drift depend on one another, and test_new_site runs them in order.
    for line in sorted(line for line in lines if "run-v2" not in line):
        cli(*filled(line))
        restore()
