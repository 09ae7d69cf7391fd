"""Each score's paired difference from the best."""

from collections.abc import Sequence

import plotly.graph_objects as go

from store.analysis.comparison import Standing
from store.figures.canvas import axis, figure, label, named_axis
from store.figures.colours import BLUE, GREY


def differences(standings: Sequence[Standing], names: Sequence[str]) -> go.Figure:
    """A dot and an interval for each standing, the best on top. Tied ones are filled."""
    traces = []
    for tied, title, colour, symbol in (
        (True, "Best, or tied with it", BLUE, "circle"),
        (False, "Worse", GREY, "circle-open"),
    ):
        found = {y: each.difference for y, each in enumerate(standings) if each.tied == tied}
        margins = [100 * (each.high - each.value) for each in found.values()]
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": title,
                "x": [100 * each.value for each in found.values()],
                "y": list(found),
                "text": [label(names[y]) for y in found],
                "marker": {"color": colour, "symbol": symbol, "size": 9},
                "error_x": {"array": margins, "color": colour, "width": 0, "thickness": 2},
                "hovertemplate": "%{text}: %{x:.2f} points<extra></extra>",
            }
        )
    return figure(
        traces,
        110 + 24 * max(len(names), 4),
        showlegend=True,
        xaxis=axis("Mean AUROC less the best's, percentage points", zeroline=True)
        | {"zerolinecolor": GREY},
        yaxis=named_axis(names, range=[len(names) - 0.4, -0.6]),
    )
