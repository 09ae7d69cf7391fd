"""`train` decodes no more than its steps need, and still records and checks every image."""

import hashlib
import shutil
import time

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from safetensors.torch import load_file

from pipeline import Project, UserError
from pipeline.runtime.prefetching import MANY_IMAGES
from pipeline.training.loop import NetworkWithLoss
from pipeline.training.plan import TrainingPlan
from tests.gpu.counting import counting
from tests.samples import make_images, write_folder

COUNT, BATCH, STEPS = MANY_IMAGES + 14, 50, 5
"""Each epoch drops 20 images."""
OUTLIERS, OUTLIER_BATCH = 60, 4
"""Each epoch draws 20 of them."""
SETTINGS = {"augment": "resized-crop", "size": 8, "batch_size": BATCH, "learning_rate": 0.01}
SETTINGS |= {"members": 1, "epochs": 2, "device": "cpu"}
EXPOSURE = {"method": "oe", "outlier_batch_size": OUTLIER_BATCH}
NORMALISED = {"mean": 0.5, "std": 0.25}

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


def write_set(folder, count, seed):
    images, labels = make_images(count, seed)
    names = [f"{label}/{folder.name}{n}.png" for n, label in enumerate(labels)]
    return write_folder(folder, images, names)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder, counts = tmp_path_factory.mktemp("sets"), (COUNT, OUTLIERS, 9)
    pairs = zip(("data", "outliers", "validation"), counts, strict=True)
    return {name: write_set(folder / name, count, count) for name, count in pairs}


@pytest.fixture
def train(project, sets, monkeypatch):
    monkeypatch.setenv("OOD_WORKERS", "2")
    return lambda run="run", **given: project.train(run, **SETTINGS | EXPOSURE | sets | given)


@pytest.fixture
def steps(monkeypatch):
    """A list that gets an item at each training step."""
    taken, forward = [], NetworkWithLoss.forward
    monkeypatch.setattr(NetworkWithLoss, "forward", lambda *x: taken.append(1) or forward(*x))
    return taken


def decodes(counts, folder):
    return np.array(
        [counts.decodes[f"{each.parent.name}/{each.name}"] for each in folder.rglob("*.png")]
    )


def assert_recorded(query, *folders):
    """Every image is stored with the hash of its pixels, as Pillow reads them."""
    expected = {}
    for folder in folders:
        for path in folder.rglob("*.png"):
            pixels = np.asarray(Image.open(path))
            digest = hashlib.sha1(str(pixels.shape).encode() + pixels.tobytes()).digest()
            expected[str(path.relative_to(folder))] = int.from_bytes(digest[:8], "little")
    assert dict(query("SELECT source, digest FROM images WHERE run = 'run'")) == expected


def test_one_pool_decodes_each_image_once_an_epoch(train, sets, query):
    with counting() as counts:
        train(members=2, **NORMALISED)
    data, outliers, validation = (decodes(counts, each) for each in sets.values())
    # The first epoch also decodes, for their hashes, the images that it does not draw.
    assert data.sum() <= COUNT + 3 * STEPS * BATCH
    assert outliers.sum() <= OUTLIERS + 3 * STEPS * OUTLIER_BATCH
    assert (max(*data, *outliers), set(validation)) == (4, {1})
    # Opening a large folder checks its files, and decodes none.
    assert ["check" in each for each in counts.pools] == [True, False]
    assert_recorded(query, sets["data"], sets["outliers"])


def test_decoding_runs_ahead_of_each_member_and_epoch(project, sets, monkeypatch):
    """A run that grows has its hashes, so it decodes only for its steps."""
    project.train("run", data=sets["data"], **SETTINGS | NORMALISED)
    build, forward, ahead = TrainingPlan.initial_network, NetworkWithLoss.forward, []

    def once_ahead(function, steps_taken):
        """Hold up `function` until more is decoded than those steps need."""

        def held_up(*arguments):
            needed, deadline = next(steps_taken) * BATCH, time.monotonic() + 5
            while len(counts.decoded_so_far()) <= needed and time.monotonic() < deadline:
                time.sleep(0.01)
            ahead.append(len(counts.decoded_so_far()) > needed)
            return function(*arguments)

        return held_up

    # The last step has nothing to run ahead to.
    taken = iter([*range(1, 4 * STEPS), 0])
    monkeypatch.setattr(TrainingPlan, "initial_network", once_ahead(build, iter([0, 2 * STEPS])))
    monkeypatch.setattr(NetworkWithLoss, "forward", once_ahead(forward, taken))
    with counting() as counts:
        project.train("run", members=3, device="cpu")
    assert ahead == [True] * (2 + 4 * STEPS)
    assert counts.decodes.total() == 4 * STEPS * BATCH


