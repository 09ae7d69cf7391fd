"""Hashing the images that a run's weights learned from again, where their digests are lost."""

from collections.abc import Callable

from pipeline.data.source import Source
from pipeline.lineage import Inherited, sources_of
from pipeline.models.members import member_spec
from pipeline.progress import Progress
from pipeline.training_images import Digests, decode_digests
from store.db.files import Files
from store.errors import UserError
from store.records import RunRecord
from store.wording import option


def digests_again(
    files: Files,
    run: RunRecord,
    images: Inherited,
    open_source: Callable[[str], Source],
    progress: Progress,
) -> Digests:
    """From another copy in the store, or else from any run's source of these very images."""
    if images.digests is not None:
        return images.digests
    cause = "No run of the store has those images."
    for text in sources_of(files, images.fingerprint):
        try:
            source = open_source(text)
        except UserError as error:
            cause = str(error)
            continue
        return decode_digests(source, member_spec(run.members[0]).preprocess, progress)
    raise UserError(
        f"The digests of {images.title} are missing or damaged, so no new images can be checked "
        f"against it. {cause} Put the images back, or repeat the `train` of {run.run!r}, with "
        f"{option('overwrite', True)} if they have changed."
    )
