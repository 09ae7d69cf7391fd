"""Reaching transformers and the Hugging Face hub, and saying what to do where that fails."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.models.architectures import HUB
from store.errors import UserError
from store.extras import install_line


def place_of(name: str) -> str:
    """The absolute path of the folder that hf:NAME names, or else its name on the hub."""
    text = name.removeprefix(HUB)
    if text and (folder := Path(text).expanduser()).is_dir():
        return str(folder.resolve())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text):
        raise UserError(
            f"{name} is neither a folder nor a name on the hub, such as {HUB}microsoft/resnet-50."
        )
    return text


def latest_revision(place: str) -> str | None:
    """The commit that a model on the hub is at, or offline the cached one. None for a folder."""
    if Path(place).is_absolute():
        return None
    from transformers.utils.hub import cached_file, extract_commit_hash

    return extract_commit_hash(cached_file(place, "config.json"), None)


def cause_of(error: Exception) -> str:
    """The first line of a failed download's message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def gated_remedy(repository: str, error: BaseException | None) -> str | None:
    """What to do if a download failed because the model is gated, and else None."""
    from huggingface_hub.errors import GatedRepoError

    # transformers raises an OSError from the hub's own error.
    while error is not None and not isinstance(error, GatedRepoError):
        error = error.__cause__
    if error is None:
        return None
    return (
        f"The model is gated. Ask for access at https://huggingface.co/{repository}, and when it "
        "is granted, log in to that account with `hf auth login` or set HF_TOKEN."
    )


@contextmanager
def fetching(place: str, what: str) -> Iterator[None]:
    """A block that reads a part of a model, and whose failure says how else to get it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client has no common class for its failures
        failed = f"Could not get the {what} of {HUB}{place}"
        if remedy := gated_remedy(place, error):
            raise UserError(f"{failed}. {remedy}") from error
        remedy = (
            "Check the name and the connection; a private model needs `hf auth login`. Without a "
            f"network, run `hf download {shlex.quote(place)} --local-dir FOLDER` on a machine that "
            f"has one, copy that folder here, and give {HUB}FOLDER."
        )
        if Path(place).is_absolute():
            remedy = "Save the model and its image processor there with save_pretrained."
        raise UserError(f"{failed}: {cause_of(error)}. {remedy}") from error


@contextmanager
def quietly(name: str) -> Iterator[Any]:
    """transformers, without its own bars and reports. The hub's bar of a download stays."""
    if find_spec("transformers") is None:
        raise UserError(f"{name} needs transformers: run `{install_line('hf')}`.")
    import transformers

    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda _, given, options: logging.EmptyTqdm(*given, **options))
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
