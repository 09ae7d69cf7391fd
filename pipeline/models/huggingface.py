"""Adapters for transformers and the Hugging Face hub: downloads, image processors, weight names.

transformers renames parameters between versions, and promises only that `from_pretrained` reads
what `save_pretrained` wrote. So an hf: network is stored in that checkpoint format, and is
converted when it is loaded.
"""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from store.errors import UserError
from store.wording import install_line, option

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_TEST_SIZES = ((331, 250), (243, 402))
"""Widths and heights of test images. They leave odd margins around the usual crops."""
_PIXEL_TOLERANCE = 1e-3
"""The allowed mean difference between pixels from 0 to 1: a quarter of a grey level."""


_Weights = dict[str, Tensor]

_FORMAT_FLAG = "stored_in_checkpoint_format"
DERIVED_BUFFER = "relative_position_index"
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


HUB = "hf:"

CONFIG_SUFFIX = ".hf.json"
"""The suffix of a Hugging Face model's config in a run's folder."""


def model_location(name: str) -> str:
    """Return the absolute path of the folder for hf:FOLDER, or the repository for hf:NAME."""
    text = name.removeprefix(HUB)
    if text and (folder := Path(text).expanduser()).is_dir():
        return str(folder.resolve())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text):
        raise UserError(
            f"{name} is neither a folder nor a name on the hub, such as {HUB}microsoft/resnet-50."
        )
    return text


def latest_revision(location: str) -> str | None:
    """Return a hub model's latest commit (offline, the cached one), or None for a folder."""
    if Path(location).is_absolute():
        return None
    from transformers.utils.hub import cached_file, extract_commit_hash

    revision: str | None = extract_commit_hash(cached_file(location, "config.json"), None)
    return revision


@contextmanager
def quiet_transformers(name: str) -> Iterator[Any]:
    """Import and yield transformers with its logs and bars silenced, except for downloads."""
    if find_spec("transformers") is None:
        raise UserError(f"{name} needs transformers: run `{install_line('hf')}`.")
    import transformers

    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda _, given, options: logging.EmptyTqdm(*given, **options))
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def explain_download_errors(location: str, what: str) -> Iterator[None]:
    """Turn any failure in the block into a UserError that says how else to get the files."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client has no common class for its failures
        failed = f"Could not get the {what} of {HUB}{location}"
        if remedy := gated_remedy(location, error):
            raise UserError(f"{failed}. {remedy}") from error
        remedy = (
            "Check the name and the connection; a private model needs `hf auth login`. Without a "
            f"network, run `hf download {shlex.quote(location)} --local-dir FOLDER` on a machine "
            f"that has one, copy that folder here, and give {HUB}FOLDER."
        )
        if Path(location).is_absolute():
            remedy = "Save the model and its image processor there with save_pretrained."
        raise UserError(f"{failed}: {first_line(error)}. {remedy}") from error


def gated_remedy(repository: str, error: BaseException | None) -> str | None:
    """Return advice if a download failed because the model is gated, else None."""
    from huggingface_hub.errors import GatedRepoError

    # transformers raises an OSError from the hub's own error.
    while error is not None and not isinstance(error, GatedRepoError):
        error = error.__cause__
    if error is None:
        return None
    return (
        f"The model is gated. Ask for access at https://huggingface.co/{repository}, and when it "
        "is granted, log in to that account with `hf auth login` or set HF_TOKEN."
    )


def first_line(error: Exception) -> str:
    """Return the first line of an error's message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def processor_preprocess(
    location: str, name: str, revision: str | None = None
) -> dict[str, Any] | None:
    """Return `Preprocess` fields for a model's image processor, or None if a folder has none."""
    if Path(location).is_absolute():
        if (folder := _folder_with_processor(Path(location))) is None:
            return None
        location = str(folder)
    with quiet_transformers(name) as transformers:
        with explain_download_errors(location, "image processor"):
            processor = transformers.AutoImageProcessor.from_pretrained(
                location, backend="pil", trust_remote_code=False, revision=revision
            )
        return as_preprocess(processor, name)


