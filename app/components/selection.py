"""The user's choices, which persist across pages and are mirrored in the URL.

Streamlit's own binding to the address forgets a widget's value on a page that lacks the widget,
so the choices are kept here, as lists of text by name, and each widget is set from them.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from store.errors import comma_list

_CHOSEN, _WRITTEN, _CHANGED = "selection.chosen", "selection.written", "selection.changed"
_REPLACED, _SHOWN = "selection.replaced", "selection.shown"
_LONGEST_LABEL, _LABEL_PART = 90, 21


def read_address() -> None:
    """Load the choices from the URL, after a link or the browser's back button."""
    address, st.session_state[_REPLACED], st.session_state[_SHOWN] = _address(), [], {}
    # After a widget change the browser's URL may be stale, so ignore it.
    clicked = st.session_state.pop(_CHANGED, False)
    if address and not clicked and address != st.session_state.get(_WRITTEN):
        st.session_state[_CHOSEN] = address


def write_address() -> None:
    """Write the choices to the URL, so that it reproduces this view."""
    chosen = everything()
    if _WRITTEN not in st.session_state:
        # Streamlit would add to the browser's history, and browser.js is not there yet to stop it.
        st.session_state[_WRITTEN] = _address()
        script = f'history.replaceState(null, "", "?{urlencode(chosen, doseq=True)}")'
        st.html(f"<script>{script}</script>", unsafe_allow_javascript=True)
        return
    st.session_state[_WRITTEN] = chosen
    if _address() != chosen:
        st.query_params.from_dict(chosen)


def note_replaced(label: str, gone: Sequence[str], instead: str) -> None:
    """Have the page warn that some chosen values are invalid here, and say what it shows."""
    st.session_state[_REPLACED].append(
        f"{label}: there is no {comma_list(map(repr, gone))} here, so this shows {instead}."
    )


def replaced() -> list[str]:
    """Return a message for each choice that was invalid on this page and was replaced."""
    return list(st.session_state[_REPLACED])


def get(name: str) -> list[str]:
    """Return the values chosen under a name. They come from the URL, so validate them."""
    return _chosen().get(name, [])


def everything() -> dict[str, list[str]]:
    """Return a copy of all choices."""
    return dict(_chosen())


def show(name: str, *values: str) -> None:
    """Record what this page shows under a name. It may be a default, so it is no choice."""
    st.session_state[_SHOWN][name] = list(values)


def shown() -> dict[str, list[str]]:
    """Return what the pickers of this page have shown so far."""
    return dict(st.session_state[_SHOWN])


def keep(name: str, *values: object) -> None:
    """Record a choice while drawing a page. With no values, forget it."""
    if values:
        _chosen()[name] = [str(value) for value in values]
    else:
        _chosen().pop(name, None)


def put(name: str, *values: object) -> None:
    """Record a choice from a widget's callback."""
    keep(name, *values)
    st.session_state[_CHANGED] = True


def bound(name: str, value: object, encode: Callable[[Any], Any] = str) -> dict[str, Any]:
    """Set a widget's state to `value`, and return its `key` and `on_change` arguments.

    The callback records changes under `name`.
    """
    key = f"pick-{name}"

    def record() -> None:
        new = st.session_state[key]
        put(name, *map(encode, new if isinstance(new, list) else [] if new is None else [new]))

    st.session_state[key] = value
    return {"key": key, "on_change": record}


def distinct(options: Mapping[str, str]) -> Callable[[str], str]:
    """Return a `format_func` with unique labels, since widgets identify options by label."""
    labels = {value: _searchable(_shortened(label, options)) for value, label in options.items()}
    uses = Counter(labels.values())
    return {
        value: label if uses[label] == 1 else f"{label} ({value if len(value) < 40 else place})"
        for place, (value, label) in enumerate(labels.items(), start=1)
    }.__getitem__


def one(
    label: str,
    name: str,
    options: Mapping[str, str],
    default: str | None = None,
    *,
    pin: bool = False,
    width: int = 220,
) -> str:
    """Draw a selectbox, and return its value. With `pin`, the default goes in the URL too."""
    value = _first(name, options, default)
    _record_shown(label, name, options, [value])
    if pin and value not in get(name):
        keep(name, value)
    st.selectbox(
        label,
        list(options),
        format_func=distinct(options),
        filter_mode="contains",
        width=_width_for(options, width),
        **bound(name, value),
    )
    return value


