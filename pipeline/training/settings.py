"""The resolved settings of a training: validation, each method's defaults, presets, TOML files."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args

from pydantic import Field, create_model, field_validator

from pipeline.data.preprocess import parse_sides
from pipeline.data.spec import parse_source
from pipeline.data.text_files import read_toml
from pipeline.models.huggingface import HUB
from pipeline.models.user_code import is_reference
from pipeline.runtime.transform import Sides
from pipeline.settings import Settings, per_channel, with_underscores
from pipeline.training.hyperparameters import Hyperparameters
from store.errors import UserError, unknown
from store.run_config import RunSettings, config_from_json
from store.wording import SOURCE, option

Count = Annotated[int, Field(ge=1, strict=True)]
Positive = Annotated[float, Field(gt=0)]

IMAGE_SETTINGS = ("data", "outliers", "validation")
"""The settings that name a set of images."""
PRESETS = Path(__file__).with_name("presets")

_SAMPLER = {"learning_rate": 0.5, "batch_size": 64}
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "oe": {"members": 1, "outlier_weight": 0.5},
    "bnn": _SAMPLER | {"members": 4, "temperature": 0.1},
    "bayes-oe": _SAMPLER | {"members": 4, "outlier_weight": 1.0},
}
_SCALED_OUTPUT = {"scaled_output": True, "learning_rate": 0.1, "friction": 0.1, "temperature": 1.0}
_FINE_TUNING = {"learning_rate": 0.001, "epochs": 10}
_PRETRAINED = {"epochs": 10, "batch_size": 16, "optimiser": "adamw"}
_ADAMW = {"learning_rate": 1e-3, "weight_decay": 0.01}


def _group(name: str) -> set[str]:
    return {each.name for each in fields(Hyperparameters) if get_args(each.type)[1].group == name}


_OF_MOMENTUM = _group("momentum")
_OF_SGD = _OF_MOMENTUM | _group("sgd") | {"milestones"}
_OF_STEPS = _OF_SGD | _group("steps")
_OF_OUTLIERS = _group("outliers") | {"outliers"}
_OF_SAMPLERS = _group("sampler")
_OF_CURATION = _group("curation")
_UNUSED_BY = {
    "ensemble": _OF_OUTLIERS | _OF_SAMPLERS | _OF_CURATION,
    "oe": _OF_SAMPLERS | _OF_CURATION,
    "bnn": _OF_SGD | _OF_OUTLIERS | _OF_CURATION,
    "bayes-oe": _OF_SGD,
}


def _validated_field(declared: Any) -> Any:
    """Translate a field of `Hyperparameters` into pydantic's terms."""
    kind, flag = get_args(declared.type)
    bounds = {"gt": flag.gt, "ge": flag.ge, "lt": flag.lt, "le": flag.le}
    return kind, Field(declared.default, strict=True if kind is int else None, **bounds)


if TYPE_CHECKING:

    class _ValidatedHyperparameters(Settings, Hyperparameters): ...

else:
    _ValidatedHyperparameters = create_model(
        "_ValidatedHyperparameters",
        __base__=Settings,
        **{each.name: _validated_field(each) for each in fields(Hyperparameters)},
    )


