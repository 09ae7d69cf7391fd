"""`Review`: the dashboard's Review page, from Python."""

import base64
import html
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipeline.api.database import open_store
from pipeline.progress import Progress
from store.analysis.review import Candidate, ReviewQueue
from store.analysis.run_results import RunResults
from store.analysis.updates import Reviewed, learning_step, reviewed_sources
from store.errors import DataWarning, visible

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Images = int | str | Iterable[int | str]
_MOST_SHOWN = 24


class Review:
    """Result of `Run.review`: the images of an unlabelled set to judge, and their marks.

    In a notebook it displays as a gallery. It shares its marks with the dashboard's Review page.
    An image is given by its `sample` number or its `source` name, as `to_frame()` lists them.
    """

    def __init__(
        self, database: Path, progress: Progress, run: str, dataset: str | None, near: int
    ) -> None:
        self._database, self._progress, self._run = database, progress, run
        self._queue = queue = self._ask(lambda results: ReviewQueue(results, dataset))
        self._samples = queue.flagged + queue.accepted[: max(near, 0)]

    def to_frame(self) -> "pd.DataFrame":
        """Return the flagged images, those just under the threshold, and any others with a mark.

        The columns are `sample`, `source`, `score`, `threshold`, `flagged`, the predicted
        `class_name`, `mark` ("ood", "normal" or missing), and a normal mark's `label`.
        """
        import pandas as pd

        marks = self._queue.file.read()
        samples = list(dict.fromkeys(self._samples + self._queue.marked(marks)))
        rows = [self._queue.row(each, marks) for each in self._queue.candidates(samples)]
        return pd.DataFrame(rows, columns=list(self._queue.COLUMNS))

    def mark_ood(self, images: Images) -> None:
        """Mark one image or several as OOD."""
        self._queue.mark(dict.fromkeys(self._candidates(images)), "ood")

    def mark_normal(self, images: Images, label: str | None = None) -> None:
        """Mark one image or several as normal, of the class `label`, or else the predicted one."""
        found = self._candidates(images)
        labels = {each: each.prediction if label is None else str(label) for each in found}
        self._queue.mark(labels, "normal")

    def unmark(self, images: Images) -> None:
        """Remove the marks of one image or several."""
        self._queue.unmark(self._candidates(images))

    @property
    def outliers(self) -> list[str]:
        """SOURCEs for `outliers=`: the OOD marks of all sets, and the run's earlier outliers."""
        return self._sources().outliers

    @property
    def inliers(self) -> list[str]:
        """SOURCEs for `inliers=`: the normal marks of all sets, and the run's earlier inliers."""
        return self._sources().inliers

    @property
    def command(self) -> str:
        """The call that learns from the marks, as text."""
        return self._ask(learning_step).command

    def _sources(self) -> Reviewed:
        reviewed = self._ask(reviewed_sources)
        for note in reviewed.notes:
            self._progress.warn(note, DataWarning)
        return reviewed

    def _ask(self, question: Callable[[RunResults], T]) -> T:
        with open_store(self._database) as store:
            return question(RunResults(store, self._run))

    def _candidates(self, images: Images) -> list[Candidate]:
        given = images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
        return self._queue.candidates([self._queue.sample_of(each) for each in given])

    @property
    def _title(self) -> str:
        queue, marked = self._queue, self._queue.marked(self._queue.file.read())
        near = len(self._samples) - len(queue.flagged)
        return (
            f"Review of {queue.dataset!r} by {self._run!r}: {len(queue.flagged):,} flagged, "
            f"{near:,} just under the threshold, {len(marked):,} marked"
        )

    def __repr__(self) -> str:
        return f"<{self._title}>"

    def _repr_html_(self) -> str:
        marks, tiles = self._queue.file.read(), []
        images = self._queue.candidates(self._samples)
        shown = [each for each in images if each.digest not in marks][:_MOST_SHOWN]
        for image, (jpeg, _) in zip(shown, self._queue.pictures(shown, side=400), strict=True):
            data = base64.b64encode(jpeg or b"").decode()
            facts = f"{image.sample}: {image.name}", f"seen as {image.prediction}"
            lines = "<br>".join(html.escape(visible(each)) for each in facts)
            tiles.append(
                '<div style="width:240px;overflow-wrap:anywhere">'
                f'<img src="data:image/jpeg;base64,{data}" style="width:240px"><br>{lines}'
                f"{', <b>flagged</b>' if image.flagged else ''}</div>"
            )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self._title)}</b>. '
            f"The next {len(shown)} without a mark:"
            f'<div style="display:flex;flex-wrap:wrap;gap:12px">{"".join(tiles)}</div></div>'
        )
