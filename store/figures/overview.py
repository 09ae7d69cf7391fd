"""One metric of each score on each OOD dataset: as dots, and as Figure 1 of Xia & Bouganis."""

from collections.abc import Sequence

from store.analysis.run_results import RunResults
from store.analysis.summary import Row, Summary
from store.display import METRICS
from store.figures.canvas import Chart, drawing, label, metric_title, named_axis, percent_axis
from store.figures.colours import GREY, colours_of, faded

_FIGURE_1 = ("entropy", "ens_entropy", "avg_entropy", "mutual_information", "avg_energy")
_SYMBOLS = ("circle", "square", "triangle-up", "cross", "x", "star", "triangle-down")


def row_title(row: Row) -> str:
    """A row's score in words that also say whose it is."""
    return row.label + (" (single)" if row.single else "")


def best_first(summary: Summary, metric: str) -> list[Row]:
    """The rows by their OOD mean; those without one last."""
    mean, sign = summary.columns[0], -1 if METRICS[metric].higher_is_better else 1
    return sorted(
        summary.rows,
        key=lambda row: sign * row.cells[mean][metric].value if mean in row.cells else 2,
    )


def default_scores(summary: Summary) -> list[str]:
    """The scores of the paper's figure, or the first five where the run has none of them."""
    known = list(dict.fromkeys(row.score for row in summary.rows))
    return [score for score in _FIGURE_1 if score in known] or known[:5]


def _numbers(rows: Sequence[Row], metric: str) -> list[Sequence[object]]:
    return [
        (row.score, column.name, cells[metric].value, cells[metric].spread)
        for row in rows
        for column, cells in row.cells.items()
    ]


def metric_dots(run: RunResults, summary: Summary, metric: str) -> Chart:
    """A row for each score, the best on top, with a dot for each dataset."""
    rows, mean = best_first(summary, metric), summary.columns[0]
    markers = {mean: {"color": GREY, "symbol": "diamond", "size": 11}}
    for place, column in enumerate(each for each in summary.columns if not each.is_mean):
        colour = colours_of(run.store).dataset(column.name)
        markers[column] = {"color": colour, "symbol": _SYMBOLS[place % len(_SYMBOLS)], "size": 8}
    traces = []
    for column, marker in markers.items():
        found = {y: r.cells[column][metric].value for y, r in enumerate(rows) if column in r.cells}
        name = label(column.name)
        traces.append(
            {"type": "scatter", "mode": "markers", "name": name, "marker": marker}
            | {"x": list(found.values()), "y": list(found)}
            | {"hovertemplate": f"{name}: %{{x:.2%}}<extra></extra>"}
        )
    return Chart(
        metric_title(metric),
        run.name,
        "The best mean is on top. Diamonds mark the mean over the OOD datasets.",
        drawing(
            traces,
            130 + 20 * max(len(rows), len(traces)),
            showlegend=True,
            xaxis=percent_axis(METRICS[metric].label),
            yaxis=named_axis(
                [row_title(row) for row in rows], range=[len(rows) - 0.4, -0.6], showgrid=True
            ),
        ),
        ("score", "dataset", metric, "two_std"),
        lambda: _numbers(rows, metric),
    )


def metric_bars(run: RunResults, scores: Sequence[str], metric: str) -> Chart:
    """A group of bars for each dataset. Single members are hatched, with their spread."""
    columns = run.summary.columns
    rows = [row for score in scores for row in run.summary.rows if row.score == score]
    traces = []
    for row in rows:
        cells = {x: row.cells[each][metric] for x, each in enumerate(columns) if each in row.cells}
        colour, name = colours_of(run.store).score(row.score), label(row_title(row))
        hatched = {"color": faded(colour, 0.25), "line": {"color": colour, "width": 1}} | {
            "pattern": {"shape": "/", "fgcolor": colour, "fillmode": "overlay", "size": 6}
        }
        spreads = [cell.spread for cell in cells.values()]
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": list(cells),
                "y": [cell.value for cell in cells.values()],
                "marker": hatched if row.single else {"color": colour},
                "error_y": {"array": spreads, "visible": any(spreads), "color": GREY, "width": 3},
                "hovertemplate": f"{name}: %{{y:.2%}}<extra></extra>",
            }
        )
    return Chart(
        metric_title(metric),
        run.name,
        "Figure 1 of Xia & Bouganis. If the members' disagreement revealed OOD images, mutual "
        "information would beat single entropy, and ensemble entropy would beat average entropy. "
        "Whiskers are two standard deviations over members.",
        drawing(
            traces,
            showlegend=True,
            barmode="group",
            bargap=0.25,
            xaxis=named_axis([column.name for column in columns], "OOD data"),
            yaxis=percent_axis(METRICS[metric].label, rangemode="nonnegative"),
        ),
        ("score", "dataset", metric, "two_std"),
        lambda: _numbers(rows, metric),
    )
