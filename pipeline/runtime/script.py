"""The command line of a bundle's `detect.py`, which prints what `detect --all` does."""

import argparse
import os
import sys
from collections import deque
from pathlib import Path

from .bundle import Verdict
from .drift_check import DriftCheck
from .errors import UserError, visible
from .heatmap_results import HeatmapFiles
from .inputs import ImageFileInput, NotImageFilesError, list_images
from .limits import SERVER_HELP, SERVER_HOST, SERVER_PORT, ServerLimits
from .manifest import Manifest
from .onnx_bundle import load_bundle
from .pixel_range import PixelRange
from .rows import ignoring_closed_pipe, write_csv, write_json
from .verdicts import Verdicts
from .wording import Flags, use_wording

_WRITERS = {"csv": write_csv, "json": write_json}


def main(folder: Path) -> int:
    """Run the bundle in `folder` as the command line asks, and return the exit status."""
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    if arguments.serve == bool(arguments.images):
        parser.error("give either images or --serve")
    if arguments.serve and arguments.heatmaps is not None:
        parser.error("--serve writes no heat maps: leave out --heatmaps")
    try:
        with use_wording(Flags()):
            return (_serve if arguments.serve else _detect)(folder, arguments)
    except (UserError, OSError) as error:
        _say(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Flag out-of-distribution images with the detector in this folder."
    )
    add = parser.add_argument
    add("images", nargs="*", metavar="FILE_OR_FOLDER", help="Images to check.")
    add("--format", choices=_WRITERS, default="csv", help="Format of the rows (default: csv).")
    add("--heatmaps", metavar="FOLDER", help="Write each image's heat map into this new folder.")
    add("--skip-unreadable", action="store_true", help="Skip unreadable images, and name them.")
    add(
        "--fail-on-excess",
        action="store_true",
        help="Exit with 1 if more images are flagged than false alarms can explain.",
    )
    add("--fail-on-drift", action="store_true", help="Exit with 1 if the images have drifted.")
    add("--state", metavar="FILE", help="Test for drift over all images so far, kept in this file.")
    add = parser.add_argument_group("server").add_argument
    add("--serve", action="store_true", help="Answer HTTP requests, until SIGTERM or Ctrl-C.")
    for name, value in {"host": SERVER_HOST, "port": SERVER_PORT, **vars(ServerLimits())}.items():
        text = f"{SERVER_HELP[name]} Default: {value}."
        add(Flags().option(name, None), type=type(value), default=value, help=text)
    return parser


def _serve(folder: Path, arguments: argparse.Namespace) -> int:
    from .server import Server  # whose libraries would delay the first verdict of a batch

    limits, bundle = ServerLimits.of(arguments), load_bundle(folder)
    _warn(*bundle.manifest.warnings)
    Server(bundle, arguments.host, arguments.port, arguments.state, limits, _warn).wait(_say)
    return 0


def _detect(folder: Path, arguments: argparse.Namespace) -> int:
    bundle = load_bundle(folder)
    _warn(*bundle.manifest.warnings)
    inputs = [
        _opened(each, bundle.manifest, arguments.skip_unreadable) for each in arguments.images
    ]
    verdicts = Verdicts(bundle, inputs)
    drift = DriftCheck(bundle, arguments.state, arguments.fail_on_drift)
    maps = None if arguments.heatmaps is None else HeatmapFiles(verdicts, arguments.heatmaps)
    rows = iter(verdicts)
    with ignoring_closed_pipe():
        _WRITERS[arguments.format](sys.stdout, Verdict._fields, rows)
    if maps or arguments.state or arguments.fail_on_drift or arguments.fail_on_excess:
        deque(rows, maxlen=0)  # these must cover all the images, even if the reader left early
    drift.finish(verdicts)
    alarms = verdicts.alarms()
    if maps:
        _say(str(maps))
    _say(str(drift))
    _say(str(alarms))
    return int(
        (alarms.excess and arguments.fail_on_excess) or (drift.drifted and arguments.fail_on_drift)
    )


def _opened(given: str, manifest: Manifest, skip_unreadable: bool) -> ImageFileInput:
    """Open an argument. It may end in those options of a SOURCE that our messages suggest."""
    path, *options = [given] if os.path.lexists(given) else given.split("::")
    stated, keep_masks = None, False
    for text in options:
        try:
            match text.split("=", 1):
                case ["range", value]:
                    stated = PixelRange.parse(value)
                case ["bits", value] if value in map(str, range(1, 33)):
                    stated = PixelRange.of_bits(int(value))
                case ["keep-masks", "yes"]:
                    keep_masks = True
                case _:
                    raise ValueError("Give ::range=LOW-HIGH, ::bits=1 to 32, or ::keep-masks=yes")
        except ValueError as error:
            raise UserError(f"{path} cannot take ::{text}. {error}.") from error
    try:
        listing = list_images(path, keep_masks)
    except NotImageFilesError as error:
        raise UserError(
            f"{error} This script reads image files and folders of them. For videos, arrays and "
            "tables, use `ood-pipeline detect`."
        ) from error
    opened = ImageFileInput(given, listing, manifest, skip_unreadable, stated)
    for note in opened.notes:
        _say(note)
    if listing.metadata:
        _say(f"{listing.metadata} is not read, so the tests of the batch ignore its groups.")
    _warn(*opened.warnings)
    return opened


def _warn(*warnings: str) -> None:
    for text in warnings:
        _say(f"Warning: {text}")


def _say(text: str) -> None:
    with ignoring_closed_pipe(sys.stderr):
        sys.stderr.write(visible(text) + "\n")
