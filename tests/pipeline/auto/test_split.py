import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.auto.split import LEFT_OUT, PARTS, groups_needed, split_images


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 60), st.integers(0, 60)), max_size=80),
    st.booleans(),
    st.integers(0, 9),
)
def test_no_group_or_copy_is_in_two_parts_and_every_class_is_trained_on(rows, grouped, seed):
    labels, groups, copies = np.array([(0, 61, 61), *rows]).T
    split = split_images(labels, groups if grouped else None, copies, seed, 59)
    used = split.parts != LEFT_OUT
    for keys in [copies, groups] if grouped else [copies]:
        assert len(set(zip(keys[used], split.parts[used], strict=True))) == len(set(keys[used]))
    assert set(labels[split.rows("training")]) == set(labels) - {-1}
    assert not used[labels == -1].any()
    assert grouped or used[labels != -1].all()


def test_each_part_has_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [200, 140, 60])
    split = split_images(labels, None, np.arange(400), 0, 59)
    for part, share in zip(PARTS, (0.6, 0.25, 0.15), strict=True):
        counts = np.bincount(labels[split.rows(part)])
        np.testing.assert_allclose(counts, share * np.bincount(labels), atol=1.5)


@pytest.mark.parametrize(("classes", "needed"), [(2, 59), (4, 299), (100, 59)])
def test_the_images_said_to_be_needed_are_just_enough(classes, needed):
    def calibrating(count):
        split = split_images(np.arange(count) % classes, None, np.arange(count), 0, needed)
        return len(split.rows("calibration"))

    count = groups_needed(classes, needed)
    assert calibrating(count - 1) < needed <= calibrating(count)
