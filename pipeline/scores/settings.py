"""Validating the settings of a run's scores, and looking up the scores that they name."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model

from pipeline.scores.declaration import Score, Setting
from pipeline.scores.registry import ALL_SCORES, OPTIONAL_SCORES, SCORES, SETTINGS, settings_of
from pipeline.settings import Settings
from store.errors import UserError
from store.run_config import PATCH_KNN, CustomScore, ScoringSettings


def _field(setting: Setting) -> Any:
    number = Annotated[setting.kind, Field(**setting.bounds)]  # type: ignore[name-defined]
    return number | None, None


if TYPE_CHECKING:

    class _Declared(Settings):
        """The declared settings that typed code reads by name."""

        temperature: float = 1.0
        bank_size: int = 50_000
        knn_k: int | None = None

else:
    _Declared = create_model(
        "_Declared", __base__=Settings, **{name: _field(each) for name, each in SETTINGS.items()}
    )


class ScoreSettings(_Declared):
    """The validated form of `ScoringSettings`, which scores receive.

    Each declared setting is a field, and None means its default.
    """

    versions: dict[str, int]
    custom: dict[str, CustomScore] = Field(default_factory=dict)
    precision: Literal["float32", "bfloat16", "int8"] = "float32"
    use_fit: bool = True
    from_probabilities: bool = False

    def model_post_init(self, context: Any) -> None:
        for name, version in self.versions.items():
            _check_version(name, version)
        for name, setting in self.declared.items():
            if getattr(self, name) is None:
                vars(self)[name] = setting.default

    @classmethod
    def of(cls, stored: ScoringSettings, newest: bool = False) -> Self:
        """Validate a run's settings. A run that was never scored gets the default scores.

        With `newest`, it gains any new default scores, and its pinned settings are reset.
        """
        fields = {name: value for name, value in vars(stored).items() if name in cls.model_fields}
        if stored.versions and not newest:
            return cls.parse({**stored.values, **fields})
        chosen = {n: v for n, v in stored.values.items() if (n, v) not in stored.pinned.items()}
        return cls.newest(**chosen, **fields)

    @classmethod
    def newest(cls, **values: Any) -> Self:
        """Create settings with the default scores, plus any optional ones in `versions`."""
        names = [*SCORES, *(n for n in values.get("versions") or () if n in OPTIONAL_SCORES)]
        return cls.parse(values | {"versions": {name: ALL_SCORES[name].version for name in names}})

    def stored(self) -> ScoringSettings:
        """Return the run's record of these settings, without those of scores that it lacks."""
        return ScoringSettings(
            versions=self.versions,
            values={name: getattr(self, name) for name in self.declared},
            custom=self.custom,
            precision=self.precision,
            use_fit=self.use_fit,
            from_probabilities=self.from_probabilities,
        )

    def having(self, added: Iterable[str] = (), dropped: Iterable[str] = ()) -> Self:
        """Return a copy with optional scores added or dropped."""
        # A score brings the optional ones that it is made of.
        parts = [step.name for name in added for step in OPTIONAL_SCORES[name].steps]
        versions = self.versions | {n: e.version for n, e in OPTIONAL_SCORES.items() if n in parts}
        for name in dropped:
            versions.pop(name, None)
        return self.parse(dict(self) | {"versions": versions})

    @property
    def built_in(self) -> dict[str, Score]:
        """The run's built-in scores by name, including any that a custom score overrides."""
        return {name: score for name, score in ALL_SCORES.items() if name in self.versions}

    @property
    def has_patches(self) -> bool:
        """Whether the networks' patch features are computed."""
        return PATCH_KNN in self.versions

    @property
    def declared(self) -> dict[str, Setting]:
        """The `Setting` declarations of the run's built-in scores, by name."""
        return settings_of(self.built_in.values())


def _check_version(name: str, version: int) -> None:
    """Refuse another definition of a score, whose values must not be mixed with this one's."""
    known = ALL_SCORES[name].version if name in ALL_SCORES else 0
    if version != known:
        remedy = "Upgrade ood-pipeline." if version > known else "`rescore` updates it."
        raise UserError(
            f"The run has version {version} of the score {name!r}, which this release lacks. "
            f"{remedy}"
        )
