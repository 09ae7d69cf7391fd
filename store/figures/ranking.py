"""Each score's paired difference from the best."""

from store.analysis.comparison import Ranking
from store.errors import listed
from store.figures.canvas import Chart, axis, drawing, label, named_axis
from store.figures.colours import BLUE, GREY

_MOST = 15


def differences(ranking: Ranking) -> Chart:
    """A dot and an interval for each of the leaders, the best on top. Tied ones are filled."""
    standings = ranking.standings[:_MOST]
    names = [ranking.title(each.candidate) for each in standings]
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
    across = axis("Mean AUROC less the best's, percentage points", zeroline=True)
    part = f": the first {_MOST}" if len(ranking.standings) > _MOST else ""
    return Chart(
        f"Distance from the best{part}",
        f"{', '.join(ranking.runs)} · means over {listed(ranking.datasets)}",
        "Bars are paired 95% intervals. The verdict also allows for how many pairs were compared, "
        "so a tied score's bar may miss zero.",
        drawing(
            traces,
            110 + 24 * max(len(names), 4),
            showlegend=True,
            xaxis=across | {"zerolinecolor": GREY},
            yaxis=named_axis(names, range=[len(names) - 0.4, -0.6]),
        ),
        ("score", "difference", "low", "high", "p_value", "p_corrected"),
        lambda: [
            (ranking.title(each.candidate), *each.difference, each.p_value, each.p_corrected)
            for each in ranking.standings
        ],
    )
