"""ood-pipeline train"""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands.console import opened
from pipeline.commands.options import (
    DEFAULT_DATABASE,
    Compiled,
    Database,
    Device,
    Overwrite,
    RunName,
    SkipUnreadable,
    flag,
)

_INPUT, _STEPS, _OUTLIERS, _SAMPLER = "Images", "Optimiser", "Outliers", "Sampler"


def train(
    context: typer.Context,
    run: RunName,
    data: Annotated[str | None, flag("The labelled training images.", None, "SOURCE")] = None,
    method: Annotated[str | None, flag("ensemble (default), oe, bnn or bayes-oe.")] = None,
    arch: Annotated[
        str | None,
        flag(
            "cnn (default), wrn-DEPTH-WIDTH, resnet18-32, a torchvision name, timm:NAME, "
            "hf:NAME or FILE.py:FUNCTION."
        ),
    ] = None,
    members: Annotated[int | None, flag("Networks to train, or samples to keep.")] = None,
    epochs: Annotated[int | None, flag("Epochs of each member or chain.")] = None,
    seed: Annotated[int | None, flag("Chain i gets the seed 1000 × this + i.")] = None,
    init: Annotated[str | None, flag("Start from this run's weights.", None, "RUN")] = None,
    pretrained: Annotated[bool | None, flag("Fine-tune the published weights.")] = None,
    frozen: Annotated[
        bool | None, flag("Train only heads, on published weights or --init.")
    ] = None,
    validation: Annotated[
        str | None, flag("Report their accuracy by epoch.", None, "SOURCE")
    ] = None,
    preset: Annotated[str | None, flag("A paper's settings, such as paper1-resnet50.")] = None,
    config: Annotated[Path | None, flag("Settings; flags override them.", None, "TOML")] = None,
    size: Annotated[str | None, flag("The network's input size.", _INPUT, "N|HxW")] = None,
    resize: Annotated[str | None, flag("The size before the centre crop.", _INPUT, "N|HxW")] = None,
    squash: Annotated[bool | None, flag("Resize the whole image, without a crop.", _INPUT)] = None,
    mean: Annotated[str | None, flag("Default: the data's own.", _INPUT, "R,G,B")] = None,
    std: Annotated[str | None, flag("Default: the data's own.", _INPUT, "R,G,B")] = None,
    augment: Annotated[str | None, flag("none, crop, flip-crop or resized-crop.", _INPUT)] = None,
    skip_unreadable: SkipUnreadable = False,
    cache_decoded: Annotated[bool, flag("For resized-crop: decode once, to disk.", _INPUT)] = False,
    optimiser: Annotated[str | None, flag("sgd, or adamw as for --pretrained.", _STEPS)] = None,
    batch_size: Annotated[int | None, flag("Labelled images a step.", _STEPS)] = None,
    learning_rate: Annotated[float | None, flag("The first step size, η₀.", _STEPS)] = None,
    weight_decay: Annotated[float | None, flag("Also the samplers' prior.", _STEPS)] = None,
    momentum: Annotated[float | None, flag("SGD's momentum.", _STEPS)] = None,
    nesterov: Annotated[bool | None, flag("Nesterov's momentum.", _STEPS)] = None,
    schedule: Annotated[str | None, flag("cosine or steps.", _STEPS)] = None,
    milestones: Annotated[str | None, flag("Epochs of each ÷10.", _STEPS, "30,60")] = None,
    dropout: Annotated[float | None, flag("For cnn, wrn and timm networks.", _STEPS)] = None,
    precision: Annotated[str | None, flag("auto, fastest, float32 or bfloat16.", _STEPS)] = None,
    outliers: Annotated[str | None, flag("Images of other classes.", _OUTLIERS, "SOURCE")] = None,
    outlier_batch_size: Annotated[int | None, flag("Outliers a step.", _OUTLIERS)] = None,
    outlier_weight: Annotated[float | None, flag("Their weight, λ.", _OUTLIERS)] = None,
    outlier_jitter: Annotated[
        float | None,
        flag("The share of them that get a random sharpness, saturation and contrast.", _OUTLIERS),
    ] = None,
    annotators: Annotated[int | None, flag("bayes-oe's S.", _OUTLIERS)] = None,
    undef_bias: Annotated[float | None, flag("Where bayes-oe's c starts.", _OUTLIERS)] = None,
    undef_bias_rate: Annotated[
        float | None, flag("c's step size over the weights'; 0 holds it.", _OUTLIERS)
    ] = None,
    scaled_output: Annotated[
        bool | None,
        flag(
            "Train bayes-oe's network to give S times its logits. The default, for a network "
            "that ends in a linear layer.",
            _OUTLIERS,
        ),
    ] = None,
    chains: Annotated[int | None, flag("Independent chains.", _SAMPLER)] = None,
    cycles: Annotated[int | None, flag("Cosine cycles in a chain.", _SAMPLER)] = None,
    samples_per_cycle: Annotated[int | None, flag("From a cycle's last epochs.", _SAMPLER)] = None,
    noise_epochs: Annotated[int | None, flag("A cycle's last, with noise.", _SAMPLER)] = None,
    temperature: Annotated[
        float | None, flag("T. Default: 0.1 for bnn, else untempered.", _SAMPLER)
    ] = None,
    friction: Annotated[float | None, flag("α; 1 is SGLD.", _SAMPLER)] = None,
    compile: Compiled = False,  # noqa: A002
    device: Device = "auto",
    overwrite: Overwrite = False,
    db: Database = DEFAULT_DATABASE,
) -> None:
    """Train an ensemble or sample a Bayesian network. Run it again to resume, or to add members."""
    keywords = {name: value for name, value in context.params.items() if name != "db"}
    with opened(db) as project:
        project.train(**keywords)
