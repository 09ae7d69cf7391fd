"""Heat maps show planted defects where they are, on one scale, in every command and page."""

import base64
import io
import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from pipeline import Detector, Project, UserError
from pipeline.runtime.transform import Transform
from store.heatmaps import MapLayer, heatmap
from tests import one_class
from tests.app.headless import captions, draw, html_with
from tests.pipeline.bundles.test_standalone import script

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")

RUN, SCORE = "spots", "avg_patch_knn"
WIDE, TALL, SPOT = (64, 128), (150, 60), (0.3, 0.62)


def network(patch):
    """Each cell of its feature map sees one square of the input, and nothing else."""
    torch.manual_seed(patch)
    layers = nn.Conv2d(3, 16, patch, patch), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).eval()


def part(shape, seed, spot=None):
    """A reddish texture, with a green square whose centre is at `spot`, in shares of the sides."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 60, (24, 24, 3), np.uint8) + np.uint8([170, 30, 30]))
    pixels = np.array(coarse.resize(shape[::-1]))
    if spot:
        (y, x), half = np.multiply(spot, shape).astype(int), min(shape) // 12
        pixels[y - half : y + half, x - half : x + half] = 0, 255, 0
    return Image.fromarray(pixels)


def write(folder, seeds, spot=None):
    folder.mkdir()
    for seed in seeds:
        part(WIDE, seed, spot).save(folder / f"{seed}.png")
    return folder


def centre(weights):
    """Where the values in the upper half of the range are, in shares of the sides."""
    return (np.argwhere(weights > np.nanmax(weights) / 2).mean(0) + 0.5) / weights.shape


def coloured(drawn):
    """Where a picture of a `part` has the purple of the highest heat."""
    _, green, blue = np.asarray(Image.open(drawn), float).transpose(2, 0, 1)
    return centre(blue - green > 70)


def jpegs(html):
    found = re.findall(r'<img[^>]*? src="data:image/jpeg;base64,(.*?)"', html)
    return [io.BytesIO(base64.b64decode(each)) for each in found]


def scored(run, folder):
    sets = {"fit": "fit", "calibration": "calibration", "id": "id", "unlabelled": "monday"}
    run.score(**{role: folder / name for role, name in sets.items()}, with_="patch_knn")
    run.calibrate(score=SCORE)
    return run


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A store and a bundle of two members, with other grids and other centre crops."""
    folder = tmp_path_factory.mktemp("heatmaps")
    write(folder / "fit", range(20))
    write(folder / "calibration", range(100, 160))
    write(folder / "id", range(200, 210))
    write(folder / "monday", range(300, 303), SPOT)
    run = Project(folder / "ood.duckdb").register(
        RUN, [network(4), network(2)], size=[32, 24], resize=[32, 28], mean=0.5, std=0.25
    )
    scored(run, folder).export(folder / "detector", score=SCORE)
    return folder


@pytest.fixture(scope="module")
def detector(home):
    return Detector(home / "detector")


@pytest.mark.parametrize("seed", range(25))
def test_a_map_undoes_any_preprocessing(seed):
    """With one patch a pixel, the map of a preprocessed ramp is that ramp where it was seen."""
    rng = np.random.default_rng(seed)
    height, width, *size = rng.integers(30, 200, 4).tolist()
    kind = rng.choice(["squash", "letterbox", "round_sides", "floor_margins", "srgb"])
    resize = tuple(size) if kind == "letterbox" else max(size) + int(rng.integers(20))
    step = Transform(tuple(size), resize, (0,) * 3, (1,) * 3, padding=(0,) * 3, **{kind: True})
    ramp = np.add.outer(np.linspace(20, 120, height), np.linspace(0, 120, width)).round()
    grid = step.crop(Image.fromarray(ramp.astype(np.uint8)).convert("RGB"))[..., 0] * 1.0
    shape = height, width
    found = heatmap([MapLayer(1, step.framing, (0, 0), 0, 1)], [grid], shape, shape)
    assert np.nanquantile(abs(found - ramp), 0.8) < 1
    if kind == "letterbox":
        assert not np.isnan(found).any()
    else:
        assert ramp[~np.isnan(found)].min() == pytest.approx(grid.min(), abs=4)