def as_preprocess(processor: Any, name: str) -> dict[str, Any]:
    """Find `Preprocess` fields that reproduce an image processor on test images, or raise."""
    pictures = [_test_image(*size) for size in _TEST_SIZES]
    flat = [Image.new("RGB", _TEST_SIZES[0], colour) for colour in ("black", "white")]
    try:
        black, white, *wanted = (_processed(processor, each) for each in (*flat, *pictures))
    except Exception as error:  # each processor fails in its own way
        raise _unsupported_processor(name, f"fails on a colour picture ({error})") from error
    if any(each.shape != (*black.shape[:2], 3) for each in wanted):
        raise _unsupported_processor(name, "gives no colour pictures of one fixed size")
    height, width, _ = black.shape
    # Measured, since processors rescale and normalise under many names.
    std = 1 / (white - black)[height // 2, width // 2]
    mean = -black[height // 2, width // 2] * std
    colours = {"mean": mean.round(6).tolist(), "std": [float(f"{each:.6g}") for each in std]}
    best, smallest_gap = None, _PIXEL_TOLERANCE
    for geometry in _candidate_geometries(processor, (height, width)):
        try:
            steps = Preprocess.model_validate(geometry | colours)
        except ValidationError:
            continue
        pairs = zip(pictures, wanted, strict=True)
        gap = max(np.abs(steps.crop(a) / 255 - (b * std + mean)).mean() for a, b in pairs)
        if gap < smallest_gap:
            best, smallest_gap = steps, gap
    if best is None:
        raise _unsupported_processor(
            name, "does more than resize, crop, reorder channels and normalise"
        )
    return best.model_dump()


def store_in_checkpoint_format(model: nn.Module) -> None:
    """Flag a model, and so its copies, for conversion by `in_checkpoint_format`."""
    # Clear the source file's weight conversions, so that the standard names are saved.
    vars(model).update({_FORMAT_FLAG: True, "_weight_conversions": None})


def in_checkpoint_format(network: nn.Module, weights: _Weights) -> _Weights:
    """Rename the weights of flagged models in a network as `save_pretrained` would."""
    for prefix, model in _transformers_models(network):
        if getattr(model, _FORMAT_FLAG, False):
            inside, outside = _split(weights, prefix)
            weights = outside | {
                prefix + n: v for n, v in _to_checkpoint_names(model, inside).items()
            }
    return weights


def with_installed_names(network: nn.Module, weights: _Weights) -> _Weights:
    """Rename weights from any version of transformers to the names in the network's state dict.

    Weights that don't fit their model are left alone, so that the loader can report them.
    """
    for prefix, model in _transformers_models(network):
        inside, outside = _split(weights, prefix)
        if converted := _to_model_names(model, inside):
            weights = outside | {prefix + name: value for name, value in converted.items()}
    return weights


def _folder_with_processor(folder: Path) -> Path | None:
    """A Trainer may save the processor only in its output folder, above each checkpoint-N."""
    is_checkpoint = re.fullmatch(r"checkpoint-\w+", folder.name)
    folders = [folder, folder.parent] if is_checkpoint else [folder]
    return next((each for each in folders if any(each.glob("*processor_config.json"))), None)


def _candidate_geometries(processor: Any, shape: tuple[int, int]) -> Iterator[dict[str, Any]]:
    """Yield the resize and crop settings with which a processor might reach that shape."""
    size = dict(getattr(processor, "size", None) or {})
    stated = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    resizes = [shape, stated]
    # ConvNeXt and LeViT processors give the crop size, and first resize to a larger one.
    share = getattr(processor, "crop_pct", None) or 224 / 256
    resizes.append(tuple(int(side / share) for side in shape))
    interpolation = _INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear")
    for resize, squash, bgr in product(resizes, (True, False), (False, True)):
        yield {
            "size": shape,
            "resize": resize,
            "squash": squash,
            "interpolation": interpolation,
            "floor_margins": not (squash and resize == shape),
            "bgr": bgr,
        }


def _test_image(width: int, height: int) -> Image.Image:
    coarse = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _processed(processor: Any, picture: Image.Image) -> NDArray[np.float64]:
    pixels = processor(picture, return_tensors="np")["pixel_values"][0]
    return np.asarray(pixels, np.float64).transpose(1, 2, 0)


def _unsupported_processor(name: str, fault: str) -> UserError:
    return UserError(
        f"The image processor of {name} {fault}, so its logits would be wrong here. In Python, "
        f"give a module that does the further steps itself, with its {option('size')}, "
        f"{option('mean')} and {option('std')}."
    )


def _transformers_models(network: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost transformers models in a network, with their weights' prefix."""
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


def _to_checkpoint_names(model: Any, state: _Weights) -> _Weights:
    from transformers.core_model_loading import revert_weight_conversion

    learned = {name: value for name, value in state.items() if not name.endswith(DERIVED_BUFFER)}
    saved: _Weights = revert_weight_conversion(model, learned)
    return saved


def _to_model_names(model: Any, weights: _Weights) -> _Weights | None:
    own = model.state_dict()
    expected = _to_checkpoint_names(model, own)
    given = {
        _canonical_name(n): v
        for n, v in _join_swiglu(weights).items()
        if not n.endswith(DERIVED_BUFFER)
    }
    shapes = {_canonical_name(name): value.shape for name, value in expected.items()}
    if shapes != {name: value.shape for name, value in given.items()}:
        return None
    checkpoint = {name: given[_canonical_name(name)] for name in expected}
    with quiet_transformers(type(model).__name__):
        loaded, report = type(model).from_pretrained(
            None, config=model.config, state_dict=checkpoint, output_loading_info=True
        )
    state = loaded.state_dict()
    found = {name: state[name] for name in own.keys() - set(report["missing_keys"])}
    return found | {name: value for name, value in own.items() if name.endswith(DERIVED_BUFFER)}


def _canonical_name(name: str) -> str:
    """Map every version's name for a weight to one spelling."""
    for earlier, later in _RENAMED:
        name = re.sub(earlier, later, name)
    return name


def _join_swiglu(weights: _Weights) -> _Weights:
    """DINOv2's SwiGLU layer is one matrix in checkpoints, and two in later state dicts."""
    joined = dict(weights)
    for gate in weights:
        up = gate.replace("gate_proj", "up_proj")
        if re.search(r"encoder\.layer\.\d+\.mlp\.gate_proj\.", gate) and up in weights:
            halves = [joined.pop(gate), joined.pop(up)]
            joined[gate.replace("gate_proj", "weights_in")] = torch.cat(halves)
    return joined
