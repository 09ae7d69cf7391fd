"""One suite over every score that `Scorer` offers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from torch.nn.functional import normalize

from pipeline import DataWarning, Project, Scorer, UserError
from tests.samples import as_input, make_images
from tests.stored import values

OF_ENSEMBLES = ["ens_msp", "ens_entropy", "mutual_information", "ens_undef_logit"]
OF_MEMBERS = [name for name in Scorer.names() if name not in OF_ENSEMBLES]
NEED_LABELS = ["mahalanobis", "mahalanobis_norm", "rmds", "rmds_norm", "she"]

RNG = np.random.default_rng(0)
LABELS = np.arange(600) % 4
CENTRES = RNG.uniform(0, 3, (4, 20))
TRAIN = np.abs(CENTRES[LABELS] + RNG.normal(size=(600, 20))).astype(np.float32)
TEST = np.abs(RNG.normal(1.5, 1.5, (300, 20))).astype(np.float32)
WEIGHT = ((CENTRES - CENTRES.mean(0)) / 4).astype(np.float32)
BIAS = (1 - WEIGHT @ TRAIN.mean(0)).astype(np.float32)
FIT = {
    "features": TRAIN,
    "labels": LABELS,
    "weight": WEIGHT,
    "bias": BIAS,
    "outliers": TEST[:5] + 1,
}
LOGITS = TEST @ WEIGHT.T + BIAS


def scored(name, **changes):
    return Scorer(name).fit(**FIT | changes).score(features=TEST, logits=LOGITS)


@pytest.fixture(scope="module")
def stored(every_score):
    """A scored run, with its members' training data and outputs, members first."""
    folder, networks = every_score
    run, (images, labels) = Project(folder / "ood.duckdb")["run"], make_images(150, seed=3)
    fit = {
        "features": [each.features(as_input(images)) for each in networks],
        "weight": [each.fc.weight for each in networks],
        "bias": [each.fc.bias for each in networks],
        "outliers": [
            each.features(as_input(np.load(folder / "outliers.npy"))) for each in networks
        ],
    }
    test = {"logits": run.logits("near"), "features": [run.features("near", m) for m in (1, 2)]}
    return run, fit, labels, test


def test_it_offers_every_stored_score_that_needs_no_images(stored):
    names = {name.removeprefix("avg_") for name in stored[0].scores(dataset="near")["score"]}
    assert set(Scorer.names()) == names - {"odin", "adascale"}


@pytest.mark.parametrize("name", Scorer.names())
def test_it_agrees_with_the_stored_scores(stored, name):
    run, fit, labels, test = stored

    def check(found, expected):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * expected.std())

    joint = name if name in OF_ENSEMBLES else f"avg_{name}"
    check(Scorer(joint).fit(**fit, labels=labels).score(**test), values(run, "near", joint))
    if name in OF_MEMBERS:
        own_fit, own_test = ({key: v[1] for key, v in each.items()} for each in (fit, test))
        found = Scorer(name).fit(**own_fit, labels=labels).score(**own_test)
        check(found, values(run, "near", name, 2))