def several(
    label: str,
    name: str,
    options: Mapping[str, str],
    default: Sequence[str],
    *,
    placeholder: str | None = None,
    pin: bool = False,
    width: int | None = None,
) -> list[str]:
    """Draw a multiselect. While it is empty, `default` applies and `placeholder` is shown."""
    chosen = [each for each in dict.fromkeys(get(name)) if each in options]
    fallback = [each for each in default if each in options]
    _record_shown(label, name, options, chosen or fallback)
    # Once emptied by hand it stays empty, so that the next pick doesn't join the defaults.
    emptied = placeholder or st.session_state.get(f"pick-{name}") == []
    if pin and not chosen and not emptied:
        keep(name, *fallback)
    st.multiselect(
        label,
        list(options),
        format_func=distinct(options),
        placeholder=placeholder or ", ".join(options[each] for each in fallback),
        filter_mode="contains",
        width=_width_for(options, width) if width else "stretch",
        wrap=True,
        **bound(name, chosen or ([] if emptied else fallback)),
    )
    return chosen or fallback


def switch(
    label: str,
    name: str,
    options: Mapping[str, str],
    default: str | None = None,
    *,
    elsewhere: Collection[str] = (),
) -> str:
    """Draw a segmented control, and return the selected value. Labels are Markdown.

    The values in `elsewhere` are options on other pages, so they give way without a warning.
    """
    value = _first(name, options, default)
    _record_shown(label, name, options, [value], elsewhere)
    st.segmented_control(
        label, list(options), format_func=options.__getitem__, required=True, **bound(name, value)
    )
    return value


def tabs(name: str, options: Mapping[str, str], empty: Collection[str] = ()) -> str:
    """Draw a tab bar, and return the selected tab, so that the caller draws only that one.

    The tabs in `empty` have no data, and are left out unless they are selected.
    """
    listed = {k: v for k, v in options.items() if k not in empty or k in get(name)} or options
    value = _first(name, listed, None)
    _record_shown("Tab", name, listed, [value])
    values = {label: each for each, label in listed.items()}
    if len(values) > 1:
        st.tabs(list(values), **bound(name, listed[value], values.__getitem__))
    return value


def toggle(label: str, name: str, default: bool = False, *, disabled: bool = False) -> bool:
    """Draw a toggle, and return its state. A disabled toggle returns False."""
    states = {"0": "off", "1": "on"}
    value = not disabled and _first(name, states, str(int(default))) == "1"
    _record_shown(label, name, states, [str(int(value))])
    st.toggle(label, disabled=disabled, **bound(name, value, int))
    return value


def number(name: str, default: float, low: float, high: float, label: str | None = None) -> float:
    """Return the number stored under `name`, or `default` if it is invalid or out of range.

    With a `label`, the page warns of such a number.
    """
    with suppress(IndexError, ValueError):
        if low <= (value := float(get(name)[0])) <= high:
            return value
    if label and get(name):
        note_replaced(label, get(name)[:1], f"{default:g}")
    return default


def _chosen() -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = st.session_state.setdefault(_CHOSEN, {})
    return chosen


def _address() -> dict[str, list[str]]:
    return {name: st.query_params.get_all(name) for name in st.query_params}


def _record_shown(
    label: str,
    name: str,
    options: Mapping[str, str],
    values: Sequence[str],
    elsewhere: Collection[str] = ("ensemble",),
) -> None:
    """Record the `values` that a picker shows, and a warning if other ones were chosen.

    By default "ensemble" gets none: the member picker shows that member scores lack it.
    """
    show(name, *values)
    if gone := [each for each in get(name) if each not in options and each not in elsewhere]:
        note_replaced(label, gone, comma_list(options[each] for each in values) or "none")


def _first(name: str, options: Mapping[str, str], default: str | None) -> str:
    valid = [each for each in (*get(name), default) if each in options]
    return valid[0] if valid and valid[0] is not None else next(iter(options))


def _shortened(label: str, options: Mapping[str, str]) -> str:
    """Shorten a long label to its ends, and the places where it parts from the other labels."""
    if len(label) <= _LONGEST_LABEL:
        return label

    def first_difference(other: str) -> int:
        return next((n for n, (a, b) in enumerate(zip_longest(label, other)) if a != b), 0)

    ends = range(_LABEL_PART, len(label) - _LABEL_PART)
    places = sorted({n for n in map(first_difference, options.values()) if n in ends})[-2:]
    kept = [
        letter if n not in ends or any(abs(n - each) < _LABEL_PART / 2 for each in places) else "…"
        for n, letter in enumerate(label)
    ]
    return re.sub("…+", "…", "".join(kept))


def _searchable(label: str) -> str:
    """Append an unaccented form of a label, for searching."""
    bare = "".join(c for c in unicodedata.normalize("NFD", label) if not unicodedata.combining(c))
    label, bare = (unicodedata.normalize("NFC", each) for each in (label, bare))
    return label if bare == label else f"{label} ({bare})"


def _width_for(options: Mapping[str, str], least: int) -> int:
    """Return the width in pixels that fits the longest label, between `least` and 1000."""
    longest = max(map(len, map(distinct(options), options)), default=0)
    return min(max(least, 60 + 7 * longest), 1000)
