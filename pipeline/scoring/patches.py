"""Reduces patch features as a network gives them, so that none has to be kept for long.

Of the fit data, the patches of a bounded sample of images are stored, and the bank is drawn from
them. Of any other image, only each patch's distance to that bank is stored.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from pipeline.data.source import Indices
from pipeline.scores.patch_knn import PatchBank, patch_bank, patch_distances
from pipeline.scoring.member_scores import MemberScorer, seeded_rows
from pipeline.scoring.outputs import Array, Outputs
from store.db.files import Files
from store.records import Member, RunRecord

_SAMPLE_IMAGES, _MIN_SAMPLE_IMAGES, _SAMPLE_VALUES = 256, 16, 1 << 25
"""The sample has 256 images, or as many as fit in 64 MB."""


class PatchReducer:
    """Turns batches of a run's patch features into what is stored of them."""

    def __init__(self, files: Files, run: RunRecord, device: torch.device) -> None:
        members, self._device = {each.member: each for each in run.members}, device

        @cache
        def bank(number: int) -> PatchBank:
            scorer = MemberScorer(files, run, members[number], only="")
            return PatchBank(scorer.state(patch_bank).patches.to(device))

        self._bank = bank
        self._sample: Callable[[int, int], Indices] = cache(seeded_rows)

    def __call__(self, outputs: Outputs, member: Member, rows: Indices, patches: Array) -> Array:
        if outputs.has_patch_sample:
            count = np.clip(_SAMPLE_VALUES // patches[0].size, _MIN_SAMPLE_IMAGES, _SAMPLE_IMAGES)
            chosen = np.isin(rows, self._sample(outputs.samples, int(count)))
            sample: Array = patches[chosen].astype(np.float16)
            return sample
        on_device, bank = torch.from_numpy(patches).to(self._device), self._bank(member.member)
        return torch.cat([patch_distances(each, bank) for each in on_device.split(4)]).cpu().numpy()
