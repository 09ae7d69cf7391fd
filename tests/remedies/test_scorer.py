"""The remedies of import-logits work as printed."""

import re

import numpy as np
from scipy import special

from tests.pipeline.imports.test_features import FIT, TEST, check_scores, files

__all__ = ["files"]


def test_the_next_steps(cli, follow):
    np.save("one.npy", TEST["logits"][0])
    done = cli("import-logits", "run", "--id", "one.npy")
    report, app = re.findall("`[^`]+`", done.err.partition("Next:")[2])
    assert "run" in follow(report)[0].out
    follow(app.removesuffix("`") + " --help`")  # or it would not end


def test_probabilities_and_class_names(cli, query):
    names = np.array(["w", "x", "y", "z"])[TEST["labels"]]
    np.savez("p.npz", logits=special.softmax(TEST["logits"], -1), labels=names)
    words = ["import-logits", "run", "--id", "p.npz"]
    words += [re.search("--classes", cli(*words, code=2).err)[0], "w,x,y,z"]
    cli(*words, re.search(r"add (--\w+)", cli(*words, code=2).err)[1])
    assert query("SELECT label FROM samples ORDER BY sample LIMIT 2") == [(0,), (1,)]


def test_replacing_a_run_names_what_it_deletes(cli, follow, query):
    cli("import-logits", "run", "--ood", "far.npz")
    np.save("one.npy", TEST["logits"][0])
    words = ["import-logits", "run", "--id", "one.npy"]
    message = cli(*words, code=2).err
    assert "'far'" in message
    cli(*words, re.search(r"add (--\w+)", message)[1])
    assert query("SELECT dataset FROM datasets") == [("id",)]
    message = cli("import-logits", "run", "--ood", "far.npz", code=2).err
    assert "'id'" in message
    follow(message)
    assert query("FROM runs") == []


def test_replacing_the_fit_data(cli, project):
    cli("import-logits", "run", "--ood", "far.npz", "--fit", "fit.npz")
    fewer = {"features": FIT["features"][:, :200], "labels": FIT["labels"][:200]}
    np.savez("fewer.npz", **fewer)
    words = ["import-logits", "run", "--fit", "fewer.npz"]
    cli(*words, re.search(r"Add (--\w+)", cli(*words, code=2).err)[1])
    check_scores(project["run"], ["avg_fused"], fewer)


def test_damaged_files_are_imported_again(cli, follow, tmp_path):
    cli("import-logits", "run", "--ood", "far.npz", "--fit", "fit.npz")
    for pattern in (
        "weights/*",
        "fit/*/*/*.features.npy",
        "fit/*/labels-*",
        "data/*/*/*.features.npy",
    ):
        for path in tmp_path.glob(f"*.files/runs/*/{pattern}"):
            path.write_bytes(path.read_bytes()[:-200])
        message = cli("score", "run", code=2).err
        follow(re.search("`ood-pipeline import-logits[^`]+`", message)[0], FILE="fit.npz")
    cli("score", "run")
