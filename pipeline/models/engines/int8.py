"""The int8 engine: a member's quantised network, kept in its run's folder and run on onnxruntime.

Rounding to int8 turns the smallest difference in float arithmetic into a far larger one. So a
network is quantised once, and scoring and the bundle run that same graph. `quantisation` makes it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.device import CPU, Compute
from pipeline.models.engines.base import Engine, batch_size_of, split_cores
from pipeline.models.engines.onnx import TensorSession, has_onnx
from pipeline.models.network import Network
from pipeline.models.patches import PatchNetwork
from pipeline.progress import Progress
from pipeline.runtime.probe import fixed_images, relative_distance
from store.db.array_files import load_arrays, save_arrays
from store.db.files import DamagedFileError, Files, cached, key
from store.db.outputs import backbone_key
from store.errors import UserError
from store.records import Member
from store.wording import command, install_line, option

PLACEHOLDER_DOMAIN = "ood_pipeline"
"""The ONNX domain of the node that stands for an engine in a traced detector."""

_OUTPUTS = ("logits", "features", "patches")
_MAX_ERROR = 0.5
"""A network whose outputs quantisation moves by more than this share of their norm is refused."""
_MAX_DRIFT = 2
"""How far another CPU may move the outputs, as a multiple of how far quantisation moved them.

Two independent roundings lie at most about √2 times as far from each other as from float32.
"""

_Arrays = Mapping[str, NDArray[Any]]


def device_for(precision: str, device: str, compiled: bool = False) -> str:
    """Return the name of the device for a job in that precision, or refuse what int8 cannot do."""
    if precision != "int8":
        return device
    _require_onnx()
    if device.startswith(("cuda", "mps")):
        raise UserError(
            f"int8 runs on the CPU alone. Give {option('device', 'cpu')}, or for {device}, "
            f"{option('precision', 'float32')}."
        )
    if compiled:
        raise UserError(
            f"int8 runs on onnxruntime, which torch cannot compile. Leave out "
            f"{option('compile', True)}."
        )
    return "cpu" if device == "auto" else device


class Int8Engine(Engine):
    """Runs a quantised network on the CPU, and its linear head in float32.

    Under `torch.export` the network is one placeholder node, for `quantisation.embed` to replace.
    """

    form, thread_safe = "int8", True
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, name: str, stored: _Arrays, network: Network, batch_size: int) -> None:
        """`stored` is what `_quantised` returned, and `name` tells it from a detector's others."""
        super().__init__()
        self.name, self.model, self.batch_size = name, stored["model"].tobytes(), batch_size
        self._shapes = {each: stored[each].shape[1:] for each in _OUTPUTS if each in stored}
        self._session = TensorSession(self.model)
        weight, bias = network.head_weights() or (None, None)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        found, nothing = self.quantised_outputs(images), images.new_zeros(images.shape[0], 0)
        features, logits = found.pop("features", nothing), found.pop("logits", nothing)
        if self.weight is not None:
            logits = nn.functional.linear(features, self.weight, self.bias)
        return tuple(each.to(images.device) for each in (logits, features, *found.values()))

    def quantised_outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Return the outputs of the ONNX model by name, on the CPU."""
        outputs: Sequence[Tensor]
        if torch.compiler.is_exporting():
            outputs = torch.onnx.ops.symbolic_multi_out(
                f"{PLACEHOLDER_DOMAIN}::Network",
                [images],
                {"name": self.name},
                dtypes=[torch.float32] * len(self._shapes),
                shapes=[(images.shape[0], *each) for each in self._shapes.values()],
                version=1,
            )
        else:
            outputs = self._session(images.cpu())
        return dict(zip(self._shapes, outputs, strict=True))


def int8_engine(
    files: Files, run: str, member: Member, network: Network, compute: Compute, progress: Progress
) -> Int8Engine:
    """Load a member's quantised network, which is made on first use, and check it on this CPU."""
    _require_onnx()
    if compute.device != CPU:
        progress.note(f"The int8 networks of {run!r} run on the CPU.")
    preprocess, who = network.spec.preprocess, f"Member {member.member} of {run!r}"
    name = key(backbone_key(member, "int8"), preprocess.shape, isinstance(network, PatchNetwork))
    images = torch.from_numpy(fixed_images((preprocess.channels, *preprocess.shape)))

    path = files.run_folder(run) / "int8" / f"{name}.npz"

    def quantise() -> _Arrays:
        # Runs share features, so they must share the network that gave them, and its kept results.
        for other in sorted(files.run_folder(run).parent.glob(f"*/int8/{path.name}")):
            with suppress(DamagedFileError):
                return load_arrays(other)
        with progress.task(f"Quantising member {member.member}", 1) as task:
            arrays = _quantised(network, images, who)
            task.advance()
        return arrays

    # Use scoring's thread count, since onnxruntime reloads the model for each count.
    with split_cores(thread_safe=True) as cores, torch.no_grad():
        cores.set_threads()
        stored = cached(path, load_arrays, quantise, save_arrays)
        engine = Int8Engine(name, stored, network, batch_size_of(preprocess, compute))
        drift = _distance(engine.quantised_outputs(images), stored)
    if not drift <= _MAX_DRIFT * stored["error"]:
        raise UserError(
            f"{who} gives other results in int8 than those kept in the store, by {drift:.0%}. "
            "int8 kernels differ between CPUs and versions of onnxruntime. Go on where the store "
            f"was made, or give a new run {option('precision', 'float32')}. For a stored run: "
            f"`{command('score', run, precision='float32')}`."
        )
    return engine


def _quantised(network: Network, images: Tensor, who: str) -> _Arrays:
    """Return the ONNX `model`, its outputs for `images` by name, and their `error` from float32."""
    from pipeline.models.engines.quantisation import NotQuantisableError, quantise

    exact = dict(zip(_OUTPUTS, network(images.clone()), strict=False))
    # Members that differ only in a linear head share the model, so it leaves that head out.
    head = ["logits"] if network.spec.head_gives_logits else []
    places = {n: place for place, n in enumerate(exact) if exact[n].numel() and n not in head}
    try:
        model = quantise(network, images[0], places)
        found = dict(zip(places, TensorSession(model)(images), strict=True))
        if not (error := _distance(found, exact)) <= _MAX_ERROR:
            raise NotQuantisableError(f"Quantisation changes its outputs by {error:.0%}.")
    except MemoryError:
        raise
    except Exception as failure:  # tracing, the converter and onnxruntime may raise anything
        cause = str(failure.__cause__ or failure).strip().partition("\n")[0][:300].rstrip(".")
        if not isinstance(failure, NotQuantisableError):
            cause = f"It has no ONNX form: {cause}"
        raise UserError(
            f"{who} cannot run in int8. {cause}. Give {option('precision', 'float32')}."
        ) from failure
    arrays = {name: each.numpy() for name, each in found.items()}
    return arrays | {"model": np.frombuffer(model, np.uint8), "error": np.array(error)}


def _distance(found: Mapping[str, Tensor], expected: Mapping[str, Any]) -> float:
    """Return the largest `relative_distance` of any output, or NaN if one is."""
    return float(np.max([relative_distance(each, expected[name]) for name, each in found.items()]))


def _require_onnx() -> None:
    if not has_onnx():
        raise UserError(f"int8 runs on onnxruntime. Install it: `{install_line('onnx')}`.")
