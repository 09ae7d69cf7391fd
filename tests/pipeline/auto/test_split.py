import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from pipeline.auto.copies import find_copies
from pipeline.auto.split import LEFT_OUT, PARTS, deal, units_needed
from pipeline.data.references import data_ref
from pipeline.progress import Progress


class Warnings(Progress):
    def __init__(self):
        self.found = []

    def warn(self, text, category=None):
        self.found.append(text)


def scenes(count, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return [Image.fromarray(each).resize((64, 48), Image.Resampling.BICUBIC) for each in coarse]


def copies_of(images, labels, progress=None):
    return find_copies(data_ref(images).open(), np.array(labels), progress or Progress())


def recompressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file).convert("RGB")


def test_edited_copies_are_found_and_other_images_are_not():
    images = scenes(40)
    edits = [
        lambda image: image.copy(),
        recompressed,
        lambda image: image.resize((40, 30)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.05),
        ImageOps.mirror,
    ]
    images += [edit(image) for edit, image in zip(edits, images, strict=False)]
    found = copies_of(images, np.arange(45) % 2)
    assert len(set(found[:40])) == 40
    assert found[40:].tolist() == found[:5].tolist()


def test_a_long_burst_is_one_set_and_look_alikes_are_many():
    rng = np.random.default_rng(0)

    def shots(scene, count):
        pixels = np.array(scene) + rng.normal(0, 4, (count, 48, 64, 3))
        return list(map(Image.fromarray, pixels.clip(0, 255).astype(np.uint8)))

    one, other, product = scenes(3)
    found = copies_of(shots(one, 30) + shots(other, 30) + shots(product, 30), [0] * 60 + [1] * 30)
    assert [len(set(found[at : at + 30])) for at in (0, 30, 60)] == [1, 1, 30]
    assert len(set(found)) == 32


def test_a_class_that_is_one_smooth_chain_is_told_of():
    one, other = scenes(2)
    fading = [Image.blend(one, other, share) for share in np.linspace(0, 1, 40)]
    found = copies_of(fading + scenes(20, seed=1), [0] * 40 + [1] * 20, told := Warnings())
    assert len(set(found)) == 60
    assert "40 images" in told.found[0]
    assert "::together=" in told.found[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 60), st.integers(0, 60)), max_size=80),
    st.booleans(),
    st.integers(0, 9),
)
def test_no_group_or_copy_is_in_two_parts_and_every_class_is_trained_on(rows, grouped, seed):
    labels, groups, copies = np.array([(0, 61, 61), *rows]).T
    split = deal(labels, groups if grouped else None, copies, seed, 59)
    used = split.parts != LEFT_OUT
    for keys in [copies, groups] if grouped else [copies]:
        assert len(set(zip(keys[used], split.parts[used], strict=True))) == len(set(keys[used]))
    assert set(labels[split.rows("training")]) == set(labels) - {-1}
    assert not used[labels == -1].any()
    if not grouped:
        assert len(split.rows("calibration")) == split.unit_count("calibration")


def test_each_part_has_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [200, 140, 60])
    split = deal(labels, None, np.arange(400), 0, 59)
    for part, share in zip(PARTS, (0.6, 0.25, 0.15), strict=True):
        counts = np.bincount(labels[split.rows(part)])
        np.testing.assert_allclose(counts, share * np.bincount(labels), atol=1.5)


@pytest.mark.parametrize(("classes", "needed"), [(2, 59), (4, 299), (100, 59)])
def test_the_images_said_to_be_needed_are_just_enough(classes, needed):
    def calibrating(count):
        split = deal(np.arange(count) % classes, None, np.arange(count), 0, needed)
        return len(split.rows("calibration"))

    count = units_needed(classes, needed)
    assert calibrating(count - 1) < needed <= calibrating(count)
