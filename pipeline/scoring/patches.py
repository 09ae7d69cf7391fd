"""Reduces patch features as a network gives them, so that none has to be kept for long.

Of the fit data, the patches of a bounded sample of images are stored, and the bank is drawn from
them. Of any other image, only each patch's distance to that bank is stored.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.device import to_device
from pipeline.models.predictors import Output
from pipeline.scores.patch_knn import PatchBank, patch_bank, patch_distances
from pipeline.scoring.member_scores import MemberScorer, seeded_rows
from pipeline.scoring.outputs import PATCHES, Outputs
from store.db.files import Files
from store.records import Member, RunRecord

_SAMPLE_IMAGES, _MIN_SAMPLE_IMAGES, _SAMPLE_VALUES = 256, 16, 1 << 25
"""The sample has 256 images, or as many as fit in 64 MB."""
_CPU_QUERIES, _GPU_QUERIES = 1024, 16_384
"""Patches searched for at once: few to stay in the CPU's cache, and many to save a GPU launches."""


class PatchReducer:
    """Turns batches of a run's patch features into what is stored of them, on their device."""

    def __init__(self, files: Files, run: RunRecord, device: torch.device) -> None:
        members, self._device = {each.member: each for each in run.members}, device

        @cache
        def bank(number: int) -> PatchBank:
            scorer = MemberScorer(files, run, members[number], only="")
            return PatchBank(scorer.state(patch_bank).patches.to(device))

        self._bank = bank
        self._seeded_rows: Callable[[int, int], Indices] = cache(seeded_rows)

    def reduction(
        self, outputs: Outputs, rows: Indices, member: Member
    ) -> Callable[[dict[Output, Tensor]], dict[Output, Tensor]]:
        """Return the function that reduces the patches among a batch's outputs, or drops them.

        For images other than the fit data's, this reads the bank, which must be stored by now.
        """
        reduce: Callable[[Tensor], Tensor] | None = None
        if outputs.has_patch_sample:
            reduce = partial(self._sample, outputs.samples, rows)
        elif outputs.patches:
            reduce = partial(_distances, self._bank(member.member))

        def reduced(found: dict[Output, Tensor]) -> dict[Output, Tensor]:
            patches = found.pop(Output(PATCHES), None)
            if patches is not None and reduce:
                found[Output(PATCHES)] = reduce(patches)
            return found

        return reduced

    def _sample(self, samples: int, rows: Indices, patches: Tensor) -> Tensor:
        count = np.clip(_SAMPLE_VALUES // patches[0].numel(), _MIN_SAMPLE_IMAGES, _SAMPLE_IMAGES)
        chosen = np.flatnonzero(np.isin(rows, self._seeded_rows(samples, int(count))))
        return patches.index_select(0, to_device(chosen, self._device)).half()


def _distances(bank: PatchBank, patches: Tensor) -> Tensor:
    queries = _CPU_QUERIES if patches.is_cpu else _GPU_QUERIES
    images = max(1, queries // patches.shape[1:3].numel())
    return torch.cat([patch_distances(each, bank) for each in patches.split(images)])
