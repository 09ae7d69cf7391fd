"""Any read-only query over the store."""

from functools import lru_cache

import streamlit as st
from pyarrow.types import is_floating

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
_LAST = "sql.last"


def show(store: Store) -> None:
    """Draw the page."""
    editor, schema = st.columns([5, 3], gap="large")
    with editor:
        with pickers.toolbar():
            examples = _examples(pickers.pick_run(store))
            title = next((each for each in selection.get("example") if each in examples), None)
            title = title or next(iter(examples))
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
    score = next((s for s in (*selection.get("score"), *run.ranked_scores) if s in run.labels), "")
    member = None if run.of_ensemble(score) else next(iter(run.members(score)), None)
    dataset = next(iter(run.named("ood")), "")
    return example_queries(run.name, dataset, Series(score, member))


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
    # The grid's own four decimals would show a small score as 0.
    digits = st.column_config.NumberColumn(format="%.6g")
    floats = {field.name: digits for field in answer.table.schema if is_floating(field.type)}
    st.dataframe(
        answer.head(_ROWS_SHOWN), hide_index=True, column_config=floats, placeholder="NULL"
    )
