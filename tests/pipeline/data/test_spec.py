import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipeline import UserError
from pipeline.data.options import OPTION_NAMES
from pipeline.data.spec import parse_source, split_named

parse_named = partial(split_named, parse=parse_source)
quick = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    for name in ("data", "lr=0.1/val", "odd::sample=3", "x::y"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("cifar100-2k.npz", "keep.txt", "t10k-images-idx3-ubyte.gz", "a.zip"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path.resolve()


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("./data/", "{}/data"),
        ("lr=0.1/val/..", "{}/lr=0.1"),
        ("~/data::seed=0", "{}/data"),
        ("data::Group=near::classes=a, b", "{}/data::classes=a,b::group=near"),
        ("data::exclude=@~/keep.txt::part=70.0%-", "{0}/data::exclude=@{0}/keep.txt::part=70-100%"),
        ("data::part=2000-::sample=007", "{}/data::part=2000-::sample=7"),
        ("odd::sample=3", "{}/odd::sample=3"),
        ("odd::sample=3::seed=1", "{}/odd::sample=3::seed=1"),
        ("keep.txt::root=./x::y::seed=1", "{0}/keep.txt::root={0}/x::y::seed=1"),
        ("noise::count=5", "builtin:noise::count=5"),
        ("CIFAR-10::root=data::split=test", "builtin:cifar10::split=test::root={}/data"),
    ],
)
def test_canonical_text_reads_back_anywhere(here, monkeypatch, text, canonical):
    monkeypatch.setenv("HOME", str(here))
    spec = parse_source(text)
    assert str(spec) == canonical.format(here)
    (here / "data" / "noise").mkdir()
    monkeypatch.chdir(here / "data")
    assert parse_source(str(spec)) == spec


def test_a_built_in_name_that_is_also_a_folder_is_not_guessed(here):
    (here / "noise").mkdir()
    with pytest.raises(UserError, match=r"\./noise for your own, or builtin:noise"):
        parse_named("far=noise")
    assert parse_source("./noise").location == here / "noise"
    assert parse_source("builtin:noise").location == "noise"
    assert parse_source("noise::count=9").location == "noise"


def test_default_names_and_group():
    texts = ["cifar100-2k.npz", "lr=0.1/", "digits::sample=3", "t10k-images-idx3-ubyte.gz"]
    names = ["cifar100-2k", "lr=0.1", "digits", "t10k-images-idx3-ubyte"]
    assert [parse_source(text).name for text in texts] == names
    assert [parse_source(text).group for text in ("data", "data::group=far")] == [None, "far"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gausian", "Did you mean 'gaussian'"),
        ("x=cifar100-2.npz", "Did you mean 'cifar100-2k.npz'"),
        ("x=digits::sampel=3", "Did you mean 'sample'"),
        ("lr=0.1/vall", "lr=0.1/vall. Did you mean 'lr=0.1/val'"),
        ("a=b=data/gone", r"folder \S*[0-9]/data/gone"),
        ("mnsit::root=data", "Did you mean 'mnist'"),
        ("digits::gruop=noise", "Did you mean 'group'"),
        ("data::count=3", "does not apply"),
        ("data::sample=0", "whole number from 1"),
        ("data::sample", "Give a value"),
        ("data::sample=1::sample=2", "twice"),
        ("data::part=70-30%", "must rise"),
        ("data::part=0-0.7", "in percent"),
        ("data::part=70%", "range such as"),
        ("data::classes=@gone.txt", "no file"),
        ("keep.txt::root=gone", "no folder"),
        ("cifar10", "needs a split"),
        ("a.zip", "Unpack an archive"),
        ("x=", "no location"),
        ("x" * 5000, "no file or folder"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UserError, match=message):
        parse_named(text)


@pytest.mark.parametrize("name", [None, "near", "../x", 'it\'s "q"', "=1+1", "a=b", "<b>$x$%"])
@pytest.mark.parametrize("source", ["lr=0.1/val", "digits::sample=5"])
def test_names_hold_any_text(name, source):
    text = source if name is None else f"{name}={source}"
    assert parse_named(text) == (name, parse_source(source))


def test_splitting_serves_other_values():
    def existing(text):
        if not Path(text).exists():
            raise UserError(f"<{text}>")
        return Path(text)

    assert split_named("x=lr=0.1/val", existing) == ("x", Path("lr=0.1/val"))
    with pytest.raises(UserError, match=r"<lr=0\.1/gone>"):
        split_named("x=lr=0.1/gone", existing)


values = st.text("0123456789-%,.@~/=: aé\0", max_size=6) | st.sampled_from(["0-7.5%", "3", "data"])


@quick
@given(
    st.sampled_from(["data", "noise", "keep.txt", "x::y"]) | st.text(max_size=4),
    st.dictionaries(st.sampled_from(OPTION_NAMES), values, max_size=2),
)
def test_any_text_is_refused_or_reads_back(location, options):
    text = "::".join([location, *(f"{name}={value}" for name, value in options.items())])
    spec = None
    with suppress(UserError):
        spec = parse_named(text)[1]
    assert spec is None or parse_source(str(spec)) == spec


def test_heavy_libraries_wait_until_they_are_needed():
    code = (
        "import sys, pipeline.data.spec, pipeline.data.benchmarks;"
        "print(sorted({'torch', 'torchvision', 'sklearn', 'scipy', 'av'} & set(sys.modules)))"
    )
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert done.stdout.strip() == "[]", done.stderr
