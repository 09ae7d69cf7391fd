import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from pipeline.auto.split import LEFT_OUT, PARTS, groups_needed, split_images
from store.stats.guarantee import FalseAlarmBound


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 60), st.integers(0, 60)), max_size=80),
    st.booleans(),
    st.integers(0, 9),
)
def test_no_group_or_copy_is_in_two_parts_and_every_class_is_trained_on(rows, grouped, seed):
    labels, groups, copies = np.array([(0, 61, 61), *rows]).T
    split = split_images(labels, groups if grouped else None, copies, seed, FalseAlarmBound())
    used = split.parts != LEFT_OUT
    for keys in [copies, groups] if grouped else [copies]:
        assert len(set(zip(keys[used], split.parts[used], strict=True))) == len(set(keys[used]))
    assert set(labels[split.rows("training")]) == set(labels) - {-1}
    assert not used[labels == -1].any()
    assert grouped or used[labels != -1].all()


def test_each_part_has_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [200, 140, 60])
    split = split_images(labels, None, np.arange(400), 0, FalseAlarmBound())
    for part, share in zip(PARTS, (187 / 400, 153 / 400, 0.15), strict=True):
        counts = np.bincount(labels[split.rows(part)])
        np.testing.assert_allclose(counts, share * np.bincount(labels), atol=1.5)


def skipped_scores(size, alarm_bound):
    """How many of the highest calibration scores the threshold may pass over; -1 for too few."""
    tails = binom.sf(np.arange(size), size, alarm_bound.false_alarm)
    return int((tails >= alarm_bound.confidence).sum()) - 1


@pytest.mark.parametrize(
    "alarm_bound", [FalseAlarmBound(), FalseAlarmBound(0.01, 0.9), FalseAlarmBound(0.2, 0.5)]
)
def test_calibration_is_the_smallest_set_with_its_threshold(alarm_bound):
    for count in range(groups_needed(2, alarm_bound), 3000, 97):
        split = split_images(np.arange(count) % 2, None, np.arange(count), 0, alarm_bound)
        size = len(split.rows("calibration"))
        assert skipped_scores(size - 1, alarm_bound) < skipped_scores(size, alarm_bound)
        assert skipped_scores(size, alarm_bound) >= skipped_scores(count // 4, alarm_bound)
    assert split_images(np.arange(320) % 4, None, np.arange(320), 0, FalseAlarmBound()).group_count(
        "calibration"
    ) == 124  # fmt: skip


@pytest.mark.parametrize(("old", "new"), [(320, 32), (320, 80), (160, 600), (240, 3)])
def test_an_update_keeps_the_test_images_and_calibrates_on_old_and_new_alike(old, new):
    labels = np.r_[np.arange(old) % 4, np.full(new, 4)]
    before = split_images(labels[:old], None, np.arange(old), 0, FalseAlarmBound())
    earlier = np.r_[before.parts, [LEFT_OUT] * new]
    split = split_images(labels, None, np.arange(old + new), 0, FalseAlarmBound(), earlier)
    test, calibration = split.rows("id"), split.rows("calibration")
    assert test[test < old].tolist() == before.rows("id").tolist()
    assert (calibration >= old).sum() == pytest.approx(len(calibration) * new / (old + new), abs=1)


@pytest.mark.parametrize(("classes", "false_alarm"), [(2, 0.05), (4, 0.01), (100, 0.05)])
def test_the_images_said_to_be_needed_are_just_enough(classes, false_alarm):
    alarm_bound, needed = FalseAlarmBound(false_alarm), {0.05: 59, 0.01: 299}[false_alarm]

    def calibrating(count):
        split = split_images(np.arange(count) % classes, None, np.arange(count), 0, alarm_bound)
        return len(split.rows("calibration"))

    count = groups_needed(classes, alarm_bound)
    assert calibrating(count - 1) < needed <= calibrating(count)
