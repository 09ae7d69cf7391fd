"""The remedies that sources and score tables print work as printed."""

import re
import shlex

import numpy as np
import pytest

from tests.pipeline.data.making import opened, origins
from tests.pipeline.imports.score_files import auroc, write_csv
from tests.samples import NETS, PREPROCESS, make_images, tiny_network, write_folder

OOD = ("--higher", "ood")


@pytest.fixture
def register(cli, tmp_path):
    import torch

    (tmp_path / "nets.py").write_text(NETS)
    torch.save(tiny_network(0).state_dict(), tmp_path / "w.pt")
    model = f"{tmp_path}/nets.py:Tiny={tmp_path}/w.pt"
    return lambda name, *more: cli("register", name, "--model", model, *PREPROCESS, *more)


def flag(name, message):
    return [shlex.split(each) for each in re.findall(rf"--{name} \S*[^\s.,]", message)]


@pytest.mark.parametrize("form", ["txt", "csv", "npz"])
def test_negative_labels_are_not_scored_as_id(cli, register, query, tmp_path, form):
    images, labels = make_images(12)
    labels = np.r_[labels[:8], -1, -1, -1, np.nan]
    names = [f"{row}.png" for row in range(12)]
    write_folder(tmp_path, images, names)
    texts = ["" if np.isnan(each) else int(each) for each in labels]
    path = tmp_path / f"test.{form}"
    if form == "npz":
        np.savez(path, images=images, labels=labels)
    elif form == "csv":
        write_csv(path, "path,label", zip(names, texts, strict=True))
    else:
        path.write_text("".join(f"{n} {text}\n" for n, text in zip(names, texts, strict=True)))
    register("r")
    role = {"txt": ["--id"], "csv": ["--calibration"], "npz": ["--ignore-labels", "--id"]}[form]
    said = cli("score", "r", *role, path, code=2).err
    assert "negative label in 3 rows" in said
    assert query("FROM datasets") == []
    without, only = re.findall(r"::\w+=-1", said)
    if form != "txt":
        assert origins(opened(f"{path}{only}")) == origins(opened(path))[8:11]
        return
    cli("score", "r", "--id", f"{path}{without}", "--ood", f"marked={path}{only}")
    assert query("SELECT dataset, samples FROM datasets ORDER BY 1") == [("id", 9), ("marked", 3)]


def test_an_order_of_classes_in_doubt_is_stated_at_registration(cli, register, query, tmp_path):
    classes = ["grade1", "grade2", "grade10"]
    images, labels = make_images(6)
    write_folder(tmp_path / "id", images, [f"{classes[y]}/{n}.png" for n, y in enumerate(labels)])
    register("r")
    _, as_timm = flag("classes", cli("score", "r", "--id", tmp_path / "id", code=2).err)
    register("named", *as_timm)
    cli("score", "named", "--id", tmp_path / "id")
    for source, label in query("SELECT source, label FROM samples"):
        assert source.startswith(f"{classes[label]}/")


def test_a_folder_that_is_listed_otherwise_is_scored_again(cli, register, query, tmp_path):
    folder, images = tmp_path / "id", make_images(4)[0]
    write_folder(folder, images[:3], ["b.png", "c.png", "d.png"])
    register("r")
    cli("score", "r", "--id", folder)
    energies = "SELECT source, value FROM scores JOIN samples USING (run, dataset, sample) "
    energies += "WHERE score = 'energy' AND member = 1"
    before = dict(query(energies))
    write_folder(folder, images[3:], ["a.png"])
    (folder / "a.png").rename(folder / "a")
    assert "have changed" in cli("score", "r").err
    after = dict(query(energies))
    assert after == pytest.approx(before | {"a": after["a"]}, abs=1e-5)


SCORES = np.random.default_rng(0).normal(size=20)


def test_negative_labels_in_a_score_table(cli, query, tmp_path):
    labels = [0, 1] * 6 + [-1] * 8
    path = write_csv(tmp_path / "test.csv", "label,energy", zip(labels, SCORES, strict=True))
    said = cli("import-scores", "r", "--id", path, *OOD, code=2).err
    [column] = flag("column", said.replace("HEADING", "label"))
    cli("import-scores", "r", path, *OOD, *column)
    assert query("SELECT auroc FROM metrics") == [(pytest.approx(auroc(SCORES[:12], SCORES[12:])),)]


def test_an_unexplained_column_of_a_headless_table(cli, query, tmp_path):
    path = tmp_path / "test.csv"
    path.write_text("".join(f"{x};{int(row >= 12)}\n" for row, x in enumerate(SCORES)))
    said = cli("import-scores", "r", "--id", path, *OOD, code=2).err
    as_label, as_mark = flag("column", said)
    cli("import-scores", "r", path, *OOD, *as_mark)
    assert query("SELECT auroc FROM metrics") == [(pytest.approx(auroc(SCORES[:12], SCORES[12:])),)]
    cli("import-scores", "labelled", "--id", path, *OOD, *as_label)
    cli("import-scores", "ignored", "--id", path, *OOD, *flag("ignore", said)[0])


def test_score_files_that_cannot_belong_together(cli, tmp_path):
    def table(name, score, predictions):
        return write_csv(tmp_path / name, f"pred,{score}", zip(predictions, SCORES, strict=False))

    first = table("a.csv", "energy", [0, 1] * 10)
    said = cli(
        "import-scores",
        "r",
        "--id",
        first,
        "--ood",
        table("copy.csv", "energy", [0] * 20),
        *OOD,
        code=2,
    ).err
    assert "very same values" in said
    cli("import-scores", "r", "--id", first, *OOD)
    other = table("b.csv", "knn", [1, 0] * 10)
    assert "100% of the" in cli("import-scores", "r", "--id", other, *OOD, code=2).err
    shorter = table("c.csv", "knn", [0, 1] * 5)
    said = cli("import-scores", "r", "--id", shorter, *OOD, code=2).err
    assert "--overwrite to replace it, which also deletes its 'energy'" in said


def test_commands_in_score_import_errors(cli, follow, register, query, tmp_path):
    register("r")
    path = write_csv(tmp_path / "a.csv", "energy", zip(SCORES))
    follow(cli("import-scores", "r", "--id", path, *OOD, code=2).err)
    cli("import-scores", "r", "--id", path, *OOD)
    np.savez(logits := tmp_path / "s.npz", logits=10 * SCORES.reshape(10, 2))
    follow(cli("import-scores", "s", "--id", logits, code=2).err, FILE=logits)
    np.savez(conf := tmp_path / "t.npz", conf=SCORES.reshape(10, 2))
    said = cli("import-scores", "t", "--id", conf, code=2).err
    follow(said, RUN="t", FILE=logits)
    assert query("SELECT run FROM runs ORDER BY 1") == [("r",), ("s",), ("t",)]