@torch.no_grad()
def test_it_agrees_with_pytorch_ood():
    from pytorch_ood import detector

    train, labels, test, logits, w, b = map(
        torch.tensor, (TRAIN, LABELS, TEST, LOGITS, WEIGHT, BIAS)
    )
    head = torch.nn.Linear(20, 4)
    head.load_state_dict({"weight": w, "bias": b})
    flat = torch.nn.Sequential(torch.nn.Flatten(), head)
    of_logits = {
        "msp": detector.MaxSoftmax(None),
        "entropy": detector.Entropy(None),
        "energy": detector.EnergyBased(None),
        "max_logit": detector.MaxLogit(None),
        "gen": detector.GEN(None, 0.1, 100),
        "kl_matching": detector.KLMatching(None).fit_logits(head(train).double()),
    }
    of_features = {
        "knn": detector.KNN(None, 50),
        "mahalanobis": detector.Mahalanobis(None),
        "rmds": detector.RMD(None),
        "vim": detector.ViM(None, 10, w, b),
        "fdbd": detector.fDBD(None, head),
        "nci": detector.NCI(None, head, 1e-4),
        "dice": detector.DICE(None, w, b, 0.9),
        "she": detector.SHE(None, head),
        "nnguide": detector.NNGuide(None, head),
    }
    of_maps = {
        "react": detector.ReAct(None, flat, percentile=0.9).fit_feature_maps(train, labels),
        "scale": detector.SCALE(None, flat, 0.85),
        "ash": detector.ASH(None, flat),
    }
    theirs = {name: each.predict_logits(logits.double()) for name, each in of_logits.items()}
    theirs |= {n: e.predict_feature_maps(test[..., None, None].clone()) for n, e in of_maps.items()}
    theirs["gradnorm"] = detector.GradNorm(head, lambda name: name == "weight").predict(test)
    for name, each in of_features.items():
        theirs[name] = each.fit_features(train, labels).predict_features(test)
    for name in ("mahalanobis", "rmds"):
        fitted = of_features[name].fit_features(normalize(train), labels)
        theirs[f"{name}_norm"] = fitted.predict_features(normalize(test))
    assert set(theirs) == set(OF_MEMBERS) - {"undef_logit", "fused", "few_shot"}
    ranks = {n: stats.spearmanr(scored(n), each.detach())[0] for n, each in theirs.items()}
    assert {name: each for name, each in ranks.items() if not each > 0.9999} == {}


@pytest.mark.parametrize("name", OF_MEMBERS)
def test_any_array_type_batch_size_and_pickling_give_the_same_values(name):
    expected = scored(name)
    assert (expected.dtype, expected.shape) == (np.float64, (300,))
    train, weight = torch.tensor(TRAIN, requires_grad=True), torch.tensor(WEIGHT)
    with torch.autocast("cpu"), torch.inference_mode():
        scorer = Scorer(name).fit(
            features=train,
            labels=pd.Series(LABELS),
            weight=weight,
            bias=BIAS.tolist(),
            outliers=FIT["outliers"],
        )
    train.data.zero_(), weight.zero_()
    for each in (scorer, pickle.loads(pickle.dumps(scorer))):
        found = each.score(features=pd.DataFrame(TEST[-1:]), logits=LOGITS[-1:].tolist())
        np.testing.assert_allclose(found, expected[-1:], rtol=1e-6)
    np.testing.assert_allclose(scorer.score(features=TEST), expected, rtol=1e-4, atol=1e-5)
    assert scorer.score(features=TEST[:0]).shape == (0,)


@pytest.mark.parametrize("name", NEED_LABELS)
def test_unlabelled_samples_are_left_out_where_labels_are_needed(name):
    more = {"features": np.r_[5 * TEST, TRAIN], "labels": np.r_[np.full(300, -1), LABELS]}
    with pytest.warns(DataWarning, match="300 samples"):
        np.testing.assert_allclose(scored(name, **more), scored(name), rtol=1e-8)
    if name.startswith(("rmds", "she")):
        with pytest.raises(UserError, match="needs class labels"):
            scored(name, labels=None)
    else:
        np.testing.assert_allclose(scored(name, labels=None), scored(name, labels=0 * LABELS))


def test_labels_can_be_names_or_any_numbers():
    names = np.array(["cat", "ant", "dog", "bee"])[LABELS]
    for labels in (names, names.tolist(), pd.Categorical(names), LABELS * 10**12, LABELS + 1.0):
        found = Scorer("mahalanobis").fit(features=TRAIN, labels=labels).score(features=TEST)
        np.testing.assert_allclose(found, scored("mahalanobis"))
    with pytest.warns(DataWarning, match="2 samples"):
        found = scored("rmds", labels=[None, np.nan, *names[2:]])
    np.testing.assert_allclose(found, scored("rmds", features=TRAIN[2:], labels=LABELS[2:]))


def test_settings_and_scores_of_logits_alone():
    found = Scorer("energy", temperature=2).score(logits=LOGITS)
    np.testing.assert_allclose(found, -special.logsumexp(LOGITS / 2, 1), atol=1e-6)
    agreeing = (special.softmax(LOGITS.astype(float), 1) ** 3).sum(1)
    found = Scorer("undef_logit", annotators=3, undef_bias=0.5).score(logits=LOGITS)
    np.testing.assert_allclose(found, 0.5 - special.logit(agreeing), atol=1e-9)
    found = Scorer("kl_matching").fit(logits=TRAIN @ WEIGHT.T + BIAS).score(logits=LOGITS)
    np.testing.assert_allclose(found, scored("kl_matching"), atol=1e-5)
    with pytest.warns(DataWarning, match="k = 9"):
        Scorer("knn", knn_k=10).fit(features=TRAIN[:9])


