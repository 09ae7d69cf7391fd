"""The weights of transformers' models, under names that outlast a version of that library.

transformers renames parameters between versions, and promises only that `from_pretrained` reads
what `save_pretrained` wrote. So an hf: network is stored in that checkpoint format, and is
converted when it is loaded.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.hub_access import quietly

_Weights = dict[str, Tensor]

_MARK = "stored_in_checkpoint_format"
DERIVED = "relative_position_index"
"""A buffer that follows from the config, and that only some versions save."""

_ATTENTION = r"attention\.(?:attention|self)\."
_RENAMED = (
    (rf"{_ATTENTION}(q|k|v)(?:uery|ey|alue)\.", r"attention.\1_proj."),
    (r"attention\.output\.dense", "attention.o_proj"),
    (r"intermediate\.dense|(?<=\d\.)mlp\.dense1", "mlp.fc1"),
    (r"output\.dense|(?<=\d\.)mlp\.dense2", "mlp.fc2"),
    (r"mlp\.weights_out", "mlp.down_proj"),
    (r"encoder\.layer\.", "layers."),
    (r"^(vision_model|vit|model)\.", ""),
    # BEiT and Swin
    (r"encoder\.relative_position_bias", "shared_position_bias"),
    (r"attention\.attention\.(relative_position_bias\.)", r"\1"),
    (r"attention\.self\.(relative_position_bias_table)", r"attention.relative_position_bias.\1"),
    # SegFormer
    (r"encoder\.patch_embeddings\.(\d+)", r"stages.\1.patch_embeddings"),
    (r"encoder\.block\.(\d+)", r"stages.\1.blocks"),
    (r"encoder\.layer_norm\.(\d+)", r"stages.\1.layer_norm"),
    (r"attention\.self\.sr", "attention.sequence_reduction.sequence_reduction"),
    (r"attention\.self\.layer_norm", "attention.sequence_reduction.layer_norm"),
    (r"layer_norm_1", "layernorm_before"),
    (r"layer_norm_2", "layernorm_after"),
)
"""Parts of names that transformers 5.4 and 5.27 spell differently in image models.

A state dict may have the later spelling, which an earlier version cannot convert by itself.
"""


def store_in_checkpoint_format(model: nn.Module) -> None:
    """Have `in_checkpoint_format` convert the weights of this model, and of its copies."""
    # Without the conversions of the file that it was loaded from, its names are the usual ones.
    vars(model).update({_MARK: True, "_weight_conversions": None})


def in_checkpoint_format(network: nn.Module, weights: _Weights) -> _Weights:
    """Entries of a network's state dict, with an hf: model's as `save_pretrained` writes them."""
    for prefix, model in _transformers_models(network):
        if getattr(model, _MARK, False):
            inside, outside = _split(weights, prefix)
            weights = outside | {prefix + n: v for n, v in _saved(model, inside).items()}
    return weights


def with_installed_names(network: nn.Module, weights: _Weights) -> _Weights:
    """Weights that any version of transformers saved, as the network's state dict has them.

    Those that don't fit their model stay as they are, for the loader to name what is wrong.
    """
    for prefix, model in _transformers_models(network):
        inside, outside = _split(weights, prefix)
        if converted := _converted(model, inside):
            weights = outside | {prefix + name: value for name, value in converted.items()}
    return weights


def _transformers_models(network: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers in a network, with the prefix of their weights."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return
    if isinstance(network, library.PreTrainedModel):
        yield prefix, network
        return
    for name, child in network.named_children():
        yield from _transformers_models(child, f"{prefix}{name}.")


def _split(weights: _Weights, prefix: str) -> tuple[_Weights, _Weights]:
    inside = {n.removeprefix(prefix): v for n, v in weights.items() if n.startswith(prefix)}
    return inside, {n: v for n, v in weights.items() if not n.startswith(prefix)}


def _saved(model: Any, state: _Weights) -> _Weights:
    from transformers.core_model_loading import revert_weight_conversion

    learned = {name: value for name, value in state.items() if not name.endswith(DERIVED)}
    saved: _Weights = revert_weight_conversion(model, learned)
    return saved


def _converted(model: Any, weights: _Weights) -> _Weights | None:
    own = model.state_dict()
    expected = _saved(model, own)
    given = {_comparable(n): v for n, v in _joined(weights).items() if not n.endswith(DERIVED)}
    shapes = {_comparable(name): value.shape for name, value in expected.items()}
    if shapes != {name: value.shape for name, value in given.items()}:
        return None
    checkpoint = {name: given[_comparable(name)] for name in expected}
    with quietly(type(model).__name__):
        loaded, report = type(model).from_pretrained(
            None, config=model.config, state_dict=checkpoint, output_loading_info=True
        )
    state = loaded.state_dict()
    found = {name: state[name] for name in own.keys() - set(report["missing_keys"])}
    return found | {name: value for name, value in own.items() if name.endswith(DERIVED)}


def _comparable(name: str) -> str:
    """One spelling for all the names that a weight has had."""
    for earlier, later in _RENAMED:
        name = re.sub(earlier, later, name)
    return name


def _joined(weights: _Weights) -> _Weights:
    """DINOv2's SwiGLU layer is one matrix in checkpoints, and two in later state dicts."""
    joined = dict(weights)
    for gate in weights:
        up = gate.replace("gate_proj", "up_proj")
        if re.search(r"encoder\.layer\.\d+\.mlp\.gate_proj\.", gate) and up in weights:
            halves = [joined.pop(gate), joined.pop(up)]
            joined[gate.replace("gate_proj", "weights_in")] = torch.cat(halves)
    return joined
