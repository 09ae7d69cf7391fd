"""Starting a training from the members of another run, its parent."""

from dataclasses import dataclass
from typing import Self

from pipeline.models.architectures import Architecture, find_architecture
from pipeline.models.checkpoints import Weights, weights_of
from pipeline.models.members import load_network, located, member_spec
from pipeline.models.spec import NetworkSpec
from pipeline.training.learner import returns_logits
from pipeline.training.scaled_output import with_head_times
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError
from store.records import RunRecord
from store.wording import option


def _design(spec: NetworkSpec) -> NetworkSpec:
    return spec.design().model_copy(update={"code": spec.code, "revision": None})


@dataclass(frozen=True)
class WarmStart:
    """A parent whose members can be trained further as one architecture."""

    files: Files
    parent: RunRecord
    spec: NetworkSpec
    architecture: Architecture

    @classmethod
    def of(cls, files: Files, run: str, backbone_only: bool = False) -> Self:
        """With `backbone_only`, only the first member counts, and its head does not."""
        with Store.open(files.database) as store:
            parent = store.run(run)
        load_network(files, run, parent.members[0])
        specs = [member_spec(member) for member in parent.members]
        first = specs[0]
        alike = all(_design(each) == _design(first) for each in specs)
        if not (backbone_only or (alike and returns_logits(first))):
            raise UserError(
                f"{option('init')} needs members of one architecture whose outputs are all logits, "
                f"and {run!r} has others. Register a run of the members to start from."
            )
        architecture = find_architecture(located(files, run, first))
        return cls(files, parent, first.design(), architecture)

    def weights(self, chain: int, scaled_output: bool) -> Weights:
        """Where a chain starts. Chains beyond the parent's members go through them again."""
        member = self.parent.members[(chain - 1) % len(self.parent.members)]
        weights = weights_of(load_network(self.files, self.parent.run, member).body)
        # An ordinary classifier's logits are of the size of u. Those of bayes-oe are z = u/S.
        if scaled_output and member.annotators:
            return with_head_times(weights, self.spec.head, member.annotators)
        return weights
