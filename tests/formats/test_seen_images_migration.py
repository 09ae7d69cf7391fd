"""Earlier formats kept the training images' digests in files, which move into the database."""

import shutil
import tarfile

import numpy as np
import pytest

from tests.formats.write import FOLDER

SEEN = (
    "SELECT list(digest ORDER BY sample) FROM images WHERE run = 'trained' "
    "AND role IN ('training', 'outliers') GROUP BY role ORDER BY 1"
)


@pytest.mark.parametrize(("version", "is_lost"), [(1, False), (2, False), (2, True)])
def test_the_digests_come_from_the_files_or_else_the_sources(
    version, is_lost, cli, query, tmp_path
):
    with tarfile.open(FOLDER / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    [run] = [each.parent for each in tmp_path.glob("*.files/runs/*/training")]
    expected = sorted(np.load(path).tolist() for path in run.glob("seen/*.npy"))
    if is_lost:
        shutil.rmtree(run / "seen")
        cli("score", "trained")
    else:
        cli("remove", "scores")
    assert len(expected) == 2
    assert [digests for (digests,) in query(SEEN)] == expected
