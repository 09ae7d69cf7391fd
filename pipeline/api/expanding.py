"""Making an ensemble of one network."""

from typing import TYPE_CHECKING, Any

from pipeline.api.base import RunBase

if TYPE_CHECKING:
    from pipeline.api.run import Run


class Expanding(RunBase):
    """Making an ensemble of one network."""

    def expand(
        self,
        new: str,
        *,
        by: str,
        members: int | None = None,
        fit: Any = None,
        seed: int = 0,
        dropout: float | None = None,
        mirror: bool = True,
        skip_unreadable: bool = False,
        ignore_labels: bool = False,
        device: str = "auto",
        overwrite: bool = False,
    ) -> "Run":
        """Make a run of several members from this run's one network, without training.

        Call it again with more `members` to add some. This run stays as it is.

        Args:
            new: The new run's name.
            by: What each member has of its own. `"laplace"`: a draw of the last layer.
                `"dropout"`: a fixed mask in each dropout layer. `"views"`: a mirrored or
                shifted view of the image.
            members: How many. Default: 8.
            fit: The training images, given as to `score`, which `"laplace"` needs. Default: this
                run's fit data, else its training data.
            seed: Of the draws or the masks.
            dropout: The rate that a registered `cnn`, Wide ResNet or timm network was trained
                with. A run trained here knows it, and your own layers have theirs.
            mirror: Whether views may be mirrored. Not for digits or text.
            skip_unreadable: Leave out unreadable images of `fit`.
            ignore_labels: Treat `fit` as unlabelled.
            device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
            overwrite: Replace a run of the new name.

        Returns:
            The new run, yet to be scored.

        Example:
            ```python
            drawn = run.expand("drawn", by="laplace", fit=train_loader)
            drawn.score(id=test_loader, ood={"strangers": dataset})
            ```
        """
        from pipeline.data.references import data_ref
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.expansion.job import ExpandJob, expand_run
        from pipeline.expansion.settings import ExpandSettings

        settings = ExpandSettings.parse(
            {"by": by, "members": members, "seed": seed, "dropout": dropout, "mirror": mirror}
        )
        with own_torch_settings():
            job = ExpandJob(
                self.name,
                new,
                settings,
                Compute(choose_device(device, self._progress)),
                None if fit is None else data_ref(fit),
                skip_unreadable,
                ignore_labels,
                overwrite,
            )
            expand_run(job, self._files, self._progress)
        return self._project[new]
