"""Whatever happens to a stored file, no command gives a traceback or a wrong number.

Each command first runs on a whole store, which shows the files that it opens. Then one file of
each of those kinds is cut, garbled and deleted in turn, and so are all other files at once.
OOD_TEST_DAMAGE=all runs every case; otherwise a sample runs, and a number there is its seed.
"""

import contextlib
import os
import random
import re
import shutil
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from pipeline.scoring.outputs import Outputs
from store.db.files import Files
from store.db.publish import publish
from tests.formats.write import FOLDER
from tests.pipeline.damage.kinds import KINDS, REBUILT, WAYS, damage, kind_of
from tests.pipeline.damage.running import THRESHOLDS, RefusedError, User, overwriting, remedy_lines
from tests.pipeline.damage.stores import PARENTS, QUERIES, SCENES, STARTS, write_inputs

ASKED = os.environ.get("OOD_TEST_DAMAGE", "0")
EVERYTHING = ASKED == "all"
OTHERS = "all other files"
SAMPLED = {"trained": 3, "one-class": 2, "imported": 1}
"""The scenes of a sample, and the number of cases in each."""


class Bench:
    """Each scene's whole store, and one place where a copy of it is damaged and used."""

    def __init__(self, folder):
        self.user = User(folder / "store" / "ood.duckdb", write_inputs())
        self.files = Files(self.user.db)
        self._wholes, self._remade = folder / "whole", set()

    def restore(self, name):
        """Put a scene's whole store in place, and return its files."""
        whole, place = self._wholes / name, self.user.db.parent
        shutil.rmtree(place, ignore_errors=True)
        if whole.exists():
            shutil.copytree(whole, place)
        else:
            place.mkdir()
            self._make(name)
            shutil.copytree(place, whole)
        spared = self.files.run_folder("r") if name in PARENTS else None
        return sorted(
            p for p in self.files.root.rglob("*") if p.is_file() and spared not in p.parents
        )

    def _make(self, name):
        scene = SCENES[name]
        if scene.prepare:
            scene.prepare()
        if name == "format 1":
            with tarfile.open(FOLDER / "format-1.tar.xz") as archive:
                archive.extractall(self.user.db.parent, filter="data")
            with publish(self.user.db):  # or each reader would migrate a copy of the database
                return
        for line in filter(None, [PARENTS.get(name), *scene.making]):
            self.user.run(line)

    def outcome(self, lines):
        shown = [self.user.run(line) for line in lines]
        return [*shown, *self.user.results()]

    def try_command(self, name, command, sample=None):
        """Run a command's cases, or a number of them, and return what went wrong in each."""
        lines = (command,) if isinstance(command, str) else command
        generator = random.Random(f"{ASKED} {name} {command}")
        paths = self.restore(name)
        opened = _opened_during(paths)
        expected = self.outcome(lines)
        groups = defaultdict(list)
        for path in paths:
            groups[kind_of(path) if opened(path) else OTHERS].append(path)
        cases, faults = [(kind, way) for kind in groups for way in WAYS], {}
        for kind, way in generator.sample(cases, sample) if sample else cases:
            victims = groups[kind] if kind == OTHERS else [generator.choice(groups[kind])]
            try:
                self._try_case(name, lines, kind, way, victims, generator, expected)
                faults[name, command, kind, way] = None
            except Exception as error:
                faults[name, command, kind, way] = error
        return faults

    def _try_case(self, name, lines, kind, way, victims, generator, expected):
        self.restore(name)
        for path in victims:
            damage(path, way, generator, header_only=name == "format 1")
        damaged, followed, further = _content(victims[0]), [], None
        while True:
            try:
                found = self.outcome(lines)
                break
            except RefusedError as refusal:
                said = str(refusal)
            remedy = remedy_lines(said, SCENES[name])
            if remedy in followed and further:
                remedy = remedy_lines(further, SCENES[name])
            assert remedy not in followed, f"The remedy changed nothing: {said}"
            followed.append(remedy)
            if remedy[0] == overwriting(SCENES[name].making[0]):
                # Making a run again takes long, and does not depend on who asked for it.
                if (name, kind, way) in self._remade:
                    return
                self._remade.add((name, kind, way))
                if name == "format 1":  # today's run has other scores
                    self.user.run(remedy[0])
                    self.user.run("score trained --id id.npz --ignore-labels")
                    return
            try:
                for line in remedy:
                    self.user.run(line)
            except RefusedError as refusal:  # it names what it cannot rebuild, and the remedy
                further = str(refusal)
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
        if kind in REBUILT and lines[0] in ("score r", "score trained", "project['r'].score()"):
            assert _content(victims[0]) != damaged, "It was not rebuilt."


def _content(path):
    return path.read_bytes() if path.exists() else None


def _shown_or_said(user, line):
    try:
        return user.run(line)
    except RefusedError as refusal:
        return str(refusal)


