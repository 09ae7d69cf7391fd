"""Float tensors from the caller, which are a network's input as they stand and so must fit it."""

from pipeline.data.source import Source
from pipeline.models.members import member_spec
from pipeline.progress import Progress
from store.errors import UserError
from store.records import RunRecord

_OR_PICTURES = "or give Pillow images or uint8, which get the run's own preprocessing"


def check_inputs(name: str, source: Source | None, run: RunRecord, progress: Progress) -> None:
    """Refuse floats of another shape than a member takes, and tell of what is assumed of them."""
    shape = getattr(source, "input_shape", None)
    if shape is None:
        return
    height, width, channels = shape
    preprocesses = {each.member: member_spec(each).preprocess for each in run.members}
    for member, preprocess in preprocesses.items():
        if preprocess.shape != (height, width):
            high, wide = preprocess.shape
            raise UserError(
                f"The float tensors of {name!r} are {height} × {width} px, and member {member} "
                f"takes {high} × {wide}. Floats are never resized. Resize them in your transform, "
                f"register the run with their size, {_OR_PICTURES}."
            )
        if preprocess.grey and channels != 1:
            raise UserError(
                f"The float tensors of {name!r} have {channels} channels, and member {member} "
                f"takes one. Make them grey in your transform, {_OR_PICTURES}."
            )
    if channels == 1 and not all(each.grey for each in preprocesses.values()):
        progress.note(f"The one channel of {name!r} is repeated for networks that take three.")
    if len({(each.mean, each.std) for each in preprocesses.values()}) > 1:
        progress.warn(
            f"The members differ in their mean and std, but all get the float tensors of {name!r} "
            "as they stand. Pillow images or uint8 would be normalised for each member."
        )
