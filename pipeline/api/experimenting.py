"""Experiments, and the demo, which is one."""

import os
from collections.abc import Iterable
from copy import copy
from pathlib import Path

from pipeline.api.base import PathLike
from pipeline.api.dashboard import Serving
from pipeline.api.report_requests import Wanted, plain_report
from pipeline.api.reporting import ProjectReporting
from pipeline.api.reports import Report
from pipeline.progress import Outline


class Experimenting(ProjectReporting, Serving):
    """Training and scoring many runs from one file."""

    def experiment(
        self,
        file: PathLike,
        *,
        data_root: PathLike | None = None,
        seed: int | Iterable[int] | None = None,
        skip_unreadable: bool = False,
        compile: bool = False,  # noqa: A002
        device: str = "auto",
        overwrite: bool = False,
    ) -> Report:
        """Train and score methods × seeds × datasets, and compare them. Call it again to resume.

        Args:
            file: Your TOML file, or a shipped one's name, such as `small`.
            data_root: Where its relative paths start. Default: the file's folder, or for a
                shipped file the working folder.
            seed: One seed or several, instead of the file's.
            skip_unreadable: Leave out and record unreadable images.
            compile: Use `torch.compile`.
            device: `auto`, `cpu`, `cuda` or `mps`.
            overwrite: Replace the runs whose settings have changed.

        Returns:
            Each method's mean ± standard error over the seeds. The runs are named `NAME/ARM/SEED`.

        Example:
            ```python
            project.experiment("mine.toml", seed=[0, 1]).to_frame()
            ```
        """
        from pipeline.device import Compute, choose_device, own_torch_settings
        from pipeline.distributed import join_process_group
        from pipeline.experiments.definition import find_definition, read_definition
        from pipeline.experiments.job import ExperimentJob, run_experiment

        seeds = None if seed is None else list(seed) if isinstance(seed, Iterable) else [seed]
        root = None if data_root is None else Path(data_root).expanduser()
        definition = read_definition(find_definition(os.fspath(file)), root, seeds)
        with own_torch_settings(), join_process_group() as ranks:
            compute = Compute(choose_device(device, self._progress), compiled=compile)
            job = ExperimentJob(definition, compute, overwrite, skip_unreadable)
            run_experiment(job, self._files, ranks, self._progress)
        return plain_report(self, Wanted([], definition.name, [], [], whole=False))

    def demo(
        self,
        *,
        open: bool = False,  # noqa: A002
        device: str = "auto",
        overwrite: bool = False,
    ) -> Report:
        """Train all four methods on scikit-learn's digits, and score them. It downloads nothing.

        Args:
            open: Then start the dashboard, as `app` does.
            device: `auto`, `cpu`, `cuda` or `mps`.
            overwrite: Replace runs of the demo's names that have other settings.

        Returns:
            The ensemble's best scores, and the four methods side by side.

        Example:
            ```python
            project.demo()
            project["demo/ensemble/0"].plot.roc()
            ```
        """
        from pipeline.experiments.definition import SHIPPED

        # Each of its runs takes seconds, so their epochs and notes would only bury the result.
        brief = copy(self)
        brief._progress = Outline(self._progress)
        methods = brief.experiment(SHIPPED / "demo.toml", device=device, overwrite=overwrite)
        scores = plain_report(self, Wanted(["demo/ensemble/0"], None, [], [], whole=False))
        if open:
            self._progress.note(f"Explore it in the dashboard: {self.app().url}")
        return scores + methods
