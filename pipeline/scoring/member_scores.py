"""A stored member's scores, with their fitted state kept in the run's folder."""

import errno
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.device import CPU, float64_device
from pipeline.models.members import member_head
from pipeline.scores.declaration import Fitted, InapplicableError, Perturbation, Score, Step
from pipeline.scores.fit import Fit, Head, fit_statistics
from pipeline.scores.scorer import OutputScorer, members_used
from pipeline.scores.settings import FitData, ScoreSettings
from pipeline.scoring.custom import load_custom
from pipeline.scoring.outputs import Array, Outputs, by_backbone
from store.analysis.thresholds import CalibrationSplit
from store.db.array_files import load_array
from store.db.files import DamagedFileError, Files, array_key, key, whole_file
from store.display import NO_FIT_DATA
from store.errors import UserError
from store.identity import scoring_identity
from store.records import NO_LABEL, Member, RunRecord
from store.stats.metrics import Values
from store.wording import FILE, command, option

_NO_RAW_LOGITS = "They need logits, and probabilities were imported."


def fit_outputs(files: Files, fit: FitData, precision: str) -> Outputs:
    """The files of the members' outputs on the fit data."""
    return Outputs(files.root / fit.folder, fit.samples, precision)


def fit_labels_path(files: Files, fit: FitData) -> Path:
    """Where the fit data's labels are kept, for fitting again without the source."""
    return files.root / fit.folder / f"labels-{fit.labels}.npy"


def read_fit_labels(files: Files, fit: FitData) -> Array:
    """The fit data's labels, checked against the run's hash of them."""
    path = fit_labels_path(files, fit)
    labels = load_array(path, (fit.samples,), ("<i8", "<i4"))
    if array_key(labels) != fit.labels:
        raise DamagedFileError(path)
    return labels


def imported_head_path(files: Files, run: RunRecord, member: Member) -> Path:
    """Where an imported member's `head_array` is kept."""
    name = f"head-{run.scoring['imported_heads']}-{member.member}.npy"
    return files.run_folder(run.run) / "weights" / name


def head_array(head: Head) -> Array:
    """The weight, with the bias as its last column."""
    return torch.column_stack([head.weight, head.bias]).numpy()


def stored_head(files: Files, run: RunRecord, member: Member) -> Head:
    """The last linear layer of a member whose logits are that layer's output."""
    if member.has_network:
        weights = member_head(files, run.run, member)
        assert weights is not None
        return Head(weights[0].double(), weights[1].double())
    try:
        array = load_array(imported_head_path(files, run, member), (None, None), ("<f8",))
    except DamagedFileError as error:
        role = "fit" if run.scoring.get("fit") else "id"
        again = command("import_logits", run.run, **{role: FILE})
        raise UserError(f"{error} Import a file with `weight` and `bias`: `{again}`.") from error
    return Head(torch.tensor(array[:, :-1]), torch.tensor(array[:, -1]))


def ensemble_scores(settings: ScoreSettings, members: int) -> list[Score]:
    """The ensemble scores that a run with that many members has, or leaves out with a reason."""
    return [
        score
        for name, score in settings.built_in.items()
        if score.level == "ensemble"
        and members >= score.least_members
        and name not in settings.custom
    ]


def ensemble_obstacle(
    score: Score, settings: ScoreSettings, left_out: Mapping[str, str]
) -> str | None:
    """Why an ensemble score can't be computed, given the member scores that are left out."""
    if score.needs_raw_logits and settings.from_probabilities:
        return _NO_RAW_LOGITS
    for name in members_used(score):
        if name in settings.custom:
            return f"They need the built-in score {name!r}, whose name a custom score has."
        if name in left_out:
            return left_out[name]
    return None


