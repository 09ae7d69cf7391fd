import pytest

from pipeline import UserError
from pipeline.data.benchmarks import benchmark_names, find_benchmark
from tests.pipeline.data.making import save, shades

GENERATED = ["gaussian", "rademacher", "blobs"]


@pytest.mark.parametrize(
    ("name", "ood", "present"),
    [
        ("paper1", 9, ["noise"]),
        ("paper2-cifar10", 5, GENERATED),
        ("paper2-cifar100", 5, GENERATED),
        ("openood-cifar10", 6, []),
        ("openood-cifar100", 6, []),
    ],
)
def test_an_empty_folder_says_where_each_set_comes_from(tmp_path, name, ood, present):
    benchmark = find_benchmark(name, tmp_path)
    roles = [each.role for each in benchmark.present + benchmark.missing]
    assert name in benchmark_names()
    assert (roles.count("id"), roles.count("ood")) == (1, ood)
    assert [each.name for each in benchmark.present] == present
    for missing in benchmark.missing:
        assert missing.looked_for.startswith(str(tmp_path.resolve()))
        assert missing.comes_from


def test_openoods_layout(tmp_path):
    save(tmp_path / "images_classic", "cifar10/test/cat/1.png", "tin/1.png", "svhn/1.png")
    (lists := tmp_path / "benchmark_imglist/cifar10").mkdir(parents=True)
    (lists / "test_cifar10.txt").write_text("cifar10/test/cat/1.png 3\n")
    for name in ("tin", "svhn", "mnist"):
        (lists / f"test_{name}.txt").write_text(f"{name}/1.png -1\n")
    benchmark = find_benchmark("openood-cifar10", tmp_path)
    assert [(e.role, e.name, e.spec.group, shades(e.spec.open())) for e in benchmark.present] == [
        ("id", "cifar10", None, [0]),
        ("ood", "tin", "near", [10]),
        ("ood", "svhn", "far", [20]),
    ]
    assert benchmark.present[0].spec.open().labels.tolist() == [3]
    (mnist,) = (each for each in benchmark.missing if each.name == "mnist")
    assert mnist.looked_for.endswith("images_classic/mnist/1.png")


def test_a_users_own_suite(tmp_path):
    save(tmp_path, "fog/a/1.png", "fog/b/1.png")
    text = '[[sets]]\nname = "fog"\nrole = "shift"\nsource = ["fog.npz", "fog::classes=b"]\n'
    (tmp_path / "mine.toml").write_text(text, "utf-16")
    (entry,) = find_benchmark(str(tmp_path / "mine.toml"), tmp_path).present
    assert (entry.role, shades(entry.spec.open())) == ("shift", [10])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[sets]", "not valid TOML"),
        ('[[sets]]\nname="a"\nsource="noise"\nrole="odd"', "sets 1 role"),
        ('[[sets]]\nname="a"\nsource="noise"\ngrupe="x"', "sets 1 grupe"),
        ('[[sets]]\nname="a"\nsource="gone::sampel=1"', "Did you mean 'sample'"),
        ('[[sets]]\nname="a"\nsource="noise"\n' * 2, "two sets with the name 'a'"),
    ],
)
def test_a_faulty_suite_is_an_error_not_a_missing_set(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        find_benchmark(str(tmp_path / "s.toml"), tmp_path)


def test_unknown_suite_or_folder(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'paper1'"):
        find_benchmark("paper-1", tmp_path)
    with pytest.raises(UserError, match="no data folder"):
        find_benchmark("paper1", tmp_path / "gone")


def test_the_layout_that_xia_and_bouganis_publish(tmp_path):
    sets = ("imagenet200", "near-imagenet200", "caltech256")
    save(tmp_path, *(f"imagenet-bench/test/{name}/labels/n01/a.JPEG" for name in sets))
    save(tmp_path, "iNaturalist/images/a.jpg", "imagenet-o/n02/a.JPEG")
    save(tmp_path, "Kather_texture_2016_image_tiles_5000/01_TUMOR/a.tif")
    save(tmp_path, "openimage-o/test/fc7f.jpg", "openimage-o/test/unlisted.jpg")
    save(tmp_path, "dtd/images/dotted/dotted_0001.jpg", "dtd/images/striped/striped_0001.jpg")
    (tmp_path / "openimage-o/openimages_datalist.txt").write_text("fc7f.jpg")
    (tmp_path / "dtd/textures_datalist.txt").write_text("dotted/dotted_0001.jpg")
    save(tmp_path, "colonoscopy/images/adenoma_01_NBI_0.jpg")
    (tmp_path / "colonoscopy/adenoma_01_NBI.mp4").write_bytes(b"")
    benchmark = find_benchmark("paper1", tmp_path)
    sizes = {each.name: len(each.spec.open()) for each in benchmark.present}
    assert benchmark.missing == []
    assert sizes.pop("noise") == 10_000
    assert list(sizes.values()) == [1] * 9
