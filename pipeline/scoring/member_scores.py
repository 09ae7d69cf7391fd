"""`MemberScorer`: the scores of a stored member, and the files that they are computed from.

Those files are the fit data's outputs and labels, the member's head, the perturbation values and a
cache of fitted state. A damaged cache file counts as missing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.device import CPU, float64_device
from pipeline.models.members import member_head
from pipeline.scores.declaration import Fitted, Perturbation, Score, Step
from pipeline.scores.fit import Fit, Head, fit_statistics
from pipeline.scores.scorer import Outliers, OutputScorer, members_used
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.custom import load_custom
from pipeline.scoring.outputs import FEATURES, PATCH_SAMPLE, PATCHES, Array, Outputs
from store.analysis.thresholds import CalibrationSplit
from store.db.array_files import load_array, load_arrays, save_arrays
from store.db.files import DamagedFileError, Files, array_key, cached, key
from store.db.outputs import backbone_key, patch_output
from store.display import NO_CLASSIFIER, NO_FIT_DATA
from store.errors import UserError
from store.records import NO_LABEL, Member, RunRecord
from store.run_config import PATCH_KNN, FitData
from store.stats.metrics import Values
from store.wording import FILE, command, option

_NO_RAW_LOGITS = "They need logits, and probabilities were imported."
FIT_IMAGES = 1000
"""The number of fit images that are perturbed."""
MAX_OUTLIERS = 20_000
"""Of more confirmed outliers, a seeded sample is used."""


class MemberScorer(OutputScorer):
    """Computes the built-in and custom scores of one member of a stored run.

    Args:
        files: The store's files.
        run: The run.
        member: Its member.
        sibling: The scorer of an earlier member on the same backbone, whose fit is then shared.
        only: If given, no other custom score is loaded, and the cache is not written.
        device: Where to fit and to score. A run with custom scores, which may use NumPy, stays
            on the CPU.
    """

    def __init__(
        self,
        files: Files,
        run: RunRecord,
        member: Member,
        sibling: "MemberScorer | None" = None,
        only: str | None = None,
        device: torch.device = CPU,
    ) -> None:
        settings = ScoreSettings.of(run.scoring)
        super().__init__(settings, member, CPU if settings.custom else float64_device(device))
        self._files, self._run, self._sibling, self._writes_cache = (
            files,
            run,
            sibling,
            only is None,
        )
        self.sibling = sibling.member if sibling else None
        for name, custom in self.settings.custom.items():
            self.scores.pop(name, None)
            if only in (None, name):
                self.scores[name] = load_custom(name, custom, files.run_folder(run.run))

    def why_unavailable(self, score: Score) -> str | None:
        """Return why a score cannot be computed, or None if nothing is known before fitting."""
        network, number = self.member.network, self.member.member
        if score.needs_classifier and not self.member.has_logits:
            return NO_CLASSIFIER
        if not self.member.has_network and (reason := self._missing_from_import(score)):
            return reason
        if score.needs & {"features", "head", "fit"}:
            if not self.member.has_features:
                return (
                    f"Member {number} has no last linear layer, whose input would be its features."
                )
            if "fit" in score.needs and self._run.active_fit is None:
                return NO_FIT_DATA
            if "head" in score.needs and not network["head_gives_logits"]:
                return f"The logits of member {number} are not its linear layer's output."
        if "patches" in score.needs and not self.settings.has_patches:
            return f"It needs the score {PATCH_KNN}, which the run lacks."
        if self.settings.from_probabilities and self._needs_raw_logits(score):
            return _NO_RAW_LOGITS
        return None

    def _missing_from_import(self, score: Score) -> str | None:
        """Return why an imported member cannot have a score, or None."""
        network = self.member.network
        if score.needs & {"images", "patches"}:
            return "They need the images and the networks, which an imported run lacks."
        if score.needs & {"features", "head", "fit"} and not network:
            return "They need features, and only logits were imported."
        if "fit" in score.needs and self._run.active_fit is None:
            return "They are fitted on training features, and no fit data was imported."
        if "head" in score.needs and not network["head_gives_logits"]:
            return "They need the last layer's weight and bias, which were not imported."
        return None

    def _needs_raw_logits(self, score: Score) -> bool:
        """Return whether a score changes when a constant is added to a row of logits.

        Imported probabilities have lost that offset. A custom score is tested on random logits.
        """
        if score.name not in self.settings.custom:
            return score.needs_raw_logits
        generator = torch.Generator().manual_seed(0)
        shape = (16, len(self._run.class_names))
        logits = 3 * torch.randn(shape, generator=generator, dtype=torch.float64)
        raw, logs = (self.batch(z, None)(score) for z in (logits + 5, logits.log_softmax(-1)))
        scale = float(raw.abs().nan_to_num(0, 0).max())
        return not torch.allclose(raw, logs, 1e-4, 1e-5 * scale, equal_nan=True)

    @cached_property
    def head(self) -> Head:
        head = stored_head(self._files, self._run, self.member)
        return Head(head.weight.to(self.device), head.bias.to(self.device))

    @cached_property
    def fit(self) -> Fit:
        if self._sibling:
            return self._sibling.fit
        labels = self._fit_labels()
        path = self._fit_outputs.backbone_folder(self.member) / f"fit-{self._fit_key}.npz"
        sums = self._cached(path, partial(self._fit_statistics, labels))
        return Fit.gathered({n: each.to(self.device) for n, each in sums.items()}, labels)

    @cached_property
    def confirmed(self) -> Outliers:
        if self._sibling:
            return self._sibling.confirmed
        if not self._run.fitting.outliers:
            return super().confirmed
        sets = [fit_set_outputs(self._files, self._run, e) for e in self._run.fitting.outliers]
        distinct = np.unique(np.concatenate([e.digests() for e in sets]), return_index=True)[1]
        rows = distinct[seeded_rows(len(distinct), MAX_OUTLIERS)]

        def read(name: str) -> Tensor:
            values = np.concatenate([each.read_all(self.member, name) for each in sets])
            return torch.from_numpy(values[rows]).to(self.device).double()

        return Outliers(read(FEATURES), read(PATCHES) if sets[0].patches else None)

    @property
    def fit_patches(self) -> Tensor:
        return torch.from_numpy(self._fit_outputs.read_all(self.member, PATCHES)).to(self.device)

    def fit_without(self, rows: Array) -> Fit:
        """Fit with `rows` held out, for validation on them. The result is not cached."""
        labels = self._fit_labels()
        kept = torch.ones_like(labels, dtype=torch.bool)
        kept[torch.tensor(rows)] = False
        return Fit.gathered(self._fit_statistics(labels, kept), labels[kept])

    def on_fit_images(self, step: Perturbation) -> Tensor:
        values = read_perturbed(self._fit_outputs, self.member, step, self.settings, of_fit=True)
        return torch.from_numpy(values).to(self.device)

    def _derive(self, step: Fitted) -> Any:
        for name in self.settings.custom.keys() & self.scores.keys():
            if step in self.scores[name].steps:
                self._states[step] = super()._derive(step)
                self._check_reproducible(self.scores[name])
                return self._states[step]
        if self._sibling and not step.needs & {"head", "images"}:
            return self._sibling.state(step)
        if not step.stored or self._run.active_fit is None:
            return super()._derive(step)
        outputs = self._fit_outputs
        folder = (
            outputs.member_folder(self.member)
            if "head" in step.needs
            else outputs.backbone_folder(self.member)
        )
        inputs = [self._fit_key, state_key(step, self.settings)]
        inputs += _outlier_fingerprints(self._run) if "outliers" in step.needs else []
        path = folder / f"{step.name}-{key(*inputs)}.npz"
        derive = super()._derive
        tensors = self._cached(path, lambda: derive(step)._asdict())
        # Copy, since results can round differently on memory that torch did not align.
        return step.state(**{n: each.to(self.device, copy=True) for n, each in tensors.items()})

    def _cached(self, path: Path, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return cached(path, _read_tensors, compute, _write_tensors if self._writes_cache else None)

    def _check_reproducible(self, score: Score) -> None:
        """Raise if refitting a custom score, as every command does, gives different values."""
        values = self.batch(*self._first_fit_rows(16))(score)
        identity = key(self._fit_key, score.name, scoring_key(self._run))
        path = self._fit_outputs.member_folder(self.member) / f"custom-{identity}.npz"
        kept = self._cached(path, lambda: {"values": values})
        slack = 1e-4 * float(values.abs().nan_to_num(0, 0).max())
        if not torch.allclose(values, kept["values"], 0, slack, equal_nan=True):
            raise UserError(
                f"Fitting the score {score.name!r} again gave other values than the run has. Seed "
                f"its `fit` method, and give it again with {option('custom_score')}."
            )

    def _first_fit_rows(self, count: int) -> tuple[Tensor, Tensor]:
        logits, features = (
            torch.from_numpy(self._fit_outputs.read(self.member, 0, name)[:count])
            for name in ("logits", "features")
        )
        # Imported fit data may have no logits, which are then NaN.
        return logits.masked_fill(logits.isnan(), 0), features

    @property
    def _fit_data(self) -> FitData:
        assert self._run.fitting.fit is not None
        return self._run.fitting.fit

    @property
    def _fit_outputs(self) -> Outputs:
        return fit_set_outputs(self._files, self._run, self._fit_data)

    @property
    def _fit_key(self) -> str:
        fit, heads = self._fit_data, self._run.fitting.imported_heads
        return key(fit.labels, min(self.settings.bank_size, fit.samples)) + (heads or "")

    def _fit_labels(self) -> Tensor:
        if not self._fit_data.labels:
            return torch.full((self._fit_data.samples,), NO_LABEL, device=self.device)
        return torch.from_numpy(read_fit_labels(self._files, self._fit_data)).to(self.device)

    def _fit_statistics(self, labels: Tensor, rows: Tensor | None = None) -> dict[str, Tensor]:
        outputs = self._fit_outputs

        def shards() -> Iterator[Tensor]:
            for shard in outputs.shards:
                yield torch.from_numpy(outputs.read(self.member, shard, "features")).to(self.device)

        classes = len(self._run.class_names)
        return fit_statistics(shards, labels, classes, self.settings.bank_size, rows)


def member_scorers(
    files: Files,
    run: RunRecord,
    members: Sequence[Member],
    only: str | None = None,
    device: torch.device = CPU,
) -> Iterator[MemberScorer]:
    """Yield a `MemberScorer` for each member. Members with the same backbone share one fit."""
    firsts: dict[str, MemberScorer] = {}
    for member in members:
        backbone = backbone_key(member, "")
        scorer = MemberScorer(files, run, member, firsts.get(backbone), only, device)
        firsts.setdefault(backbone, scorer)
        yield scorer


def ensemble_scores(settings: ScoreSettings, members: int) -> list[Score]:
    """Return the run's ensemble scores that are defined for that many members."""
    return [
        score
        for name, score in settings.built_in.items()
        if score.level == "ensemble"
        and members >= score.least_members
        and name not in settings.custom
    ]


