"""What a registered member gives, to compare with the network that it was made of."""

import torch

from pipeline.models.members import load_network
from store.db.files import Files
from store.db.reader import find_run
from tests.samples import as_input, make_images

PLAIN = {"size": 16, "mean": 0.5, "std": 0.25}
IMAGES = as_input(make_images(5)[0]).contiguous()


def members_of(project):
    return find_run(project.db, "run").members


def outputs_of(project, member=1, images=IMAGES):
    network = load_network(Files(project.db), "run", members_of(project)[member - 1])
    logits, features = (each.float() for each in network(images.clone()))
    if head := network.head_weights():
        assert_near(features @ head[0].float().T + head[1].float(), logits)
    return logits, features


def assert_near(found, expected):
    expected = expected.detach().float()
    largest = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * largest)


def assert_gives(project, logits, features=None, images=IMAGES):
    found = outputs_of(project, images=images)
    assert_near(found[0], logits)
    if features is not None:
        assert_near(found[1], features)