@pytest.mark.parametrize(("shape", "spot"), [(WIDE, SPOT), (TALL, (0.4, 0.75)), ((90, 90), SPOT)])
def test_a_defect_is_found_in_a_turned_photo_and_the_unseen_is_nan(detector, tmp_path, shape, spot):
    exif = Image.Exif()
    exif[0x0112] = 6
    part(shape, 1, spot).rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    found = detector.detect([tmp_path / "a.png", part(shape, 1, spot)], heatmaps=True)
    from_file, from_memory = found.heatmaps
    assert from_file.shape == shape
    assert from_file.dtype == np.float32
    np.testing.assert_allclose(from_file, from_memory, atol=1e-3)
    assert centre(from_file) == pytest.approx(spot, abs=0.04)  # a third of a patch
    seen = ~np.isnan(from_file)
    assert [seen.any(1).sum(), seen.any(0).sum()] == pytest.approx([min(shape)] * 2, abs=1)
    assert centre(seen) == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_onnx_outputs_are_scaled_by_the_calibration_images(home, detector):
    bundle = home / "detector"
    preprocess = onnxruntime.InferenceSession(bundle / "preprocess.onnx")
    images = [np.array(Image.open(each)) for each in (home / "calibration").iterdir()]
    batches = [preprocess.run(None, {"image": each}) for each in images]
    inputs = map(np.concatenate, zip(*batches, strict=True))
    session = onnxruntime.InferenceSession(bundle / "detector.onnx")
    names = [each.name for each in session.get_outputs()]
    assert names == ["prediction", "score", "ood", "patch_distances_0", "patch_distances_1"]
    grids = session.run(names[3:], dict(zip(["images_0", "images_1"], inputs, strict=True)))
    assert [each.shape for each in grids] == [(60, 8, 8), (60, 12, 12)]
    layers = json.loads((bundle / "bundle.json").read_text())["heatmaps"]
    for grid, layer in zip(grids, layers, strict=True):
        assert (grid < layer["low"]).mean() == pytest.approx(0.5, abs=0.01)
        assert (grid.max((1, 2)) > layer["high"]).sum() == 3
        assert f"| {layer['low']!r} | {layer['high']!r} |" in (bundle / "README.md").read_text()
    normal = detector.detect(home / "id", heatmaps=True).heatmaps
    assert np.mean([each > 0.7 for each in normal]) < 0.005
    assert detector.detect(home / "id").heatmaps is None


