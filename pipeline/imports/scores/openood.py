"""OpenOOD's `scores/NAME.npz`: `conf`, where higher means ID, with `pred` and `label`."""

import numpy as np
import pyarrow as pa

from pipeline.data.formats.array_files import map_npz, npz_keys
from pipeline.imports.inputs import Input
from pipeline.imports.scores.columns import Cells, as_vector
from pipeline.imports.scores.datasets import FileDataset, oriented
from pipeline.imports.scores.job import ScoreImport
from pipeline.progress import Progress
from store.errors import UserError, listed
from store.records import ID
from store.wording import FILE, command

CONF = "conf"


def read_openood(file: Input, job: ScoreImport, progress: Progress) -> FileDataset:
    """One dataset. OpenOOD gives every OOD sample the label −1."""
    keys = npz_keys(file.data)
    if CONF not in keys:
        as_logits = command("import_logits", job.run, **{file.role or ID: FILE})
        other = f"Use `{as_logits}`" if "logits" in keys else "Save scores as a table"
        raise UserError(
            f"{file} lacks OpenOOD's array 'conf'. It has: {listed(keys) or 'none'}. {other}."
        )
    mapped = {key: map_npz(file.data, key) for key in (CONF, "pred", "label") if key in keys}
    arrays = {key: as_vector(each, f"{key!r} in {file}") for key, each in mapped.items()}
    for key, values in arrays.items():
        if len(values) != len(arrays[CONF]):
            raise UserError(
                f"{file} has {len(arrays[CONF])} values in 'conf' and {len(values)} in {key!r}. "
                "Save one of each for every sample."
            )
        bad = ~np.isfinite(values) if key == CONF else ~(np.abs(values) < 2**31) | (values % 1 != 0)
        if bad.any():
            raise UserError(
                f"{file} has {values[bad.argmax()]} in {key!r} for sample {bad.argmax()}, which is "
                f"no {'finite score' if key == CONF else 'class'}. Mend it, or remove the sample."
            )
    if "label" not in keys and (unused := [key for key in keys if key not in mapped]):
        progress.note(f"Of {file}, {listed(unused)} is not used. Labels go under 'label'.")
    negative = arrays["label"] < 0 if "label" in arrays else None
    if negative is not None and negative.any() != negative.all():
        raise UserError(
            f"{file} mixes {negative.sum()} OOD samples (label -1) with {(~negative).sum()} "
            "labelled ones. Save each dataset in a file of its own."
        )
    # The evaluator of MOS fills both with floating zeros, which would read as no errors at all.
    if "pred" in arrays and mapped["pred"].dtype.kind == "f" and not arrays["pred"].any():
        arrays = {key: values for key, values in arrays.items() if key == CONF or values.any()}
    score, conf = job.only_name(CONF), arrays.pop(CONF)
    cells = {key: Cells.of(pa.chunked_array([values])) for key, values in arrays.items()}
    return FileDataset(
        str(file),
        file.dataset,
        file.role,
        None if negative is None else bool(negative.any()),
        {(score, job.member): oriented(conf, "id")},
        {score: "id"},
        labels=cells.get("label"),
        predictions={job.member: cells["pred"]} if "pred" in cells else {},
    )
