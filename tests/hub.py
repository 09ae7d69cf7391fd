"""Tiny Hugging Face models in folders, with random weights."""

import pytest
import torch


def tiny_hub_model(folder, labels=None):
    """A ResNet classifier with those labels, or without them a headless DINOv2. Takes 16 px."""
    import transformers

    torch.manual_seed(0)
    if labels:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        config = transformers.ResNetConfig(id2label=dict(enumerate(labels)), **sizes)
        model = transformers.ResNetForImageClassification(config)
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}, crop_pct=0.8)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Dinov2Config(image_size=24, patch_size=8, **sizes)
        model = transformers.Dinov2Model(config)
        processor = transformers.BitImageProcessorPil(size={"shortest_edge": 19}, crop_size=16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def need_hub(name):
    """Download a model, or skip the test."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} is out of reach: {type(error).__name__}")
