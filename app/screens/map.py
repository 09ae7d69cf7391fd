"""The features in two dimensions, and the images in any part of them."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import gallery, pickers, selection, text
from app.components.pickers import pick_box
from store.analysis.run_results import RunResults
from store.analysis.samples import in_map_box, missing_from_map, stored_map
from store.analysis.slices import usable_keys
from store.figures.feature_map import feature_map


def show(run: RunResults, bar: DeltaGenerator) -> None:
    """Draw this tab of the Samples page, with its pickers in `bar`."""
    with bar:
        mapped = list(stored_map(run))
        ways = {"dataset": "Dataset", "score": "Score"} | {f"key:{k}": k for k in usable_keys(run)}
        way = selection.one("Colour by", "colour", ways, width=160)
        series = pickers.pick_series(run)
        names = {name: name for name in mapped}
        datasets = selection.several("Datasets", "mapped", names, mapped, placeholder="All")
    if note := missing_from_map(run):
        st.caption(text.prose(note))
    pickers.note_gaps(run, series)
    colour = {"dataset": None, "score": series}.get(way, way.removeprefix("key:"))
    box = pick_box("area", [run.name], lambda box, _: feature_map(run, datasets, colour, box))
    if box is None:
        st.caption("Drag a box to see the images in it.")
        return
    found = in_map_box(run, series, datasets, box)
    gallery.show(run, series, found, "In the box, highest score first.", (box, *datasets))
