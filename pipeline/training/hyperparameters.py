"""The training settings that are plain values, each declared once.

To add one, add a field here and read it from `TrainSettings`. Its flag, keyword, TOML key, help
and validation follow. Its default must reproduce training without it, and must never change: a
stored run that lacks the setting is taken to have that value.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pipeline.flags import Hyperparameter

Method = Literal["ensemble", "oe", "bnn", "bayes-oe"]
Augment = Literal["none", "crop", "flip-crop", "resized-crop"]

MAX_MEMBERS = 999

# The headings in the command's help.
IMAGES, OPTIMISER, OUTLIERS, SAMPLER = "Images", "Optimiser", "Outliers", "Sampler"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Hyperparameters:
    """The fields shared by the request for `train` and the resolved `TrainSettings`."""

    method: Annotated[
        Method,
        Hyperparameter(
            "Training method: `ensemble` (default), `oe` (outlier exposure), `bnn` (SG-MCMC) or "
            "`bayes-oe` (SG-MCMC with outliers)."
        ),
    ] = "ensemble"
    members: Annotated[
        int,
        Hyperparameter(
            "Number of networks to train, or of posterior samples to keep.", ge=1, le=MAX_MEMBERS
        ),
    ] = 5
    epochs: Annotated[
        int, Hyperparameter("Number of epochs for each member or chain.", ge=1, group="steps")
    ] = 20
    seed: Annotated[
        int, Hyperparameter("Random seed. Member or chain i uses 1000 × seed + i.", ge=0, lt=2**40)
    ] = 0
    pretrained: Annotated[
        bool, Hyperparameter("Fine-tune the architecture's pretrained weights, with a new head.")
    ] = False
    frozen: Annotated[
        bool,
        Hyperparameter(
            "Freeze the backbone (pretrained, or from `init`) and train only linear heads."
        ),
    ] = False

    squash: Annotated[
        bool,
        Hyperparameter(
            "Resize the whole image to the input size, instead of cropping its centre.",
            panel=IMAGES,
        ),
    ] = False
    augment: Annotated[
        Augment | None,
        Hyperparameter(
            "Data augmentation: `none`, `crop`, `flip-crop` or `resized-crop`.",
            panel=IMAGES,
            group="steps",
        ),
    ] = None

    optimiser: Annotated[
        Literal["sgd", "adamw"],
        Hyperparameter(
            "Optimiser: `sgd` (default) or `adamw` (default with `pretrained`).",
            panel=OPTIMISER,
            group="sgd",
        ),
    ] = "sgd"
    batch_size: Annotated[
        int,
        Hyperparameter(
            "Number of labelled images per training step.", panel=OPTIMISER, ge=2, group="steps"
        ),
    ] = 128
    learning_rate: Annotated[
        float, Hyperparameter("Initial learning rate (η₀).", panel=OPTIMISER, gt=0, group="steps")
    ] = 0.1
    weight_decay: Annotated[
        float,
        Hyperparameter(
            "Weight decay. For the samplers, it sets the prior.",
            panel=OPTIMISER,
            ge=0,
            group="steps",
        ),
    ] = 5e-4
    momentum: Annotated[
        float, Hyperparameter("Momentum of SGD.", panel=OPTIMISER, ge=0, lt=1, group="momentum")
    ] = 0.9
    nesterov: Annotated[
        bool, Hyperparameter("Use Nesterov momentum in SGD.", panel=OPTIMISER, group="momentum")
    ] = True
    schedule: Annotated[
        Literal["cosine", "steps"],
        Hyperparameter(
            "Learning-rate schedule: `cosine` or `steps`.", panel=OPTIMISER, group="sgd"
        ),
    ] = "cosine"
    dropout: Annotated[
        float,
        Hyperparameter(
            "Dropout rate, for `cnn`, Wide ResNets and timm networks.",
            panel=OPTIMISER,
            ge=0,
            lt=1,
            group="steps",
        ),
    ] = 0.0
    precision: Annotated[
        Literal["auto", "fastest", "float32", "bfloat16", "int8"],
        Hyperparameter(
            "Training precision: `auto`, `fastest`, `float32` or `bfloat16`. A frozen backbone "
            "also takes `int8`.",
            panel=OPTIMISER,
        ),
    ] = "auto"

    outlier_batch_size: Annotated[
        int,
        Hyperparameter(
            "Number of outliers per training step.", panel=OUTLIERS, ge=1, group="outliers"
        ),
    ] = 128
    outlier_weight: Annotated[
        float,
        Hyperparameter("Weight of the outlier loss (λ).", panel=OUTLIERS, ge=0, group="outliers"),
    ] = 0.0
    outlier_jitter: Annotated[
        float,
        Hyperparameter(
            "Fraction of outliers that get random sharpness, saturation and contrast.",
            panel=OUTLIERS,
            ge=0,
            le=1,
            group="outliers",
        ),
    ] = 0.0
    annotators: Annotated[
        int,
        Hyperparameter(
            "Number of annotators (S) in the likelihood of `bayes-oe`.",
            panel=OUTLIERS,
            ge=2,
            le=1000,
            group="curation",
        ),
    ] = 10
    undef_bias: Annotated[
        float,
        Hyperparameter(
            "Initial bias (c) of the undefined class in `bayes-oe`.",
            panel=OUTLIERS,
            group="curation",
        ),
    ] = 0.0
    undef_bias_rate: Annotated[
        float,
        Hyperparameter(
            "Learning rate of `bayes-oe`'s bias c, relative to the weights'. 0 keeps c fixed.",
            panel=OUTLIERS,
            ge=0,
            group="curation",
        ),
    ] = 1.0
    scaled_output: Annotated[
        bool,
        Hyperparameter(
            "Train the network of `bayes-oe` to output S times its logits. On by default if the "
            "network ends in a linear layer.",
            panel=OUTLIERS,
            group="curation",
        ),
    ] = False

    chains: Annotated[
        int,
        Hyperparameter(
            "Number of independent SG-MCMC chains.",
            panel=SAMPLER,
            ge=1,
            le=MAX_MEMBERS,
            group="sampler",
        ),
    ] = 1
    cycles: Annotated[
        int,
        Hyperparameter(
            "Number of cosine learning-rate cycles per chain.", panel=SAMPLER, ge=1, group="sampler"
        ),
    ] = 1
    samples_per_cycle: Annotated[
        int,
        Hyperparameter(
            "Number of samples to keep from the last epochs of each cycle.",
            panel=SAMPLER,
            ge=1,
            group="sampler",
        ),
    ] = 1
    noise_epochs: Annotated[
        int,
        Hyperparameter(
            "Number of epochs at the end of each cycle in which noise is injected.",
            panel=SAMPLER,
            ge=1,
            group="sampler",
        ),
    ] = 1
    temperature: Annotated[
        float,
        Hyperparameter(
            "Posterior temperature (T). Default: 0.1 for `bnn`, otherwise untempered.",
            panel=SAMPLER,
            ge=0,
            group="sampler",
        ),
    ] = 0.0
    friction: Annotated[
        float,
        Hyperparameter(
            "Friction of the sampler (α). 1 gives SGLD.", panel=SAMPLER, gt=0, le=1, group="sampler"
        ),
    ] = 0.9
