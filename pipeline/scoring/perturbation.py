"""The extra pass with input gradients, for scores that perturb the image, such as ODIN."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.data.source import Indices, Source
from pipeline.device import Compute, out_of_memory
from pipeline.distributed import ProcessGroup
from pipeline.models.engines.base import batch_size_of
from pipeline.models.members import load_network, member_spec
from pipeline.models.network import takes_channels_last
from pipeline.models.predictors import Output
from pipeline.progress import Progress, Task
from pipeline.scores.declaration import Fitted, InapplicableError, Perturbation, Score
from pipeline.scores.scorer import perturbed
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.datasets import PlannedDataset
from pipeline.scoring.inference import (
    BatchedPredictor,
    BatchRequest,
    Decoded,
    PredictorCall,
    decode_ahead,
    infer,
    load_size,
)
from pipeline.scoring.member_scores import MemberScorer, fit_outputs, perturbed_paths, read_values
from pipeline.scoring.outputs import Outputs
from store.db.array_files import save_array
from store.db.files import Files, is_intact
from store.errors import UserError
from store.records import Member, RunRecord
from store.stats.metrics import Values
from store.wording import option


def perturbation_requests(
    member: Member, source: Source, rows: Indices, compute: Compute
) -> list[BatchRequest]:
    """Return the batches that a `Perturber` needs for some rows of a source."""
    preprocesses = [member_spec(member).preprocess]
    size = load_size(preprocesses, compute)
    return [
        BatchRequest(source, rows[first : first + size], preprocesses)
        for first in range(0, len(rows), size)
    ]


class Perturber:
    """Computes perturbation values for one member, with its unoptimised float32 network."""

    thread_safe = False

    def __init__(self, files: Files, run: str, member: Member, compute: Compute) -> None:
        network = load_network(files, run, member).requires_grad_(False)
        self.preprocess, self._member, self._device = (
            network.spec.preprocess,
            member,
            compute.device,
        )
        fast = takes_channels_last(network.body, self.preprocess)
        self._layout = torch.channels_last if fast else torch.contiguous_format
        self._network = network.to(compute.device)
        std = self.preprocess.std[: 1 if self.preprocess.grey else 3]
        self._std = torch.tensor(std, device=compute.device).view(-1, 1, 1)
        self.batch_size = batch_size_of(self.preprocess, compute)
        size = load_size([self.preprocess], compute)
        self._batched = BatchedPredictor(self, compute.device, size)
        self._wanted: tuple[Perturbation, ScoreSettings]

    def values(
        self, step: Perturbation, settings: ScoreSettings, batches: Iterable[Decoded], task: Task
    ) -> Values:
        """Compute a perturbation's values for the decoded `perturbation_requests`."""
        self._wanted, calls, parts = (step, settings), [PredictorCall(self._batched)], []
        work = ((each, calls) for each in batches)
        with closing(infer(work, [self._batched], self._device)) as results:
            for result in results:
                parts.append(result.outputs[0][Output(step.name)])
                if np.isnan(parts[-1]).any():
                    raise self._failure("Its gradient is not finite")
                task.advance(len(parts[-1]))
        return np.concatenate(parts, dtype=np.float64)

    def __call__(self, images: Tensor) -> dict[Output, Tensor]:
        step, settings = self._wanted
        try:
            return {Output(step.name): perturbed(step, settings, images, self._forward, self._std)}
        except (InapplicableError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and out_of_memory(error):
                raise
            raise self._failure(str(error).strip().rstrip(".")) from error

    def _failure(self, cause: str) -> UserError:
        step, settings = self._wanted
        name = next(n for n, each in settings.built_in.items() if step in each.perturbations)
        return UserError(
            f"The score {name!r} takes gradients through the network, which fails for member "
            f"{self._member.member}. {cause}. Leave it out of {option('with_')}; if the run has "
            f"it, `rescore` with {option('drop_score', name)} removes it."
        )

    def _forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # Copy, since a network may modify its input in place.
        logits, features = self._network(images.clone(memory_format=self._layout))
        return logits, features


class _ValueFile(NamedTuple):
    """One file of a perturbation's values."""

    member: Member
    step: Perturbation
    path: Path
    rows: Indices


def _steps(score: Score, of_fit: bool) -> list[Perturbation]:
    if not of_fit:
        return score.perturbations
    fitted = [step for step in score.steps if isinstance(step, Fitted)]
    return [each for step in fitted for each in step.perturbations]


def _value_files(
    files: Files, run: RunRecord, outputs: Outputs, of_fit: bool
) -> Iterator[_ValueFile]:
    settings = ScoreSettings.of(run.scoring)
    scores = [score for score in settings.built_in.values() if score.perturbations]
    for score in scores:
        for member in run.members:
            if MemberScorer(files, run, member, only=score.name).why_unavailable(score):
                continue
            for step in _steps(score, of_fit):
                for each in perturbed_paths(outputs, member, step, settings, of_fit).items():
                    yield _ValueFile(member, step, *each)


def lacks_perturbed(files: Files, run: RunRecord, outputs: Outputs, of_fit: bool = False) -> bool:
    """Return whether any perturbation values are missing or damaged. They need the images."""
    needed = _value_files(files, run, outputs, of_fit)
    return not all(is_intact(read_values, each.path, each.rows) for each in needed)


def perturb(
    files: Files,
    run: RunRecord,
    datasets: Sequence[PlannedDataset],
    sources: Collection[Source],
    compute: Compute,
    ranks: ProcessGroup,
    progress: Progress,
) -> None:
    """Compute missing or damaged perturbation values, for the sets whose source is open."""
    settings = ScoreSettings.of(run.scoring)
    opened = {source.fingerprint: source for source in sources}
    sets = [(each.fingerprint, each.outputs(files, run), False) for each in datasets]
    if fit := run.active_fit:
        sets.append((fit.fingerprint, fit_outputs(files, fit, settings.precision), True))
    # Keyed by path, since identical members and identical datasets share files.
    needed = {
        each.path: (each, opened[fingerprint])
        for fingerprint, outputs, of_fit in sets
        if fingerprint in opened
        for each in _value_files(files, run, outputs, of_fit)
    }
    if not needed:
        return
    jobs = sorted(needed.values(), key=lambda job: job[0].member.member)
    missing = ranks.broadcast(
        lambda: [n for n, (f, _) in enumerate(jobs) if not is_intact(read_values, f.path, f.rows)]
    )
    if mine := [jobs[place] for place in ranks.split(missing)]:
        requests = {
            each.path: perturbation_requests(each.member, source, each.rows, compute)
            for each, source in mine
        }
        with (
            decode_ahead(list(chain.from_iterable(requests.values())), compute.device) as decoded,
            progress.task("Perturbing images", sum(len(each.rows) for each, _ in mine)) as task,
        ):
            for member, own in groupby(mine, lambda job: job[0].member):
                perturber = Perturber(files, run.run, member, compute)
                for each, _ in own:
                    batches = islice(decoded, len(requests[each.path]))
                    save_array(each.path, perturber.values(each.step, settings, batches, task))
    ranks.barrier()
