"""Training runs, alone or as an experiment."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, RunBase
from pipeline.api.experimenting import Experimenting
from store.errors import UserError, counted
from store.wording import SOURCE, command, option

if TYPE_CHECKING:
    from torch import nn

    from pipeline.api.run import Run
    from pipeline.training.plan import TrainOptions

Channels = float | Sequence[float] | str


class Training(Experimenting):
    """Training runs, alone or as an experiment."""

    def train(
        self,
        run: str,
        *,
        data: Any = None,
        method: str | None = None,
        arch: "str | nn.Module | Callable[..., nn.Module] | None" = None,
        members: int | None = None,
        epochs: int | None = None,
        seed: int | None = None,
        init: "str | Run | None" = None,
        pretrained: bool | None = None,
        frozen: bool | None = None,
        validation: Any = None,
        preset: str | None = None,
        config: PathLike | Mapping[str, Any] | None = None,
        size: int | tuple[int, int] | str | None = None,
        resize: int | tuple[int, int] | str | None = None,
        squash: bool | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        augment: str | None = None,
        skip_unreadable: bool = False,
        cache_decoded: bool = False,
        optimiser: str | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        nesterov: bool | None = None,
        schedule: str | None = None,
        milestones: Iterable[int] | str | None = None,
        dropout: float | None = None,
        precision: str | None = None,
        outliers: Any = None,
        outlier_batch_size: int | None = None,
        outlier_weight: float | None = None,
        outlier_jitter: float | None = None,
        annotators: int | None = None,
        undef_bias: float | None = None,
        undef_bias_rate: float | None = None,
        scaled_output: bool | None = None,
        chains: int | None = None,
        cycles: int | None = None,
        samples_per_cycle: int | None = None,
        noise_epochs: int | None = None,
        temperature: float | None = None,
        friction: float | None = None,
        compile: bool = False,  # noqa: A002
        device: str = "auto",
        overwrite: bool = False,
    ) -> "Run":
        """Train an ensemble, or sample a Bayesian network. Call it again to resume or to grow.

        A setting that is left out is the stored run's, else the method's default.

        Args:
            run: The run's name.
            data: The labelled images: a SOURCE, `(images, labels)`, a `Dataset` or a `DataLoader`.
                Float tensors from the last two are the network's input as they stand.
            method: `ensemble` (default), `oe`, `bnn` or `bayes-oe`.
            arch: An ARCH, a function that returns a new network, or a module. Every member starts
                from a copy of a module's weights.
            members: Networks to train, or samples to keep.
            epochs: Epochs of each member or chain.
            seed: Chain i gets the seed 1000 × this + i.
            init: A run of this project to start from.
            pretrained: Fine-tune the weights that `arch` comes with, under a new head.
            frozen: Train only linear heads, on the backbone of `arch` or of `init`.
            validation: Labelled images, in any form of `data`, whose accuracy is stored by epoch.
            preset: A paper's settings, such as `paper1-resnet50`.
            config: Settings as a TOML file or a dict. Keywords override them.
            size: The network's input size: a side, or (height, width).
            resize: The short side before the centre crop.
            squash: Resize the whole image to `size`, instead of cropping its centre.
            mean: Of pixels from 0 to 1. Default: the data's own, or the published weights'.
            std: Likewise.
            augment: `none`, `crop`, `flip-crop` or `resized-crop`.
            skip_unreadable: Leave out and record unreadable images.
            cache_decoded: For `resized-crop`: decode once, to disk.
            optimiser: `sgd`, or `adamw`, which is the default with `pretrained`.
            batch_size: Labelled images a step.
            learning_rate: The first step size, η₀.
            weight_decay: Also the samplers' prior.
            momentum: SGD's momentum.
            nesterov: Whether that is Nesterov's.
            schedule: `cosine` or `steps`.
            milestones: The epochs after which the step size falls tenfold.
            dropout: For `cnn`, Wide ResNets and timm's networks.
            precision: `auto`, `fastest`, `float32` or `bfloat16`.
            outliers: Images of other classes, in any form of `data`.
            outlier_batch_size: Outliers a step.
            outlier_weight: Their weight, λ.
            outlier_jitter: The share of them that get a random sharpness, saturation and contrast.
            annotators: The S of `bayes-oe`.
            undef_bias: Where its c starts.
            undef_bias_rate: c's step size over the weights'. 0 holds it.
            scaled_output: Have the network of `bayes-oe` give S times its logits while it trains.
                The default, for a network that ends in a linear layer.
            chains: A sampler's independent chains.
            cycles: Cosine cycles in a chain.
            samples_per_cycle: Samples from a cycle's last epochs.
            noise_epochs: A cycle's last epochs, which have noise.
            temperature: The sampler's T.
            friction: The sampler's α. 1 is SGLD.
            compile: Use `torch.compile`.
            device: `auto`, `cpu`, `cuda` or `mps`.
            overwrite: Replace a run of this name that has other settings.

        Returns:
            The trained run.

        Example:
            ```python
            run = project.train("pets", data="photos", members=5)
            project.train("few", data="photos", arch="hf:facebook/dinov2-small", frozen=True)
            tuned = project.train("tuned", data="photos", method="oe", outliers="others", init=run)
            ```
        """
        keywords = dict(locals())
        from pipeline.device import choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.training.job import TrainJob, train_run
        from pipeline.training.loop import TrainCompute

        with own_torch_settings(), join_process_group() as ranks:
            wanted = self._wanted(keywords)
            compute = TrainCompute(choose_device(device, self._progress), compile, cache_decoded)
            job = TrainJob(run, wanted, compute, overwrite)
            trained = train_run(job, self._files, ranks, self._progress)
        in_memory = "data" in wanted.images and wanted.images["data"].in_memory
        step = command("score", run, id=SOURCE, ood=SOURCE)
        self._progress.note(
            f"The run {run!r} has {counted(len(trained.members), 'member')}. Next: {step}"
        )
        if in_memory and not trained.scoring.get("fit"):
            self._progress.note(
                f"For the feature scores, give the training data again there, as {option('fit')}."
            )
        return self[run]

    def _wanted(self, keywords: Mapping[str, Any]) -> "TrainOptions":
        """The keywords above the config's settings, with the caller's objects set apart."""
        from pipeline.data.references import data_ref
        from pipeline.models.architectures import architecture_of
        from pipeline.settings import with_underscores
        from pipeline.training.plan import TrainOptions
        from pipeline.training.settings import IMAGE_SETTINGS, TrainSettings, read_config

        config = keywords["config"] or {}
        below = (
            with_underscores(config) if isinstance(config, Mapping) else read_config(Path(config))
        )
        names = [*TrainSettings.model_fields, "preset"]
        settings = below | {name: keywords[name] for name in names if keywords[name] is not None}
        images, architecture = {}, None
        for name, value in settings.items():
            if isinstance(value, str | os.PathLike):
                settings[name] = os.fspath(value)
            elif name in IMAGE_SETTINGS:
                images[name] = data_ref(value)
                settings[name] = str(images[name])
            elif name == "arch":
                architecture = architecture_of(value)
                settings[name] = architecture.name
            elif isinstance(value, RunBase):
                if value._files.database != self._files.database:
                    raise UserError(f"{option(name)} must be a run of this project.")
                settings[name] = value.name
            elif hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
                settings[name] = value.tolist()
        return TrainOptions(settings, images, architecture, keywords["skip_unreadable"])
