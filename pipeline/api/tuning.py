"""Searching the scores' settings on validation data."""

from typing import TYPE_CHECKING

from pipeline.api.base import RunBase
from pipeline.api.keywords import Names, names

if TYPE_CHECKING:
    from pipeline.api.tuning_result import TuningResult


class Tuning(RunBase):
    """Searching the scores' settings on validation data."""

    def tune(
        self,
        *,
        ood: Names = None,
        id: str | None = None,  # noqa: A002
        score: Names = None,
        batch_size: int | None = None,
        device: str = "auto",
    ) -> "TuningResult":
        """Give each score the settings with the best AUROC on validation sets, and score again.

        The search looks at no test or calibration image. A threshold whose scores change is
        dropped, with a warning.

        Args:
            ood: The names of OOD sets of the run. They become validation data, and leave every
                test table and mean. Default: those that are validation data already.
            id: The name of a set of held-out ID images, scored as a `shift` set. It becomes
                validation data too. Default: the last one given, or else some fit images.
            score: Tune only these scores.
            batch_size: Images in a pass, for `odin`. Default: to suit the device.
            device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`, for `odin`.

        Returns:
            Each setting before and after. `to_frame()` lists them, and `trials` all that was tried.

        Example:
            ```python
            run.score(ood={"tiny": "tiny-imagenet"}, with_="all")
            run.tune(ood="tiny")
            ```
        """
        from pipeline.api.tuning_result import TuningResult
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.tuning.job import TuneJob, tune_run

        with own_torch_settings():
            compute = Compute(choose_device(device, self._progress), batch_size)
            job = TuneJob(self.name, compute, names(ood), id, names(score))
            return TuningResult(self.name, tune_run(job, self._files, self._progress))
