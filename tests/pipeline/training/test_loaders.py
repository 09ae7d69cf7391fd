from contextlib import closing

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from pipeline.data.preprocess import Preprocess
from pipeline.data.references import data_ref
from pipeline.distributed import Subgroup
from pipeline.progress import Progress
from pipeline.training import loaders
from pipeline.training.augmentation import random_box
from pipeline.training.batches import shuffle
from tests.samples import as_input, make_images, write_npz

CPU, PREPROCESS = torch.device("cpu"), Preprocess(size=16, resize=16, mean=0, std=1)


@pytest.fixture
def source(tmp_path):
    return data_ref(write_npz(tmp_path / "train.npz")).open()


def steps(count=6, subgroup=None):
    chosen = shuffle(60, 20, count, np.random.default_rng(0), subgroup or Subgroup())
    return [loaders.BatchSpec(*each) for each in zip(*chosen, strict=True)]


def shift_loader(source, preprocess, scratch):
    decoder = loaders.Decoder(source, preprocess)
    with closing(loaders.start_workers([decoder])) as workers:
        return loaders.ShiftLoader(decoder, workers, "flip-crop", CPU, scratch, Progress())


def batches(loader, specs):
    return [loader.augment(*map(torch.tensor, each)) for each in loader.load(specs)]


@pytest.mark.parametrize("resident_bytes", [2**30, 0])
def test_each_image_is_a_padded_crop_of_its_own_and_perhaps_flipped(
    source, tmp_path, monkeypatch, resident_bytes
):
    monkeypatch.setattr(loaders, "RESIDENT_BYTES", resident_bytes)
    loader = shift_loader(source, PREPROCESS, tmp_path)
    padded, seen = np.pad(make_images(60)[0], [(0, 0), (2, 2), (2, 2), (0, 0)]), set()
    for step, batch in zip(steps(30), batches(loader, steps(30)), strict=True):
        for index, image in zip(step.indices, batch.numpy(), strict=True):
            [way] = [
                (top, left, flip)
                for top in range(5)
                for left in range(5)
                for flip in (1, -1)
                if (padded[index, top : top + 16, left : left + 16][:, ::flip] == image).all()
            ]
            seen.add(way)
    assert len(seen) == 50


def test_oblong_float_tensors_are_padded_with_black_as_their_pictures_are(tmp_path):
    pixels = make_images(60)[0][:, :8]
    preprocess = Preprocess(size=(8, 16), resize=(8, 16), mean=0.5, std=0.25)
    pictures, floats = (
        shift_loader(data_ref(each).open(), preprocess, tmp_path)
        for each in (pixels, torch.utils.data.TensorDataset(as_input(pixels)))
    )
    expected = as_input(torch.cat(batches(pictures, steps()))).permute(0, 2, 3, 1)
    torch.testing.assert_close(torch.cat(batches(floats, steps())), expected)


def test_a_shuffle_covers_every_sample_and_ranks_split_each_batch():
    assert sorted(np.concatenate([step.indices for step in steps(3)])) == list(range(60))
    parts = [steps(1, Subgroup(rank, 3))[0].indices for rank in range(3)]
    assert sorted(np.concatenate(parts)) == sorted(steps(1)[0].indices)


@pytest.mark.parametrize("size", [(500, 375), (40, 400)])
def test_random_boxes_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image = torch.empty(1, *size[::-1])
    theirs = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    boxes = [
        random_box(*size, uniforms) for uniforms in np.random.default_rng(0).random((1500, 22))
    ]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    for one, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > 0.001


def test_the_decoded_cache_changes_no_pixel(source, tmp_path):
    found = []
    for cache in (None, tmp_path):
        decoder = loaders.Decoder(source, PREPROCESS, cache)
        with closing(loaders.start_workers([decoder])) as workers:
            found.append(torch.cat(batches(loaders.ResizedCropLoader(decoder, workers), steps())))
    assert found[0].equal(found[1])
