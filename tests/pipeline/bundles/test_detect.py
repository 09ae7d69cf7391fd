"""`detect` and `Detector` on new files, folders and arrays."""

import csv
import hashlib
import io
import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import Detector, UserError
from tests import samples


def rows_of(result):
    return list(csv.DictReader(io.StringIO(result.out)))


def test_detect_repeats_the_stored_scores_in_input_order(cli, bundle, stored, tmp_path):
    images = np.load(bundle.parent / "id.npz")["images"]
    photos = samples.write_folder(tmp_path / "photos", images[:3], ["b.png", "=a.png", "c/d.png"])
    sources = [photos / "b.png", bundle.parent / "static.npy", "gaussian::count=10", photos]
    result = cli("detect", bundle, *sources, "--format", "csv", "--batch-size", 7, "--spreadsheet")
    rows, inliers = rows_of(result), stored("id")
    expected = [
        inliers[0],
        *stored("static"),
        *stored("gaussian"),
        *(inliers[i] for i in (1, 0, 2)),
    ]
    assert [float(row["score"]) for row in rows] == pytest.approx(expected, abs=1e-5)
    assert [row["source"] for row in rows[:2]] == ["b.png", "static.npy[0]"]
    assert [row["source"] for row in rows[-3:]] == ["'=a.png", "b.png", "c/d.png"]
    assert rows[-1]["input"] == str(photos)
    assert {row["class_name"] == "abc"[int(row["prediction"])] for row in rows} == {True}
    threshold = json.loads((bundle / "bundle.json").read_text())["threshold"]
    assert [row["ood"] == "true" for row in rows] == [each >= threshold for each in expected]


def test_a_batch_says_whether_the_guarantee_explains_its_alarms(cli, bundle):
    clean = cli("detect", bundle, bundle.parent / "id.npz", "--fail-on-excess", "--format", "json")
    flagged = sum(row["ood"] for row in json.loads(clean.out))
    assert f"Flagged {flagged} of 90" in clean.err
    assert "no more than the guarantee of 5%" in clean.err
    static = bundle.parent / "static.npy"
    assert "): more than the guarantee" in cli("detect", bundle, static).err
    cli("detect", bundle, static, "--fail-on-excess", code=1)


def test_the_test_for_excess_alarms_counts_a_video_once(cli, bundle, tmp_path):
    noise = np.load(bundle.parent / "static.npy")[:8]
    names = [f"video1/{frame}.png" for frame in range(8)]
    frames = samples.write_folder(tmp_path / "frames", noise, names)
    said = cli("detect", bundle, frames, "--fail-on-excess").err
    assert "Flagged 8 of 8" in said
    assert (
        "(p = 0.05). That test counts each video, group or repeated image once: 1 in all." in said
    )
    cli("detect", bundle, f"{frames}::together=none", "--fail-on-excess", code=1)
    assert "(p = 0.05)" in cli("detect", bundle, *[frames / names[0]] * 8, "--fail-on-excess").err


def test_an_unreadable_image_stops_detect_before_any_row(cli, bundle, tmp_path):
    photos = samples.write_folder(tmp_path / "photos", samples.make_images(1)[0], ["good.png"])
    (photos / "bad.png").write_bytes(b"")
    arguments = ["detect", bundle, bundle.parent / "id.npz", photos, "--format", "csv"]
    refused = cli(*arguments, code=2)
    assert ("bad.png" in refused.err, refused.out) == (True, "")
    skipped = cli(*arguments, "--skip-unreadable")
    assert ("bad.png" in skipped.err, len(rows_of(skipped))) == (True, 91)


def test_every_form_of_an_image_gets_the_same_score(bundle, stored):
    detector, images = Detector(str(bundle)), np.load(bundle.parent / "id.npz")["images"][:5]
    pictures = [Image.fromarray(each) for each in images]
    turned = [each.transpose(Image.ROTATE_90) for each in pictures]
    for each in turned:
        each.getexif()[0x0112] = 6
    forms = [
        images,
        images / 255,
        torch.tensor(images).permute(0, 3, 1, 2),
        torch.tensor(images).permute(0, 3, 1, 2).bfloat16(),
        list(images),
        [each.convert("RGBA") for each in pictures],
        turned,
    ]
    for form in forms:
        assert detector.detect(form).score == pytest.approx(stored("id")[:5], abs=1e-5)
    grey = images[0, ..., 0]
    found = detector.detect([grey, Image.fromarray(grey.astype(np.uint16) * 257)])
    assert found.score[0] == pytest.approx(found.score[1], abs=1e-6)
    assert found.source == ["images[0]", "images[1]"]
    assert (len(detector.detect([])), detector.detect([]).excess) == (0, False)
    static = detector.detect(bundle.parent / "static.npy")
    assert static.excess
    assert static.ood.tolist() == (static.score >= detector.threshold).tolist()
    for bad, cause in [
        (samples.as_input(images), "span neither 0 to 1 nor 0 to 255"),
        (7, "Give a path"),
    ]:
        with pytest.raises(UserError, match=cause):
            detector.detect(bad)


