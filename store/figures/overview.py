"""Paper 1's Figure 1, and the training curves."""

from collections.abc import Sequence

import plotly.graph_objects as go

from store.analysis.summary import Column, Row
from store.display import METRICS
from store.figures.canvas import axis, figure, label, named_axis, percent_axis
from store.figures.colours import GREY, Colours, faded, nth
from store.records import Epoch


def row_title(row: Row) -> str:
    """A row's score in words that also say whose it is."""
    return row.label + (" (single)" if row.single else "")


def metric_bars(
    rows: Sequence[Row], columns: Sequence[Column], metric: str, colours: Colours
) -> go.Figure:
    """A group of bars for each dataset. Single members are hatched, with their spread."""
    traces = []
    for row in rows:
        cells = {x: row.cells[each][metric] for x, each in enumerate(columns) if each in row.cells}
        colour, name = colours.score(row.score), label(row_title(row))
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
    return figure(
        traces,
        showlegend=True,
        barmode="group",
        bargap=0.25,
        xaxis=named_axis([column.name for column in columns]),
        yaxis=percent_axis(METRICS[metric].label, rangemode="nonnegative"),
    )


def training_curve(epochs: Sequence[Epoch], field: str, title: str) -> go.Figure:
    """One of `Epoch`'s fields over the epochs, with a line for each chain."""
    chains: dict[int, list[Epoch]] = {}
    for epoch in epochs:
        chains.setdefault(epoch.chain, []).append(epoch)
    traces = [
        {
            "type": "scatter",
            "mode": "lines" if len(found) > 12 else "lines+markers",
            "name": f"Chain {chain}",
            "x": [each.epoch for each in found],
            "y": [getattr(each, field) for each in found],
            "line": {"color": nth(chain - 1), "width": 1.8},
        }
        for chain, found in chains.items()
    ]
    few = max(epoch.epoch for epoch in epochs) <= 12
    return figure(
        traces,
        300,
        xaxis=axis("Epoch", **({"dtick": 1} if few else {})),
        yaxis=(percent_axis if field == "accuracy" else axis)(title),
    )
