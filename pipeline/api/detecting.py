"""Running an exported bundle."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike, ProjectBase
from pipeline.reports.output_files import write_text
from store.errors import UserError
from store.wording import option

if TYPE_CHECKING:
    from pipeline.bundles.detector import Detections, Verdicts


class Detecting(ProjectBase):
    """Running an exported bundle."""

    def detect(
        self,
        folder: PathLike,
        sources: Any,
        *,
        html: PathLike | None = None,
        fail_on_excess: bool = False,
        skip_unreadable: bool = False,
        batch_size: int | None = None,
        device: str = "auto",
        trust_code: bool = False,
    ) -> "Detections":
        """Classify new images with a bundle, and flag those that are out of distribution.

        It needs no store. To judge several batches, load the bundle once with `Detector`.

        Args:
            folder: A bundle that `Run.export` wrote.
            sources: The images, in any form that `Detector.detect` takes.
            html: Also write the 500 strangest images into this file, as a page.
            fail_on_excess: Raise `UserError` if the guarantee cannot explain the alarms.
            skip_unreadable: Leave out unreadable images, and name them.
            batch_size: Images in each pass. Default: to suit the device.
            device: `auto`, `cpu` or `cuda`.
            trust_code: Run the bundle's own Python code, if rebuilding the detector needs it.

        Returns:
            Each image's predicted class, score and verdict.

        Example:
            ```python
            project.detect("detector", "new-photos").to_frame()
            ```
        """
        with self._verdicts(
            folder, sources, html, skip_unreadable, batch_size, device, trust_code
        ) as verdicts:
            found = verdicts.collect()
        if found.excess and fail_on_excess:
            raise UserError(found._summary())
        return found

    @contextmanager
    def _verdicts(
        self,
        folder: PathLike,
        sources: Any,
        html: PathLike | None,
        skip_unreadable: bool,
        batch_size: int | None,
        device: str,
        trust_code: bool,
    ) -> Iterator["Verdicts"]:
        """What `detect` finds, one image at a time, so that the command can stream it."""
        from pipeline.bundles.detector import Verdicts
        from pipeline.bundles.loading import open_bundle
        from pipeline.device import choose_device, float64_device, own_torch_settings

        if batch_size is not None and batch_size < 1:
            raise UserError(f"{option('batch_size')} is at least 1; not {batch_size}.")
        if html is not None and Path(html).suffix.lower() not in (".html", ".htm"):
            raise UserError(f"{option('html')} names the page to write, so it must end in .html.")
        progress = self._progress
        with own_torch_settings():
            where = choose_device(device, progress)
            where = float64_device(where) if device == "auto" else where
            bundle = open_bundle(Path(folder).expanduser(), where, progress, trust_code)
            verdicts = Verdicts(
                bundle,
                sources,
                progress,
                skip_unreadable=skip_unreadable,
                batch_size=batch_size,
                gallery=html is not None,
            )
            yield verdicts
            if html is not None:
                progress.note(f"Wrote {write_text(html, verdicts.gallery())}.")
