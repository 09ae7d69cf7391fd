"""The frame around every page."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

import streamlit as st

from app.components import database, selection
from app.components.text import prose
from store.errors import UserError
from store.wording import Flags, speaking

_STYLE = Path(__file__).with_name("style.css")
# Without an icon of its own, the browser would fetch the page's Material icon from Google.
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<circle cx="6" cy="10" r="5.5" fill="#2F86CE"/><circle cx="13" cy="3" r="2.7" fill="#E69F00"/>'
    "</svg>"
)


def navigate(pages: Sequence[tuple[str, str, str]]) -> None:
    """Show the menu and the page that the address names. The first page is the home."""
    st.set_page_config(layout="wide", page_icon=_ICON)
    menu = [
        st.Page(
            partial(show_page, module, title),
            title=title,
            icon=f":material/{icon}:",
            url_path=module,
            default=module == pages[0][0],
        )
        for module, title, icon in pages
    ]
    st.navigation(menu, position="top").run()


def show_page(module: str, title: str) -> None:
    """Draw one page. A `UserError` from it is shown as advice on what to do next."""
    st.set_page_config(page_title=f"{title} · ood-pipeline")
    st.html(_STYLE)
    st.title(title, anchor=False)
    selection.read_address()
    seen = database.current_version()
    try:
        with speaking(Flags(database.path())):
            import_module(f"app.screens.{module}").show(database.open_store(seen))
    except UserError as error:
        st.info(prose(str(error)), icon=":material/info:")
    selection.write_address()
    database.watch(seen)
