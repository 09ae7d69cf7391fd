"""Page routing, and the layout and error handling that all pages share."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import streamlit as st

from app.components import database, detector, links, selection
from app.components.text import plain, prose
from app.menu import HOME, MENU, PAGES, TABS, Page
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.wording import Flags, use_wording

_STYLE = Path(__file__).with_name("style.css")
_SCRIPTS = [Path(__file__).with_name(name) for name in ("browser.js", "links.js")]
_TURN = "navigation.turn"
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<circle cx="6" cy="10" r="5.5" fill="#2F86CE"/><circle cx="13" cy="3" r="2.7" fill="#E69F00"/>'
    "</svg>"
)


def navigate() -> None:
    """Draw the menu, and run the page that the URL selects."""
    st.set_page_config(layout="wide", page_icon=_ICON)
    selection.read_address()
    run = _selected_run()

    def entry(page: Page) -> st.Page:
        # Streamlit's default page has no URL path, so `HOME` is there twice, once hidden.
        is_listed = page is not HOME and (run is None or page.has_data(run))
        return st.Page(
            partial(show_page, page),
            title=page.title,
            url_path=page.module,
            visibility="visible" if is_listed else "hidden",
        )

    pages = st.session_state[links.PAGES] = {page.module: entry(page) for page in PAGES}
    menu = {job: [pages[page.module] for page in own] for job, own in MENU.items()}
    next(iter(menu.values()))[:0] = [
        st.Page(partial(show_page, HOME), title=HOME.title, url_path="home", default=True),
        *(st.Page(partial(_open_tab, t), title=t, url_path=t, visibility="hidden") for t in TABS),
    ]
    st.navigation(menu, position="top").run()


def show_page(page: Page) -> None:
    """Draw one page. A `UserError` from it is shown as advice on what to do next."""
    st.set_page_config(page_title=f"{page.title} · ood-pipeline")
    st.html(_STYLE)
    scripts = "".join(each.read_text("utf-8") for each in _SCRIPTS)
    st.html(f"<script>{scripts}</script>", unsafe_allow_javascript=True)
    with st.container(horizontal=True, vertical_alignment="center"):
        st.title(page.title, anchor=False, width="content")
        status = st.empty()
    seen, warnings = database.current_version(), st.empty()
    try:
        with use_wording(Flags(database.path())):
            import_module(f"app.screens.{page.module}").show(database.open_store(seen))
    except UserError as error:
        st.info(prose(str(error)), icon=":material/info:")
    selection.keep(links.CLICKED)
    if run := _selected_run():
        if said := detector.status(run):
            status.html(said)
        if page is HOME:
            _list_hidden_pages(run)
    if replaced := selection.replaced():
        warnings.warning(plain(" ".join(replaced)))
    turn = st.session_state[_TURN] = st.session_state.get(_TURN, 0) + 1
    st.html(f'<span data-drawn="{turn}"></span>')
    selection.write_address()
    _watch(seen)


def _open_tab(tab: str) -> None:
    """Redirect in the browser: `st.switch_page` would leave this path in its history."""
    selection.keep(TABS[tab], tab)
    url = links.to_page("", TABS[tab]).url
    st.html(f'<script>location.replace("{url}")</script>', unsafe_allow_javascript=True)


def _selected_run() -> RunResults | None:
    """Return the run that `pickers.pick_run` shows, or None if there is no store to show."""
    with suppress(UserError):
        store = database.open_store(database.current_version())
        known = store.run_names()
        return database.open_run(store, next(n for n in selection.get("run") + known if n in known))
    return None


def _list_hidden_pages(run: RunResults) -> None:
    hidden = [links.to_page(p.title, p.module).html() for p in PAGES if not p.has_data(run)]
    if hidden:
        st.html(
            '<div class="ood-status">Not in the menu, since this run has no data for them: '
            f"{', '.join(hidden)}. Each says what to run.</div>"
        )


@st.fragment(run_every=2)
def _watch(seen: database.Version) -> None:
    """Redraw the page when a command publishes new results."""
    if database.current_version() != seen:
        st.rerun()
