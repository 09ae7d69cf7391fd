"""Several sources as one training source."""

import json

import numpy as np
import pytest

from pipeline import UserError
from pipeline.data.references import concatenate, data_ref, stored_ref
from tests.pipeline.data.making import origins, save, shades

LABELS = np.array([1, 0, 1, 0])
FRAMES = ["frame_1.png", "frame_2.png"]


@pytest.fixture
def parts(tmp_path):
    save(tmp_path / "a", *FRAMES, "other.png")
    save(tmp_path / "b", *FRAMES)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/names.json").write_text(json.dumps(FRAMES))
    return data_ref(tmp_path / "a").only(tmp_path / "run/names.json"), data_ref(tmp_path / "b")


def test_it_reopens_after_its_folder_has_moved(parts, tmp_path):
    ref = concatenate(parts, LABELS, ["x", "y"], tmp_path / "run")
    fingerprint = ref.open().fingerprint
    (tmp_path / "run").rename(tmp_path / "moved")
    moved = stored_ref(str(tmp_path / "moved" / ref.location.name))
    source = moved.open()
    assert (origins(source), shades(source)) == (FRAMES * 2, [0, 10, 0, 10])
    assert (source.labels.tolist(), source.classes) == (LABELS.tolist(), ("x", "y"))
    assert (source.groups.tolist(), source.fingerprint) == ([0, 0, 1, 1], fingerprint)
    assert shades(source.subset(np.array([3, 0, 1]))) == [10, 0, 10]
    (tmp_path / "b" / FRAMES[0]).unlink()
    with pytest.raises(UserError, match="now have 3 images, and had 4"):
        moved.open()


def test_a_part_in_memory_puts_the_whole_in_memory(parts, tmp_path):
    array = data_ref(np.full((2, 8, 8, 3), 77, np.uint8))
    ref = concatenate([parts[0], array], LABELS, ["x", "y"], tmp_path / "run")
    assert (stored_ref(str(ref)), shades(ref.open())) == (None, [0, 10, 77, 77])