def test_shifts_need_one_decode_for_all_epochs(train, sets, query):
    with counting() as counts:
        train(members=2, augment="flip-crop", **NORMALISED)
    assert list(counts.decodes.values()) == [1] * (COUNT + OUTLIERS + 9)
    assert len(counts.pools) == 2
    assert_recorded(query, sets["data"], sets["outliers"])


def test_the_mean_comes_from_a_small_sample(train, sets, project):
    with counting() as counts:
        train(epochs=1)
    assert decodes(counts, sets["data"]).sum() == COUNT + 128
    assert len(counts.pools) == 2
    [mean] = project.sql("SELECT (config->'mean')::DOUBLE[] AS mean FROM runs")["mean"]
    assert mean == pytest.approx((make_images(COUNT, COUNT)[0] / 255).mean((0, 1, 2)), abs=0.01)


@pytest.fixture(scope="module")
def undisturbed(sets):
    """The weights of two members."""
    project = Project(sets["data"].with_name("ood.duckdb"), quiet=True)
    project.train("run", **SETTINGS | EXPOSURE | sets | {"members": 2})
    return [load_file(each) for each in sorted(project.db.parent.rglob("chain-*/*.safetensors"))]


def test_a_resumed_training_has_the_same_weights_and_all_hashes(
    train, sets, query, weights, interrupted, undisturbed
):
    with interrupted("epoch 1/"), pytest.raises(KeyboardInterrupt):
        train(members=2)
    train(members=2)
    torch.testing.assert_close(weights("run"), undisturbed, rtol=0, atol=0)
    assert_recorded(query, sets["data"], sets["outliers"])


def test_a_chain_is_unaffected_by_the_divergence_of_the_one_before(
    train, sets, query, weights, monkeypatch, undisturbed
):
    build = TrainingPlan.initial_network

    def first_is_broken(plan, chain):
        network = build(plan, chain)
        next(network.parameters()).data.mul_(torch.nan if chain == 1 else 1)
        return network

    monkeypatch.setattr(TrainingPlan, "initial_network", first_is_broken)
    with pytest.raises(UserError, match="Chain 1 diverged in epoch 1"):
        train(members=2)
    torch.testing.assert_close(weights("run"), undisturbed[1:], rtol=0, atol=0)
    assert_recorded(query, sets["data"], sets["outliers"])


def test_cached_pixels_in_other_colours_keep_the_hashes_of_their_files(project, query, tmp_path):
    # Swapping the tags of two primaries gives a profile that changes every colour.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ").replace(b"_XYZ", b"gXYZ")
    data = write_set(tmp_path / "data", 12, 0)
    for path in data.rglob("*.png"):
        Image.open(path).copy().save(path, icc_profile=profile)
    project.train("run", data=data, cache_decoded=True, **SETTINGS | {"batch_size": 5})
    assert_recorded(query, data)


def test_a_damaged_image_that_no_step_draws_is_refused_before_anything_is_saved(
    train, sets, steps, db, tmp_path
):
    outliers = shutil.copytree(sets["outliers"], tmp_path / "outliers")
    # Its end is whole, so only decoding shows the damage.
    content = (path := outliers / "0/outliers3.png").read_bytes()
    path.write_bytes(content[:60] + bytes(40) + content[100:])
    with pytest.raises(UserError, match=r"outliers3\.png is truncated or damaged"):
        train(outliers=outliers, outlier_batch_size=1)
    assert len(steps) == STEPS
    assert not db.exists()
    assert not list(tmp_path.rglob("chain-*"))
    train(outliers=outliers, outlier_batch_size=1, skip_unreadable=True)


@pytest.mark.parametrize(("suffix", "steps_taken"), [(".png", 0), (".bmp", STEPS)])
def test_validation_on_training_images_is_refused_before_anything_is_saved(
    train, sets, steps, db, tmp_path, suffix, steps_taken
):
    """Copies of the files are known at once, and other files of the same pixels after an epoch."""
    for path in [*sets["data"].rglob("data?.png"), *sets["outliers"].rglob("*.png")]:
        copy = (tmp_path / "held" / path.parent.name / path.name).with_suffix(suffix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(copy)
    with pytest.raises(UserError, match="70 of the 70 images of validation= are training images"):
        train(validation=tmp_path / "held")
    assert len(steps) == steps_taken
    assert not db.exists()
    assert not list(tmp_path.rglob("chain-*"))
