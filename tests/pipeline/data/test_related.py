import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from pipeline.data.related import (
    SIGNATURE_BYTES,
    Images,
    find_copies,
    find_groups,
    signature,
    signatures,
)
from pipeline.data.vector_search import nearest
from store.db.originals import pixel_digest


def scenes(count, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 9, 9, 3), np.uint8)
    return [Image.fromarray(each).resize((64, 48), Image.Resampling.BICUBIC) for each in coarse]


def described(pictures, names=(), **known):
    digests = np.array([pixel_digest(np.asarray(each)) for each in pictures], np.uint64)
    return Images(names, digests, np.stack([signature(each) for each in pictures]), **known)


def recompressed(picture, quality=40, **options):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality, **options)
    return Image.open(file).convert("RGB")


def similar_features(photos, spread, seed=0):
    """Features that lie around one point for each photo."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(max(photos) + 1, 32))[photos] + rng.normal(0, spread, (len(photos), 32))


EDITS = [
    lambda picture: picture.copy(),
    recompressed,
    lambda picture: picture.resize((40, 40)),
    lambda picture: picture.resize((300, 225)),
    lambda picture: ImageEnhance.Brightness(picture).enhance(0.8),
    ImageOps.mirror,
    lambda picture: recompressed(picture.rotate(90, expand=True)),
    lambda picture: picture.transpose(Image.Transpose.TRANSVERSE),
]


@pytest.mark.parametrize("shape", [(8, 8), (28, 28), (33, 50), (150, 131), (73, 301), (1, 1)])
def test_a_signature_is_an_area_average_and_the_same_for_arrays(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *shape, 3), np.uint8)
    if not (small := max(shape) <= 72):
        # Larger pictures are reduced first, which only smooth ones survive.
        coarse = (Image.fromarray(each[:4, :4]) for each in pixels)
        pixels = np.stack([each.resize(shape[::-1]) for each in coarse])
    found = signatures(pixels)
    assert found.shape == (3, SIGNATURE_BYTES)
    np.testing.assert_allclose(found, [signature(Image.fromarray(x)) for x in pixels], atol=1)
    grey = (pixels[0] @ [0.299, 0.587, 0.114]).repeat(16, 0).repeat(16, 1)
    expected = grey.reshape(16, shape[0], 16, shape[1]).mean((1, 3))
    np.testing.assert_allclose(found[0, :256], expected.ravel(), atol=0.51 if small else 2)


def test_edited_copies_are_found_and_other_images_are_not():
    photos, others = scenes(60), scenes(20, seed=1)
    copies = [edit(photo) for edit, photo in zip(EDITS, photos, strict=False)]
    assert find_groups(described(photos + copies)).tolist() == [*range(60), *range(8)]
    names = [f"cat/{number}.jpg" for number in range(60)]
    found = find_copies(described(copies + others, names[:28]), described(photos, names))
    assert found.tolist() == [*range(8), *[-1] * 20]


def test_shots_of_one_scene_are_a_group_but_no_copies():
    rng = np.random.default_rng(0)

    def shot(scene):
        left, top = rng.integers(0, 4, 2)
        cropped = scene.crop((left, top, left + 60, top + 44))
        return ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.5, 1))

    found = find_groups(described([shot(scene) for scene in scenes(40) for _ in range(5)]))
    assert adjusted_rand_score(np.arange(40).repeat(5), found) > 0.8
    shifted = [scene.crop((4, 3, 64, 48)) for scene in scenes(40)]
    assert (find_copies(described(shifted), described(scenes(40))) == -1).all()


@pytest.mark.parametrize(("photos", "copies", "others"), [(10, 20, 0), (2, 40, 60)])
def test_many_copies_of_a_photo_are_one_group(photos, copies, others):
    pictures = [recompressed(each, 99 - n) for each in scenes(photos) for n in range(copies)]
    found = find_groups(described(pictures + scenes(others, seed=1)))
    assert np.bincount(found).tolist() == [copies] * photos + [1] * others


def look_alikes(kind):
    rng = np.random.default_rng(0)
    if kind == "digits":
        return (load_digits().images[:400, ..., None] * 15).repeat(3, -1)
    if kind == "flat colours":
        return rng.integers(0, 230, (200, 1, 1, 3)) + rng.integers(0, 25, (200, 16, 16, 3))
    if kind == "ten grey levels":
        return 20 * (np.arange(200) % 10)[:, None, None, None] + rng.integers(
            0, 3, (200, 16, 16, 3)
        )
    return np.array(scenes(1)[0]) * 0.8 + rng.integers(0, 16, (200, 48, 64, 3))


@pytest.mark.parametrize("kind", ["digits", "flat colours", "ten grey levels", "one product"])
def test_distinct_images_that_look_alike_stay_apart(kind):
    pixels = look_alikes(kind).astype(np.uint8)
    weak = np.maximum(pixels.mean((1, 2)) @ np.random.default_rng(0).normal(size=(3, 8)), 0)
    pictures = list(map(Image.fromarray, pixels))
    assert len(set(find_groups(described(pictures, features=weak)))) > 0.995 * len(pixels)
    assert (find_copies(described(pictures[:100]), described(pictures[100:])) == -1).all()


def test_features_find_what_pixels_miss_but_never_merge_a_class():
    photos = np.arange(120) // 3
    images = {"pictures": scenes(120), "features": similar_features(photos, 0.2)}
    assert find_groups(described(**images, labels=photos % 2)).tolist() == photos.tolist()
    for classes in ("labels", "predictions"):
        assert len(set(find_groups(described(**images, **{classes: photos})))) == 120


@pytest.mark.parametrize(
    "name", ["leaf{0}_aug{1}.jpg", "aug{1}_leaf{0}.jpg", "turn{1}/leaf{0}.jpg", "leaf{0}/{1}.jpg"]
)
def test_names_count_where_the_images_bear_them_out(name):
    photos = np.arange(120) // 3
    names = [name.format(100 + photo, row % 3) for row, photo in enumerate(photos)]
    pictures, features = scenes(120), similar_features(photos, 0.9)
    assert len(set(find_groups(described(pictures, features=features)))) > 60
    named = described(pictures, names, features=features, predictions=np.arange(120) % 3)
    assert find_groups(named).tolist() == photos.tolist()
    unrelated = similar_features(np.arange(120), 0)
    assert len(set(find_groups(described(pictures, names, features=unrelated)))) == 120


def test_roboflow_names_stated_groups_and_digests_need_no_signature():
    names = [
        f"{folder}/{stem}_jpg.rf.{row:032x}.jpg"
        for row, (folder, stem) in enumerate(["a1", "a1", "b1", "a2", "a3", "a4"])
    ]
    unknown = np.zeros((6, SIGNATURE_BYTES), np.uint8)
    digests, stated = np.array([1, 2, 3, 4, 4, 6], np.uint64), np.array([0, 1, 2, 3, 4, 2])
    images = Images(names, digests, unknown, groups=stated)
    assert find_groups(images).tolist() == [0, 0, 1, 2, 2, 1]
    training = Images([f"train/a/2_jpg.rf.{'f' * 32}.jpg", "x.jpg"], digests[:2] * 6, unknown[:2])
    assert find_copies(images, training).tolist() == [-1, -1, -1, 0, -1, 0]


def test_a_name_that_very_many_roboflow_files_share_is_no_evidence():
    images = described(scenes(60), [f"image_jpg.rf.{row:032x}.jpg" for row in range(60)])
    assert len(set(find_groups(images))) == 60


@pytest.mark.parametrize("count", [0, 1, 2])
def test_sets_of_hardly_any_images(count):
    pixels = np.array(scenes(2))[:count]
    images = Images((), np.arange(count, dtype=np.uint64), signatures(pixels), np.ones((count, 4)))
    assert find_groups(images).tolist() == list(range(count))
    assert find_copies(images, described(scenes(2))).tolist() == list(range(count))
    assert find_copies(described(scenes(2)), images).tolist() == [0, 1][:count] + [-1] * (2 - count)


def test_a_burst_is_a_group_if_one_camera_took_it_and_it_looks_alike():
    def taken(picture, second, camera):
        exif = Image.Exif()
        exif[ExifTags.Base.Model] = camera
        time = f"2024:05:01 10:{second // 60:02}:{second % 60:02}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        return recompressed(picture, 90, exif=exif)

    photos = np.array([*range(56), 0, 1, 2, 56])
    shots = [(30 * row, "A") for row in range(56)] + [(1, "A"), (31, "B"), (70, "A"), (91, "A")]
    pictures = [taken(picture, *shot) for picture, shot in zip(scenes(60), shots, strict=True)]
    found = find_groups(described(pictures, features=similar_features(photos, 0.6)))
    assert found.tolist() == [*range(56), 0, 56, 57, 58]
    pictures[0].info["exif"] = b"Exif\0\0nonsense"
    assert signature(pictures[0].copy())[:256].any()


def test_the_search_is_exact_in_small_sets_and_finds_close_pairs_in_large_ones():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(3000, 32)).repeat(2, 0) + rng.normal(0, 0.1, (6000, 32))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    distances, rows = NearestNeighbors(n_neighbors=24).fit(vectors[:300]).kneighbors()
    near = nearest(vectors[:300])
    np.testing.assert_allclose(near.distances, distances, atol=1e-4)
    assert (near.rows[:, 0] == rows[:, 0]).all()
    assert (nearest(vectors).rows[:, 0] == np.arange(6000) ^ 1).mean() > 0.99
    assert (nearest(vectors[:50], vectors).rows[:, 0] == np.arange(50)).all()
