"""The grouping figures of docs/auto.md: `python -m tests.studies.grouping FOLDER [STUDY]...`.

The studies are field, copies and speed. They read $OOD_TEST_DATA, and keep features and pictures of
the merged photos in FOLDER. Set OMP_NUM_THREADS=1 for the times.
"""

import os
import sys
import time
import tracemalloc
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps
from sklearn.metrics.cluster import pair_confusion_matrix

from pipeline.data.related import Images, find_groups, signature, signatures
from store.db.originals import pixel_digest

DATA = Path(os.environ.get("OOD_TEST_DATA", "."))


@cache
def backbone():
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


def features_of(picture):
    """What `auto`'s heads read: the class token and the mean patch of the whole picture."""
    import torch

    pixels = np.array(picture.resize((224, 224), Image.Resampling.BICUBIC)) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.inference_mode():
        tokens = backbone()(torch.tensor(pixels).float().permute(2, 0, 1)[None])[0][0]
    return torch.cat([tokens[0], tokens[1:].mean(0)]).numpy()


def described(work, name, pictures, names, labels):
    if not (path := work / f"{name}.npy").exists():
        np.save(path, [features_of(each) for each in pictures])
    digests = np.array([pixel_digest(np.asarray(each)) for each in pictures], np.uint64)
    return Images(names, digests, np.stack(list(map(signature, pictures))), np.load(path), labels)


def photos(name):
    folder = DATA / "field" / name
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.jpg"))
    return [Image.open(folder / each).convert("RGB") for each in names], names


def augmented():
    """Each of 100 photos, a crop of it, a rotation, and a mirrored crop in another exposure."""
    rng = np.random.default_rng(0)

    def crop(photo, least):
        side = rng.uniform(least, 0.95)
        left, top = rng.uniform(0, 1 - side, 2)
        return photo.crop(tuple(np.array([left, top, left + side, top + side]) * (photo.size * 2)))

    for photo in photos("flowers")[0][::16] + photos("trash")[0][::19]:
        yield photo
        yield crop(photo, 0.7)
        yield photo.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR)
        mirrored = ImageOps.mirror(crop(photo, 0.85))
        yield ImageEnhance.Brightness(mirrored).enhance(rng.uniform(0.75, 1.25))


def report(title, images, truth=None):
    groups = find_groups(images)
    text = f"{title}: {len(groups)} images, {groups.max() + 1} groups"
    if truth is not None:
        [_, wrong], [missed, found] = pair_confusion_matrix(truth, groups) // 2
        kinds = pd.Series(truth).groupby(groups).unique()
        merged = {each for kind in kinds if len(kind) > 1 for each in kind}
        text += f"; {found} of {found + missed} pairs found; {wrong} other pairs merged"
        text += f", of {len(merged)} among {len(set(truth))} true groups"
    print(text, flush=True)
    return groups


def save_merged(path, pictures, groups, truth):
    """A picture with a row for each group that merges true groups, and one photo of each."""
    table = pd.DataFrame({"group": groups, "truth": truth}).drop_duplicates()
    rows = [each for each in table.groupby("group").groups.values() if len(each) > 1]
    sheet = Image.new("RGB", (2100, 100 * (len(rows) // 3 + 1)), "white")
    for number, members in enumerate(rows):
        for column, row in enumerate(members[:6]):
            place = 700 * (number % 3) + 100 * column, 100 * (number // 3)
            sheet.paste(pictures[row].resize((98, 98)), place)
    sheet.save(path)


def field(work, *sets):
    for name in sets or ("tiles", "trash", "flowers", "cells"):
        pictures, names = photos(name)
        labels = np.unique([each.split("/")[0] for each in names], return_inverse=True)[1]
        images, truth = described(work, name, pictures, names, labels), None
        if name == "tiles":
            truth = pd.read_csv(DATA / "field/tiles/tiles.csv", index_col="path")["tile"][
                names
            ].array
            neutral = np.random.default_rng(0).permutation(len(names))
            report("tiles, renamed", replace(images, names=[f"{n}.jpg" for n in neutral]), truth)
        groups = report(name, images, truth)
        save_merged(
            work / f"{name}.png", pictures, groups, range(len(names)) if truth is None else truth
        )


def copies(work):
    images, truth = described(work, "augmented", list(augmented()), (), None), np.arange(400) // 4
    report("augmented", images, truth)
    report("augmented, without features", replace(images, features=None), truth)


def speed(work):
    """Random quarters of CIFAR-10 images, of which every tenth has a noisy, turned copy."""
    rng, cifar = np.random.default_rng(0), np.load(DATA / "cifar10-train-15k.npz")["images"]
    for count in (12_500, 50_000, 200_000):
        quarters = cifar[rng.integers(0, len(cifar), (count, 4)), ::2, ::2]
        pixels = quarters.reshape(count, 2, 2, 16, 16, 3).swapaxes(2, 3).reshape(count, 32, 32, 3)
        pixels[1::10] = np.rot90(pixels[::10], axes=(1, 2)) ^ rng.integers(0, 4, (32, 32, 3), "u1")
        features = rng.standard_normal((count, 768), np.float32)
        names = [f"class/IMG_{row}.jpg" for row in range(count)]
        tracemalloc.start()
        started = time.process_time()
        found = np.concatenate([signatures(each) for each in np.array_split(pixels, count // 128)])
        groups = find_groups(Images(names, np.arange(count, dtype=np.uint64), found, features))
        seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        recall = (groups[::10] == groups[1::10]).mean()
        print(f"{count}: {seconds:.1f} s, {peak / 1e6:.0f} MB, {recall:.1%} of the copies found")
    picture = Image.fromarray(cifar[0])
    features_of(picture)
    started = time.process_time()
    for _ in range(10):
        features_of(picture)
    print(f"The backbone takes {(time.process_time() - started) / 10:.3f} s an image")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for study in sys.argv[2:] or ["field", "copies", "speed"]:
        {"field": field, "copies": copies, "speed": speed}[study](folder)
