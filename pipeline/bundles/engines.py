"""Running a bundle's program fast. Each way is checked, and else the program runs as it is."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from pipeline.bundles.manifest import ONNX, ONNX_WEIGHTS, Manifest, intact
from pipeline.bundles.onnx_export import OUTPUTS
from pipeline.models.engines.check import RewriteCheck, Runnable, check_images
from pipeline.models.engines.exported import as_layers, simplified
from pipeline.models.engines.fusing import fused
from pipeline.models.engines.onnx import Session
from pipeline.models.engines.protocol import batch_size_for
from pipeline.models.engines.winograd import LEAST_BATCH


def batch_size(manifest: Manifest, device: torch.device) -> int:
    """How many images the program gets at a time, unless the user says."""
    side = max(max(each.shape) for each in manifest.inputs)
    return max(batch_size_for(side, device), LEAST_BATCH)


def tuned(program: fx.GraphModule, manifest: Manifest, device: torch.device) -> fx.GraphModule:
    """The program without needless work, and on the CPU with fused layers.

    The file keeps the networks' own weights, so that a rebuild can read them from it.
    """
    check = RewriteCheck(program, *(check_images(each).to(device) for each in manifest.inputs))

    def with_fused_layers() -> fx.GraphModule:
        return fused(as_layers(simplified(program)), batch_size(manifest, device))

    best = check.faithful(with_fused_layers) if device.type == "cpu" else None
    return best or check.faithful(lambda: simplified(program)) or program


def on_onnxruntime(folder: Path, manifest: Manifest) -> Runnable:
    """The bundle's ONNX file, giving predictions, scores and confidences.

    oneDNN takes about 0.1 ms to start each layer, so this is the faster on single images.
    """
    import onnx

    weights = intact(folder, manifest, ONNX_WEIGHTS) if ONNX_WEIGHTS in manifest.files else None
    model: Any = onnx.load(intact(folder, manifest, ONNX), load_external_data=weights is None)
    # The prediction is the argmax of the probabilities.
    [argmax] = [node for node in model.graph.node if OUTPUTS[0] in node.output]
    probabilities = argmax.input[0]
    model.graph.output.append(onnx.ValueInfoProto(name=probabilities))
    session = Session(model.SerializeToString(), [*OUTPUTS[:2], probabilities], weights)

    def run(*images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        predictions, scores, p = session(*images)
        return predictions, scores, torch.from_numpy(p.numpy().max(-1))

    return run
