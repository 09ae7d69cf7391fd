"""Calls from Python give the same numbers under any torch settings, and leave those alone."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from pipeline import Project, UserError
from tests.samples import as_input, make_images, write_models, write_npz

BACKENDS = torch.backends
PRECISIONS = [BACKENDS, BACKENDS.cudnn, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn]
PRECISIONS += [BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv]
SCORES = "SELECT score, member, sample, value FROM scores WHERE run = ? ORDER BY ALL"


def settings():
    return {
        "threads": torch.get_num_threads(),
        "random": torch.get_rng_state().tolist(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "benchmark": BACKENDS.cudnn.benchmark,
        "precisions": [each.fp32_precision for each in PRECISIONS],
    }


@contextmanager
def unusual_settings():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    BACKENDS.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with (
            BACKENDS.flags(fp32_precision="tf32"),
            torch.inference_mode(),
            torch.autocast("cpu", torch.bfloat16),
            torch.device("meta"),
        ):
            yield
    finally:
        BACKENDS.mkldnn.matmul.fp32_precision = "none"
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*misclassified")
def test_scoring_is_the_same_under_the_callers_settings_and_leaves_them(cli, db, query, tmp_path):
    [network], flags = write_models(tmp_path, 1)
    data = {"id": write_npz(tmp_path / "id.npz"), "fit": write_npz(tmp_path / "fit.npz", 150, 1)}
    for name in ("plain", "unusual"):
        cli("register", name, *flags)
    project, at_first = Project(db, quiet=True), settings()
    project["plain"].score(**data).rescore(temperature=2)
    assert settings() == at_first
    with unusual_settings():
        before = settings()
        run = project["unusual"].score(**data).rescore(temperature=2)
        with pytest.raises(UserError, match="no file or folder"):
            run.score(ood=tmp_path / "absent")
        assert settings() == before
    assert settings() == at_first
    expected = network(as_input(make_images(60)[0]))
    np.testing.assert_allclose(run.logits("id")[0], expected, atol=1e-5)
    found, plain = ([row[-1] for row in query(SCORES, name)] for name in ("unusual", "plain"))
    np.testing.assert_allclose(found, plain, rtol=1e-4, atol=1e-5)


def test_torchs_older_precision_flags_still_read_afterwards(cli, db, tmp_path):
    """They raise once the newer settings differ from them, and `torch.export` reads them."""
    cli("register", "run", *write_models(tmp_path, 1)[1])
    Project(db, quiet=True)["run"].score(ood="gaussian::count=4")
    assert BACKENDS.cudnn.allow_tf32 is True
    assert torch.get_float32_matmul_precision() == "highest"
