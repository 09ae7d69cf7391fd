"""Registering modules that live in the caller's process."""

import argparse
import copy
import runpy
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import ResultWarning, UserError
from pipeline.models import structure
from pipeline.models.architectures import architecture_of
from pipeline.models.members import load_network, member_files, member_head
from store.db.files import Files
from store.db.reader import find_run
from tests.pipeline.models.checking import IMAGES, PLAIN, assert_gives, members_of, outputs_of
from tests.samples import COMMAND, ENVIRONMENT, NETS, as_input, make_images, tiny_network, write_npz


def state_of(module):
    tensors = module.state_dict(keep_vars=True).values()
    return (
        [(m.training, list(m._forward_hooks), sorted(vars(m))) for m in module.modules()],
        [(t.dtype, t.stride(), t.requires_grad, t.data_ptr(), t.tolist()) for t in tensors],
        [None if p.grad is None else p.grad.tolist() for p in module.parameters()],
        type(module).forward,
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
    )


def test_a_module_in_the_middle_of_training_is_left_as_it_was(project, tmp_path):
    network, seen = tiny_network(0).requires_grad_(True).train(), []
    network.to(memory_format=torch.channels_last).conv.eval().bias.requires_grad_(False)
    network(IMAGES).sum().backward()
    expected = copy.deepcopy(network).eval()(as_input(make_images(60)[0])).detach()
    network.fc.register_forward_hook(lambda *call: seen.append(call[2]))
    before = state_of(network)
    run = project.register("run", network, **PLAIN)
    run.score(id=write_npz(tmp_path / "id.npz"))
    assert state_of(network) == before
    assert not seen
    np.testing.assert_allclose(run.logits("id")[0], expected, rtol=1e-4)


class Lambdas(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.shift = torch.full([3], 0.0)
        self.run = lambda x: self.inner(x + self.shift.view(3, 1, 1))

    def forward(self, x):
        return self.run(x)


class Casting(nn.Sequential):
    def forward(self, x):
        return super().forward(x.double())


def normalised(network):
    nn.utils.parametrizations.weight_norm(network.fc)
    return network


WRAPPERS = {
    "parallel": nn.DataParallel,
    "compiled": lambda network: torch.compile(nn.DataParallel(network), backend="eager"),
    "inside": lambda n: nn.Sequential(nn.DataParallel(torch.compile(n, backend="eager"))),
    "lambdas": lambda network: Lambdas(network).train(),
    "half": lambda network: network.half(),
    "bfloat16": lambda network: network.bfloat16(),
    "casting": lambda network: Casting(network.double()),
    "parametrised": normalised,
}


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.slow
def test_wrappers_and_precisions(project, kind):
    plain = tiny_network(0).bfloat16().float()
    given = WRAPPERS[kind](copy.deepcopy(plain))
    before = state_of(given)
    project.register("run", given, **PLAIN)
    assert_gives(project, plain(IMAGES), plain.features(IMAGES))
    assert state_of(given) == before


def test_distributed_data_parallel(project, tmp_path):
    plain = tiny_network(0).requires_grad_(True)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        project.register("run", nn.parallel.DistributedDataParallel(plain), **PLAIN)
    finally:
        torch.distributed.destroy_process_group()
    assert_gives(project, plain(IMAGES), plain.features(IMAGES))


SCRIPT = """
import blocks, torch
from blocks import Tiny
SCALE = 2
class Net(Tiny):
    def forward(self, x):
        self.last = blocks.twice(self.features(x))
        return self.fc(self.last * SCALE)
torch.manual_seed(0)
net = Net().eval()
net.act = lambda x: x in {"a", "b", "c"}
"""


def from_script(folder, monkeypatch, text=SCRIPT):
    (folder / "blocks.py").write_text(NETS + "\ndef twice(x): return 2 * x")
    (folder / "script.py").write_text(text)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "blocks", raising=False)
    return runpy.run_path(str(folder / "script.py"), run_name="__main__")["net"]


def test_the_shell_scores_with_the_defining_files_gone(project, tmp_path, monkeypatch):
    (folder := tmp_path / "code").mkdir()
    network = from_script(folder, monkeypatch)
    run = project.register("run", network, **PLAIN)
    [stored] = Files(project.db).root.rglob("*.module")
    assert str(folder).encode() not in stored.read_bytes()
    for name in ("blocks.py", "script.py"):
        (folder / name).unlink()
    arguments = ["score", "run", "--id", write_npz(tmp_path / "id.npz"), "--db", project.db]
    subprocess.run([*COMMAND, *arguments], cwd=tmp_path, env=ENVIRONMENT, check=True)
    expected = network(as_input(make_images(60)[0])).detach()
    np.testing.assert_allclose(run.logits("id")[0], expected, rtol=1e-4, atol=1e-6)


def test_the_same_modules_again_change_nothing_and_others_are_refused(
    project, tmp_path, monkeypatch
):
    project.register("run", from_script(tmp_path, monkeypatch), **PLAIN)
    stored = project.db.read_bytes()
    again = from_script(tmp_path, monkeypatch, "\n\n" + SCRIPT)
    again(IMAGES)
    project.register("run", again.train(), **PLAIN)
    assert project.db.read_bytes() == stored
    for old, new in [
        ("SCALE = 2", "SCALE = 3"),
        ("SCALE)", "SCALE).clamp(max=1e6)"),
        ("(0)", "(1)"),
    ]:
        with pytest.raises(UserError, match="overwrite=True"):
            project.register(
                "run", from_script(tmp_path, monkeypatch, SCRIPT.replace(old, new)), **PLAIN
            )