def _opened_during(paths):
    """Tells which files are read from now on. Without access times, all seem to be."""
    probe = Path("probe")
    probe.write_text("read")
    for path in (probe, *paths):
        os.utime(path, ns=(0, path.stat().st_mtime_ns))
    probe.read_text()
    can_tell = probe.stat().st_atime_ns > 0
    return lambda path: not (can_tell and path.exists()) or path.stat().st_atime_ns > 0


def _check(faults, record_property):
    record_property("cases", len(faults))
    failed = {case: error for case, error in faults.items() if error}
    if failed:
        listing = "\n".join(f"{case}: {error!r:.600}" for case, error in failed.items())
        raise AssertionError(listing) from next(iter(failed.values()))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("damage")):
        return Bench(folder), folder


@pytest.fixture
def bench(made, monkeypatch):
    monkeypatch.chdir(made[1])
    return made[0]


def test_every_kind_of_file_is_known(bench):
    names = SCENES if EVERYTHING else SAMPLED
    kinds = {path: kind_of(path) for name in names for path in bench.restore(name)}
    assert not [path for path, kind in kinds.items() if kind is None], "Add these to KINDS."
    if EVERYTHING:
        assert not KINDS.keys() - kinds.values(), "Add a scene for these."


def _commands():
    if EVERYTHING:
        return [(name, command) for name, scene in SCENES.items() for command in scene.commands]
    return [(name, "score r") for name in SAMPLED]


@pytest.mark.parametrize(
    ("name", "command"),
    _commands(),
    ids=lambda value: " + ".join(value) if isinstance(value, tuple) else value,
)
def test_damage_beside_the_database(bench, name, command, record_property):
    _check(bench.try_command(name, command, None if EVERYTHING else SAMPLED[name]), record_property)


@pytest.mark.parametrize("way", WAYS if EVERYTHING else [random.Random(ASKED).choice(WAYS)])
def test_a_damaged_database_is_named_and_a_new_store_can_start(bench, way, record_property):
    user, generator = bench.user, random.Random(f"{ASKED} {way}")
    name = "trained" if EVERYTHING else "imported"
    lines = [each for each in SCENES[name].commands if isinstance(each, str)]
    # These begin a store where there is none.
    lines = [line for line in lines if not line.startswith("import")]
    starts = STARTS if EVERYTHING else [generator.choice(STARTS[2:4])]

    def damaged():
        bench.restore(name)
        content = bytearray(user.db.read_bytes())
        if way == "garbled":  # in most of its blocks, of which some are free
            for place in generator.sample(range(len(content)), len(content) >> 17):
                content[place] ^= 0xFF
            user.db.write_bytes(content)
        else:
            damage(user.db, way, generator)
        return _content(user.db)

    for line in lines if EVERYTHING else generator.sample(lines, 2):
        before = damaged()
        shown = _shown_or_said(user, line)
        if isinstance(shown, str):
            remedy = "There is no store" if way == "deleted" else "is damaged.*overwrite"
            assert re.search(remedy, shown), line
            assert _content(user.db) == before
        else:  # it read no damaged block
            bench.restore(name)
            np.testing.assert_allclose(shown, user.run(line), err_msg=line)
    for line in starts:
        before = damaged()
        user.run(overwriting(line))
        user.results()
        assert _content(user.db.with_name("ood.duckdb.damaged-1")) == before
    record_property("cases", len(lines) + len(starts))


def test_thresholds_outlast_outputs_that_are_rebuilt_with_other_rounding(bench, monkeypatch):
    user, write = bench.user, Outputs.write_pass
    for path in bench.restore("trained"):
        if kind_of(path) == "features":
            path.unlink()
    before = user.results()

    def on_another_processor(outputs, shard, arrays):
        write(outputs, shard, [(m, n, np.nextafter(a, np.inf)) for m, n, a in arrays])

    with monkeypatch.context() as patch:
        patch.setattr(Outputs, "write_pass", on_another_processor)
        user.run("score r")
    user.run("rescore r --drop-score spread")
    assert user.results()[THRESHOLDS].tolist() == before[THRESHOLDS].tolist() != []
    user.run("rescore r --knn-k 4")
    assert not len(user.results()[THRESHOLDS])


def test_all_reading_works_on_a_read_only_store_and_touches_nothing(bench):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in [place, *place.rglob("*")]}

    place = bench.user.db.parent
    reading = [*QUERIES[:5], "page nearest", "audit r", "project['r'].features('id')"]
    bench.restore("trained")
    expected = [bench.user.run(line) for line in reading]
    shutil.rmtree(bench.files.root / "locks")
    for path in (before := stamps()):
        path.chmod(0o555)
    try:
        for line, shown in zip(reading, expected, strict=True):
            np.testing.assert_array_equal(bench.user.run(line), shown, line)
        assert "write-protected" in _shown_or_said(bench.user, "score r")
        assert stamps() == before  # since the mode does not stop the superuser
    finally:
        for path in before:
            path.chmod(0o755)
