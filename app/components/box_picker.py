"""A chart on which the visitor drags a box, to list what is in it or to zoom there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import streamlit as st

from app.components import output, pickers, selection
from store.analysis.samples import Box
from store.figures.canvas import Chart


def pick_box(
    name: str, plane: Sequence[str], draw: Callable[[Box | None, Box | None], Chart]
) -> Box | None:
    """The chosen box. It holds only in its `plane`. `draw` takes the box and the zoomed view."""
    zoom, owner = f"{name}_zoom", f"{name}_of"
    if selection.get(owner) not in ([], list(plane)):
        for each in (name, zoom, owner):
            selection.keep(each)
    box, view = _chosen(name), _chosen(zoom)
    # Plotly keeps a selection of its own, which only a new chart is rid of.
    version = f"-{hash((box or (), view or ()))}"

    def record() -> None:
        for drawn in st.session_state[f"chart-{name}{version}"]["selection"]["box"][-1:]:
            selection.put(name, *sorted(drawn["x"]), *sorted(drawn["y"]))
            selection.put(owner, *plane)

    def zoom_in() -> None:
        selection.put(zoom, *selection.get(name))
        selection.put(name)

    options = {"on_select": record, "selection_mode": "box", "config": {"displayModeBar": False}}
    output.chart(_fixed(draw(box, view), view), name, version=version, **options)
    with pickers.toolbar():
        has_area = box is not None and box.left < box.right and box.bottom < box.top
        st.button("Clear the box", disabled=not box, on_click=selection.put, args=(name,))
        st.button("Zoom to the box", disabled=not has_area, on_click=zoom_in)
        st.button("Zoom out", disabled=not view, on_click=selection.put, args=(zoom,))
    return box


def _fixed(chart: Chart, view: Box | None) -> Chart:
    """The server never hears of a click on the legend or of Plotly's zoom, so both are off."""
    layout = dict(chart.drawing["layout"])
    layout["legend"] = layout["legend"] | {"itemclick": False, "itemdoubleclick": False}
    for axis, ends in (("xaxis", slice(0, 2)), ("yaxis", slice(2, 4))):
        layout[axis] = layout[axis] | {"fixedrange": True} | ({"range": view[ends]} if view else {})
    return replace(chart, drawing=chart.drawing | {"layout": layout})


def _chosen(name: str) -> Box | None:
    try:
        box = Box(*map(float, selection.get(name)))
    except (TypeError, ValueError):
        return None
    return box if all(map(math.isfinite, box)) else None
