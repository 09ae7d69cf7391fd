"""The stream test on synthetic scores: its validity, its power and its state file."""

import numpy as np
import pytest
from scipy.stats import binom, kstest

from pipeline import UserError
from pipeline.runtime import drift, drift_stream
from pipeline.runtime.drift import OBSERVATION, DriftReference, RepeatFilter, batch_drift
from pipeline.runtime.drift_stream import DriftStream, RankMartingale, StateFile

CLASSES = list("abcde")


def observations(rng, count, shift=0.0, classes=5):
    """The scores depend on the classes, and have many ties."""
    found = np.zeros(count, OBSERVATION)
    found["digest"] = rng.integers(2**64, size=count, dtype=np.uint64)
    found["prediction"] = rng.integers(classes, size=count)
    found["score"] = (rng.normal(shift, size=count) + found["prediction"] % 2).round(1)
    return found


def reference_of(rng, count=300, classes=CLASSES):
    held = observations(rng, count)
    return DriftReference(held["score"].copy(), held["prediction"].copy(), classes)


def test_every_bet_is_fair_and_the_starting_weights_sum_to_at_most_one():
    for is_ordered in (False, True):
        assert np.exp(drift_stream._log_payoffs(is_ordered)).mean(0) == pytest.approx(1)
    unspent = [drift_stream._unspent(images) for images in (0, 1, 2, 1000, 10**9)]
    assert unspent == sorted(set(unspent), reverse=True)
    assert (unspent[0], unspent[-1] > 0) == (1, True)


@pytest.mark.parametrize("calibration", [1, 5, 2000])
def test_ranks_are_uniform_whatever_the_luck_of_the_calibration_set(calibration):
    rng = np.random.default_rng(calibration)
    test = RankMartingale(rng.poisson(2, calibration), rng.random(calibration), True)
    gaps = test._cuts.searchsorted(rng.poisson(2, 3000) + 1j * rng.random(3000))
    ranks = [test._relative_ranks(each, rng.random(len(each))) for each in np.split(gaps, 30)]
    assert kstest(np.concatenate(ranks), "uniform").pvalue > 0.01


def test_clean_streams_keep_the_level_though_sorted_repeated_and_past_the_bound(monkeypatch):
    monkeypatch.setattr(drift_stream, "MAX_REMEMBERED", 100)
    rng, p_values = np.random.default_rng(0), []
    for _ in range(150):
        stream, sent = DriftStream(reference_of(rng, 20)), observations(rng, 240)
        for day in np.split(sent, 4):
            stream.update(np.sort(day, order=["prediction", "score"]))
        counted = stream.status().images
        stream.update(np.sort(sent, order="score")[-60:])  # the highest scores, sent again
        assert 100 < stream.status().images == counted < 240
        p_values.append(stream.status().p_value)
    for level in (0.01, 0.2):
        assert (np.array(p_values) <= level).sum() <= binom.ppf(0.99, 150, level)


@pytest.mark.parametrize(
    ("change", "moved", "words"),
    [
        ({"shift": 1.5}, "scores", "the scores rose"),
        ({"shift": -1.5}, "scores", "the scores fell"),
        ({"classes": 1}, "classes", "to 100%"),
    ],
)
def test_a_change_is_named_and_dated_and_the_alarm_stays(change, moved, words):
    rng = np.random.default_rng(1)
    reference = reference_of(rng)
    stream = DriftStream(reference)
    for each in np.split(observations(rng, 1000), 10):
        stream.update(each)
    assert not stream.status().drifted
    changed = observations(rng, 5000, **change)
    stream.update(changed)
    stream.update(observations(rng, 3000))
    status = stream.status()
    assert (status.drifted, status.images, status.since_image) == (True, 9000, 1001)
    assert words in status.moved[moved]
    assert words in batch_drift(reference, changed[:100]).moved[moved]


def test_with_no_classes_only_the_scores_are_tested():
    rng = np.random.default_rng(0)
    stream = DriftStream(reference_of(rng, classes=[]))
    stream.update(observations(rng, 200, shift=3, classes=1))
    assert list(stream.status().moved) == ["scores"]


def test_frames_of_a_scene_count_once_and_look_alike_photos_all_count():
    rng = np.random.default_rng(0)

    def shots(scene, count, variety):
        """Each differs from the scene by coarse blocks of that strength, and by sensor noise."""
        blocks = rng.normal(0, variety, (count, 8, 8, 1)).repeat(4, 1).repeat(4, 2)
        images = scene + blocks + rng.normal(0, 2, (count, 32, 32, 3))
        return images.clip(0, 255).astype(np.uint8)

    def counted(images):
        sent = [drift.observe(each, row, 0.0, 0) for row, each in enumerate(images)]
        return len(RepeatFilter(distance, len(sent)).select(np.concatenate(sent)))

    part = np.tile(np.linspace(40, 220, 32)[:, None], (32, 1, 3))
    distance = drift.frame_distance(map(drift.thumbnail, shots(part, 60, 4)))
    assert counted(shots(part, 200, 4)) == 200
    assert counted(np.concatenate([shots(part, 100, 0), shots(part[:, ::-1], 100, 0)])) == 2
    assert counted(shots(0, 50, 0)) == 50  # a black picture shows no scene, and should alarm


def test_a_stream_resumes_from_its_file_as_if_it_had_never_stopped(tmp_path):
    rng = np.random.default_rng(0)
    reference = reference_of(rng)
    unbroken = DriftStream(reference)
    for shift in (0, 0, 0.3, 0.5, 1, 1, 0):
        batch, resumed = observations(rng, 40, shift), DriftStream(reference)
        unbroken.update(batch)
        with StateFile(tmp_path / "new" / "state", "bundle").open(resumed):
            resumed.update(batch)
        ours, expected = (each.status().to_dict() | {"since": 0} for each in (resumed, unbroken))
        assert ours == expected
    assert ours["drifted"]


def test_a_full_state_is_small_and_opens(tmp_path):
    rng = np.random.default_rng(0)
    reference = reference_of(rng, 5000)
    stream, resumed = DriftStream(reference), DriftStream(reference)
    with StateFile(tmp_path / "state", "bundle").open(stream):
        stream._repeats.digests = np.sort(observations(rng, drift_stream.MAX_REMEMBERED)["digest"])
        stream.update(observations(rng, 2000))
    with StateFile(tmp_path / "state", "bundle").open(resumed):
        assert resumed.status() == stream.status()
    assert (tmp_path / "state").stat().st_size < 2**20


def test_a_damaged_state_is_refused_unchanged_or_read_right(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "state"
    reference = reference_of(rng, 20, [])
    with StateFile(path, "bundle").open(stream := DriftStream(reference)):
        stream.update(observations(rng, 30))
    whole, refusals = path.read_bytes(), []
    for place in rng.integers(1, len(whole), 40).tolist():
        flipped = whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :]
        path.write_bytes(damaged := flipped if place % 2 else whole[:place])
        try:
            with StateFile(path, "bundle").open(resumed := DriftStream(reference)):
                assert resumed.status() == stream.status()
        except UserError as error:
            refusals.append(str(error))
            assert path.read_bytes() == damaged
    assert len(refusals) > 30
    assert all("is damaged" in each for each in refusals)
