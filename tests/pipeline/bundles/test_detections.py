"""What a `Detector` takes beyond files, and gives beyond verdicts."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import Detector, Project, UserError
from tests.monitored import BATCHES, SCORE


@pytest.fixture(scope="module")
def exported(monitored, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "bundle"
    Project(monitored, quiet=True)["run"].export(folder, SCORE, onnx=False)
    return folder, Detector(folder)


def test_confidence_and_conformal_p_equal_their_definitions(exported, monitored, query):
    found = exported[1].detect(monitored.with_name("friday"))
    text = "SELECT confidence FROM predictions WHERE dataset = 'friday' AND member IS NULL"
    stored = query(f"{text} ORDER BY sample", path=monitored)
    np.testing.assert_allclose(found.confidence, np.ravel(stored), rtol=1e-5)
    usual = Project(monitored)["run"].scores(dataset="calibration", score=SCORE)["value"]
    expected = [(1 + (usual >= each).sum()) / 151 for each in found.score]
    assert found.conformal_p.tolist() == pytest.approx(expected)
    assert json.loads(found.to_json()) == found.to_frame().to_dict("records")


def test_threads_share_a_detector_and_keep_their_random_numbers(exported):
    detector, images, draws = exported[1], BATCHES["friday"][:40], []
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(detector.detect, each) for each in images]
        while not calls[-1].done():
            draws.append(torch.randint(2**62, ()).item())
    found = [each.result().score[0] for each in calls]
    np.testing.assert_allclose(found, detector.detect(images).score, rtol=1e-4)
    assert len(set(draws)) == len(draws) > 0


def test_encoded_bytes_and_file_objects_read_as_their_files(exported, monitored):
    detector, path = exported[1], monitored.with_name("friday") / "00h/00.png"
    [expected], data = detector.detect(path).score, path.read_bytes()
    with path.open("rb") as file:
        given = [data, bytearray(data), memoryview(data), io.BytesIO(data), file]
        np.testing.assert_allclose(detector.detect(given).score, [expected] * 5, rtol=1e-4)
    assert detector.detect(data).score.tolist() == [expected]
    for bad in (b"", b"no image", data[:60], io.StringIO("text")):
        with pytest.raises(UserError):
            detector.detect(bad)


def test_the_gallery_has_the_strangest_first_and_only_the_new_images(exported, cli, tmp_path):
    images, page = BATCHES["friday"], tmp_path / "new" / "gallery.html"
    np.save(source := tmp_path / "<b>.npy", images)
    rows = json.loads(cli("detect", exported[0], source, "--html", page, "--format", "json").out)
    assert list(rows[0]) == ["source", "prediction", "class_name", "score", "ood", "input"]
    text = page.read_text()
    pictures = re.findall('base64,([^"]+)', text)
    assert len(pictures) == len(images)
    assert text.count('class="flagged"') == sum(row["ood"] for row in rows)
    assert "<script" not in text
    assert "<b>.npy" not in text
    first = np.array(Image.open(io.BytesIO(base64.b64decode(pictures[0]))), float)
    assert abs(images - first).mean((1, 2, 3)).argmin() == np.argmax([r["score"] for r in rows])
    assert "conformal_p" in cli("detect", exported[0], source, "--all").out
    assert ".html" in cli("detect", exported[0], source, "--html", source, code=2).err


def test_the_gallery_tells_files_of_one_name_apart_by_their_folders(exported, cli, tmp_path):
    folders, page = [tmp_path / "north", tmp_path / "south"], tmp_path / "gallery.html"
    for folder, image in zip(folders, BATCHES["friday"], strict=False):
        folder.mkdir()
        Image.fromarray(image).save(folder / "1.png")
    cli("detect", exported[0], *folders, "--html", page)
    names = re.findall("<small>(.*?)</small>", page.read_text())
    assert sorted(names) == [f"1.png<br>in {folder}" for folder in folders]
