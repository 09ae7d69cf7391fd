"""Members that have the parent's weights, and a view or dropout masks of their own."""

from dataclasses import replace

import torch

from pipeline.expansion.dropout import dropout_sites, no_dropout
from pipeline.expansion.parent import Parent
from pipeline.expansion.settings import ExpandSettings
from pipeline.expansion.views import views_of
from pipeline.models.examination import varying_outputs
from pipeline.models.kept_code import rebuilt
from pipeline.models.members import backbone_digest, member_digest, member_spec
from pipeline.models.network import Network, agree, probe_images, probe_outputs
from pipeline.models.spec import Masks
from pipeline.progress import Progress
from store.errors import TrainingWarning
from store.records import Member
from store.wording import option


class VariedMembers:
    """Makes the members, having checked that the network allows it."""

    def __init__(self, parent: Parent, settings: ExpandSettings, count: int) -> None:
        self._parent, self._seed = parent, settings.seed
        self.spec = parent.spec
        """That of the network whose weights are to be kept."""
        if settings.by == "dropout":
            # A run trained here is otherwise rebuilt without the dropout that it was trained with.
            rate = settings.dropout or parent.run.config.get("dropout", 0.0)
            self.spec = self.spec.model_copy(update={"dropout": rate})
        self._body = rebuilt(parent.architecture, self.spec, parent.weights)
        plain = Network(self._body, self.spec)
        if settings.by == "dropout":
            self._sites, self._views = dropout_sites(plain, parent.name), []
        else:
            self._sites = ()
            self._views = views_of(self.spec.preprocess.shape, count, settings.mirror)
        self._facts = self._examined(plain)

    def _variation(self, number: int) -> dict[str, object]:
        if self._sites:
            return {"masks": Masks(seed=(self._seed, number), sites=self._sites)}
        return {"view": self._views[number - 1]}

    @torch.no_grad()
    def _examined(self, plain: Network) -> dict[str, object]:
        """What holds of the members, and may not have held of the network."""
        images = probe_images(self.spec.preprocess, 4)
        varied = Network(self._body, self.spec.model_copy(update=self._variation(1)))
        (logits, features), (again, _) = varied(images[:3].clone()), varied(images[[3, 1]])
        # Fixed masks mend a network that leaves its dropout on.
        if self.spec.varies and not (self._sites and agree(again[1], logits[1], 1e-5)):
            raise varying_outputs(f"The network of {self._parent.name!r}", self.spec.varies)
        if self._sites and logits.equal(plain(images[:3].clone())[0]):
            raise no_dropout(plain, self._parent.name)
        # A mask may lie inside a head of several layers.
        head = varied.head_weights()
        is_affine = head is not None and agree(features.float() @ head[0].T + head[1], logits)
        return {"varies": None, "head_gives_logits": is_affine}

    def member(self, base: Member, number: int) -> Member:
        """The member of that number, on the files of `base`."""
        architecture, weights = self._parent.architecture, self._parent.weights
        spec = member_spec(base).model_copy(update=self._variation(number) | self._facts)
        facts: dict[str, object] = {"backbone": backbone_digest(architecture, spec, weights)}
        if spec.probe:
            facts["probe"] = probe_outputs(self._body, spec)
        network = spec.model_copy(update=facts).model_dump(mode="json")
        return replace(base, digest=member_digest(architecture, spec, weights), network=network)

    def report(self, progress: Progress) -> None:
        """Say what the members are."""
        if self._sites:
            rates = ", ".join(f"{rate:g}" for rate in sorted({each.rate for each in self._sites}))
            places = f"{len(self._sites)} place{'s' if len(self._sites) > 1 else ''}"
            progress.note(f"Each member has its own dropout masks in {places}, at {rates}.")
            trained = self._parent.run.config.get("dropout", self.spec.dropout)
            if trained != self.spec.dropout:
                progress.warn(
                    f"{self._parent.name!r} was trained with a dropout of {trained:g}, so its "
                    f"members may be far less accurate at {self.spec.dropout:g}.",
                    TrainingWarning,
                )
            return
        progress.note("The first member sees the image as it is, and each other its own view.")
        if any(view.mirror for view in self._views):
            progress.note(
                f"Some views are mirrored. Where that changes the class, as with digits, give "
                f"{option('mirror', False)}."
            )
