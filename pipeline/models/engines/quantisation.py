"""Quantise a network's linear layers to int8, as an ONNX model. This needs the `onnx` extra.

It is onnxruntime's dynamic quantisation: the weights have a scale for each output channel, and each
layer's input gets one scale when it runs. That scale would span the whole batch, so the model is an
ONNX `Scan`, which gives the network one image at a time whoever runs it.
"""

import logging
import math
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx
import onnx_ir
import torch
from onnx import helper
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from pipeline.models.engines.onnx import converted_to_onnx
from pipeline.models.network import Network
from pipeline.runtime.probe import QUANTISED

_MIN_SHARE = 0.25
"""With less of its multiplications in int8, a network gains under 10%."""


class NotQuantisableError(Exception):
    """int8 does not suit a network. The message is a sentence that says why."""


class _OnOneImage(nn.Module):
    """Some of a network's outputs, with no batch axis on either side."""

    def __init__(self, network: Network, places: Iterable[int]) -> None:
        super().__init__()
        self.network, self._places = network, list(places)

    def forward(self, image: Tensor) -> list[Tensor]:
        outputs = self.network(image[None].clone())  # a network may modify its input in place
        return [outputs[place].flatten(0, 1) for place in self._places]


def quantise(network: Network, image: Tensor, outputs: Mapping[str, int]) -> bytes:
    """Return a model from a batch of such (C, H, W) images to the network's quantised outputs.

    `outputs` has the name and the index of each one that is wanted.
    """
    program = torch.export.export(_OnOneImage(network, outputs.values()).eval(), (image,))
    converted = converted_to_onnx(program, ["image"], list(outputs))
    graph = converted.model.graph
    # A head stays in float32, so only the layers that lead to the features count.
    wanted = [each for each in graph.outputs if each.name != "logits"] or graph.outputs
    nodes = _ancestors(wanted)
    layers = [each for each in nodes if _is_linear_layer(each)]
    share = sum(map(_multiplications, layers)) / max(1, sum(map(_multiplications, nodes)))
    if share < _MIN_SHARE:
        raise NotQuantisableError(
            f"int8 speeds up linear layers on many tokens, and not convolutions. Those layers do "
            f"only {share:.0%} of its work, so it would gain nothing."
        )
    model = _with_int8_layers(converted.model_proto, [str(each.name) for each in layers])
    return bytes(_for_each_image(model).SerializeToString())


def embed(detector: onnx_ir.Model, domain: str, models: Mapping[str, bytes]) -> None:
    """Turn each placeholder node of that domain into the result of `quantise` that it names.

    Their outputs, but for the patches, are also joined in the tensor `QUANTISED`.
    """
    outputs: list[onnx_ir.Value] = []
    for node in detector.graph:
        if node.domain == domain:
            model = onnx.load_from_string(models[node.attributes.pop("name").as_string()])
            [scan] = onnx_ir.from_proto(model).graph
            node.domain, node.op_type, node.version = scan.domain, scan.op_type, scan.version
            node.attributes.update(scan.attributes)
            pairs = zip(node.outputs, scan.outputs, strict=True)
            outputs += [value for value, named in pairs if named.name != "patches"]
    if outputs:
        joined = onnx_ir.Value(name=QUANTISED)
        detector.graph.append(onnx_ir.node("Concat", outputs, {"axis": 1}, outputs=[joined]))
    detector.opset_imports.pop(domain, None)


def _ancestors(values: Iterable[onnx_ir.Value]) -> set[onnx_ir.Node]:
    found: set[onnx_ir.Node] = set()
    waiting = [node for each in values if (node := each.producer()) is not None]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.predecessors()
    return found


def _sizes(value: onnx_ir.Value | None) -> list[int]:
    """Return a tensor's shape, with 1 for any size that is unknown."""
    shape = value.shape if value is not None and value.shape else [1]
    return [each if isinstance(each, int) else 1 for each in shape]


def _is_linear_layer(node: onnx_ir.Node) -> bool:
    """Whether a node multiplies several rows of one image, such as its tokens, by weights."""
    if node.op_type not in ("MatMul", "Gemm") or (weight := node.inputs[1]) is None:
        return False
    rows = math.prod(_sizes(node.outputs[0])[:-1])
    return weight.is_initializer() and len(_sizes(weight)) == 2 and rows > 1


def _multiplications(node: onnx_ir.Node) -> int:
    if node.op_type == "Conv":
        return math.prod(_sizes(node.outputs[0])) * math.prod(_sizes(node.inputs[1])[1:])
    if node.op_type in ("MatMul", "Gemm"):
        return math.prod(_sizes(node.outputs[0])) * _sizes(node.inputs[0])[-1]
    return 0


def _with_int8_layers(model: onnx.ModelProto, layers: list[str]) -> onnx.ModelProto:
    # The quantiser logs to the root logger, which would configure itself if it had no handler.
    root, silence = logging.getLogger(), logging.NullHandler()
    root.addHandler(silence)
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "int8.onnx")
            quantize_dynamic(
                model,
                path,
                op_types_to_quantize=["MatMul"],
                # It first splits each Gemm into a MatMul of this name and an Add.
                nodes_to_quantize=[*layers, *(f"{name}_MatMul" for name in layers)],
                per_channel=True,
                # With weights of 7 bits, no sum saturates in the kernels for CPUs without VNNI.
                reduce_range=True,
            )
            return onnx.load(path)
    finally:
        root.removeHandler(silence)


def _for_each_image(model: onnx.ModelProto) -> onnx.ModelProto:
    """Wrap a model of one image in a `Scan` over a batch."""

    def batched(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None)

    inputs, outputs = (list(map(batched, each)) for each in (model.graph.input, model.graph.output))
    # A subgraph may repeat no name of the graph around it, which will be a detector's.
    body = onnx.compose.add_prefix_graph(model.graph, "int8/", inplace=True)
    given, results = ([each.name for each in values] for values in (inputs, outputs))
    scan = helper.make_node("Scan", given, results, body=body, num_scan_inputs=1)
    graph = helper.make_graph([scan], "int8", inputs, outputs)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
