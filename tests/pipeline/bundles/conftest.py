import pytest

from tests.bundles import write_small_bundle, write_small_store
from tests.stored import copy_store


@pytest.fixture(scope="session")
def small_store(tmp_path_factory):
    return write_small_store(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def bundle(small_store):
    return write_small_bundle(small_store, small_store.with_name("bundle"), onnx=True)


@pytest.fixture
def own_store(small_store, db):
    """A copy of the small store as `db`, for a test to change. Returns the images' folder."""
    copy_store(small_store, db)
    return small_store.parent


@pytest.fixture
def stored(query, small_store):
    """A dataset's stored scores."""

    def values(dataset, score="avg_knn", member=None, path=small_store):
        rows = query(
            "SELECT value FROM scores WHERE dataset = ? AND score = ? "
            "AND member IS NOT DISTINCT FROM ? ORDER BY sample",
            *(dataset, score, member),
            path=path,
        )
        return [value for (value,) in rows]

    return values
