"""What patch scores cost: time beside the backbone's pass, and growth with the number of images."""

import io
from contextlib import redirect_stdout

import numpy as np
from PIL import Image

from tests.benchmarks.measure import command, measure, real_data

BACKBONE, SMALL_BACKBONE = "hf:facebook/dinov2-small", "timm:resnet18.a1_in1k"


def _cells(start, stop):
    return f"{real_data()}/field/cells/good::rows={start}-{stop}"


def patches(folder):
    print("  `score` with DINOv2-S, fitted on 100 images, on 200 others")
    flags, found = ["--fit", _cells(0, 100), "--id", _cells(100, 300)], []
    for name, extra in {"whole": [], "patches": ["--with", "patch_fused"]}.items():
        store = ["--db", folder / f"{name}.duckdb"]
        measure(command, "register", "run", "--model", BACKBONE, "--head", "none", *store)
        found.append(measure(command, "score", "run", *flags, *extra, *store))
    print(f"  without patches: {found[0]}\n  with: {found[1]}")
    print(f"  => {found[1].seconds / found[0].seconds:.2f} times the time (target at most 1.3)")


def _silently(clock, *arguments):
    with redirect_stdout(io.StringIO()):
        command(clock, *arguments)


def one_class(folder):
    print("  `auto --export` with ResNet-18, on CIFAR-10 images enlarged to 224 px")
    images, found = np.load(real_data() / "cifar10-test.npz")["images"], []
    for count in (500, 5000):
        (data := folder / f"normal{count}").mkdir()
        for number, image in enumerate(images[:count]):
            Image.fromarray(image).save(data / f"{number}.png")
        bundle, store = folder / f"bundle{count}", folder / f"{count}.duckdb"
        flags = ["--data", data, "--arch", SMALL_BACKBONE, "--export", bundle, "--db", store]
        found.append(measure(_silently, "auto", "run", *flags))
        sizes = [_megabytes(each) for each in (bundle, store.with_name(f"{store.name}.files"))]
        print(f"  {count:,} images: {found[-1]}; bundle {sizes[0]:.2f} MB, files {sizes[1]:.0f} MB")
    print(f"  => {found[1].megabytes / found[0].megabytes:.2f} times the memory (target under 1.5)")


def _megabytes(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file()) / 2**20
