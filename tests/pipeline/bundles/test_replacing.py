"""While a bundle is replaced, and after a kill at any point, readers get the old or the new one."""

import json
import os
import shutil
import sys
from itertools import count

import pytest

from pipeline import Detector
from pipeline.bundles import folder as folders
from pipeline.bundles import loading
from pipeline.bundles.loading import read_manifest
from pipeline.runtime.manifest import intact, read_whole

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


@pytest.fixture(params=["exchange", "two renames"])
def target(request, bundle, tmp_path, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    return shutil.copytree(bundle, tmp_path / "out/b")


def replace(target, bundle, name, before_swap=lambda: None):
    """Put in place a bundle whose first class has that name, and whose files differ."""
    with folders.whole_folder(target, overwrite=True) as draft:
        shutil.copytree(bundle, draft, dirs_exist_ok=True)
        manifest = json.loads((draft / "bundle.json").read_text())
        manifest["classes"][0] = name
        (draft / "calibration.npy").unlink()
        del manifest["files"]["calibration.npy"]
        (draft / "bundle.json").write_text(json.dumps(manifest))
        before_swap()


def first_class(folder):
    def load(place):
        manifest = read_manifest(place)
        for name in manifest.files:
            intact(place, manifest, name)
        return manifest.classes[0]

    return read_whole(folder, load)


def test_a_load_that_an_export_interrupts_gives_the_new_bundle(target, bundle, monkeypatch):
    def interrupted(place):
        monkeypatch.setattr(loading, "read_manifest", read_manifest)
        manifest = read_manifest(place)
        replace(target, bundle, "new")
        return manifest

    target.chmod(0o750)
    monkeypatch.setattr(loading, "read_manifest", interrupted)
    assert Detector(target).classes[0] == "new"
    assert target.stat().st_mode & 0o777 == 0o750


def killed_at(step, target, bundle):
    """Replace a bundle in a process that dies before its nth change of a folder's entries."""

    def die_at_step():
        steps = count()

        def hook(event, _):
            if event in ("os.rename", "os.mkdir", "shutil.rmtree") and next(steps) == step:
                os._exit(1)

        sys.addaudithook(hook)

    if (child := os.fork()) == 0:
        try:
            replace(target, bundle, f"new {step}", die_at_step)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def test_a_kill_at_any_point_leaves_a_bundle_that_the_next_export_keeps(target, bundle):
    for step in count():
        old = first_class(target)
        if not killed_at(step, target, bundle):
            break
        assert (left := first_class(target)) in (old, f"new {step}")
        with pytest.raises(KeyError), folders.whole_folder(target, overwrite=True):
            raise KeyError
        assert read_manifest(target).classes[0] == left
        assert list(target.parent.iterdir()) == [target]
    assert step > 0
    assert first_class(target) == f"new {step}"
