"""Each dashboard page's server time at paper 1's scale, against pandas and scikit-learn.

    python -m tests.benchmarks.pages [--folder FOLDER]

A page is timed from its first line to its last, with its charts serialised. Each timing is of a
changed score, read afresh from the database. Overview shows every score, so there the run counts
as changed instead, as it does for all pages under "New run".
"""

import argparse
import itertools
import logging
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import duckdb
from rich.console import Console
from rich.table import Table
from streamlit import config

from app.components.database import open_run
from store.analysis import run_results
from store.db.publish import publish
from store.records import Member, RunRecord, Series
from store.sql.query import example_queries
from tests import synthetic
from tests.app.headless import draw
from tests.benchmarks import monitored_store
from tests.benchmarks import pages_baseline as baseline

MEMBERS, DATASETS, SAMPLES, CLASSES, RUNS = 5, 10, 100_000, 200, 10
SCORES = list(synthetic.LABELS)
REPEATS = 5


def build(folder):
    """A store of one run, a store of ten that share their arrays, and one with new data."""
    one, ten, monitored = (folder / f"{name}.duckdb" for name in ("one", "ten", "monitored"))
    if (folder / "built").exists():
        return one, ten, monitored
    folder.mkdir(parents=True, exist_ok=True)
    one.unlink(missing_ok=True)
    datasets = []
    for index in range(DATASETS):
        name, role = (f"ood {index}", "ood") if index else ("id", "id")
        margin = 2 + index / 2 if index else 12
        logits, labels = synthetic.make_logits(MEMBERS, SAMPLES // DATASETS, CLASSES, margin, index)
        labels, group = (None, ("near", "far")[index % 2]) if index else (labels, None)
        datasets.append(synthetic.dataset_of(one, "run 0", name, role, logits, labels, group, True))

    with publish(one) as writer:
        classes = [f"class {each}" for each in range(CLASSES)]
        writer.put_run(
            RunRecord("run 0", "ensemble", classes, [Member(m + 1) for m in range(MEMBERS)])
        )
        writer.put_score_info("run 0", synthetic.SCORE_INFO)
        for dataset in datasets:
            writer.put_dataset("run 0", *dataset)
    shutil.copyfile(one, ten)
    shutil.copytree(f"{one}.files", f"{ten}.files", dirs_exist_ok=True)
    repeat_run(ten)
    monitored_store.build(monitored)
    (folder / "built").touch()
    return one, ten, monitored


def repeat_run(database):
    """Append copies of the only run's rows, which is far quicker than evaluating it again."""
    with duckdb.connect(database) as connection:
        tables = connection.execute(
            "SELECT table_name, list(column_name) FROM duckdb_columns() "
            "WHERE schema_name = '_store' AND table_name LIKE '%_data' GROUP BY ALL"
        ).fetchall()
        for copy, (table, columns) in itertools.product(range(1, RUNS), tables):
            new = {
                "run": f"'run {copy}'",
                "run_id": f"run_id + {copy}",
                "dataset_id": f"dataset_id + {copy * DATASETS}",
            }
            changes = ", ".join(f"{new[name]} AS {name}" for name in new if name in columns)
            first = "run_id = 1" if "run_id" in columns else f"dataset_id <= {DATASETS}"
            connection.execute(
                f"INSERT INTO _store.{table} "
                f"SELECT * REPLACE ({changes}) FROM _store.{table} WHERE {first}"
            )


def cases(run, score):
    """By title: the page, its address, its baseline, and the scores that the baseline reads."""
    mean, mi = f"avg_{score}", "mutual_information"
    query = example_queries(run, "", Series(mean))["Quantiles of a score in each dataset"]
    one = {"score": mean}
    return {
        "Overview": ("overview", {}, baseline.overview, None),
        "Curves": ("curves", {"score": [mean, mi]}, baseline.curves, [mean, mi, score]),
        "Distributions, one score": ("distributions", one, baseline.histograms, [mean]),
        "Distributions, two scores": (
            "distributions", {"distributions": "two", "x": mean}, baseline.figure_2, [mean, mi],
        ),
        "Ensemble size": ("ensemble", one, baseline.sizes, SCORES),
        "Ensemble size, why": ("ensemble", one | {"ensemble": "why"}, baseline.why, [score]),
        "Threshold": ("threshold", one, baseline.threshold, [mean]),
        "Samples": ("samples", one, baseline.samples, [mean]),
        "SQL": ("sql", {"query": query}, baseline.sql, [mean]),
    }  # fmt: skip


def page_seconds(database, title, run, new_run=False):
    times = []
    for turn in range(REPEATS + 1):
        score = SCORES[turn % len(SCORES)]
        if title in monitored_store.PAGES:
            module, address = monitored_store.PAGES[title]
            address = address | {"score": f"avg_{score}"}
        else:
            module, address, *_ = cases(run, score)[title]
        run_results.clear_score_cache()
        if new_run or module == "overview":
            open_run.clear()
        page = draw(database, module, run=run, **address)
        if page.info or page.error:
            raise RuntimeError(f"{title} showed a message instead of its results.")
        times.append(page.session_state["seconds"])
        if module == "sql":
            time.sleep(1)  # as a person would, while the next query's process starts
    return statistics.median(times[1:])  # the first pays for imports


def best_time(work, *arguments):
    """The result, and the least time of three, or of fewer if they are slow."""
    times = []
    while len(times) < 3 and sum(times) < 2:
        start = time.perf_counter()
        result = work(*arguments)
        times.append(time.perf_counter() - start)
    return result, min(times)


def measure(one, ten, monitored):
    headings = (
        "1 run",
        "10 runs",
        "10 ÷ 1",
        "New run",
        "Baseline",
        "Gain",
        "Narrow baseline",
        "Gain",
    )
    table, slowest = Table("Page", *headings), 0
    with duckdb.connect(one, read_only=True) as connection:
        whole, loading = best_time(baseline.load, connection, "run 0")
        for title, (_, _, work, scores) in cases("run 0", "energy").items():
            alone, among = page_seconds(one, title, "run 0"), page_seconds(ten, title, "run 6")
            slowest = max(slowest, alone)
            fresh = page_seconds(ten, title, "run 3", new_run=True)
            plain = narrow = loading + best_time(work, whole, scores, connection, "run 0")[1]
            if scores not in (None, SCORES):
                few, narrow = best_time(baseline.load, connection, "run 0", scores)
                narrow += best_time(work, few, scores, connection, "run 0")[1]
            table.add_row(
                title, f"{1e3 * alone:.0f} ms", f"{1e3 * among:.0f} ms", f"{among / alone:.2f}",
                f"{1e3 * fresh:.0f} ms", f"{1e3 * plain:.0f} ms", f"{plain / alone:.0f}×",
                f"{1e3 * narrow:.0f} ms", f"{narrow / alone:.1f}×",
            )  # fmt: skip
    for title in monitored_store.PAGES:
        seconds = page_seconds(monitored, title, "run 0")
        table.add_row(title, f"{1e3 * seconds:.0f} ms", f"{seconds / slowest:.1f}× the slowest")
    table.caption = (
        f"Median of {REPEATS}. The baseline loads the run's {len(whole):,} scores into pandas and "
        "recomputes the page's numbers; the narrow one loads only the scores that the page shows. "
        "Neither draws."
    )
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="Keep the stores here for the next time.")
    folder = parser.parse_args().folder
    logging.disable(logging.WARNING)  # Streamlit warns of running without a server
    config.set_option("browser.gatherUsageStats", False)  # as the dashboard does
    with tempfile.TemporaryDirectory() as scratch:
        Console(width=120).print(measure(*build(folder or Path(scratch))))


if __name__ == "__main__":
    main()
