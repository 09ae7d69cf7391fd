"""The one network that a run is expanded from."""

from dataclasses import dataclass
from typing import Self

from pipeline.models.architectures import Architecture, find_architecture
from pipeline.models.checkpoints import Weights, weights_of
from pipeline.models.members import load_network, located, member_spec
from pipeline.models.spec import NetworkSpec
from store.db.files import Files
from store.errors import UserError
from store.records import Member, RunRecord
from store.wording import RUN, Placeholder, command


@dataclass(frozen=True)
class Parent:
    """A stored run of one member, whose files have been checked."""

    run: RunRecord
    architecture: Architecture
    spec: NetworkSpec
    weights: Weights

    @classmethod
    def of(cls, files: Files, run: RunRecord) -> Self:
        register = command("register", RUN, model=Placeholder("MODEL"))
        if not run.has_networks:
            raise UserError(
                f"The run {run.run!r} was imported, and has no network to make members of. "
                f"Make a run of its checkpoint: {register}"
            )
        if len(run.members) > 1:
            raise UserError(
                f"The run {run.run!r} is an ensemble of {len(run.members)} members already, and "
                f"only a run of one can be expanded. Make one: {register}"
            )
        weights = weights_of(load_network(files, run.run, run.members[0]).body)
        spec = member_spec(run.members[0])
        return cls(run, find_architecture(located(files, run.run, spec)), spec.design(), weights)

    @property
    def name(self) -> str:
        return self.run.run

    @property
    def member(self) -> Member:
        return self.run.members[0]
