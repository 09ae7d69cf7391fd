"""The guarantee on videos and for each class, and what `calibrate` says of a threshold's worth."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from pipeline import ResultWarning, UserError
from store.analysis.calibration import find_threshold
from store.analysis.thresholds import DetectionScore
from store.stats.guarantee import FalseAlarmBound
from tests.synthetic import add_run, make_logits

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.ResultWarning")


def simulated(values, groups=None, predictions=None):
    """Stands for a run's stored scores, since a store for each trial would take minutes."""
    run = SimpleNamespace(
        datasets={"calibration": SimpleNamespace(overlap_checked=True, groups_stated=True)},
        record=SimpleNamespace(class_names="abcd"),
        groups=lambda _: np.arange(len(values)) if groups is None else groups,
        has=lambda *_: False,
        is_constant=lambda _: False,
    )
    return SimpleNamespace(
        run=run,
        detection=DetectionScore("score"),
        scores=lambda _: values,
        predictions=lambda _: predictions,
    )


def at_least(chance, kept):
    """Whether the trials are compatible with that chance of keeping the promise, or a higher."""
    return stats.binomtest(sum(kept), len(kept), chance, "less").pvalue > 0.001


@pytest.mark.parametrize(("videos", "confidence"), [(4, 0.185), (30, 0.785), (100, 0.95)])
def test_frames_get_only_the_promise_that_they_keep(videos, confidence):
    rng, kept, naive = np.random.default_rng(videos), [], []
    limit = stats.norm(0, np.hypot(1, 0.2)).isf(0.05)
    for _ in range(400):
        video = np.repeat(np.arange(videos), rng.integers(20, 60, videos))
        values = rng.normal(size=videos)[video] + 0.2 * rng.normal(size=len(video))
        found = find_threshold(simulated(values, video), FalseAlarmBound(0.05, confidence))
        assert found.samples == videos
        kept.append(found.value >= limit)
        naive.append(find_threshold(simulated(values), FalseAlarmBound()).value >= limit)
    assert at_least(confidence, kept)
    assert not at_least(0.95, naive)
    if videos < 59:
        with pytest.raises(UserError, match=f"has {videos}: .* add `confidence={confidence}`"):
            find_threshold(simulated(values, video), FalseAlarmBound())


def test_thresholds_per_class_hold_for_each_class_with_enough_images():
    rng, centres = np.random.default_rng(0), np.array([0.0, 1.0, 3.0, -2.0])
    limits, own, overall = centres + stats.norm.isf(0.05), [], []
    for _ in range(600):
        predictions = rng.choice(4, 1000, p=[0.6, 0.28, 0.1, 0.02])
        values = rng.normal(centres[predictions])
        found = find_threshold(
            simulated(values, None, predictions), FalseAlarmBound(), per_class=True
        )
        assert found.per_class[3] == (found.value, None, (predictions == 3).sum())
        own.append([each.value for each in found.per_class] >= limits)
        overall.append(found.value >= limits[2])
    for kept in np.transpose(own)[:3]:
        assert at_least(0.95, kept.tolist())
        assert kept.mean() < 1
    assert np.mean(overall) < 0.05


def write_scores(path, names):
    values = np.random.default_rng(0).normal(size=len(names))
    rows = [f"{name},0,{value}" for name, value in zip(names, values, strict=True)]
    path.write_text("\n".join(["path,is_ood,energy", *rows]))
    return values


@pytest.mark.parametrize("name", ["day 1/{}.MP4[{}]", "cam{}/frame_{}.png"])
def test_a_split_keeps_videos_whole_and_says_what_they_can_promise(cli, query, tmp_path, name):
    values = write_scores(tmp_path / "s.csv", [name.format(*divmod(n, 10)) for n in range(300)])
    cli("import-scores", "run", tmp_path / "s.csv", "--higher", "ood")
    asked = ["calibrate", "run", "--score", "energy", "--split", "50%", "--format", "json"]
    error = cli(*asked, code=2).err
    assert "at least 59 independent" in error
    found = json.loads(cli(*asked, *error.split("`")[1].split()).out)
    assert query("SELECT samples, confidence FROM thresholds") == [(15, 0.536)]  # 1 - 0.95^15
    alarms = (values >= found["threshold"]).reshape(30, 10).sum(1)
    [rate] = found["rates"]
    assert rate["samples"] == 150
    assert alarms.sum() - 7 <= rate["flagged"] <= alarms.sum()  # at most 5% of the other half
    assert rate["high"] > 0.2  # that of 0 in 15, and not of 150 frames


def test_one_video_cannot_be_split(project, tmp_path):
    write_scores(tmp_path / "s.csv", [f"clip.avi[{n}]" for n in range(300)])
    run = project.import_scores("run", tmp_path / "s.csv", higher="ood")
    with pytest.raises(UserError, match="All of id is one video"):
        run.calibrate("energy", split=0.5)


def labelled(counts, margins, seed):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    logits = rng.normal(size=(len(labels), len(counts)))
    logits[np.arange(len(labels)), labels] += np.array(margins)[labels]
    return {"logits": logits, "labels": labels, "classes": ["ant", "<b>", "cod", "doe"]}