def test_torch_and_its_rebuild_give_the_same_maps(home, detector, tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("*.onnx")
    copy = shutil.copytree(home / "detector", tmp_path / "copy", ignore=ignored)
    on_torch = Detector(copy)
    monkeypatch.setattr(torch.export, "load", None)
    expected = detector.detect(home / "monday", heatmaps=True).heatmaps[:]
    for each in on_torch, Detector(copy, trust_code=True):
        found = each.detect(home / "monday", heatmaps=True).heatmaps
        np.testing.assert_allclose(found[:], expected, rtol=1e-3, atol=0.01)


def test_files_are_distinct_never_replaced_and_never_read_as_images(home, cli, tmp_path):
    first, second = (write(tmp_path / name, [7], SPOT) for name in "ab")
    (table := first / "list.csv").write_text("path\n../b/7.png\n")
    arguments = "detect", home / "detector", first, second, table, "--heatmaps", second / "maps"
    assert "Wrote 3 heat maps" in cli(*arguments, "--html", tmp_path / "page.html").err
    *maps, key = sorted((second / "maps").iterdir())
    assert [each.name.removesuffix(".heatmap.png") for each in (*maps, key)] == [
        "000000-7.png", "000001-7.png", "000002-b_7.png", "key",
    ]  # fmt: skip
    page = (tmp_path / "page.html").read_text()
    assert "ood-key" in page
    for each in (*maps, *jpegs(page)):
        assert Image.open(each).size == WIDE[::-1]
        assert coloured(each) == pytest.approx(SPOT, abs=0.05)
    assert "is not empty" in cli(*arguments, code=2).err
    assert "Cannot write" in cli(*arguments[:-1], table, code=2).err
    done = script(home / "detector", second, "--heatmaps", tmp_path / "new")
    assert "Left out 4 files" in done.stderr
    assert (tmp_path / "new" / maps[0].name).read_bytes() == maps[0].read_bytes()


def test_inputs_that_skip_preprocessing_get_maps_of_their_own_size(home, project, tmp_path):
    found = project.detect(home / "detector", "gaussian::sample=2", heatmaps=tmp_path / "maps")
    assert [each.shape for each in found.heatmaps] == [(32, 32)] * 2
    assert found.heatmaps.overlay(1).size == (32, 32)
    assert len(list((tmp_path / "maps").iterdir())) == 3


def test_the_pages_draw_what_the_bundle_does(home, detector, monkeypatch):
    database, shown = home / "ood.duckdb", []
    monkeypatch.setattr("streamlit.image", lambda jpeg, **_: shown.append(jpeg))
    draw(database, "review")
    found = detector.detect(home / "monday", heatmaps=True)
    expected = np.asarray(found.heatmaps.overlay(int(found.score.argmax())), float)
    assert abs(np.asarray(Image.open(io.BytesIO(shown[0]))) - expected).mean() < 3
    # A thumbnail is the first member's crop: the middle half of the columns.
    page = draw(database, "unlabelled")
    assert coloured(jpegs(html_with(page, "ood-sample"))[0]) == pytest.approx([0.3, 0.74], abs=0.05)
    assert html_with(draw(database, "samples", samples="nearest"), "ood-key")
    plain = draw(database, "unlabelled", heatmaps="0")
    assert np.asarray(Image.open(jpegs(html_with(plain, "ood-sample"))[0]))[..., 2].max() < 125


def test_a_page_outlives_lost_distances(home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("*distances*"))
    assert "No heat maps" in captions(draw(copy / "ood.duckdb", "review"))


def test_shifted_and_mirrored_views_of_a_squashed_image_agree(home, project, tmp_path):
    run = project.register("one", network(2), size=32, squash=True, mean=0.5, std=0.25)
    views = scored(run.expand("views", by="views", members=4), home)
    views.calibrate(score="patch_knn", member=4)
    detector = views.export(tmp_path / "b", score="patch_knn", member=4, onnx=False)
    [found] = detector.detect(part(TALL, 0, SPOT), heatmaps=True).heatmaps
    assert centre(found) == pytest.approx(SPOT, abs=0.02)
    assert np.isnan(found).mean() < 0.3


@pytest.mark.slow
def test_the_remedy_for_no_patches_works(
    one_class_db, one_class_bundle, cli, follow, db, monkeypatch
):
    shutil.copytree(one_class_db.parent, db.parent, dirs_exist_ok=True)
    monkeypatch.chdir(db.parent)
    follow(cli("detect", one_class_bundle, "defects", "--heatmaps", "maps", code=2).err)
    assert "Wrote 30 heat" in cli("detect", "patch-detector", "defects", "--heatmaps", "maps").err


def test_a_detector_with_no_patches_refuses(one_class_bundle, tmp_path):
    with pytest.raises(UserError, match=f"{one_class.SCORE}, uses no patches"):
        Detector(one_class_bundle).detect(part(WIDE, 0), heatmaps=tmp_path / "maps")
    assert not (tmp_path / "maps").exists()
