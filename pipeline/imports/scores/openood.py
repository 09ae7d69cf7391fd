"""OpenOOD's `scores/NAME.npz`: `conf`, where higher means ID, with `pred` and `label`."""

import numpy as np

from pipeline.data.formats.array_files import map_npz, npz_keys
from pipeline.imports.scores.job import Input, Reading
from pipeline.imports.scores.pieces import Piece, Side, turned
from pipeline.imports.scores.sheets import Cells, Values, as_vector
from store.errors import UserError, listed

CONF = "conf"


def read_openood(file: Input, reading: Reading) -> Piece:
    """One dataset. OpenOOD gives every OOD sample the label −1."""
    path, keys = file.path, npz_keys(file.path)
    if CONF not in keys:
        other = "Use import-logits." if "logits" in keys else "Save other scores as a table."
        raise UserError(
            f"{path} lacks OpenOOD's array 'conf'. It has: {listed(keys) or 'none'}. {other}"
        )
    mapped = {key: map_npz(path, key) for key in (CONF, "pred", "label") if key in keys}
    arrays = {key: as_vector(each, f"{key!r} in {path}") for key, each in mapped.items()}
    for key, values in arrays.items():
        if len(values) != len(arrays[CONF]):
            raise UserError(
                f"{path} has {len(arrays[CONF])} values in 'conf' and {len(values)} in {key!r}. "
                "Save one of each for every sample."
            )
        bad = ~np.isfinite(values) if key == CONF else ~(np.abs(values) < 2**31) | (values % 1 != 0)
        if bad.any():
            raise UserError(
                f"{path} has {values[bad.argmax()]} in {key!r} for sample {bad.argmax()}, which is "
                f"no {'finite score' if key == CONF else 'class'}. Mend it, or remove the sample."
            )
    labels, predictions = arrays.get("label"), arrays.get("pred")
    side = None if labels is None else _side(file, labels)
    # The evaluator of MOS fills both with floating zeros, which would read as no errors at all.
    if predictions is not None and mapped["pred"].dtype.kind == "f" and not predictions.any():
        labels, predictions = labels if labels is not None and labels.any() else None, None
    score = reading.only_name(CONF)
    return Piece(
        path,
        file.name or path.stem,
        {(score, reading.member): turned(arrays[CONF], "id")},
        {score: "id"},
        file.role,
        side,
        labels=None if labels is None else _cells(labels),
        predictions={} if predictions is None else {reading.member: _cells(predictions)},
    )


def _side(file: Input, labels: Values) -> Side:
    outliers = int((labels < 0).sum())
    if 0 < outliers < len(labels):
        raise UserError(
            f"{file.path} mixes {outliers} OOD samples (label -1) with {len(labels) - outliers} "
            "labelled ones. Save each dataset in a file of its own."
        )
    return "out" if outliers else "in"


def _cells(classes: Values) -> Cells:
    distinct, codes = np.unique(classes.astype(np.int64), return_inverse=True)
    return Cells(codes, [str(each) for each in distinct.tolist()])
