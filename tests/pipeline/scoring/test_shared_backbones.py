"""Members that differ only in their heads: one pass, one copy of the features, one fit."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.samples import as_input, make_images

pytestmark = pytest.mark.filterwarnings("ignore:.*misclassified")

TEST, FIT = make_images(300, 1), make_images(200, 2)
PREPROCESS = {"size": 16, "mean": 0.5, "std": 0.25}
SCORES = "SELECT score, sample, value FROM scores WHERE run = ? AND member = ? ORDER BY ALL"


def trunk(seed):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten())


def with_head(features):
    return nn.Sequential(features, nn.Linear(8, 3)).eval().requires_grad_(False)


@pytest.fixture
def through_trunks():
    """The size of each batch that any trunk sees, the few images of start-up checks included."""
    counts = []

    def count(module, _, output):
        if isinstance(module, nn.Tanh):
            counts.append(len(output))

    with nn.modules.module.register_module_forward_hook(count):
        yield counts


@pytest.mark.slow
def test_heads_share_a_pass_and_a_later_one_needs_no_images(
    project, cli, query, tmp_path, through_trunks
):
    shared, other = trunk(0), trunk(1)
    networks = [with_head(each) for each in (shared, other, shared, shared)]
    expected = [network(as_input(TEST[0])) for network in networks]
    run = project.register("run", networks[:3], **PREPROCESS)
    through_trunks.clear()
    run.score(id=TEST, fit=FIT)
    assert 2 * 500 <= sum(through_trunks) < 2 * 500 + 100
    np.testing.assert_allclose(run.logits("id"), expected[:3], atol=1e-5)
    np.testing.assert_allclose(run.features("id", 3), shared(as_input(TEST[0])), atol=1e-5)

    project.register("run", networks, **PREPROCESS)
    through_trunks.clear()
    cli("score", "run")
    assert sum(through_trunks) < 20
    np.testing.assert_allclose(run.logits("id"), expected, atol=1e-5)
    assert len(list(tmp_path.rglob("*.features.npy"))) == 2 * 2
    assert len(list(tmp_path.rglob("fit-*"))) == 2

    project.register("alone", networks[3:], **PREPROCESS).score(id=TEST, fit=FIT)
    ours, alone = query(SCORES, "run", 4), query(SCORES, "alone", 1)
    # A run leaves out a score that any of its members lacks.
    scores = {row[0] for row in ours}
    assert {"knn", "mahalanobis", "nci", "react"} <= scores
    alone = [row for row in alone if row[0] in scores]
    np.testing.assert_allclose([r[2] for r in ours], [r[2] for r in alone], rtol=1e-3, atol=1e-4)

    copy = run.rescore(as_="copy")
    cli("remove", "run")
    later = make_images(5, 3)[0]
    expected = [network(as_input(later)) for network in networks]
    np.testing.assert_allclose(copy.score(ood={"new": later}).logits("new"), expected, atol=1e-5)