def why_ensemble_unavailable(
    score: Score, run: RunRecord, left_out: Mapping[str, str]
) -> str | None:
    """Return why an ensemble score cannot be computed, or None if it can."""
    settings = run.scoring
    if score.needs_classifier and not run.has_classifier:
        return NO_CLASSIFIER
    if score.needs_raw_logits and settings.from_probabilities:
        return _NO_RAW_LOGITS
    for name in members_used(score):
        if name in settings.custom:
            return f"They need the built-in score {name!r}, whose name a custom score has."
        if name in left_out:
            return left_out[name]
    return None


# Fit data and heads


def fit_outputs(files: Files, fit: FitData, precision: str) -> Outputs:
    """Return the members' output files for the fit data."""
    return Outputs(files.root / fit.folder, fit.samples, precision)


def fit_set_outputs(files: Files, run: RunRecord, data: FitData) -> Outputs:
    """Like `fit_outputs`, for a run's fit data or outliers, and with any output of patches."""
    outputs, patches = fit_outputs(files, data, run.scoring.precision), patch_output(run)
    return replace(outputs, patches=patches and PATCH_SAMPLE if data == run.active_fit else patches)


def fit_labels_path(files: Files, fit: FitData) -> Path:
    """Return the path of the fit labels, which are stored so that refitting needs no source."""
    return files.root / fit.folder / f"labels-{fit.labels}.npy"


