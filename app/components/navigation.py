"""Page routing, and the layout and error handling that all pages share."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

import streamlit as st

from app.components import database, selection
from app.components.text import plain, prose
from store.errors import UserError
from store.wording import Flags, use_wording

_STYLE = Path(__file__).with_name("style.css")
_SCRIPT = Path(__file__).with_name("browser.js")
_TURN = "navigation.turn"
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<circle cx="6" cy="10" r="5.5" fill="#2F86CE"/><circle cx="13" cy="3" r="2.7" fill="#E69F00"/>'
    "</svg>"
)


def navigate(pages: Sequence[tuple[str, str]]) -> None:
    """Draw the menu and run the page that the URL selects. The first page is the default."""
    st.set_page_config(layout="wide", page_icon=_ICON)
    home = st.Page(partial(show_page, *pages[0]), title=pages[0][1], url_path="home", default=True)
    # Streamlit's default page has no URL path, so it is added again, hidden, with one.
    menu = [
        st.Page(
            partial(show_page, module, title),
            title=title,
            url_path=module,
            visibility="visible" if place else "hidden",
        )
        for place, (module, title) in enumerate(pages)
    ]
    st.navigation([home, *menu], position="top").run()


def show_page(module: str, title: str) -> None:
    """Draw one page. A `UserError` from it is shown as advice on what to do next."""
    st.set_page_config(page_title=f"{title} · ood-pipeline")
    st.html(_STYLE)
    st.html(f"<script>{_SCRIPT.read_text('utf-8')}</script>", unsafe_allow_javascript=True)
    st.title(title, anchor=False)
    selection.read_address()
    seen, warnings = database.current_version(), st.empty()
    try:
        with use_wording(Flags(database.path())):
            import_module(f"app.screens.{module}").show(database.open_store(seen))
    except UserError as error:
        st.info(prose(str(error)), icon=":material/info:")
    if replaced := selection.replaced():
        warnings.warning(plain(" ".join(replaced)))
    turn = st.session_state[_TURN] = st.session_state.get(_TURN, 0) + 1
    st.html(f'<span data-drawn="{turn}"></span>')
    selection.write_address()
    _watch(seen)


@st.fragment(run_every=2)
def _watch(seen: database.Version) -> None:
    """Redraw the page when a command publishes new results."""
    if database.current_version() != seen:
        st.rerun()
