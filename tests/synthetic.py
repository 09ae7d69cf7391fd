"""Stores made without torch, from seeded logits and SciPy's arithmetic."""

import io

import numpy as np
import pyarrow as pa
from PIL import Image
from scipy import special

from store.db import thumbnails
from store.db.array_files import write_columns
from store.db.evaluation import ablation_subsets, rounding_path
from store.db.files import SHARD, Files, key, shard_count, write_json
from store.db.publish import publish
from store.display import average_info
from store.records import (
    Classification,
    Dataset,
    DatasetRows,
    Epoch,
    Member,
    RunRecord,
    ScoreInfo,
    Series,
)

LABELS = {"msp": "MSP", "entropy": "Entropy", "energy": "Energy", "max_logit": "Max logit"}
SCORE_INFO = [ScoreInfo(name, label, version=1) for name, label in LABELS.items()]
SCORE_INFO += [
    *map(average_info, SCORE_INFO),
    ScoreInfo("ens_msp", "Ensemble MSP", None, "ensemble", "msp", 1),
    ScoreInfo("ens_entropy", "Ensemble entropy", None, "ensemble", "entropy", 1),
    ScoreInfo("mutual_information", "Mutual information", None, "ensemble", None, 1),
]


def make_logits(members, samples, classes, margin, seed):
    """Logits shaped (members, samples, classes), surer of the labels with a larger margin."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=samples)
    shared = rng.standard_normal((samples, classes), np.float32)
    shared[np.arange(samples), labels] += margin * rng.uniform(0.2, 1.5, samples)
    return shared + 0.7 * rng.standard_normal((members, samples, classes), np.float32), labels


def reference_scores(logits):
    """The scores of METHODS, straight from their definitions."""
    logits = np.asarray(logits, np.float64)
    probs = special.softmax(logits, -1)
    singles = {
        "msp": 1 - probs.max(-1),
        "entropy": special.entr(probs).sum(-1),
        "energy": -special.logsumexp(logits, -1),
        "max_logit": -logits.max(-1),
    }
    scores = {Series(n, m + 1): v[m] for n, v in singles.items() for m in range(len(logits))}
    scores |= {Series(f"avg_{name}"): values.mean(0) for name, values in singles.items()}
    joint = joint_scores(probs, singles["entropy"])
    return scores | {Series(name): values for name, values in joint.items()}


def joint_scores(probs, entropies):
    mean = probs.mean(0)
    scores = {"ens_msp": 1 - mean.max(-1), "ens_entropy": special.entr(mean).sum(-1)}
    if len(probs) > 1:
        scores["mutual_information"] = np.maximum(scores["ens_entropy"] - entropies.mean(0), 0)
    return scores


def dataset_of(database, run, name, role, logits, labels=None, group=None, pictures=False):
    """A dataset's record and rows, with its files written beside the database."""
    files = Files(database)
    members, samples, _ = logits.shape
    folder = files.run_folder(run) / "data" / key(name)
    folder.mkdir(parents=True, exist_ok=True)
    probs = special.softmax(np.asarray(logits, np.float64), -1)
    entropies = special.entr(probs).sum(-1)
    partial = {
        (score, subset): values
        for subset in ablation_subsets(members)[:-1]
        for score, values in joint_scores(
            probs[np.array(subset) - 1], entropies[np.array(subset) - 1]
        ).items()
    }
    with write_columns(folder / "subsets.npy", samples) as subsets:
        subsets.append(partial)
    write_json(rounding_path(folder / "subsets.npy"), [])
    if pictures:
        _write_pictures(folder, samples)
    owners = {m + 1: probs[m] for m in range(members)} | {None: probs.mean(0)}
    predictions = {owner: p.argmax(-1).astype(np.int32) for owner, p in owners.items()}
    columns = {"source": [f"{name}/{sample}.png" for sample in range(samples)]}
    errors = []
    if labels is not None:
        columns["label"] = labels
        errors = [Classification(m, samples, (p != labels).mean()) for m, p in predictions.items()]
    record = Dataset(
        name, role, samples, members, name, key(name, samples), ood_group=group,
        folder=files.relative(folder), subsets=files.relative(folder / "subsets.npy"),
    )  # fmt: skip
    confidences = {owner: p.max(-1).astype(np.float32) for owner, p in owners.items()}
    samples_table = [pa.record_batch(columns)]
    return record, DatasetRows(
        samples_table, reference_scores(logits), predictions, confidences, errors
    )


def _write_pictures(folder, samples):
    for shard in range(shard_count(samples)):
        rows = []
        for sample in range(shard * SHARD, min((shard + 1) * SHARD, samples)):
            jpeg = io.BytesIO()
            Image.new("RGB", (32, 32), (sample % 256, 90, 160)).save(jpeg, "JPEG")
            rows.append({"digest": sample, "width": 32, "height": 32, "jpeg": jpeg.getvalue()})
        thumbnails.write_shard(folder, shard, pa.Table.from_pylist(rows, thumbnails.SCHEMA))


DATASETS = {
    "id": ("id", 7.0, None),
    "near": ("ood", 4.0, "near"),
    "far": ("ood", 1.5, "far"),
}


def add_run(
    database, run="run", members=3, samples=300, classes=5, datasets=DATASETS, seed=0,
    labelled=True, pictures=False, **fields,
):  # fmt: skip
    """Publish a run, and return its logits and labels by dataset.

    `datasets` maps each name to its role, the margin of its logits, and its group.
    """
    made = {}
    with publish(database) as writer:
        numbers = range(1, members + 1)
        record = RunRecord(
            run, fields.pop("method", "ensemble"), [f"class {c}" for c in range(classes)],
            [Member(m, "cnn", seed=m, chain=m, seconds_per_image=1e-3) for m in numbers], **fields,
        )  # fmt: skip
        curves = [
            Epoch(m, e, 2 / (e + m / 9), 1 - 0.5 / e, 0.1, 1) for m in numbers for e in (1, 2)
        ]
        writer.put_run(record, curves)
        writer.put_score_info(run, SCORE_INFO)
        for index, (name, (role, margin, group)) in enumerate(datasets.items()):
            logits, labels = make_logits(members, samples, classes, margin, [seed, index])
            made[name] = logits, labels if labelled and role != "ood" else None
            writer.put_dataset(
                run, *dataset_of(database, run, name, role, *made[name], group, pictures)
            )
    return made
