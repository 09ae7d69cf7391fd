import numpy as np
import pytest
from scipy import ndimage, stats
from sklearn.datasets import load_digits, load_sample_images

from tests.pipeline.data.making import everything, opened, pixels

SIZES = {"gaussian": 2000, "rademacher": 2000, "blobs": 2000, "noise": 10000, "photo-patches": 2000}


@pytest.mark.parametrize("name", SIZES)
def test_a_sample_depends_on_its_index_and_seed_only(name):
    def picture(text, indices):
        return list(opened(f"builtin:{text}").pictures(np.array(indices)))[-1].tobytes()

    assert len(opened(f"builtin:{name}")) == SIZES[name]
    assert picture(name, [7]) == picture(f"{name}::count=8", [2, 7])
    assert picture(name, [7]) not in (picture(name, [6]), picture(f"{name}::seed=1", [7]))
    texts = ("", "::seed=1", "::count=8", "::sample=8")
    assert len({opened(f"builtin:{name}{text}").fingerprint for text in texts}) == 4


def test_gaussian_is_clipped_normal():
    source = opened("gaussian::count=20")
    values = source.inputs(everything(source), (32, 32))
    assert (values.shape, values.dtype, abs(values).max()) == ((20, 32, 32, 3), np.float32, 1)
    assert np.mean(abs(values) == 1) == pytest.approx(2 * stats.norm.sf(2), abs=0.003)
    assert stats.kstest(values[abs(values) < 1], stats.truncnorm(-2, 2, 0, 0.5).cdf).pvalue > 0.001
    assert abs(pixels(source) - 127.5 * (values + 1)).max() <= 0.5


def test_rademacher_is_a_fair_sign_at_any_size():
    values = opened("rademacher").inputs(np.arange(10), (48, 48))
    assert (values.shape[1], np.unique(values).tolist()) == (48, [-1, 1])
    assert abs(values.mean()) < 0.015


def test_blobs_follow_their_recipe():
    values = opened("blobs").inputs(np.arange(100), (32, 32))
    dots = np.random.default_rng(0).binomial(1, 0.7, (100, 32, 32, 3)).astype(float)
    expected = ndimage.gaussian_filter(dots, (0, 1.5, 1.5, 1.5), mode="nearest") >= 0.75
    assert values[values > -1].min() >= 0.5
    assert np.mean(values > -1) == pytest.approx(expected.mean(), abs=0.015)
    assert np.corrcoef(values[..., 0].ravel(), values[..., 1].ravel())[0, 1] > 0.5


def test_noise_is_pictures_whose_contrast_is_a_squared_normal():
    source = opened("noise::count=100")
    assert source.inputs(np.arange(2), (32, 32)) is None
    images = pixels(source)
    assert images.shape == (100, 256, 256, 3)
    images = images[:, ::8, ::8]
    assert images.mean() == pytest.approx(127.5, abs=2)
    # Enlarging keeps about 0.9 of the spread. P(z² < 0.1) is 0.25; P(|z| < 0.1) would be 0.08.
    faint = np.mean(images.std(axis=(1, 2, 3)) < 0.9 * 25.5)
    assert faint == pytest.approx(stats.chi2.cdf(0.1, 1), abs=0.1)


def test_digits_are_scikit_learns():
    source, digits = opened("digits"), load_digits()
    assert abs(source.array(everything(source))[..., 2] - digits.images * 255 / 16).max() <= 0.5
    assert np.array_equal(source.labels, digits.target)
    assert source.classes == tuple("0123456789")


def test_photo_patches_are_squares_of_the_photos():
    photos = b"".join(photo.tobytes() for photo in load_sample_images().images)
    for patch in opened("photo-patches").pictures(np.arange(5)):
        assert patch.width == patch.height
        assert np.asarray(patch)[-1].tobytes() in photos
