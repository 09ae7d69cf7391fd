import numpy as np
import pytest
import torch
from scipy import ndimage

from pipeline import UserError
from pipeline.training import augmentation
from pipeline.training.augmentation import enhance, random_jitter
from tests.samples import make_images

IMAGES = np.random.default_rng(0).integers(0, 256, (400, 6, 9, 3), np.uint8)
DICE = np.random.default_rng(1).random((400, 4))


def jitter(pixels, uniforms, share):
    return augmentation.jitter(pixels, *map(torch.tensor, random_jitter(uniforms, share)))


def test_each_factor_scales_its_distance():
    factors = np.random.default_rng(2).uniform(0, 4, (20, 3))
    found = enhance(torch.tensor(IMAGES[:20]).double(), torch.tensor(factors))
    for ours, image, own in zip(found, IMAGES.astype(float), factors, strict=False):
        blurred = ndimage.uniform_filter(image, (3, 3, 1), mode="nearest")
        image = blurred + own[0] * (image - blurred)
        grey = image.mean(-1, keepdims=True)
        image = grey + own[1] * (image - grey)
        np.testing.assert_allclose(ours, image.mean() + own[2] * (image - image.mean()), atol=1e-9)


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_share_is_changed_whatever_the_batch(share):
    pixels = torch.tensor(IMAGES)
    found = jitter(pixels, DICE, share)
    assert pixels.equal(torch.tensor(IMAGES))
    assert (found != pixels).flatten(1).any(1).float().mean() == pytest.approx(share, abs=0.05)
    assert jitter(pixels[1::2], DICE[1::2], share).equal(found[1::2])


def test_pixels_are_clipped_and_network_inputs_are_not():
    inputs = jitter(torch.tensor(IMAGES).float(), DICE, 1)
    assert inputs.min() < 0 < 255 < inputs.max()
    assert jitter(torch.tensor(IMAGES), DICE, 1).equal(inputs.round().clamp(0, 255).byte())


@pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")
def test_it_is_part_of_a_training(project):
    data, outliers = make_images(32), make_images(16, seed=1)[0]
    settings = {"data": data, "outliers": outliers, "method": "oe", "epochs": 1, "batch_size": 16}
    runs = [project.train(f"r{share}", outlier_jitter=share, **settings) for share in (0, 1)]
    plain, changed = (run.score(id=make_images(4, seed=2), no_fit=True) for run in runs)
    assert not np.allclose(plain.logits("id"), changed.logits("id"))
    with pytest.raises(UserError, match="outlier_jitter = 1"):
        project.train("r1", outlier_jitter=0, **settings)
    with pytest.raises(UserError, match="outlier_jitter = 0"):
        project.train("r0", outlier_jitter=1, **settings)
