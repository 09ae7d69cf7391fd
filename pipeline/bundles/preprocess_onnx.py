"""`preprocess.onnx`: a `Transform` as an ONNX graph, for callers in other languages.

ONNX's `Resize` differs from Pillow's by enough to move scores. So the graph repeats Pillow's own
arithmetic (`Resample.c`): for each axis, a weighted sum with 22-bit weights, rounded to 8 bits.
Integers are held in float64, where they are exact, since onnxruntime has more kernels for it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from pipeline.runtime.transform import Transform, as_shape

INPUT = "image"
Array = NDArray[Any]

_OPSET, _IR_VERSION = 18, 8
_FIXED_POINT = 2.0**22
_LUMA = (19595, 38470, 7471)
"""Pillow's weights of red, green and blue in grey, out of 2¹⁶."""


def preprocess_model(transforms: Mapping[str, Transform]) -> bytes:
    """Return a model from one (H, W, 3) uint8 image to a batch of one for each named transform."""
    graph = _Graph(count())
    image, outputs = _Value(graph, INPUT), []
    for name, transform in transforms.items():
        graph.nodes.append(helper.make_node("Identity", [_inputs(image, transform).name], [name]))
        shape = (1, transform.channels, *transform.shape)
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    given = helper.make_tensor_value_info(INPUT, TensorProto.UINT8, ("height", "width", 3))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "preprocess", [given], outputs),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())


class _Graph:
    """The nodes of an ONNX graph. A subgraph shares the `numbers` that make names unique."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.nodes: list[onnx.NodeProto] = []

    def value(self) -> "_Value":
        return _Value(self, f"v{next(self.numbers)}")

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> "_Value":
        """Add a node. Inputs that are arrays become constants, and numbers float64 constants."""
        names, result = [self._as_value(each).name for each in inputs], self.value()
        self.nodes.append(helper.make_node(operator, names, [result.name], **attributes))
        return result

    def alias(self, outer: "_Value") -> "_Value":
        """The same tensor, on which arithmetic adds nodes to this graph."""
        return _Value(self, outer.name)

    def subgraph(self, inputs: Sequence["_Value"], output: "_Value") -> onnx.GraphProto:
        """This graph as a branch or a loop's body, from float64 `inputs` to a uint8 `output`."""
        given = [helper.make_tensor_value_info(v.name, TensorProto.DOUBLE, None) for v in inputs]
        result = helper.make_tensor_value_info(output.name, TensorProto.UINT8, None)
        return helper.make_graph(self.nodes, output.name, given, [result])

    def _as_value(self, given: Any) -> "_Value":
        if isinstance(given, _Value):
            return given
        array = given if isinstance(given, np.ndarray) else np.array(given, np.float64)
        return self.add("Constant", value=numpy_helper.from_array(array))


class _Value:
    """A tensor of a graph. Arithmetic on it adds nodes."""

    def __init__(self, graph: _Graph, name: str) -> None:
        self.graph, self.name = graph, name

    def op(self, operator: str, *others: Any, **attributes: Any) -> "_Value":
        return self.graph.add(operator, self, *others, **attributes)

    def to(self, kind: int) -> "_Value":
        return self.op("Cast", to=kind)

    def floor(self) -> "_Value":
        return self.op("Floor")

    def below(self, limit: Self | float) -> "_Value":
        """1 where it is less than `limit`, else 0."""
        return self.op("Less", limit).to(TensorProto.DOUBLE)

    def __add__(self, other: Any) -> "_Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "_Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "_Value":
        return self.op("Div", other)


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


def _inputs(image: _Value, transform: Transform) -> _Value:
    """The steps of `Transform.crop` and `Transform.normalise`."""
    shape = image.op("Shape").to(TensorProto.DOUBLE)
    height, width = (shape.op("Gather", np.array(axis, np.int64)) for axis in (0, 1))
    padding = np.array(transform.padding or (0, 0, 0))
    if transform.grey:
        # Exact in float32, which takes half the memory: the sum is below 2²⁴.
        luma = image.to(TensorProto.FLOAT).op("MatMul", np.array(_LUMA, np.float32)[:, None])
        image = (luma * np.array(2**-16, np.float32) + np.array(0.5, np.float32)).floor()
        image, padding = image.to(TensorProto.UINT8), np.array([(padding @ _LUMA + 2**15) >> 16])
    elif transform.bgr:
        image = image.op("Gather", _integers(2, 1, 0), axis=2)
    high, wide = _resized(transform, height, width)
    axes = [(height, high, transform.shape[0]), (width, wide, transform.shape[1])]

    def cropped(graph: _Graph, order: tuple[int, int]) -> _Value:
        pixels = graph.alias(image)
        for axis in order:
            size, resized, kept = axes[axis]
            along = pixels.op("Transpose", perm=(axis, 1 - axis, 2))
            along = _cropped(
                along, graph.alias(size), graph.alias(resized), kept, transform, padding
            )
            pixels = along.op("Transpose", perm=(axis, 1 - axis, 2))
        return pixels

    # Each pass rounds, so their order matters.
    if _pillow_may_resize_height_first():
        branches = [_Graph(image.graph.numbers) for _ in range(2)]
        image = (
            (height - high)
            .op("Greater", ((width - wide) * 2).op("Max", 0))
            .op(
                "If",
                then_branch=branches[0].subgraph([], cropped(branches[0], (0, 1))),
                else_branch=branches[1].subgraph([], cropped(branches[1], (1, 0))),
            )
        )
    else:
        image = cropped(image.graph, (1, 0))
    scale, shift = (each[: transform.channels] for each in transform.scale_and_shift)
    inputs = image.to(TensorProto.FLOAT) * scale + shift
    return inputs.op("Transpose", perm=(2, 0, 1)).op("Unsqueeze", _integers(0))


