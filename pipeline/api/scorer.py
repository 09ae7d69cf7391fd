"""`Scorer`: any built-in score on plain arrays, without a store."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from pipeline.device import torch_defaults
from pipeline.imports.arrays import Array, check_finite, check_head, check_width, linear_head
from pipeline.imports.inputs import as_array
from pipeline.models.network import normalised_kind
from pipeline.scores.declaration import InapplicableError, Score
from pipeline.scores.fit import Fit, Head
from pipeline.scores.registry import ALL_SCORES, settings_of
from pipeline.scores.scorer import EnsembleScorer, Outliers, OutputScorer, members_used, prepared
from pipeline.scores.settings import ScoreSettings
from pipeline.scoring.outputs import check_logits
from pipeline.settings import Settings
from store.display import average_name
from store.errors import DataWarning, UserError, comma_list, plural, unknown
from store.records import NO_LABEL, Member

_BATCH = 256
_MIN_ROWS = 8
"""Fewer rows of logits may look like probabilities by chance."""


class _UndefSettings(Settings):
    """The settings of `undef_logit`. In a stored run they come from the member's training."""

    annotators: int | None = Field(None, ge=2, le=10_000)
    undef_bias: float | list[float] | None = None


@dataclass(frozen=True)
class _Outputs:
    """One member's checked arrays, with a row for each sample."""

    logits: Array | None = None
    features: Array | None = None

    def __len__(self) -> int:
        return next((len(each) for each in (self.logits, self.features) if each is not None), 0)


@dataclass(frozen=True)
class _Fitted:
    """What `fit` keeps for one member."""

    fit: Fit | None = None
    head: Head | None = None
    on_logits: bool = False
    """Logits take the place of features, under a head that is the identity."""
    outliers: Outliers | None = None

    @property
    def width(self) -> int | None:
        return self.head.weight.shape[1] if self.head else self.fit.width if self.fit else None