def test_vim_is_not_upset_by_rounding_in_a_head_whose_rows_sum_to_zero():
    exact = (CENTRES - CENTRES.mean(0)) / 4
    np.testing.assert_allclose(scored("vim"), scored("vim", weight=exact), atol=1e-4)


def spoiled(array, value):
    array = array.astype(float)
    array[277, 1] = value
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scorer("mahalanobi"), "Did you mean 'mahalanobis'"),
        (lambda: Scorer("odin"), "needs the network"),
        (lambda: Scorer("knn", k=5), "Choose from: bank_size, knn_k"),
        (lambda: Scorer("react", temperature=2), "Unknown setting"),
        (lambda: Scorer("knn", knn_k=0), "cannot be 0"),
        (lambda: Scorer("vim").score(features=TEST), "not fitted.*weight="),
        (lambda: Scorer("energy").score(features=TEST), "give `logits`"),
        (lambda: Scorer("knn").fit(features=TRAIN).score(logits=LOGITS), "give `features`"),
        (lambda: Scorer("knn").fit(features=TRAIN).score(features=TEST[:, 1:]), "on 20 columns"),
        (lambda: scored("knn", features=None), "give `features`"),
        (lambda: scored("knn", features=TRAIN[:0], labels=None), "give `features`"),
        (lambda: scored("knn", features=TRAIN[..., None, None]), "Pool feature maps"),
        (lambda: scored("knn", features=TRAIN.astype(str)), "must be numbers"),
        (lambda: scored("knn", features=[[1, 2], [3]]), "differ in shape"),
        (lambda: scored("knn", features=spoiled(TRAIN, np.nan)), "Row 277 of `features` has NaN"),
        (lambda: scored("knn", features=spoiled(TRAIN, 1e300)), "Row 277 .* huge"),
        (lambda: scored("knn", labels=LABELS[1:]), "each of the 600 rows"),
        (lambda: scored("knn", labels=LABELS / 2), "fractions"),
        (lambda: scored("she", labels=LABELS.astype(str)), "row numbers"),
        (lambda: scored("she", labels=LABELS + 1), "from 0 to 3"),
        (lambda: scored("vim", weight=None), "give `weight` and `bias`"),
        (lambda: scored("vim", weight=WEIGHT.T), r"\(classes, 20\)"),
        (lambda: scored("vim", bias=None), "no `bias`"),
        (lambda: scored("vim", bias=BIAS[1:]), "each of the 4 rows"),
        (lambda: scored("vim", logits=TRAIN @ WEIGHT.T - BIAS), "are not features @"),
        (lambda: scored("vim", logits=LOGITS), "300 rows"),
        (lambda: scored("scale", features=TRAIN - 1), "never negative"),
        (lambda: Scorer("msp").score(logits=LOGITS[0]), "add an axis"),
        (lambda: Scorer("msp").score(logits=LOGITS[:, :1]), "column of zeros"),
        (lambda: Scorer("msp").score(logits=spoiled(LOGITS, np.nan)), "NaN logits for sample 277"),
        (lambda: Scorer("msp").score(logits=special.softmax(LOGITS, 1)), "are probabilities"),
        (lambda: Scorer("energy").score(logits=special.log_softmax(LOGITS, 1)), "log-probab"),
        (lambda: Scorer("msp").score(logits=[LOGITS, LOGITS]), "avg_ form"),
        (lambda: Scorer("ens_msp").score(logits=LOGITS), "first axis"),
        (lambda: Scorer("ens_msp").score(logits=[LOGITS, LOGITS[1:]]), "members differ"),
        (lambda: Scorer("mutual_information").score(logits=[LOGITS]), "needs 2 members"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_a_failed_fit_leaves_it_unfitted():
    scorer = Scorer("mahalanobis").fit(**FIT)
    with pytest.raises(UserError):
        scorer.fit(features=0 * TRAIN)
    with pytest.raises(UserError, match="not fitted"):
        scorer.score(features=TEST)
