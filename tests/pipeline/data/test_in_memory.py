"""Arrays, lists, datasets and loaders, against the same images as files or as plain arrays."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

from pipeline import UserError
from pipeline.data.batches import load_batch
from pipeline.data.in_memory import SeparateSources, named_datasets
from pipeline.data.normalisation import check_inputs, summarise
from pipeline.data.preprocess import Preprocess
from pipeline.data.references import data_ref, stored_range, stored_ref
from tests.pipeline.data.making import everything, opened, origins, pixels, random_pixels, save
from tests.samples import write_folder

IMAGES = random_pixels(10, 6, 6, 3)
CHW = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
FLOATS = (CHW / 255 - 0.5) / 0.25
LABELS = [0, 1, 2, 0, 1, 2, 2, 1, 0, 0]
PAIRS = data.TensorDataset(CHW, torch.tensor(LABELS))
PICTURES = [Image.fromarray(each) for each in IMAGES]
PREPROCESS = Preprocess(size=6, resize=6, mean=0.5, std=0.25)


class Items(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.make(index)


class Stream(data.IterableDataset):
    def __init__(self, order=lambda: range(10)):
        self.order = order

    def __iter__(self):
        return (PAIRS[index] for index in self.order())


def read(given):
    return data_ref(given).open()


def as_dict(items):
    images, labels = data.default_collate(items)
    return {"pixel_values": images, "labels": labels}


FORMS = {
    "pair": lambda: (IMAGES, LABELS),
    "tensors": lambda: (CHW, torch.eye(3)[LABELS]),
    "pillow": lambda: (PICTURES, np.array(LABELS)),
    "list of pairs": lambda: list(zip(PICTURES, LABELS, strict=True)),
    "dataset": lambda: PAIRS,
    "dicts": lambda: Items(lambda i: {"id": i, "image": PICTURES[i], "label": LABELS[i]}),
    "one-hot": lambda: data.DataLoader(Items(lambda i: (CHW[i], torch.eye(3)[LABELS[i]])), 3),
    "label first": lambda: Items(lambda i: (LABELS[i], IMAGES[i])),
    "name first": lambda: data.DataLoader(Items(lambda i: (f"{i}.png", CHW[i], LABELS[i])), 4),
    "index first": lambda: data.DataLoader(Items(lambda i: (i, CHW[i], LABELS[i])), 4),
    "index last": lambda: Items(lambda i: (CHW[i], LABELS[i], i)),
    "weight": lambda: data.DataLoader(Items(lambda i: (CHW[i], 0.5, LABELS[i])), 4),
    "two views": lambda: data.DataLoader(Items(lambda i: (CHW[i], CHW[9 - i], LABELS[i])), 4),
    "named tensor": lambda: Items(lambda i: {"file": "a.png", "t": CHW[i], "target": LABELS[i]}),
    "shuffled": lambda: data.DataLoader(PAIRS, 4, shuffle=True, drop_last=True),
    "unbatched": lambda: data.DataLoader(PAIRS, None, shuffle=True),
    "pillow loader": lambda: data.DataLoader(Items(lambda i: (PICTURES[i], LABELS[i])), 2),
    "collate to dict": lambda: data.DataLoader(PAIRS, 4, collate_fn=as_dict),
    "collate to items": lambda: data.DataLoader(PAIRS, 2, collate_fn=list),
    "collate to fields": lambda: data.DataLoader(
        PAIRS, 2, collate_fn=lambda items: tuple(zip(*items, strict=True))
    ),
    "distributed": lambda: data.DataLoader(PAIRS, 2, sampler=data.DistributedSampler(PAIRS, 3, 1)),
    "batch sampler": lambda: data.DataLoader(
        PAIRS, None, sampler=data.BatchSampler(data.RandomSampler(PAIRS), 4, True)
    ),
    "stream": lambda: data.DataLoader(Stream(), 4, drop_last=True),
    "generator": lambda: (batch for batch in data.DataLoader(PAIRS, 4)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form, tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    ref = data_ref(FORMS[form]())
    source = ref.open()
    assert np.array_equal(pixels(source), IMAGES)
    assert source.labels.tolist() == LABELS
    assert source.fingerprint == opened(tmp_path / "x.npy").fingerprint
    assert source.notes == ()
    assert ref.open() is source
    assert stored_ref(str(ref)) is None


def test_float_tensors_are_inputs_and_are_recognised_as_their_pictures():
    source = read(data.DataLoader(data.TensorDataset(FLOATS), 3, shuffle=True))
    batch = load_batch(source, everything(source), [PREPROCESS])
    assert np.array_equal(batch.pixels[0], FLOATS.permute(0, 2, 3, 1).numpy())
    assert source.labels is None
    assert check_inputs(source, [PREPROCESS]) == []
    as_pixels = load_batch(read(IMAGES), everything(source), [PREPROCESS])
    assert np.array_equal(batch.digests, as_pixels.digests)


def test_float_tensors_must_suit_the_network():
    grey = PREPROCESS.model_copy(update={"grey": True})
    one = read(data.TensorDataset(FLOATS[:, :1]))
    assert np.array_equal(load_batch(one, everything(one), [grey]).pixels[0][..., 0], FLOATS[:, 0])
    with pytest.raises(UserError, match="3 channels and the run takes 1"):
        check_inputs(read(data.TensorDataset(FLOATS)), [grey])
    with pytest.raises(UserError, match="are 4x6 and the run takes 6x6"):
        check_inputs(read(data.TensorDataset(FLOATS[:, :, :4])), [PREPROCESS])
    with pytest.raises(UserError, match="are not normalised with"):
        check_inputs(read(data.TensorDataset(CHW / 255)), [PREPROCESS])


def test_a_subset_of_an_image_folder_keeps_its_names(tmp_path):
    folder = datasets.ImageFolder(
        save(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png", "eel/d.png")
    )
    subset = data.Subset(data.Subset(folder, [3, 2, 0]), [0, 2])
    source = read(data.DataLoader(subset, 2, shuffle=True))
    assert origins(source) == ["eel/d.png", "cat/a.png"]
    assert [source.classes[label] for label in source.labels] == ["eel", "cat"]
    folder.target_transform = lambda label: 2 - label
    assert read(folder).classes is None
    paths = [tmp_path / path for path in origins(opened(tmp_path))]
    assert read(paths).fingerprint == opened(tmp_path).fingerprint


def by_brightness(items):
    return data.default_collate(sorted(items, key=lambda item: int(item[0].sum())))


def test_samples_are_named_by_their_index_in_the_whole_dataset():
    subset = data.Subset(data.Subset(PAIRS, [9, 7, 5, 3]), [3, 0, 1])
    for given in (
        subset,
        data.DataLoader(PAIRS, 2, sampler=[3, 9, 7]),
        data.DataLoader(subset, 3, collate_fn=as_dict),
    ):
        assert origins(read(given)) == [f"TensorDataset[{index}]" for index in (3, 9, 7)]
    sorting = read(data.DataLoader(subset, 3, collate_fn=by_brightness))
    assert origins(sorting) == [f"TensorDataset as read[{row}]" for row in range(3)]
    with pytest.raises(UserError, match=r"TensorDataset\[7\] holds NaN"):
        read(data.Subset(data.TensorDataset(FLOATS / 0), [7]))


def test_a_label_among_several_fields_is_no_silent_guess():
    dataset = Items(lambda i: (CHW[i], 100 + i, LABELS[i], i % 2))
    source = read(data.DataLoader(dataset, 4))
    assert source.labels.tolist() == LABELS
    assert "[0, 1, 2, 0, 1], and another [0, 1, 0, 1, 0]" in source.label_error
    assert "dict(images=..., labels=...)" in source.label_error
    assert read({"images": dataset, "labels": LABELS}).label_error is None


def normalised(images, mean, std):
    return transforms.Normalize(mean, std)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)


def test_another_normalisation_is_told_from_the_values():
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    run = Preprocess(size=6, resize=6, mean=imagenet[0], std=imagenet[1])

    def differs(floats):
        return not summarise(read(data.TensorDataset(floats)), run).fits(run)

    images = random_pixels(40, 6, 6, 3)
    assert not differs(normalised(images, *imagenet))
    assert not differs(normalised(images, *imagenet).half())
    assert not differs(normalised(images, (0.4851, 0.4559, 0.406), (0.2291, 0.2239, 0.225)))
    larger = normalised(random_pixels(40, 5, 5, 3), *imagenet)
    assert not differs(transforms.Resize(6, transforms.InterpolationMode.BICUBIC)(larger))
    assert differs(normalised(images, 0.5, 0.5))  # within the run's range, but between its levels
    assert differs(normalised(images, (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.262)))
    assert differs(transforms.Resize(6)(larger) * 2)
    faint = images // 12 + 100
    assert not differs(normalised(faint, *imagenet))
    assert differs(normalised(faint, 0.5, 0.5))
    sixteenths = torch.from_numpy(images // 15).permute(0, 3, 1, 2).clamp(0, 16) / 16
    assert not differs(transforms.Normalize(*imagenet)(sixteenths))


def test_a_transformed_sample_is_known_by_its_original(tmp_path):
    folder = write_folder(tmp_path, IMAGES, [f"{n // 5}/{n}.png" for n in range(10)])
    shrink = transforms.Compose([transforms.Resize(4), transforms.ToTensor()])
    small = Preprocess(size=4, resize=4, mean=0, std=1)

    def digests(given):
        source = read(given)
        return load_batch(source, everything(source), [small]).digests.tolist()

    files = datasets.ImageFolder(folder, shrink)
    joined = data.Subset(files, [8, 1]) + data.Subset(files, [4])
    assert digests(data.DataLoader(joined, 2)) == digests(IMAGES[[8, 1, 4]])
    assert origins(read(joined)) == ["1/8.png", "0/1.png", "0/4.png"]
    assert not set(digests({"images": files, "originals": "none"})) & set(digests(IMAGES))
    cifar = object.__new__(datasets.CIFAR10)
    vars(cifar).update(data=IMAGES, targets=LABELS, transform=shrink, target_transform=None)
    assert digests(data.Subset(cifar, [5, 2])) == digests(IMAGES[[5, 2]])


LOADER = data.DataLoader(PAIRS, 4)


@pytest.mark.parametrize(
    ("given", "count"),
    [
        (["a.png", Path("b.jpg")], 1),
        (SeparateSources(["a.png", "b.jpg"]), 2),
        (["x=a.png", "y=b.jpg"], 2),
        ((LOADER, LOADER), 2),
        ((LOADER, IMAGES), 2),
        ((IMAGES, IMAGES), 2),
        ([IMAGES[..., 0], IMAGES[..., 1]], 2),
        ([(IMAGES, LABELS), (PICTURES, LABELS)], 2),
        ([PICTURES, PICTURES], 2),
        ([{"images": IMAGES, "name": "a"}, {"images": IMAGES, "name": "b"}], 2),
        (list(IMAGES), 1),
        (list(CHW), 1),
        ([IMAGES, LABELS], 1),
        ((LOADER, np.array(LABELS)), 1),
        ([(CHW[n], LABELS[n], n) for n in range(3)], 1),
        ([{"image": each, "label": 0} for each in PICTURES], 1),
        ({"images": IMAGES, "noise": "gaussian", "sample": LOADER, "few": PICTURES}, 4),
        ({"images": IMAGES, "labels": np.array(LABELS)}, 1),
        ({"images": IMAGES, "lables": LABELS}, 1),
        ({"images": LOADER, "range": "0-1"}, 1),
    ],
)
def test_one_dataset_or_several(given, count):
    assert len(named_datasets(given)) == count


def test_samplers_choose_and_the_callers_generators_stay():
    generator = torch.Generator().manual_seed(5)
    sampler = data.SubsetRandomSampler([7, 2, 4], generator)
    loader = data.DataLoader(PAIRS, 2, sampler=sampler, generator=generator, drop_last=True)
    states = generator.get_state(), torch.get_rng_state(), random.getstate()
    assert np.array_equal(pixels(read(loader)), IMAGES[[2, 4, 7]])
    assert torch.equal(states[0], generator.get_state())
    assert torch.equal(states[1], torch.get_rng_state())
    assert states[2] == random.getstate()
    assert len(loader) == 1
    weighted = read(data.DataLoader(PAIRS, sampler=data.WeightedRandomSampler([1] * 10, 30)))
    assert len(weighted) == 10
    assert "draws at random" in weighted.notes[0]


def test_a_stream_that_shuffles_itself_has_one_order():
    rng = np.random.default_rng(0)
    stream = Stream(lambda: rng.permutation(10))
    one, other = read(stream), read(data.DataLoader(stream, 3))
    assert one.fingerprint == other.fingerprint
    assert one.notes == ()
    rows = [IMAGES.tolist().index(each) for each in pixels(one).tolist()]
    assert one.labels.tolist() == [LABELS[row] for row in rows]


@pytest.mark.filterwarnings("ignore")
def test_workers_that_each_run_a_whole_stream_give_each_sample_once():
    source = read(data.DataLoader(Stream(), 4, num_workers=2, multiprocessing_context="fork"))
    assert np.array_equal(pixels(source), IMAGES)
    assert "workers" in source.notes[0]


def test_augmentation_is_noticed_and_seeded():
    flipped = Items(lambda index: transforms.RandomHorizontalFlip()(FLOATS[index]))
    assert "random augmentation" in read(flipped).notes[0]
    assert read(flipped).fingerprint == read(flipped).fingerprint


def test_labels_are_not_dropped_without_a_word():
    assert "breed" in read(Items(lambda i: {"image": CHW[i], "breed": 1})).notes[0]
    masks = Items(lambda i: (CHW[i], CHW[i, 0]))
    assert "without labels" in read(masks).notes[0]
    assert read({"images": masks, "labels": "none"}).notes == ()


def test_a_dictionary_states_what_an_array_cannot():
    groups = list("aaabbbccdd")
    told = {"labels": LABELS, "classes": list("xyz"), "bits": 12, "groups": groups}
    ref = data_ref({"images": IMAGES.astype("u2") * 16, **told})
    source = ref.open()
    assert np.array_equal(pixels(source), IMAGES)
    assert source.classes == ("x", "y", "z")
    assert stored_range(str(ref)).high == 4095
    expected = np.unique(groups, return_inverse=True)[1].tolist()
    assert source.groups.tolist() == expected
    assert (
        "dict(images=..., bits=12)" in check_inputs(read(IMAGES.astype("u2") * 16), [PREPROCESS])[0]
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: 3, "is a int"),
        (list, "no images"),
        (lambda: FLOATS, "wrap them in a torch.utils.data.TensorDataset"),
        (lambda: (list(FLOATS), LABELS), "wrap them in a torch.utils.data.TensorDataset"),
        (lambda: (IMAGES, [0, 1]), "one label for each"),
        (lambda: Stream(lambda: itertools.cycle(range(10))), "may be endless"),
        (lambda: data.TensorDataset(torch.zeros(4, 9)), "no image in it"),
        (lambda: data.TensorDataset(FLOATS / 0), "NaN or infinite"),
        (lambda: Items(lambda i: FLOATS[i, :, : 4 + i % 2]), "need one size"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(UserError, match=message):
        read(given())