class Scorer:
    """An OOD score, fitted and evaluated on arrays. Higher means more OOD.

    It computes the same values as `Run.score`, in float64 on the CPU, and uses no store and no
    files. Arrays can be NumPy arrays, tensors on any device, DataFrames or nested lists. Inputs
    that the score does not need are allowed. A fitted scorer can be pickled.

    Ensemble scores, such as `mutual_information`, and averages, such as `avg_knn`, take every
    array but `labels` with the members on its first axis, or as a list with one for each member.

    Args:
        name: A built-in score, such as `"energy"` or `"mahalanobis"`. `Scorer.names()` lists them.
        **settings: The score's settings, named as in `Run.score`, such as `knn_k=10`. Scores of
            logits take `temperature`, and fitted scores `bank_size`. `undef_logit` takes
            `annotators` and `undef_bias`, which can be a list with one for each member.

    Raises:
        UserError: The name or a setting is unknown, or a value is out of range.

    Example:
        ```python
        scorer = Scorer("mahalanobis").fit(features=train_features, labels=train_labels)
        values = scorer.score(features=test_features)

        Scorer("energy", temperature=2).score(logits=test_logits)  # needs no fit
        ```
    """

    def __init__(self, name: str, **settings: Any) -> None:
        self.name, self.settings = name, settings
        self._score = score = _find(name)
        self._is_ensemble = score.level == "ensemble" or name != score.name
        _check_setting_names(score, settings)
        own = {key: v for key, v in settings.items() if key in _UndefSettings.model_fields}
        others = {key: v for key, v in settings.items() if key not in own}
        self._annotation = _UndefSettings.parse(own)
        self._settings = ScoreSettings.newest(**others, versions=[score.name])
        self._fitted: list[_Fitted] = []
        self._scorers: list[OutputScorer] = []

    @staticmethod
    def names() -> list[str]:
        """List the available scores. Each score of one member also has the form `avg_NAME`."""
        return [name for name, score in ALL_SCORES.items() if not score.image_steps]

    def fit(
        self,
        *,
        features: Any = None,
        labels: Any = None,
        logits: Any = None,
        weight: Any = None,
        bias: Any = None,
        outliers: Any = None,
    ) -> Self:
        """Fit the score on in-distribution training data, replacing any earlier fit.

        Args:
            features: The inputs of the last linear layer, shaped (samples, width).
            labels: Their classes, as integers or strings. A negative number, None or NaN marks
                an unlabelled sample, which scores that need labels leave out. With no labels at
                all, Mahalanobis takes the data as one class.
            logits: Shaped (samples, classes). `kl_matching` can be fitted on these alone.
                Otherwise they serve to check `weight` and `bias`.
            weight: The last linear layer's weight, shaped (classes, width) as in `nn.Linear`.
            bias: Its bias, shaped (classes,), or 0 if it has none.
            outliers: For `few_shot`, the features of confirmed OOD samples. Without `weight`, it
                takes its form for a network with no head.

        Returns:
            This scorer.

        Raises:
            UserError: An input is missing, misshapen or not finite, or the score is not defined
                for these data.

        Example:
            ```python
            head = model.fc
            scorer = Scorer("vim").fit(features=train, weight=head.weight, bias=head.bias)
            ```
        """
        self._fitted, self._scorers = [], []
        self._score = _find(self.name).for_member(has_logits=weight is not None)
        given = self._by_member(
            features=features, logits=logits, weight=weight, bias=bias, outliers=outliers
        )
        with self._computing():
            fitted = [self._fit_member(each, labels, n) for n, each in enumerate(given, 1)]
            if fitted[0].width:  # else there was nothing to learn
                scorers = self._make_scorers(fitted)
                for scorer in scorers if "fit" in self._score.needs else []:
                    self._compute_state(scorer)
                self._fitted, self._scorers = fitted, scorers
        return self

    def score(self, *, features: Any = None, logits: Any = None) -> NDArray[np.float64]:
        """Score samples.

        Args:
            features: Shaped (samples, width), for a score of features.
            logits: Raw logits shaped (samples, classes), for a score of logits. If `fit` was given
                `weight` and `bias`, they can be left out and computed from `features`.

        Returns:
            One value for each sample. Higher means more OOD.

        Raises:
            UserError: The scorer needs fitting, or an input is missing, misshapen or not finite.

        Example:
            ```python
            is_ood = scorer.score(features=new) > np.quantile(scorer.score(features=held_out), 0.95)
            ```
        """
        if not self._fitted and self._score.needs & {"fit", "head"}:
            raise UserError(f"{self!r} is not fitted. Call {self._fit_call()} first.")
        given = self._by_member(features=features, logits=logits)
        fitted = self._fitted or [_Fitted()] * max(len(given), self._score.least_members)
        if len(given) != len(fitted):
            raise UserError(f"{self!r} needs {len(fitted)} members, and got {len(given)}.")
        with self._computing():
            scorers = self._scorers or self._make_scorers(fitted)
            outputs = [
                self._select(_checked(each, n + 1), fitted[n]) for n, each in enumerate(given)
            ]
            shapes = {(len(e),) if e.logits is None else e.logits.shape for e in outputs}
            if len(shapes) > 1:
                raise UserError(f"The members differ in samples or classes: {comma_list(shapes)}.")
            starts = range(0, len(outputs[0]), _BATCH)
            batches = [self._batch(scorers, outputs, slice(n, n + _BATCH)) for n in starts]
        return torch.cat(batches).numpy() if batches else np.empty(0)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"Scorer({self.name!r}{settings})"

    def __getstate__(self) -> dict[str, Any]:
        """Omit the score objects, which cannot be pickled. They are rebuilt after loading."""
        return vars(self) | {"_score": None, "_scorers": []}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _score=_find(state["name"]))
        if self._fitted:
            self._score = self._score.for_member(has_logits=self._fitted[0].head is not None)
            self._scorers = self._make_scorers(self._fitted)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch_defaults():
                yield
        except InapplicableError as error:
            cause = str(error).replace("They need", "It needs")
            raise UserError(f"{self!r} does not apply to these data. {cause}") from None

    def _fit_call(self) -> str:
        needs = self._score.needs
        names = ["features", "labels"] * ("fit" in needs) + ["weight", "bias"] * ("head" in needs)
        names += ["outliers"] * ("outliers" in needs)
        return f"fit({', '.join(f'{name}=...' for name in names)})"

    def _by_member(self, **given: Any) -> list[dict[str, Array]]:
        """Split the inputs into one dict of arrays per member. Only ensembles have several."""
        split: dict[str, list[Array]] = {}
        for name, values in given.items():
            if values is None:
                continue
            if not self._is_ensemble:
                split[name] = [as_array(values, name)]
            elif isinstance(values, list | tuple):
                split[name] = [as_array(each, name) for each in values]
            elif (array := as_array(values, name)).ndim > (1 if name == "bias" else 2):
                split[name] = list(array)
            elif name == "bias" and not array.ndim:
                split[name] = [array] * len(split.get("weight", [array]))
            else:
                raise UserError(
                    f"{self!r} is a score of an ensemble, and `{name}` is shaped {array.shape}. "
                    "Put the members on the first axis, or give a list with one array for each."
                )
        counts = {name: len(parts) for name, parts in split.items()}
        if len(set(counts.values())) > 1 or 0 in counts.values():
            found = comma_list(f"`{name}` has {count}" for name, count in counts.items())
            raise UserError(f"Every input needs one array for each member, but {found}.")
        members = zip(*split.values(), strict=True)
        return [dict(zip(split, arrays, strict=True)) for arrays in members] or [{}]

    def _fit_member(self, given: Mapping[str, Array], labels: Any, member: int) -> _Fitted:
        outputs = _checked(given, member)
        features, logits, head = outputs.features, outputs.logits, None
        on_logits = self._score.works_on_logits and "weight" not in given and logits is not None
        if logits is not None and on_logits:
            check_width(logits.shape[1], "`logits`")
            features = self._select(outputs, _Fitted(on_logits=True)).features
            identity = torch.eye(logits.shape[1], dtype=torch.float64)
            head = Head(identity, identity.new_zeros(len(identity)))
        elif "weight" in given:
            width = None if features is None else features.shape[1]
            head = linear_head(given["weight"], given.get("bias"), width, "The call to `fit`")
            if features is not None and logits is not None and len(outputs):
                check_head(head, features, logits, "The logits")
        elif "head" in self._score.needs:
            instead = ", or `logits` alone" if self._score.works_on_logits else ""
            raise UserError(f"{self!r} needs the last layer: give `weight` and `bias`{instead}.")
        if "fit" not in self._score.needs:
            return _Fitted(head=head)
        if features is None or not len(features):
            raise UserError(f"{self!r} is fitted on training features: give `features`.")
        classes = len(head.bias) if head else 1 if logits is None else logits.shape[1]
        indices = None
        if labels is not None:
            rows = classes if self._score.labels_index_head else None
            indices = torch.from_numpy(_class_indices(labels, len(features), rows))
        values = torch.from_numpy(np.require(features, np.float32, ["C", "W"]))
        fit = Fit.of(values, indices, classes, self._settings.bank_size)
        return _Fitted(fit, head, on_logits, self._outliers(given, fit.width, member))

    def _outliers(self, given: Mapping[str, Array], width: int, member: int) -> Outliers | None:
        if "outliers" not in self._score.needs:
            return None
        outliers = given.get("outliers")
        if outliers is None or not len(outliers) or outliers.shape[1:] != (width,):
            raise UserError(
                f"{self!r} learns from confirmed outliers: give their features as `outliers`, "
                f"shaped (samples, {width})."
            )
        _checked({"features": outliers}, member)
        return Outliers(_tensor(outliers).double())

    def _make_scorers(self, fitted: list[_Fitted]) -> list[OutputScorer]:
        annotators, given = self._annotation.annotators, self._annotation.undef_bias
        biases: list[Any] = given if isinstance(given, list) else [given] * len(fitted)
        if len(biases) != len(fitted):
            raise UserError(f"`undef_bias` has {len(biases)} values for {len(fitted)} members.")
        members = [Member(n, annotators=annotators, undef_bias=b) for n, b in enumerate(biases, 1)]
        return [
            OutputScorer(
                self._settings, member, fit=each.fit, head=each.head, outliers=each.outliers
            )
            for member, each in zip(members, fitted, strict=True)
        ]

    def _compute_state(self, scorer: OutputScorer) -> None:
        """Score one sample, so that the fitted state is computed, or fails, during `fit`."""
        scorer.batch(None, scorer.fit.bank[:1])(self._score)
        is_set = any(v is not None for name, v in self.settings.items() if name != "bank_size")
        if is_set and (detail := scorer.detail(self._score)):
            text = f"{self!r} has too few fit samples for its settings, and uses {detail}."
            warnings.warn(text, DataWarning, stacklevel=3)

    def _select(self, outputs: _Outputs, fitted: _Fitted) -> _Outputs:
        """Keep only the array that the score uses: the logits or the features."""
        logits, features = outputs.logits, outputs.features
        takes_logits = fitted.on_logits or "features" not in self._score.needs
        if takes_logits and logits is not None:
            self._check_raw(logits)
            if not fitted.on_logits:
                return _Outputs(logits=logits)
            features = prepared(_tensor(logits), 1).numpy()
        elif features is None or (takes_logits and (fitted.on_logits or not fitted.head)):
            kind = "logits" if takes_logits else "features"
            raise UserError(f"{self!r} scores {kind}: give `{kind}`.")
        if fitted.width not in (None, features.shape[1]):
            raise UserError(
                f"{self!r} was fitted on {fitted.width} columns, and got {features.shape[1]}."
            )
        return _Outputs(features=features)

    def _check_raw(self, logits: Array) -> None:
        if len(logits) < _MIN_ROWS:
            return
        kind = normalised_kind(_tensor(logits[:1024]))
        if kind == "probabilities" or (kind and self._score.needs_raw_logits):
            instead = "" if self._score.needs_raw_logits else ", or the probabilities' logarithms"
            raise UserError(
                f"The rows of `logits` are {kind}. {self!r} needs the network's outputs before "
                f"the softmax{instead}."
            )

    def _batch(self, scorers: list[OutputScorer], outputs: list[_Outputs], rows: slice) -> Tensor:
        score, batches, logits = self._score, [], []
        for scorer, own in zip(scorers, outputs, strict=True):
            features = None if own.features is None else _tensor(own.features[rows])
            z = None if own.logits is None else _tensor(own.logits[rows])
            if z is None and features is not None and "features" not in score.needs:
                z = scorer.head(features)
            batches.append(scorer.batch(z, features))
            logits += [] if z is None else [z]
        if score.level == "member":
            return torch.stack([batch(score) for batch in batches]).mean(0)
        of_members = {
            name: torch.stack([batch(ALL_SCORES[name]) for batch in batches])
            for name in members_used(score)
        }
        return EnsembleScorer.of_logits(self._settings, logits, of_members)(score)