def _pillow_may_resize_height_first() -> bool:
    """Recent versions do, if the height shrinks by over twice as many pixels as the width."""
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 20), np.uint8))
    return picture.resize((16, 16)) != picture.resize((16, 60)).resize((16, 16))


def _cropped(
    image: _Value, size: _Value, resized: _Value, kept: int, transform: Transform, padding: Array
) -> _Value:
    """Resize the first axis of a uint8 image from `size`, and crop or pad it to `kept`."""
    places = _margin(transform, resized - kept) + np.arange(kept, dtype=np.float64)
    inside = places.op("Clip", 0, resized - 1)
    image = _resampled(image, size, resized, inside, transform)
    image = image.op("Reshape", _integers(kept, -1, transform.channels))
    if transform.padding is None:
        return image
    # A second pass leaves a line of one colour as it is.
    is_inside = inside.op("Equal", places).op("Reshape", _integers(-1, 1, 1))
    return is_inside.op("Where", image, padding.astype(np.uint8))


def _resized(transform: Transform, height: _Value, width: _Value) -> tuple[_Value, _Value]:
    high, wide = as_shape(transform.resize)
    if transform.squash:
        return height.graph.add("Identity", high), width.graph.add("Identity", wide)
    if transform.letterbox or transform.round_sides:
        ratio = (height / high).op("Max" if transform.letterbox else "Min", width / wide)
        return (height / ratio).op("Round").op("Max", 1), (width / ratio).op("Round").op("Max", 1)
    tall, broad = (height * wide / width).floor(), (width * high / height).floor()
    return tall.op("Max", high), broad.op("Max", wide)


def _margin(transform: Transform, excess: _Value) -> _Value:
    cropped = (excess.op("Max", 0) / 2).op("Floor" if transform.floor_margins else "Round")
    return cropped - (excess.op("Min", 0) / -2).floor()


def _resampled(
    image: _Value, size: _Value, resized: _Value, places: _Value, transform: Transform
) -> _Value:
    """Resize the first axis of a uint8 image from `size`, and keep the rows at `places`."""
    graph, scale = image.graph, size / resized
    if transform.interpolation == "nearest":
        # Pillow adds up the steps, and so must this, or it rounds some pixels the other way.
        steps = (graph.add("Range", 0, resized, 1).op("Min", 1) + 1) / 2 * scale
        centres = steps.op("CumSum", np.array(0, np.int64))
        nearest = centres.op("Gather", places.to(TensorProto.INT64)).op("Min", size - 1)
        return image.op("Gather", nearest.to(TensorProto.INT64))
    kernel, radius = _KERNELS[transform.interpolation]
    stretch = scale.op("Max", 1)
    centres, support = ((places + 0.5) * scale).op("Unsqueeze", _integers(1)), stretch * radius
    taps = (centres - support + 0.5).floor().op("Max", 0) + graph.add(
        "Range", 0, support * 2 + 2, 1
    )
    weights = kernel(((taps - centres + 0.5) * graph.add("Div", 1, stretch)).op("Abs"))
    weights = weights * taps.below((centres + support + 0.5).floor().op("Min", size))
    weights = weights / weights.op("ReduceSum", _integers(1))
    weights = weights.op("Sign") * (weights.op("Abs") * _FIXED_POINT + 0.5).floor()
    return _weighted_sums(image.op("Flatten"), taps.op("Min", size - 1), weights)


def _weighted_sums(image: _Value, taps: _Value, weights: _Value) -> _Value:
    """Compute one output row at a time, so that a large photo is never held in float64."""
    body = _Graph(image.graph.numbers)
    own_taps, own_weights = body.value(), body.value()
    window = body.add("Gather", image, own_taps.to(TensorProto.INT64)).to(TensorProto.DOUBLE)
    row = (own_weights.op("MatMul", window) / _FIXED_POINT + 0.5).floor()
    row = row.op("Clip", 0, 255).to(TensorProto.UINT8)
    loop = body.subgraph([own_taps, own_weights], row)
    return taps.op("Scan", weights, body=loop, num_scan_inputs=2)


# Each kernel is a function of the distance from the centre.


def _bilinear(x: _Value) -> _Value:
    return (x * -1 + 1).op("Max", 0)


def _bicubic(x: _Value) -> _Value:
    near, far = (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return near * x.below(1) + far * (x.below(2) - x.below(1))


def _lanczos(x: _Value) -> _Value:
    def sinc(t: _Value) -> _Value:
        angle = (t * math.pi).op("Max", 1e-30)
        return angle.op("Sin") / angle

    return sinc(x) * sinc(x / 3) * x.below(3)


_KERNELS: dict[str, tuple[Callable[[_Value], _Value], int]] = {
    "bilinear": (_bilinear, 1),
    "bicubic": (_bicubic, 2),
    "lanczos": (_lanczos, 3),
}
