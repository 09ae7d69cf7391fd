"""From labelled images to a calibrated detector in one call."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, ProjectBase
from pipeline.api.training import Channels

if TYPE_CHECKING:
    from torch import nn

    from pipeline.api.auto_result import AutoResult


class Automating(ProjectBase):
    """From labelled images to a calibrated detector in one call."""

    def auto(
        self,
        run: str,
        *,
        data: Any,
        export: PathLike | None = None,
        arch: "str | nn.Module | None" = None,
        false_alarm: float = 0.05,
        confidence: float = 0.95,
        seed: int = 0,
        size: int | tuple[int, int] | str | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        skip_unreadable: bool = False,
        device: str = "auto",
        overwrite: bool = False,
    ) -> "AutoResult":
        """Make a detector from labelled images alone. Call it again to resume.

        It splits them with related images kept together, trains heads on a frozen backbone, chooses
        a score by holding classes out, calibrates it, audits the run and exports it.

        Args:
            run: The run's name.
            data: The labelled images: a SOURCE, `(images, labels)`, a `Dataset` or a `DataLoader`.
            export: The bundle's new folder. Default: write none.
            arch: The backbone: an ARCH with published weights, or a module that has its own.
                Default: the stored run's, else `hf:facebook/dinov2-small`.
            false_alarm: The largest share of in-distribution images that may be flagged.
            confidence: The probability that this bound holds. With too few images for it, the
                call is refused before training.
            seed: Decides the split and the heads.
            size: The backbone's input size. Default: that of its published weights.
            mean: Of pixels from 0 to 1. Default: likewise.
            std: Likewise.
            skip_unreadable: Leave out unreadable images, and name them.
            device: `auto`, `cpu`, `cuda` or `mps`.
            overwrite: Replace the bundle. A run of this name that has other images or settings is
                replaced too, with all its datasets and thresholds.

        Returns:
            The `run`, `score`, `threshold`, `warnings` and `detector`. It shows as one screen.

        Example:
            ```python
            result = project.auto("pets", data="photos", export="detector")
            result.detector.detect("new-photos").to_frame()
            ```
        """
        from pipeline.api.auto_result import AutoResult
        from pipeline.auto.job import AutoJob, run_auto, summarise
        from pipeline.data.references import data_ref
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.models.architectures import architecture_of
        from pipeline.training.plan import TrainOptions
        from store.stats.promise import Promise

        folder = None if export is None else Path(export).expanduser()
        with own_torch_settings(), join_process_group() as ranks:
            live = None if isinstance(arch, str | None) else architecture_of(arch)
            given: dict[str, Any] = {"arch": live.name if live else arch, "seed": seed}
            given |= {"size": size, "mean": mean, "std": std}
            settings = {name: _plain(value) for name, value in given.items() if value is not None}
            job = AutoJob(
                run,
                data_ref(data),
                TrainOptions(settings, architecture=live, skip_unreadable=skip_unreadable),
                Promise(false_alarm, confidence),
                Compute(choose_device(device, self._progress)),
                folder,
                overwrite,
            )
            outcome = run_auto(job, self._files, ranks, self._progress)
        bundle = folder.absolute() if folder else None
        return AutoResult(self[run], outcome.warnings, outcome, summarise(job, outcome), bundle)


def _plain(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value