class TrainSettings(_ValidatedHyperparameters):
    """Everything that decides a training's result.

    That is every field of `Hyperparameters`, and the stored form of the settings below, which
    `train` also accepts as Python objects or as strings to parse.
    """

    data: str
    outliers: str | None = None
    validation: str | None = None
    arch: str = "cnn"
    init: str | None = None
    size: Sides | None = None
    resize: Sides | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[Positive, Positive, Positive] | None = None
    milestones: tuple[Count, ...] = ()

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        """Validate the given settings, and fill in the method's defaults and the derived ones."""
        plain = cls.parse(given)
        defaults = _METHOD_DEFAULTS.get(plain.method, {})
        if plain.init is not None and not plain.samples_posterior:
            defaults = defaults | _FINE_TUNING
        if plain.pretrained:
            defaults = defaults | _PRETRAINED
        if (defaults | dict(given)).get("optimiser") == "adamw" and not plain.samples_posterior:
            defaults = defaults | _ADAMW
        plain._check_start()
        if plain.frozen:
            # Linear probing fits the head in one step, on a backbone that is already trained.
            given = {**given, "epochs": 1, "pretrained": plain.init is None}
        if plain.method == "bayes-oe" and given.get("scaled_output", True):
            defaults = defaults | _SCALED_OUTPUT
        so_far = cls.parse(defaults | dict(given))
        resolved = cls.parse(so_far._derived() | defaults | dict(given))
        resolved._check()
        return resolved

    def _derived(self) -> dict[str, Any]:
        given = self.model_fields_set
        cycles = self.cycles if "cycles" in given else min(4, max(1, self.epochs // 10))
        length = max(1, self.epochs // cycles)
        samples = min(length, math.ceil(self.members / (self.chains * cycles)))
        samples = self.samples_per_cycle if "samples_per_cycle" in given else samples
        if "noise_epochs" in given and "samples_per_cycle" not in given:
            samples = min(samples, self.noise_epochs)
        return {
            "outlier_batch_size": self.batch_size * (2 if self.method == "oe" else 1),
            "temperature": 1 / self.annotators,
            "cycles": cycles,
            "samples_per_cycle": samples,
            "noise_epochs": max(samples, min(5, math.ceil(length / 10))),
            "schedule": "steps" if self.milestones else "cosine",
        }

    def _check_start(self) -> None:
        pretrained, frozen, init = (
            option("pretrained", True),
            option("frozen", True),
            option("init"),
        )
        if self.pretrained and self.init is not None:
            raise UserError(f"{pretrained} and {init} each say where to start. Give one.")
        refuses_weights = "pretrained" in self.model_fields_set and not self.pretrained
        if self.frozen and refuses_weights and self.init is None:
            raise UserError(
                f"{frozen} needs the published weights. Leave out {option('pretrained', False)}."
            )
        if self.frozen and self.method != "ensemble":
            raise UserError(
                f"{frozen} fits an ensemble of heads, and cannot use the method {self.method}. "
                f"Leave out {option('method')}, or train the whole network: with {pretrained} for "
                f"oe, and for a sampler from a fine-tuned run, with {init}."
            )
        if self.precision == "int8" and not self.frozen:
            raise UserError(
                f"Only a backbone with {frozen} can run in int8 during training. Leave out "
                f"{option('precision')} here, and give it to `score`."
            )
        if self.pretrained and self.samples_posterior:
            raise UserError(
                f"The steps and the prior of {self.method} would wipe out published weights. "
                f"Fine-tune a run with {pretrained} first, and sample from there with {init} and "
                f"a small {option('learning_rate')}."
            )

    def _check(self) -> None:
        if self.uses_outliers and self.outliers is None:
            raise UserError(
                f"The method {self.method} trains on outliers. Give {option('outliers', SOURCE)}."
            )
        if not self.samples_posterior:
            if (self.schedule == "steps") != bool(self.milestones):
                raise UserError("The steps schedule and milestones go together: give both or none.")
            return
        length = self.epochs // self.cycles
        if not self.samples_per_cycle <= self.noise_epochs <= length:
            raise UserError(
                f"{self.epochs} epochs in {self.cycles} cycles make cycles of {length} epochs, too "
                f"short for samples_per_cycle ({self.samples_per_cycle}) ≤ noise_epochs "
                f"({self.noise_epochs}) ≤ a cycle. Raise {option('epochs')}, or lower those or "
                f"{option('cycles')}."
            )
        most = self.chains * self.cycles * self.samples_per_cycle
        if self.members > most:
            raise UserError(
                f"The schedule gives at most {most} samples ({self.chains} chains × {self.cycles} "
                f"cycles × {self.samples_per_cycle} a cycle), fewer than "
                f"{option('members', self.members)}. Lower that, or raise {option('chains')}, "
                f"which also grows a finished run; or raise {option('epochs')}, "
                f"{option('cycles')} or {option('samples_per_cycle')}."
            )

    _three_channels = field_validator("mean", "std", mode="before")(per_channel)
    _sides = field_validator("size", "resize", mode="before")(parse_sides)

    @field_validator("milestones", mode="before")
    @classmethod
    def _epoch_list(cls, value: Any) -> Any:
        return [int(each) for each in value.split(",")] if isinstance(value, str) else value

    @property
    def samples_posterior(self) -> bool:
        return self.method in ("bnn", "bayes-oe")

    @property
    def uses_outliers(self) -> bool:
        return self.method in ("oe", "bayes-oe")

    @property
    def sources(self) -> dict[str, str]:
        """The SOURCE of each dataset that this method trains on, by setting name."""
        return self.model_dump(include={"data", "outliers"} - self.idle, exclude_none=True)

    @property
    def idle(self) -> set[str]:
        """The settings that this method doesn't use."""
        if self.frozen:
            return _UNUSED_BY[self.method] | _OF_STEPS
        return _UNUSED_BY[self.method] | (_OF_MOMENTUM if self.optimiser == "adamw" else set())

    @classmethod
    def of(cls, stored: RunSettings) -> Self:
        """Return a trained run's settings. Any that it lacks have their declared default."""
        typed = {
            name: v
            for name, v in vars(stored).items()
            if name in cls.model_fields and v is not None
        }
        return cls.parse({**stored.hyperparameters, **typed})

    def in_effect(self) -> dict[str, Any]:
        """Return the settings that the method uses, as JSON values."""
        return self.model_dump(mode="json", exclude=self.idle, exclude_none=True)

    def stored(self) -> RunSettings:
        """Return the run's record of the settings in effect."""
        return config_from_json(self.in_effect())[0]

    @property
    def at_default(self) -> tuple[str, ...]:
        """The hyperparameters in effect that have their declared default."""
        declared = type(self).model_fields
        used = self.stored().hyperparameters
        return tuple(name for name in used if getattr(self, name) == declared[name].default)

    @property
    def deciding(self) -> dict[str, Any]:
        """The values that decide a chain's weights, apart from its inputs.

        Defaults are left out, so that declaring a new setting changes no hash.
        """
        used, at_default = self.stored().hyperparameters, self.at_default
        return {name: v for name, v in used.items() if name not in at_default} | {"seed": self.seed}


def preset(name: str) -> dict[str, Any]:
    """Return the settings of a built-in preset."""
    known = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    if name not in known:
        raise unknown("preset", name, known)
    return with_underscores(read_toml(known[name]))


def read_config(path: Path) -> dict[str, Any]:
    """Read settings from a TOML file. Relative paths in it start at the file's folder."""
    return anchored(with_underscores(read_toml(path)), path.resolve().parent)


def anchored(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Resolve the settings' relative paths against `folder`, if they exist there."""
    result = dict(settings)
    for name in IMAGE_SETTINGS:
        if isinstance(text := result.get(name), str):
            # If not found, keep it: a flag may override it, or it may be in the working folder.
            with suppress(UserError):
                result[name] = str(parse_source(text, folder))
    arch = str(result.get("arch", ""))
    if is_reference(arch) and (folder / arch.rpartition(":")[0]).is_file():
        result["arch"] = str(folder / arch)
    elif arch.startswith(HUB) and (model := folder / arch.removeprefix(HUB)).is_dir():
        result["arch"] = f"{HUB}{model}"
    return result


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings, later ones winning, on top of the preset that they name."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    name = merged.pop("preset", None)
    return (preset(str(name)) if name is not None else {}) | merged
