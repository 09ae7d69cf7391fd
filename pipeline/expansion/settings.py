"""The settings of `expand`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipeline.runs import MAX_MEMBERS
from pipeline.settings import Settings
from store.wording import option

DEFAULT_MEMBERS = 8


class ExpandSettings(Settings):
    """How one network becomes several members."""

    by: Literal["dropout", "laplace", "views"]
    members: Annotated[int, Field(ge=2, le=MAX_MEMBERS)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    dropout: Annotated[float, Field(gt=0, lt=1)] | None = None
    mirror: bool = True

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        unused = {
            option("dropout"): self.dropout is not None and self.by != "dropout",
            option("mirror", False): not self.mirror and self.by != "views",
            option("seed"): self.seed != 0 and self.by == "views",
        }
        for setting, is_unused in unused.items():
            if is_unused:
                raise ValueError(f"{setting} does nothing with {option('by', self.by)}")
        return self
