"""Any read-only query over the store."""

from functools import lru_cache

import streamlit as st
from pyarrow.types import is_decimal, is_floating

from app.components import database, output, pickers, selection, text
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.db.schema import VIEW_COMMENTS
from store.errors import UserError, plural
from store.records import Series
from store.sql.query import Field, example_queries, view_columns
from store.sql.sandbox import Result, Sandbox
from store.wording import Placeholder, command

_ROWS_SHOWN = 1000
_LAST, _EXAMPLE = "sql.last", "sql.example"


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        examples = _examples(pickers.pick_run(store))
    editor, schema = st.columns([5, 3], gap="large")
    with editor:
        title = next((each for each in selection.get("example") if each in examples), None)
        title = title or next(iter(examples))
        # A click during a rerun reports the example's own text as an edit, which would pin it.
        if selection.get("query") == [st.session_state.get(_EXAMPLE)]:
            selection.keep("query")
        st.session_state[_EXAMPLE] = examples[title]
        query = next(iter(selection.get("query")), examples[title])
        st.session_state["example"] = title if query == examples[title] else None
        st.selectbox("Example", list(examples), index=None, key="example", on_change=_follow)
        st.text_area("One SELECT, in DuckDB's SQL", height=210, **selection.bound("query", query))
        # The text area submits when it loses focus, which clicking this button causes.
        st.button("Run the query", type="primary", icon=":material/play_arrow:", on_click=_retry)
    with schema:
        _schema(store)
    if query.strip():
        _show(_answer(store, query))


@st.cache_resource(show_spinner=False, on_release=Sandbox.close)
def _sandbox() -> Sandbox:
    return Sandbox()


@lru_cache(maxsize=1)
def _views(store: Store) -> dict[str, list[Field]]:
    return view_columns(store)


def _examples(run: RunResults) -> dict[str, str]:
    """Let the user pick what the examples ask about. A run may have no scores or OOD data yet."""
    series = pickers.pick_series(run) if run.labels else Series("")
    names = {name: name for name in run.named("ood")}
    dataset = selection.one("OOD dataset", "dataset", names, width=170) if names else ""
    return example_queries(run.name, dataset, series)


def _schema(store: Store) -> None:
    views = _views(store)
    view = selection.one("Columns of", "view", {name: name for name in views}, "scores")
    if view in VIEW_COMMENTS:
        st.caption(text.plain(VIEW_COMMENTS[view]))
    output.table("schema", dict.fromkeys(("Column", "Type", "Meaning")), views[view], height=250)


def _follow() -> None:
    """Select an example by title, so that its SQL updates when the run or score changes."""
    if title := st.session_state["example"]:
        selection.put("example", title)
        selection.put("query")


def _retry() -> None:
    # Drop a cached error, since it may have been a timeout on a busy machine.
    if isinstance(st.session_state.get(_LAST, (None, None))[1], UserError):
        del st.session_state[_LAST]


def _answer(store: Store, query: str) -> Result | UserError:
    """Run a query, caching the last result so that browsing the schema does not rerun it."""
    asked = query, database.current_version()
    if st.session_state.get(_LAST, (None,))[0] != asked:
        try:
            with st.spinner("Running the query"):
                st.session_state[_LAST] = asked, _sandbox().run(store.attached, query)
        except UserError as error:
            st.session_state[_LAST] = asked, error
    answer: Result | UserError = st.session_state[_LAST][1]
    return answer


def _show(answer: Result | UserError) -> None:
    if isinstance(answer, UserError):
        st.error("The query did not run.")
        st.code(str(answer), language=None, wrap_lines=True)
        return
    rows = answer.table.num_rows
    if answer.truncated:
        st.warning(
            f"The query has more than {rows:,} rows, and the downloads stop there. "
            + text.prose(f"`{command('sql', Placeholder('QUERY'), format='csv')}` gives them all.")
        )
    name = f"query-first-{rows}-rows" if answer.truncated else "query"
    with st.container(horizontal=True, vertical_alignment="center"):
        more = "More than " if answer.truncated else ""
        count = f"**{more}{plural(rows, 'row')}**"
        shown = f" :gray[The first {_ROWS_SHOWN:,} are shown.]" if rows > _ROWS_SHOWN else ""
        st.markdown(count + shown, width="stretch")
        for label, data in (("CSV", answer.csv), ("Parquet", answer.parquet)):
            st.download_button(
                label,
                data,
                f"{name}.{label.lower()}",
                key=f"download-query-{label.lower()}",
                on_click="ignore",
                icon=":material/download:",
                type="tertiary",
            )
    # The shortest text that gives the same float: a rounded threshold flags other images.
    digits = st.column_config.NumberColumn(format="%g")
    head = answer.head(_ROWS_SHOWN)
    fractions = {f.name: digits for f in head.schema if is_floating(f.type) or is_decimal(f.type)}
    st.dataframe(head, hide_index=True, column_config=fractions, placeholder="NULL")