def _find(name: str) -> Score:
    score = ALL_SCORES.get(str(name).removeprefix(average_name("")))
    if score is None or (score.level == "ensemble" and name != score.name):
        raise unknown("score", str(name), Scorer.names())
    if score.image_steps:
        raise UserError(
            f"The score {name!r} needs the network and the images, so arrays are not enough. "
            f"Register the network with `Project.register`, and use score(with_={score.name!r})."
        )
    return score


def _check_setting_names(score: Score, given: Mapping[str, Any]) -> None:
    """Refuse settings that would have no effect on the score."""
    known = dict.fromkeys(settings_of([score]))
    if "features" in score.needs:
        del known["temperature"]
    if "fit" not in score.needs:
        del known["bank_size"]
    if "member" in score.needs:
        known |= dict.fromkeys(_UndefSettings.model_fields)
    for name in given:
        if name not in known:
            raise unknown(f"setting of {score.name}:", name, known)


def _tensor(rows: Array) -> Tensor:
    return torch.from_numpy(np.array(rows, np.float64))


def _checked(given: Mapping[str, Array], member: int) -> _Outputs:
    logits, features = given.get("logits"), given.get("features")
    for name, columns in (("logits", "classes"), ("features", "width")):
        if (array := given.get(name)) is None:
            continue
        if array.ndim != 2 or array.dtype.kind not in "fiub":
            hint = {
                1: " For one sample, add an axis: x[None].",
                3: " For several members, use an ensemble score or the score's avg_ form.",
                4: " Pool feature maps first: x.mean((2, 3)).",
            }.get(array.ndim, "")
            raise UserError(
                f"`{name}` holds {array.dtype} shaped {array.shape}, and must be numbers shaped "
                f"(samples, {columns}).{hint}"
            )
    if logits is not None:
        if logits.shape[1] < 2:
            raise UserError(
                f"`logits` is shaped {logits.shape}, and needs at least 2 classes. For a binary "
                "classifier with one output, put a column of zeros before it."
            )
        check_logits(logits, member, 0, "`logits`")
    if features is not None:
        check_width(features.shape[1], "`features`")
        for start in range(0, len(features), _BATCH):
            check_finite(features[start : start + _BATCH], "`features`", start)
    if logits is not None and features is not None and len(logits) != len(features):
        raise UserError(f"`logits` has {len(logits)} rows, and `features` has {len(features)}.")
    return _Outputs(logits, features)