def test_random_augmentation_is_refused(bundle):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return Image.fromarray(torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy())

    with pytest.raises(UserError, match="Remove the random augmentation"):
        Detector(bundle).detect(Noisy())


def test_a_damaged_or_newer_bundle_is_refused(cli, bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    manifest, program = json.loads((folder / "bundle.json").read_text()), folder / "detector.pt2"

    def refusal(**changes):
        (folder / "bundle.json").write_text(json.dumps(manifest | changes))
        return cli("detect", folder, "gaussian::count=1", code=2).err

    assert "not a bundle" in cli("detect", tmp_path, "gaussian", code=2).err
    assert "Upgrade" in refusal(format=4, inputs="anything")
    assert "damaged, at 'inputs'" in refusal(inputs=[])
    with zipfile.ZipFile(program, "a") as archive:
        archive.writestr("archive/data/weights/model.pt", b"stands for a pickle")
    assert "not the file that was exported" in refusal()
    digest = hashlib.sha256(program.read_bytes()).hexdigest()
    (folder / "detector.onnx").unlink()  # so that the program is needed
    assert "pickled" in refusal(files=manifest["files"] | {"detector.pt2": digest})


@pytest.mark.parametrize("score", ["avg_energy", pytest.param("avg_knn", marks=pytest.mark.slow)])
def test_real_checkpoints_from_calibration_to_detection(
    real_data, cli, db, stored, tmp_path, score
):
    nets, test = real_data / "cifar10-resnets", real_data / "cifar10-test.npz"
    model = f"{nets}/nets.py:resnet20={nets}/resnet20.th"
    normal = ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
    cli("register", "r", "--model", model, "--size", 32, *normal)
    held, rest = f"{test}::part=0-200", f"{test}::part=200-500"
    fit = ["--fit", f"{real_data}/cifar10-train-15k.npz::sample=300"] * (score == "avg_knn")
    cli("score", "r", "--calibration", held, "--id", rest, *fit)
    found = json.loads(cli("calibrate", "r", "--score", score, "--format", "json").out)
    cli("export", "r", tmp_path / "bundle", "--score", score)
    expected = stored("id", score, path=db)
    db.unlink()
    shutil.rmtree(f"{db}.files")
    rows = json.loads(cli("detect", tmp_path / "bundle", rest, "--format", "json").out)
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-4)
    assert sum(row["ood"] for row in rows) == found["rates"][0]["flagged"] < 0.08 * 300


def test_onnxruntime_serves_while_its_file_is_whole(bundle, stored, tmp_path, monkeypatch):
    folder, images = shutil.copytree(bundle, tmp_path / "copy"), bundle.parent / "id.npz"
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "load", lambda _: pytest.fail("The program was loaded"))
        on_onnxruntime = Detector(folder).detect(images)
    with (folder / "detector.onnx").open("ab") as file:
        file.write(b"damage")
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda *_: pytest.fail("It was used"))
    on_torch = Detector(folder).detect(images)
    for found in (on_onnxruntime, on_torch):
        assert found.score == pytest.approx(stored("id"), abs=1e-5)
    assert on_onnxruntime.confidence == pytest.approx(on_torch.confidence, abs=1e-5)
    assert on_onnxruntime.prediction.tolist() == on_torch.prediction.tolist()


def test_many_images_keep_their_order_on_several_cores(bundle):
    images, detector = samples.make_images(700, seed=9)[0], Detector(bundle)
    expected = np.concatenate([detector.detect(part).score for part in np.split(images, 7)])
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert detector.detect(images).score == pytest.approx(expected, abs=1e-5)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
