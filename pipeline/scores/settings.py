"""The settings of a run's scores. They apply to all of its datasets, and the store keeps them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, create_model, model_serializer

from pipeline.scores.declaration import Score, Setting
from pipeline.scores.registry import (
    ALL_SCORES,
    FIRST_RELEASE,
    OPTIONAL_SCORES,
    SCORES,
    SETTINGS,
    find_score,
    in_order,
    settings_of,
)
from pipeline.settings import Settings

Value = bool | int | float | str
"""The value of a custom score's setting."""

_OMITTED_IF_EMPTY = ("tuned_on", "tuned", "nested_subsets", "imported_heads")


class FitData(Settings):
    """The training images that feature scores are fitted on."""

    source: str
    fingerprint: str
    samples: int
    labels: str | None
    """A hash of the labels, or None if no labels are used."""
    folder: str
    skipped: int = 0
    """How many unreadable images were left out."""


class TunedOn(Settings):
    """A dataset that tuning has used."""

    name: str
    role: Literal["ood", "shift"]
    """The dataset's role before tuning. A shift set supplied the ID images for tuning."""


class CustomScore(Settings):
    """A user's own score."""

    function: str
    """FILE.py:FUNCTION, or the file of a stored callable, relative to the run's folder."""
    digest: str
    settings: dict[str, Value] = Field(default_factory=dict)
    """The values of the score's settings that the user gave or that tuning chose."""
    fitted: bool = False
    """Whether its `fit` method is called."""

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit empty fields, which keeps the hashes of stored runs stable."""
        return {name: value for name, value in dump(self).items() if value}


def _field(setting: Setting) -> Any:
    number = Annotated[setting.kind, Field(**setting.bounds)]  # type: ignore[name-defined]
    return number | None, None


if TYPE_CHECKING:

    class _Declared(Settings):
        """The declared settings that typed code reads by name."""

        temperature: float = 1.0
        bank_size: int = 50_000

else:
    _Declared = create_model(
        "_Declared", __base__=Settings, **{name: _field(each) for name, each in SETTINGS.items()}
    )


class ScoreSettings(_Declared):
    """A run's score settings. Each declared setting is a field too; None means its default."""

    precision: Literal["float32", "bfloat16"] = "float32"
    use_fit: bool = True
    fit: FitData | None = None
    in_training: dict[str, int] = Field(default_factory=dict)
    """For each dataset that has any, how many of its images are training or fit images."""
    custom: dict[str, CustomScore] = Field(default_factory=dict)
    from_probabilities: bool = False
    """The stored logits are logs of imported probabilities."""
    imported_heads: str | None = None
    """A hash of the last layers' weights, in a run of imported features that has them."""
    versions: dict[str, int] | None = None
    """The version of each built-in score in the run. None means `FIRST_RELEASE`."""
    tuned_on: dict[str, TunedOn] = Field(default_factory=dict)
    """The datasets used for tuning, by fingerprint, oldest first. Removed ones stay listed."""
    tuned: dict[str, dict[str, Value | None]] = Field(default_factory=dict)
    """For each built-in score that has any, the values that tuning chose for its settings."""
    nested_subsets: bool = False
    """Whether the ablation's subsets contain one another. In the first release they did not."""

    def model_post_init(self, context: Any) -> None:
        # Defaults depend on the score versions, so they are filled in after validation.
        for name, setting in self.declared.items():
            if getattr(self, name) is None:
                vars(self)[name] = setting.default

    @model_serializer(mode="wrap")
    def _without_unused_settings(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit unused settings, so that adding a score changes no stored run's record or hash."""
        absent = SETTINGS.keys() - self.declared.keys()
        if self.versions is None:
            absent.add("versions")
        absent |= {name for name in _OMITTED_IF_EMPTY if not getattr(self, name)}
        return {name: value for name, value in dump(self).items() if name not in absent}

    @classmethod
    def newest(cls, **values: Any) -> Self:
        """Create settings with the newest default scores, plus optional ones in `versions`."""
        names = [*SCORES, *(n for n in values.get("versions") or () if n in OPTIONAL_SCORES)]
        versions = {name: ALL_SCORES[name].version for name in names}
        return cls.parse(values | {"versions": versions, "nested_subsets": True})

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """The changes that reset every user setting to its default."""
        return dict.fromkeys(SETTINGS) | {"precision": "float32", "use_fit": True}

    def upgraded(self) -> Self:
        """Return a copy with the newest score versions. Settings at a default take the new one."""
        unset = {
            name for name, each in self.declared.items() if getattr(self, name) == each.default
        }
        return self.newest(**self.model_dump(exclude=unset))

    def having(self, added: Iterable[str] = (), dropped: Iterable[str] = ()) -> Self:
        """Return a copy with optional scores added or dropped. The others keep their versions."""
        before = FIRST_RELEASE if self.versions is None else self.versions
        versions = before | {n: OPTIONAL_SCORES[n].version for n in added if n not in before}
        for name in dropped:
            versions.pop(name, None)
        if versions == before:
            return self
        # Dump and parse a second time, to discard the settings of the dropped scores.
        return self.parse(self.parse(self.model_dump() | {"versions": versions}).model_dump())

    @property
    def built_in(self) -> dict[str, Score]:
        """The run's built-in scores by name, including any that a custom score overrides."""
        versions = FIRST_RELEASE if self.versions is None else self.versions
        return in_order(find_score(name, version) for name, version in versions.items())

    @property
    def declared(self) -> dict[str, Setting]:
        """The `Setting` declarations of the run's built-in scores, by name."""
        return settings_of(self.built_in.values())

    @property
    def active_fit(self) -> FitData | None:
        return self.fit if self.use_fit else None