def _class_indices(given: Any, samples: int, classes: int | None) -> NDArray[np.int64]:
    """Labels as indices, with NO_LABEL for none. With `classes`, they must be indices already."""
    import pandas as pd

    labels = as_array(given, "labels")
    if isinstance(given, list | tuple) and labels.dtype.kind == "U":
        labels = np.array(given, object)  # or NaN would become the name "nan"
    if labels.shape not in ((samples,), (samples, 1)):
        raise UserError(
            f"`labels` is shaped {labels.shape}, and must have one class for each of the "
            f"{samples} rows of `features`. For one-hot labels, give labels.argmax(1)."
        )
    known = pd.Series(labels.ravel()).dropna().infer_objects()
    if is_numeric := pd.api.types.is_numeric_dtype(known):
        known = known[known >= 0].astype(np.float64)
        if (known % 1 != 0).any():
            raise UserError("`labels` must be integers or strings, but some are fractions.")
    if classes is not None and not (is_numeric and (known < classes).all()):
        raise UserError(
            f"This score compares labels with predictions, so `labels` must be row numbers of "
            f"`weight`, from 0 to {classes - 1}. Convert class names with your class_to_idx."
        )
    indices = np.full(samples, NO_LABEL, np.int64)
    indices[known.index] = pd.factorize(known, sort=True)[0] if classes is None else known
    if 0 < len(known) < samples:
        warnings.warn(
            f"Scores that need labels leave out {plural(samples - len(known), 'sample')} whose "
            "label is negative or missing.",
            DataWarning,
            stacklevel=5,
        )
    return indices
