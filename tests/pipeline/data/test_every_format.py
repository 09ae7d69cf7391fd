"""The same checks on every source format, through `Run.score`. A new format adds a writer here."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from pipeline import Project, UserError
from pipeline.data.formats import all_formats
from pipeline.data.spec import parse_source
from tests.pipeline.data.making import encode, random_pixels, save_idx
from tests.samples import as_input, tiny_network, write_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGES = random_pixels(6, 16, 16, 3)
LABELS = [0, 0, 1, 1, 2, 2]
NAMES = [f"{label}/{letter}.png" for label, letter in zip(LABELS, "abcdef", strict=True)]

# Each writer returns a SOURCE, the pixels that the network should get (None if only the format
# knows them), and the labels.


def folder(root):
    return write_folder(root, IMAGES, NAMES), IMAGES, LABELS


def image(root):
    return write_folder(root, IMAGES, NAMES) / NAMES[0], IMAGES[:1], None


def _listing(root, name, header, line):
    write_folder(root, IMAGES, NAMES)
    (root / name).write_text("\n".join([*header, *map(line, NAMES, LABELS)]))
    return root / name, IMAGES, LABELS


def list_file(root):
    return _listing(root, "x.txt", [], "{} {}".format)


def csv(root):
    return _listing(root, "x.csv", ["path,label"], "{},{}".format)


def jsonl(root):
    return _listing(root, "x.jsonl", [], lambda path, y: json.dumps({"path": path, "label": y}))


def npy(root):
    np.save(root / "x.npy", IMAGES)
    return root / "x.npy", IMAGES, None


def npz(root):
    np.savez_compressed(root / "x.npz", images=IMAGES, labels=LABELS)
    return root / "x.npz", IMAGES, LABELS


def idx(root):
    save_idx(root / "t10k-labels-idx1-ubyte", np.uint8(LABELS))
    path = save_idx(root / "t10k-images-idx3-ubyte", IMAGES[..., 0])
    return path, IMAGES[..., [0, 0, 0]], LABELS


def parquet(root):
    table = pa.table({"image": list(map(encode, IMAGES)), "label": LABELS})
    pq.write_table(table, root / "x.parquet")
    return root / "x.parquet", IMAGES, LABELS


def video(root):
    av = pytest.importorskip("av", reason="the video extra is not installed")
    with av.open(str(root / "x.avi"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=16, height=16, pix_fmt="bgr0")  # lossless
        for each in IMAGES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(each, "rgb24")))
        container.mux(stream.encode())
    return root / "x.avi", IMAGES, None


def marks(root):
    inbox = write_folder(root / "inbox", IMAGES, NAMES)
    run = Project(root / "marked.duckdb").register("run", NETWORK, size=16, mean=0.5, std=0.25)
    run.score(calibration=random_pixels(59, 16, 16, 3) // 2, unlabelled=inbox)
    run.calibrate("avg_energy")
    review = run.review()
    for name, label in zip(NAMES, LABELS, strict=True):
        review.mark_normal(name, label)
    return review.inliers[0], IMAGES, LABELS


def mnist(root):
    return f"mnist::split=test::root={root}", *idx(root)[1:]


def digits(root):
    small = np.rint(load_digits().images[:3] * 255 / 16).astype(np.uint8)
    large = [Image.fromarray(each).resize((16, 16), Image.Resampling.BILINEAR) for each in small]
    return "digits::classes=0-2::rows=0-3", np.stack(large)[..., None].repeat(3, 3), [0, 1, 2]


def generated(root):
    return "photo-patches::count=6", None, None


FILES = [image, list_file, csv, jsonl, npy, npz, idx, parquet, video]
WRITERS = [*FILES, folder, marks, mnist, digits, generated]


NETWORK = tiny_network(0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("formats") / "ood.duckdb")
    return project.register("run", NETWORK, size=16, mean=0.5, std=0.25)


def test_every_format_has_a_writer(tmp_path):
    covered = {parse_source(str(write(tmp_path)[0])).format for write in WRITERS}
    assert covered >= set(all_formats())


def test_no_two_formats_claim_one_name():
    names = [name for each in all_formats() for name in (*each.suffixes, *each.built_ins)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("write", WRITERS)
def test_the_network_gets_the_images_in_order_with_their_labels(write, tmp_path, run):
    source, images, labels = write(tmp_path)
    run.score(id=source, overwrite=True)
    samples = run.samples().sort_values("sample")
    assert samples.source.is_unique
    assert samples.label.dropna().tolist() == (labels or [])
    assert parse_source(run.datasets().source.item()) == parse_source(str(source))
    if images is not None:
        np.testing.assert_allclose(run.logits("id")[0], NETWORK(as_input(images)), atol=1e-5)


@pytest.mark.parametrize("write", WRITERS)
def test_an_option_of_another_format_is_refused(write, tmp_path, run):
    option = "every=2" if write is npz else "key=x"
    with pytest.raises(UserError, match="does not apply"):
        run.score(id=f"{write(tmp_path)[0]}::{option}")


@pytest.mark.parametrize("write", FILES)
def test_a_damaged_file_is_refused_by_name(write, tmp_path, run):
    path = write(tmp_path)[0]
    path.write_bytes(b"\0\1 not what its name says")
    with pytest.raises(UserError, match=path.name):
        run.score(id=path, overwrite=True)
