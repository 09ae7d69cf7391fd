"""A ConcatDataset's labels follow the class names of its parts."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from pipeline import UserError
from pipeline.data.classes import match_labels
from pipeline.data.references import data_ref
from tests.pipeline.data.making import plain, shades

CLASSES = ["hen", "cat", "fox", "dog"]


@pytest.fixture
def folder(tmp_path):
    def make(*names, **options):
        """Each image's shade is ten times its class's place in `CLASSES`."""
        for name in names:
            (place := tmp_path / "-".join(names) / name).mkdir(parents=True, exist_ok=True)
            (place / "1.png").write_bytes(plain(10 * CLASSES.index(name)))
        return ImageFolder(place.parent, PILToTensor(), **options)

    return make


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b, c: a + b + c,
        lambda a, b, c: ConcatDataset([Subset(a, [1]), Subset(b + c, [3, 0, 1])]),
        lambda a, b, c: Subset(ConcatDataset([a, b, c]), [5, 2, 0]),
        lambda a, b, c: DataLoader(a + b + c, 4, shuffle=True),
    ],
)
def test_labels_follow_names(folder, join):
    parts = folder("cat", "dog"), folder("fox", "hen"), folder("dog", "hen")
    source = data_ref(join(*parts)).open()
    assert (10 * match_labels(source, CLASSES, "")).tolist() == shades(source)


def test_the_callers_own_numbering_is_kept(folder):
    joined = folder("cat", "dog") + folder("fox", "hen", target_transform=lambda y: y + 2)
    source = data_ref(joined).open()
    assert (source.labels.tolist(), source.classes) == ([0, 1, 2, 3], None)


def test_labels_without_names_are_refused_only_where_they_are_used(folder):
    unnamed = TensorDataset(torch.zeros(1, 3, 6, 8, dtype=torch.uint8), torch.tensor([1]))
    joined = folder("cat", "dog") + unnamed
    source = data_ref(joined).open()
    with pytest.raises(UserError, match="may number their classes differently"):
        match_labels(source, CLASSES, "")
    stated = data_ref({"images": joined, "classes": ["cat", "dog"]}).open()
    assert match_labels(stated, CLASSES, "").tolist() == [1, 3, 3]
