"""Hugging Face architectures: hf:NAME on the hub, or hf:FOLDER.

Only classes that ship with transformers are built. Code that comes with a model is never run.
"""

import copy
import json
import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.preprocess import REQUIRED
from pipeline.models.architectures.base import IMAGENET, Architecture
from pipeline.models.architectures.libraries import timm_preprocess
from pipeline.models.huggingface import (
    CONFIG_SUFFIX,
    DERIVED_BUFFER,
    HUB,
    explain_download_errors,
    latest_revision,
    model_location,
    processor_preprocess,
    quiet_transformers,
    store_in_checkpoint_format,
)
from pipeline.models.new_head import WithHead
from store.db.files import atomic_write, key
from store.errors import UserError, comma_list
from store.wording import RUN, SOURCE, command, option

_IGNORED_CONFIG_KEYS = (
    *("id2label", "label2id", "transformers_version"),
    # These change the form of the output, not its values.
    *("return_dict", "torchscript", "output_attentions", "output_hidden_states"),
    # These may name remote code.
    *("auto_map", "attn_implementation", "experts_implementation"),
)


class ConfigArchitecture(Architecture):
    """An architecture defined by a transformers config, which a run stores to work offline."""

    revision: str | None = None
    """The commit of the hub's repository that is being read."""

    def __init__(self, name: str, config: dict[str, Any], width: int | None = None) -> None:
        super().__init__(name)
        self._config, self._width = _network_config(config), width
        classes = config.get("architectures") or []
        self._classifies = any("ForImageClassification" in each for each in classes)

    @classmethod
    def read(cls, path: Path) -> "ConfigArchitecture":
        try:
            kept = json.loads(path.read_text(encoding="utf-8"))
            if f"{key(kept['config'])}{CONFIG_SUFFIX}" != path.name:
                raise ValueError("Its name is not its hash.")
            return cls(kept["name"], kept["config"], kept["width"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The stored config {path} is missing or damaged. Register the model again, or "
                f"train it again with {option('overwrite', True)}."
            ) from error

    def save(self, path: Path) -> None:
        # Strip the local path, since this file is copied into bundles.
        name = re.sub(r":/.*/", ":", self.name)
        kept = {"name": name, "config": self._config, "width": self._width}
        with atomic_write(path) as partial:
            partial.write_text(json.dumps(kept, indent=1), encoding="utf-8")

    @property
    def digest(self) -> str:
        return key(self._config)

    def build(self, outputs: int | None, dropout: float = 0.0) -> nn.Module:
        self.refuse_dropout(dropout)
        with quiet_transformers(self.name):
            auto_class, config = self._auto_class_and_config(outputs)
            model = auto_class.from_config(config, trust_remote_code=False, dtype=torch.float32)
        return self._network(model, outputs)

    def blank(self, outputs: int | None) -> nn.Module:
        with quiet_transformers(self.name):
            from transformers.initialization import no_init_weights

            with no_init_weights():
                return self.build(outputs)

    def _auto_class_and_config(self, outputs: int | None) -> tuple[Any, Any]:
        import transformers

        family = self._config.get("model_type", "")
        if family not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"transformers {transformers.__version__} has no model of the type {family!r}, and "
                f"code that comes with {self.name} is never run. Upgrade transformers or, if you "
                "trust that code, load the model in Python and give the module."
            )
        config = transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(self._config))
        if self._classifies:
            if outputs:
                config.num_labels = outputs
            return transformers.AutoModelForImageClassification, config
        return transformers.AutoModel, getattr(config, "vision_config", config)

    def _network(self, model: Any, outputs: int | None) -> nn.Module:
        if not self._classifies and model.main_input_name != "pixel_values":
            raise UserError(f"{self.name} is no model of images. Give a classifier or a backbone.")
        store_in_checkpoint_format(model)
        network: nn.Module = model if self._classifies else Embedding(model)
        if self._classifies:
            return network
        if outputs is None:
            return WithHead(network, nn.Identity())
        if self._width is None:
            size = self.preprocess()["size"]
            image = torch.zeros(1, 3, *((size, size) if isinstance(size, int) else size))
            with torch.no_grad():
                self._width = int(network.eval()(image).shape[1])
        return WithHead(network, nn.Linear(self._width, outputs))