def test_bursts_with_no_telling_names_are_refused(project):
    rng = np.random.default_rng(0)
    bursts = rng.normal(size=(40, 4)).repeat(5, 0) + 0.1 * rng.normal(size=(200, 4))
    with pytest.raises(UserError, match="Neighbouring samples"):
        project.import_logits("bursts", calibration=bursts).calibrate("energy")
    by_class = project.import_logits("sorted", calibration=labelled([50] * 4, [4, 8, 12, 16], 0))
    assert by_class.calibrate("energy").to_dict()["samples"] == 200


@pytest.mark.parametrize(("counts", "worst"), [([400, 80, 400, 20], 1), ([30, 300, 300, 300], 0)])
def test_the_worst_class_is_named_and_gets_a_threshold_of_its_own(project, query, counts, worst):
    margins = np.where(np.arange(4) == worst, 6, 12)
    held, test = labelled(counts, margins, 1), labelled(counts, margins, 2)
    run, name = project.import_logits("r", id=test, calibration=held), held["classes"][worst]
    with pytest.warns(ResultWarning, match=f"have more false alarms: {name} "):
        plain = run.calibrate("avg_energy")
    assert plain.by_class["class_name"][0] == name
    assert f"most false alarms in id is {name}" in repr(plain)

    found = run.calibrate("avg_energy", per_class=True)
    energy, predicted = -logsumexp(held["logits"], 1), held["logits"].argmax(1)
    expected = np.full(4, plain.threshold)
    for index in np.flatnonzero(np.bincount(predicted) >= 59):
        own = np.sort(energy[predicted == index])
        expected[index] = own[(stats.binom.cdf(range(len(own)), len(own), 0.95) >= 0.95).argmax()]
    rows = query("SELECT threshold FROM class_thresholds ORDER BY class")
    assert np.ravel(rows) == pytest.approx(expected, rel=1e-12)
    assert query("SELECT threshold FROM thresholds") == [(plain.threshold,)]
    assert f"no bound of their own: {held['classes'][np.argmin(counts)]}." in found.guarantee
    alarms = -logsumexp(test["logits"], 1) > expected[test["logits"].argmax(1)]
    assert found.rates["flagged"].tolist() == [alarms.sum()]
    flagged = found.by_class.sort_values("class")["flagged"]
    assert flagged.tolist() == np.bincount(test["labels"], alarms).tolist()
    assert found.class_thresholds["rank"].isna().sum() == 1
    assert "&lt;b&gt;" in found._repr_html_()
    run.calibrate("avg_energy")
    assert query("FROM class_thresholds") == []


def test_a_useless_detector_and_a_small_calibration_set_are_named(project):
    def logits(samples, margin, seed):
        return make_logits(1, samples, 4, margin, seed)[0]

    ood = {"twin": logits(300, 8, 1)}
    run = project.import_logits("r", id=logits(300, 8, 2), calibration=logits(2000, 8, 3), ood=ood)
    assert "of no use on the OOD data at hand" in run.calibrate("energy").warnings[0]
    run = project.import_logits("r", ood={"far": logits(300, 3, 4)})
    said = repr(run.calibrate("energy"))
    assert "of no use on some OOD data" in said
    assert "More calibration images" not in said
    assert "More calibration images would help" in repr(run.calibrate("energy", split=59))


def test_a_subset_keeps_its_thresholds_until_its_own_members_change(project, query):
    logits = make_logits(4, 400, 3, 5, 0)[0]
    run = project.import_logits("r", calibration=logits[:3])
    for score in ("avg_energy", "mutual_information"):
        run.calibrate(score, members=[1, 3], per_class=True)
    run.calibrate("ens_msp", per_class=True)
    before = query("FROM class_thresholds WHERE members IS NOT NULL ORDER BY ALL")
    project.import_logits("r", calibration=logits[[0, 3, 2]], overwrite=True)
    assert (len(before), query("FROM class_thresholds ORDER BY ALL")) == (6, before)
    project.import_logits("r", calibration=logits[[0, 2, 3]], overwrite=True)
    assert query("FROM class_thresholds") == query("FROM thresholds") == []


def test_the_forms_of_a_split_and_of_bounds(project):
    add_run(project.db)
    run = project["run"]
    sizes = [run.calibrate("avg_msp", split=s).to_dict()["samples"] for s in (87, 0.29, "29%")]
    assert sizes == [87] * 3
    for split in (1.0, 50.5, True, "half"):
        with pytest.raises(UserError, match="split= is a count or a share"):
            run.calibrate("avg_msp", split=split)
    passed = run.gate("avg_msp", min={"auroc": 0.5}, max="error=0.9", dataset="far")
    assert passed
    assert passed.to_frame()["dataset"].tolist() == ["far", "id"]
    failed = run.gate("msp", min=["auroc=0.5", "aupr_in=1"], mean=True, member=2)
    assert not failed
    assert "Failed 1 of 2 checks." in failed._repr_html_()