class MemberScorer(OutputScorer):
    """The scores of one member of a stored run, the run's custom ones among them.

    Args:
        files: The store's files.
        run: The run.
        member: Its member.
        sibling: The scorer of an earlier member on the same backbone, whose fit is then shared.
        only: The one score that is wanted. No other custom one is loaded, and nothing written.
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
        settings = ScoreSettings.model_validate(run.scoring)
        super().__init__(settings, member, CPU if settings.custom else float64_device(device))
        self._files, self._run, self._sibling, self._keep = files, run, sibling, only is None
        self.sibling = sibling.member if sibling else None
        for name, custom in self.settings.custom.items():
            self.scores.pop(name, None)
            if only in (None, name):
                self.scores[name] = load_custom(name, custom, files.run_folder(run.run))

    def obstacle(self, score: Score) -> str | None:
        """Why a score can't be computed, if that is known without fitting it."""
        network, number = self.member.network, self.member.member
        if not self.member.has_network and (reason := self._not_imported(score)):
            return reason
        if score.needs & {"features", "head", "fit"}:
            if network["head"] is None:
                return f"Member {number} has no layer whose input is surely its embedding."
            if "fit" in score.needs and self.settings.active_fit is None:
                return NO_FIT_DATA
            if "head" in score.needs and not network["head_gives_logits"]:
                return f"The logits of member {number} are not its linear layer's output."
        if self.settings.from_probabilities and self._needs_raw_logits(score):
            return _NO_RAW_LOGITS
        return None

    def _not_imported(self, score: Score) -> str | None:
        """What a score needs that an imported member lacks."""
        network = self.member.network
        if "images" in score.needs:
            return "They need the images and the networks, which an imported run lacks."
        if score.needs & {"features", "head", "fit"} and not network:
            return "They need features, and only logits were imported."
        if "fit" in score.needs and self.settings.active_fit is None:
            return "They are fitted on training features, and no fit data was imported."
        if "head" in score.needs and not network["head_gives_logits"]:
            return "They need the last layer's weight and bias, which were not imported."
        return None

    def _needs_raw_logits(self, score: Score) -> bool:
        """Probabilities lose each row's offset. A custom score is tested for depending on it."""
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
        path = self._fit_outputs.of_backbone(self.member) / f"fit-{self._fit_key}.npz"
        if (sums := read_tensors(path)) is None:
            sums = self._fit_statistics(labels)
            if self._keep:
                keep_tensors(sums, path)
        return Fit.gathered({n: each.to(self.device) for n, each in sums.items()}, labels)

    def fit_without(self, rows: Array) -> Fit:
        """The fit without some of the fit samples, for validation on those. It is not cached."""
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
        if not step.stored or self.settings.active_fit is None:
            return super()._derive(step)
        outputs = self._fit_outputs
        folder = (
            outputs.of(self.member) if "head" in step.needs else outputs.of_backbone(self.member)
        )
        path = folder / f"{step.name}-{key(self._fit_key, state_key(step, self.settings))}.npz"
        if tensors := read_tensors(path):
            # Copies, since arithmetic may round otherwise on memory that torch did not align.
            return step.state(**{n: each.to(self.device, copy=True) for n, each in tensors.items()})
        state = super()._derive(step)
        if self._keep:
            keep_tensors(state._asdict(), path)
        return state

    def _check_reproducible(self, score: Score) -> None:
        """Each command fits a custom score again, and must get the same values."""
        values = self.batch(*self._first_fit_rows(16))(score)
        identity = key(self._fit_key, score.name, scoring_identity(self._run.scoring))
        path = self._fit_outputs.of(self.member) / f"custom-{identity}.npz"
        if (kept := read_tensors(path)) is None:
            if self._keep:
                keep_tensors({"values": values}, path)
            return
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
        assert self.settings.fit is not None
        return self.settings.fit

    @property
    def _fit_outputs(self) -> Outputs:
        return fit_outputs(self._files, self._fit_data, self.settings.precision)

    @property
    def _fit_key(self) -> str:
        fit, heads = self._fit_data, self.settings.imported_heads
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


def fit_again(files: Files, run: RunRecord) -> None:
    """Compute and cache any fitted state that the run lacks, by scoring some fit samples."""
    run = replace(run, scoring={**run.scoring, "custom": {}})
    for group in by_backbone(run.members):
        first = None
        for member in group:
            scorer = MemberScorer(files, run, member, first)
            first = first or scorer
            fitted = [
                score
                for score in scorer.scores.values()
                if "fit" in score.needs and not (score.perturbations or scorer.obstacle(score))
            ]
            if not fitted:
                continue
            batch = scorer.batch(*scorer._first_fit_rows(2))
            for score in fitted:
                with suppress(InapplicableError):
                    batch(score)


def state_key(step: Step, settings: ScoreSettings) -> str:
    """The cache key of a step: a hash of its and its dependencies' versions and settings."""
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


def read_tensors(path: Path) -> dict[str, Tensor] | None:
    """The tensors of an .npz file, or None if it is absent or fails its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None
        with np.load(path) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
    except Exception:  # a damaged archive can raise almost anything
        return None


def damaged_state(fit_folder: Path) -> list[Path]:
    """The unreadable files of fitted state under a folder."""
    return [path for path in fit_folder.glob("*/*.npz") if read_tensors(path) is None]


def keep_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write an .npz file, which keeps each tensor's layout. Does nothing in a read-only store."""
    arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    try:
        with whole_file(path) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise


FIT_IMAGES = 1000
"""How many of the fit images are perturbed."""


def seeded_rows(samples: int, most: int) -> Indices:
    """Some rows, in order. A smaller choice is part of a larger one."""
    return np.flatnonzero(CalibrationSplit(most).mask(samples))


def perturbed_paths(
    outputs: Outputs, member: Member, step: Perturbation, settings: ScoreSettings, of_fit: bool
) -> dict[Path, Indices]:
    """The files of a dataset's values, or the one of the fit data's, each with its rows."""
    folder, name = outputs.of(member), f"{step.name}-{state_key(step, settings)}.npy"
    if of_fit:
        return {folder / f"sample.{name}": seeded_rows(outputs.samples, FIT_IMAGES)}
    return {folder / f"{n:06d}.{name}": np.arange(*outputs.span(n)) for n in outputs.shards}


def read_values(path: Path, rows: Indices) -> Values:
    """One of those files."""
    return load_array(path, (len(rows),), ("<f8",))


def read_perturbed(
    outputs: Outputs,
    member: Member,
    step: Perturbation,
    settings: ScoreSettings,
    of_fit: bool = False,
) -> Values:
    """A perturbation's values on all of a dataset, or on the sample of the fit data."""
    paths = perturbed_paths(outputs, member, step, settings, of_fit)
    return np.concatenate([read_values(*each) for each in paths.items()])
