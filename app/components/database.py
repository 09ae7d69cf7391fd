"""The store that the dashboard shows, opened anew whenever another version is published."""

import argparse
import os
from pathlib import Path

import streamlit as st

from store.analysis import run_results
from store.analysis.run_results import RunResults
from store.db import schema
from store.db.files import Files
from store.db.reader import Store
from store.errors import UserError
from store.wording import FILE, command

Version = tuple[int, int, int] | None

_ARGUMENTS = argparse.ArgumentParser(add_help=False, allow_abbrev=False)

_ARGUMENTS.add_argument("--db", nargs="?")


def path() -> Path:
    """The file named by `-- --db PATH`, else by $OOD_DB, else ood.duckdb."""
    named = _ARGUMENTS.parse_known_args()[0].db or os.environ.get("OOD_DB") or "ood.duckdb"
    return Path(named).expanduser().absolute()


def current_version() -> Version:
    """Return a value that changes whenever the store is published."""
    return schema.file_version(path())


def open_store(version: Version) -> Store:
    """Return the store, which all visitors share. Raises `UserError` if it has no runs."""
    if not path().exists() and not Files(path()).root.exists():
        raise UserError(
            f"There is no store at {path()}. Make one with `{command('demo', db=path())}`, and it "
            f"will appear here. Or show another: `{command('app', db=FILE)}`."
        )
    store, has_runs = _open(str(path()), version)
    if not has_runs:
        raise UserError(
            f"The store at {path()} has no runs yet. Make one with "
            f"`{command('demo', db=path())}`, or train, register or import one, and it will "
            "appear here."
        )
    return store


# Hashing by id() is safe: each cache entry keeps its store alive, so the id is not reused.
@st.cache_resource(max_entries=32, show_spinner=False, hash_funcs={Store: id})
def open_run(store: Store, name: str) -> RunResults:
    """Return a run's `RunResults`, cached for this snapshot of the store."""
    return RunResults(store, name)


@st.cache_resource(max_entries=1, show_spinner=False)
def _open(file: str, version: Version) -> tuple[Store, bool]:
    # Don't close the old store: pages may still be reading it. Garbage collection closes it.
    run_results.clear_score_cache()
    open_run.clear()
    store = Store.open(Path(file))
    return store, bool(store.run_names())