def read_fit_labels(files: Files, fit: FitData) -> Array:
    """Read the fit labels, and verify them against the run's hash."""
    path = fit_labels_path(files, fit)
    labels = load_array(path, (fit.samples,), ("<i8", "<i4"))
    if array_key(labels) != fit.labels:
        raise DamagedFileError(path)
    return labels


def imported_head_path(files: Files, run: RunRecord, member: Member) -> Path:
    """Return the path of an imported member's `head_array`."""
    name = f"head-{run.fitting.imported_heads}-{member.member}.npy"
    return files.run_folder(run.run) / "weights" / name


def head_array(head: Head) -> Array:
    """Return a head's weight matrix with the bias appended as the last column."""
    return torch.column_stack([head.weight, head.bias]).numpy()


def stored_head(files: Files, run: RunRecord, member: Member) -> Head:
    """Load the last linear layer of a member whose logits are that layer's output."""
    if member.has_network:
        weights = member_head(files, run.run, member)
        assert weights is not None
        return Head(weights[0].double(), weights[1].double())
    try:
        array = load_array(imported_head_path(files, run, member), (None, None), ("<f8",))
    except DamagedFileError as error:
        role = "fit" if run.fitting.fit else "id"
        again = command("import_logits", run.run, **{role: FILE})
        raise UserError(f"{error} Import a file with `weight` and `bias`: `{again}`.") from error
    return Head(torch.tensor(array[:, :-1]), torch.tensor(array[:, -1]))


