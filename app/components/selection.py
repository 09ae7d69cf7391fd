"""The user's choices, which persist across pages and are mirrored in the URL.

Streamlit's own binding to the address forgets a widget's value on a page that lacks the widget,
so the choices are kept here, as lists of text by name, and each widget is set from them.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from store.errors import comma_list

_CHOSEN, _WRITTEN, _CHANGED = "selection.chosen", "selection.written", "selection.changed"
_REPLACED = "selection.replaced"
_LONGEST_LABEL = 110


def read_address() -> None:
    """Load the choices from the URL, after a link or the browser's back button."""
    address, st.session_state[_REPLACED] = _address(), []
    # After a widget change the browser's URL may be stale, so ignore it.
    clicked = st.session_state.pop(_CHANGED, False)
    if address and not clicked and address != st.session_state.get(_WRITTEN):
        st.session_state[_CHOSEN] = address


def write_address() -> None:
    """Write the choices to the URL, so that it reproduces this view."""
    chosen = dict(_chosen())
    if _WRITTEN not in st.session_state:
        # Streamlit would add to the browser's history, and browser.js is not there yet to stop it.
        st.session_state[_WRITTEN] = _address()
        script = f'history.replaceState(null, "", "?{urlencode(chosen, doseq=True)}")'
        st.html(f"<script>{script}</script>", unsafe_allow_javascript=True)
        return
    st.session_state[_WRITTEN] = chosen
    if _address() != chosen:
        st.query_params.from_dict(chosen)


def replaced() -> list[str]:
    """Return a message for each choice that was invalid on this page and was replaced."""
    return list(st.session_state[_REPLACED])


def get(name: str) -> list[str]:
    """Return the values chosen under a name. They come from the URL, so validate them."""
    return _chosen().get(name, [])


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
    labels = {value: _searchable(label) for value, label in options.items()}
    uses = Counter(labels.values())
    return {k: v if uses[v] == 1 else f"{v} ({k})" for k, v in labels.items()}.__getitem__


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
    _note_replaced(label, name, options, [value])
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
    _note_replaced(label, name, options, chosen or fallback)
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


def switch(label: str, name: str, options: Mapping[str, str], default: str | None = None) -> str:
    """Draw a segmented control, and return the selected value. Labels are Markdown."""
    value = _first(name, options, default)
    st.segmented_control(
        label, list(options), format_func=options.__getitem__, required=True, **bound(name, value)
    )
    return value


def tabs(name: str, options: Mapping[str, str]) -> str:
    """Draw a tab bar, and return the selected tab, so that the caller draws only that one."""
    value = _first(name, options, None)
    values = {label: each for each, label in options.items()}
    st.tabs(list(values), **bound(name, options[value], values.__getitem__))
    return value


def toggle(label: str, name: str, default: bool = False, *, disabled: bool = False) -> bool:
    """Draw a toggle, and return its state. A disabled toggle returns False."""
    value = not disabled and (get(name)[0] == "1" if get(name) else default)
    st.toggle(label, disabled=disabled, **bound(name, value, int))
    return value


def number(name: str, default: float, low: float, high: float) -> float:
    """Return the number stored under `name`, or `default` if it is invalid or out of range."""
    try:
        value = float(get(name)[0])
    except (IndexError, ValueError):
        return default
    return value if low <= value <= high else default


def _chosen() -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = st.session_state.setdefault(_CHOSEN, {})
    return chosen


def _address() -> dict[str, list[str]]:
    return {name: st.query_params.get_all(name) for name in st.query_params}


def _note_replaced(label: str, name: str, options: Mapping[str, str], shown: Sequence[str]) -> None:
    # Don't warn about "ensemble": the member picker shows that member scores lack it.
    if gone := [each for each in get(name) if each not in (*options, "ensemble")]:
        instead = comma_list(options[each] for each in shown) or "none"
        st.session_state[_REPLACED].append(
            f"{label}: there is no {comma_list(map(repr, gone))} here, so this shows {instead}."
        )


def _first(name: str, options: Mapping[str, str], default: str | None) -> str:
    valid = [each for each in (*get(name), default) if each in options]
    return valid[0] if valid and valid[0] is not None else next(iter(options))


def _searchable(label: str) -> str:
    """Shorten a long label in the middle, and append an unaccented form for searching."""
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2]}…{label[-_LONGEST_LABEL // 2 :]}"
    bare = "".join(c for c in unicodedata.normalize("NFD", label) if not unicodedata.combining(c))
    label, bare = (unicodedata.normalize("NFC", each) for each in (label, bare))
    return label if bare == label else f"{label} ({bare})"


def _width_for(options: Mapping[str, str], least: int) -> int:
    """Return the width in pixels that fits the longest label, between `least` and 1000."""
    longest = max(map(len, map(distinct(options), options)), default=0)
    return min(max(least, 60 + 7 * longest), 1000)