class HubArchitecture(ConfigArchitecture):
    """A model on the hub or in a folder, with its weights, image processor and class names."""

    published = True

    def __init__(self, name: str) -> None:
        self._place = model_location(name)
        name = f"{HUB}{self._place}"
        with (
            quiet_transformers(name) as transformers,
            explain_download_errors(self._place, "config"),
        ):
            self.revision = latest_revision(self._place)
            config, _ = transformers.PreTrainedConfig.get_config_dict(
                self._place, revision=self.revision
            )
        if "model_type" not in config:
            raise UserError(
                f"{name} has no config.json of transformers. For a model of timm, give timm:NAME."
            )
        if config.get("quantization_config"):
            raise UserError(f"{name} is quantised. Give the model that it was made from.")
        self._labels = config.get("id2label") or {}
        counted = {"num_labels": len(self._labels)} if self._labels else {}
        super().__init__(name, config | counted)
        with quiet_transformers(name):
            auto_class, _ = self._auto_class_and_config(None)
        if auto_class.__name__ in (config.get("auto_map") or {}):
            raise UserError(
                f"{name} is defined by code that comes with it, which is never run, and "
                "transformers' own class may compute something else. If you trust that code, load "
                "the model in Python and give the module."
            )

    def pretrained(self) -> nn.Module:
        with quiet_transformers(self.name), explain_download_errors(self._place, "weights"):
            auto_class, config = self._auto_class_and_config(None)
            model, report = auto_class.from_pretrained(
                self._place,
                config=config,
                revision=self.revision,
                dtype=torch.float32,
                trust_remote_code=False,
                use_kernels=False,
                output_loading_info=True,
            )
        network = self._network(model, None)
        learned = {name for name in model.state_dict() if not name.endswith(DERIVED_BUFFER)}
        if missing := sorted(learned.intersection(report["missing_keys"])):
            raise UserError(
                f"{self.name} lacks weights that its config asks for, which would be random: "
                f"{comma_list(missing)}. Save the whole model again."
            )
        return network

    def preprocess(self, pretrained: bool = False) -> dict[str, Any]:
        return dict(self._processor)

    def check_own_head(self) -> None:
        task = self._config.get("problem_type") or ""
        # One multi-label output is an ordinary binary classifier.
        if task == "regression" or (task.startswith("multi_label") and len(self._labels) != 1):
            heads = command("train", RUN, data=SOURCE, arch=self.name, frozen=True)
            raise UserError(
                f"{self.name} was trained for {task.replace('_', ' ')}, and the scores need logits "
                f"of one class for each image. Train such heads on its backbone: {heads}"
            )

    @cached_property
    def _processor(self) -> dict[str, Any]:
        if self._config["model_type"] == "timm_wrapper":
            return timm_preprocess(self._config.get("pretrained_cfg") or {})
        size = self._config.get("image_size", 224)
        placeholders = {"size": size, "resize": size, **IMAGENET, "unknown": REQUIRED}
        return processor_preprocess(self._place, self.name, self.revision) or placeholders

    @property
    def class_names(self) -> list[str] | None:
        """The labels in the config. Duplicate labels get their index appended."""
        names = [str(self._labels.get(str(n), n)) for n in range(len(self._labels))]
        if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
            return None
        counts = Counter(names)
        return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


class Embedding(nn.Module):
    """Returns a backbone's pooled output, else its class token, else its mean over positions."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # A dense pooler is task-specific, and most backbones come without its weights.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.register_module("pooler", None)
        self.model = model
        self._has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        states: Tensor = output.get("pooler_output", output["last_hidden_state"])
        if states.ndim == 3:
            return states[:, 0] if self._has_class_token else states.mean(1)
        return states.mean((2, 3)) if states.ndim == 4 else states


def _network_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the keys that have no effect on the computation."""
    return {
        name: _network_config(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not name.startswith("_") and name not in _IGNORED_CONFIG_KEYS
    }
