"""Writing a calibrated score as a bundle."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.base import PathLike, RunBase
from pipeline.api.keywords import Members, member_subset

if TYPE_CHECKING:
    from pipeline.bundles.detector import Detector


class Exporting(RunBase):
    """Writing a calibrated score as a bundle."""

    def export(
        self,
        folder: PathLike,
        score: str,
        *,
        member: int | None = None,
        members: Members = None,
        onnx: bool | None = None,
        overwrite: bool = False,
    ) -> "Detector":
        """Write a calibrated score and its networks as a bundle that runs without the store.

        Args:
            folder: The bundle's new folder.
            score: A score that `calibrate` has saved a threshold for.
            member: The member whose own score it is, counted from 1.
            members: Use only these members of the ensemble.
            onnx: Whether to write the program as ONNX too, which is faster on single images. By
                default it is, where the `onnx` extra is installed and the detector allows it.
            overwrite: Replace a bundle in that folder.

        Returns:
            The bundle, loaded on the CPU.

        Example:
            ```python
            run.export("detector", "avg_knn").detect("new-photos")
            ```
        """
        from pipeline.bundles.detector import Detector
        from pipeline.bundles.export import ExportJob, export_run
        from pipeline.device import own_torch_settings

        target = Path(folder).expanduser()
        job = ExportJob(self.name, target, score, member, member_subset(members), onnx, overwrite)
        with own_torch_settings():
            return Detector._of(export_run(job, self._files, self._progress))