# The cache of fitted state


def scoring_key(run: RunRecord) -> str:
    """Hash the settings and the fit data that determine a run's scores."""
    fit, scoring = run.active_fit, replace(run.scoring, use_fit=True, pinned={})
    data = [fit and (fit.fingerprint, fit.labels), run.fitting.imported_heads]
    return key(asdict(scoring), *data, *_outlier_fingerprints(run))


def _outlier_fingerprints(run: RunRecord) -> list[str]:
    return [each.fingerprint for each in run.fitting.outliers]


def state_key(step: Step, settings: ScoreSettings) -> str:
    """Hash the versions and settings of a step and its dependencies, as a cache key."""
    return key(
        [
            (
                each.name,
                each.version,
                dict(each.constants),
                {setting.name: getattr(settings, setting.name) for setting in each.settings},
            )
            for each in step.steps
        ]
    )


def _read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in load_arrays(path).items()}


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    save_arrays(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})


# Perturbation values


def seeded_rows(samples: int, most: int) -> Indices:
    """Return a seeded sample of at most `most` rows, sorted. Smaller samples nest in larger."""
    return np.flatnonzero(CalibrationSplit(most).mask(samples))


def perturbed_paths(
    outputs: Outputs, member: Member, step: Perturbation, settings: ScoreSettings, of_fit: bool
) -> dict[Path, Indices]:
    """Map each file of a perturbation's values to its rows. The fit data has a single file."""
    folder, name = outputs.member_folder(member), f"{step.name}-{state_key(step, settings)}.npy"
    if of_fit:
        return {folder / f"sample.{name}": seeded_rows(outputs.samples, FIT_IMAGES)}
    return {folder / f"{n:06d}.{name}": np.arange(*outputs.span(n)) for n in outputs.shards}


def read_values(path: Path, rows: Indices) -> Values:
    """Read one file of a perturbation's values."""
    return load_array(path, (len(rows),), ("<f8",))


def read_perturbed(
    outputs: Outputs,
    member: Member,
    step: Perturbation,
    settings: ScoreSettings,
    of_fit: bool = False,
) -> Values:
    """Read a perturbation's values for a whole dataset, or for the sample of the fit data."""
    paths = perturbed_paths(outputs, member, step, settings, of_fit)
    return np.concatenate([read_values(*each) for each in paths.items()])