CLIP = 1e6


class Edited(nn.Module):
    """No edit of these shows on ordinary images, as with a clipping level that is rarely met."""

    level = 1e6

    def __init__(self, limit=1e6):
        super().__init__()
        self.inner, self.limit, self.calls = tiny_network(0), 1e6, 0
        self.config, self.plain = argparse.Namespace(limit=1e6), torch.tensor(1e6)
        self.register_buffer("ceiling", torch.tensor(1e6), persistent=False)
        self.clip = lambda x: x.clamp(max=limit)

    def forward(self, x):
        self.calls += 1
        self.last = self.inner.features(x)
        limit = min(CLIP, self.level, self.limit, self.config.limit, self.plain, self.ceiling)
        return self.inner.fc(self.clip(self.last).clamp(max=limit))


@pytest.mark.slow
def test_an_edited_setting_makes_another_module(project, monkeypatch):
    project.register("run", Edited(), **PLAIN)
    (used := Edited().eval())(IMAGES)
    project.register("run", used, **PLAIN)
    with pytest.raises(UserError, match="overwrite=True"):
        project.register("run", Edited(limit=1e5), **PLAIN)
    for owner, name, value in [
        (sys.modules[__name__], "CLIP", 1e5),
        (Edited, "level", 1e5),
        (used, "limit", 1e5),
        (used.config, "limit", 1e5),
        (used, "plain", torch.tensor(1e5)),
        (used.inner.bn, "eps", 1.01e-5),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            with pytest.raises(UserError, match="overwrite=True"):
                project.register("run", used, **PLAIN)
    used.ceiling = torch.tensor(1e5)
    with pytest.raises(UserError, match="overwrite=True"):
        project.register("run", used, **PLAIN)


class Importing(nn.Sequential):
    def forward(self, x):
        from tests import samples

        return super().forward(x) * len(samples.PREPROCESS) / 6


def locked(network):
    network.lock = threading.Lock()
    return network


@pytest.mark.parametrize(("make", "cause"), [(locked, "lock"), (Importing, "imports tests")])
def test_what_cannot_be_stored_works_here_and_is_explained_elsewhere(
    project, tmp_path, monkeypatch, make, cause
):
    network, data = make(tiny_network(0)), write_npz(tmp_path / "id.npz")
    with pytest.warns(ResultWarning, match=cause):
        run = project.register("run", network, **PLAIN)
    assert_gives(project, network(IMAGES))
    monkeypatch.setattr(structure, "_IN_THIS_PROCESS", {})
    with pytest.raises(UserError, match="register the same modules"):
        run.score(id=data)
    with pytest.warns(ResultWarning, match=cause):
        project.register("run", network, **PLAIN).score(id=data)
    np.testing.assert_allclose(run.logits("id")[0], network(as_input(make_images(60)[0])), 1e-4)


def test_heads_on_one_backbone_share_its_weights(project):
    networks = [tiny_network(0), tiny_network(1), tiny_network(0), tiny_network(0)]
    networks[2].fc.weight.mul_(2)
    networks[3].fc.bias.neg_()
    project.register("run", networks[:3], **PLAIN)
    project.register("run", networks, **PLAIN)
    members, files = members_of(project), Files(project.db)
    first, other, *twins = (each.network["backbone"] for each in members)
    assert twins == [first, first] != [other, other]
    assert [len(member_files(each)) for each in members] == [1, 1, 2, 2]
    for member, network in zip(members, networks, strict=True):
        torch.testing.assert_close(outputs_of(project, member.member)[0], network(IMAGES))
        weight, bias = member_head(files, "run", member)
        assert weight.equal(network.fc.weight)
        assert bias.equal(network.fc.bias)


def test_values_for_all_members_or_for_each(project):
    networks = [tiny_network(seed) for seed in range(3)]
    project.register(
        "run",
        networks,
        classes=["a", "b"],
        size=[8, (8, 16), "16x8"],
        mean=torch.tensor([0.25, 0.5, 0.75]).view(3, 1, 1),
        std=[(0.5,), (0.1, 0.2, 0.3), "1"],
        outputs=range(1, 3),
    )
    steps = [each.network["preprocess"] for each in members_of(project)]
    assert [each["size"] for each in steps] == [8, [8, 16], [16, 8]]
    assert [each["mean"] for each in steps] == [[0.25, 0.5, 0.75]] * 3
    assert [each["std"][2] for each in steps] == [0.5, 0.3, 1]
    with pytest.raises(UserError, match="once for each of the 3"):
        project.register("other", networks, size=[8, 16])
    with pytest.raises(UserError, match="not OrderedDict"):
        project.register("other", networks[0].state_dict())


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.module"])
def test_a_garbled_file_is_named_and_registering_again_mends_it(project, pattern):
    network = tiny_network(0)
    project.register("run", network, **PLAIN)
    [path] = Files(project.db).root.rglob(pattern)
    path.write_bytes(path.read_bytes()[:-40] + bytes(39) + b"x")
    with pytest.raises(UserError, match="damaged"):
        load_network(Files(project.db), "run", find_run(project.db, "run").members[0])
    project.register("run", network, **PLAIN)
    assert_gives(project, network(IMAGES))


def test_a_function_as_an_architecture():
    def make(num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(768, num_classes))

    architecture = architecture_of(make)
    assert architecture.build(5)(IMAGES).shape == (len(IMAGES), 5)
    assert architecture.identity == architecture_of(make).identity
