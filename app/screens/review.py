"""Marking the flagged images of an unlabelled set as OOD or normal, to learn from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape

import streamlit as st

from app.components import gallery, output, pickers, selection, text
from store.analysis.review import Candidate, ReviewQueue
from store.analysis.run_results import RunResults, series_title
from store.analysis.samples import Hit
from store.analysis.unlabelled import unlabelled_sets
from store.analysis.updates import learning_step
from store.db.marks import Mark, MarksFile, Verdict
from store.db.reader import Store
from store.db.schema import file_version
from store.errors import UserError, plural

_PAGE_SIZE = 12
_LISTED, _FAILED = "review.listed", "review.failed"
_NO_CLASS = ""
_READINGS = {
    "flagged": "The strangest first. Mark the few exceptions, and then the rest of the page.",
    "under": "Not flagged, and the nearest to the threshold first: misses are most likely here.",
    "marked": "The images of this batch that have a mark.",
}


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        run = pickers.pick_run(store)
        names = unlabelled_sets(run)
        batch = selection.one("Batch", "batch", {name: name for name in names}, names[-1])
        queue, _ = _open_queue(run, batch)
        version, marks = file_version(queue.file.path), queue.file.read()
        lists = {"flagged": queue.flagged, "under": queue.accepted, "marked": queue.marked(marks)}
        titles = {
            "flagged": f"Flagged ({len(queue.flagged):,})",
            "under": "Just under the threshold",
            "marked": f"Marked ({len(lists['marked']):,})",
        }
        view = selection.switch("Show", "review", titles, "flagged" if queue.flagged else "under")
    _describe_detector(run, queue)
    can_save = _report_saving(queue.file)
    _gallery(run, queue, lists[view], view, marks, can_save, (run.name, batch, view))
    _learn(run, queue.file, marks)
    _watch(queue.file, version)


@st.cache_resource(max_entries=4, show_spinner=False, hash_funcs={RunResults: id})
def _open_queue(run: RunResults, batch: str) -> tuple[ReviewQueue, RunResults]:
    # The entry keeps its run alive, so that the id in its key is not reused.
    return ReviewQueue(run, batch), run


def _describe_detector(run: RunResults, queue: ReviewQueue) -> None:
    threshold = queue.threshold
    owner = f" of {threshold.detection.owner}" if threshold.detection.members else ""
    limit = "its predicted class's threshold" if threshold.per_class else repr(threshold.value)
    st.caption(
        text.plain(
            f"The saved detector: {series_title(run, threshold.detection.series)}{owner}, flagged "
            f"at or above {limit}, for {threshold.alarm_bound}."
        )
    )


def _report_saving(file: MarksFile) -> bool:
    """Say so if the last click was not saved, and return whether marks can be saved."""
    if failure := st.session_state.pop(_FAILED, None):
        st.error(text.prose(failure))
    try:
        file.check_writable()
    except UserError as error:
        st.warning(text.prose(str(error)))
        return False
    return True


def _gallery(
    run: RunResults,
    queue: ReviewQueue,
    samples: Sequence[int],
    view: str,
    marks: Mapping[int, Mark],
    can_save: bool,
    listed: object,
) -> None:
    """Draw one page of a list. It returns to the first page when `listed` changes."""
    if st.session_state.get(_LISTED, listed) != listed:
        selection.keep("page")
    st.session_state[_LISTED] = listed
    pages = max(1, -(-len(samples) // _PAGE_SIZE))
    page = min(int(selection.number("page", 1, 1, float("inf"))), pages)
    images = queue.candidates(samples[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE])

    def rows() -> Iterator[Sequence[object]]:
        return (queue.row(each, marks) for each in queue.candidates(samples))

    output.section(plural(len(samples), "image"), _READINGS[view], "review", queue.COLUMNS, rows)
    if not images:
        return
    pictures = queue.pictures(images)
    if small := sum(not each.is_original for each in pictures):
        st.caption(
            f"{plural(small, 'image')} of these: only the stored thumbnail, since the original is "
            "gone, has changed, or cannot be read here."
        )
    hits = [Hit(queue.dataset, each.sample, each.score) for each in images]
    originals = {hit for hit, each in zip(hits, pictures, strict=True) if each.is_original}
    jpegs = [each.jpeg for each in pictures]
    jpegs = gallery.with_heatmaps(run, queue.threshold.detection, hits, jpegs, originals)
    with st.grid(4, min_column_width=250, key="review"):
        for image, jpeg in zip(images, jpegs, strict=True):
            _tile(queue, image, jpeg, marks.get(image.digest), can_save)
    _page_buttons(queue, images, marks, can_save)
    if pages > 1:
        st.pagination(pages, **selection.bound("page", page))


def _tile(
    queue: ReviewQueue, image: Candidate, jpeg: bytes | None, mark: Mark | None, can_save: bool
) -> None:
    verdict = mark.verdict if mark else None
    with st.container(gap="xsmall", key=f"review-{verdict or 'open'}-{image.sample}"):
        if jpeg:
            st.image(jpeg, width="stretch")
        st.html(_caption(image, mark))
        if image.is_known and not mark:
            st.caption("It is among the run's own normal images, so it takes no mark.")
            return
        with st.container(horizontal=True, gap="xsmall", wrap=False):
            choices: dict[Verdict, str] = {"ood": "OOD", "normal": "Normal"}
            for each, title in choices.items():
                st.button(
                    title,
                    key=_key(each, image),
                    on_click=_mark,
                    args=(queue, [image], each),
                    type="primary" if each == verdict else "secondary",
                    disabled=not can_save,
                )
            _pick_class(queue, image, mark, can_save)
            st.button(
                ":material/undo:",
                key=_key("undo", image),
                help="Undo the mark",
                on_click=_saving,
                args=(lambda: queue.unmark([image]),),
                type="tertiary",
                disabled=not (mark and can_save),
            )


def _caption(image: Candidate, mark: Mark | None) -> str:
    state = "" if mark is None else "OOD" if mark.verdict == "ood" else "Normal"
    side = "≥" if image.flagged else "&lt;"
    name = escape(image.name)
    return (
        f'<div class="ood-review"><span title="{name}"><bdi>{name}</bdi></span><b>{state}</b>'
        f"<small>{text.value(image.score)} {side} {text.value(image.threshold)}</small></div>"
    )


def _pick_class(queue: ReviewQueue, image: Candidate, mark: Mark | None, can_save: bool) -> None:
    """Draw the class that a normal mark has or would get. Changing it changes such a mark."""
    if len(queue.classes) < 2:
        return
    key, is_normal = _key("class", image), mark is not None and mark.verdict == "normal"
    options = {name: name for name in queue.classes} | {_NO_CLASS: "(no class)"}
    if mark and is_normal:
        st.session_state[key] = mark.label if mark.label in options else _NO_CLASS
    elif st.session_state.get(key) not in options:
        st.session_state[key] = image.prediction or _NO_CLASS
    st.selectbox(
        "Class",
        list(options),
        format_func=selection.distinct(options),
        key=key,
        on_change=_mark if is_normal else None,
        args=(queue, [image], "normal"),
        label_visibility="collapsed",
        filter_mode="contains",
        disabled=not can_save,
    )


def _page_buttons(
    queue: ReviewQueue, images: Sequence[Candidate], marks: Mapping[int, Mark], can_save: bool
) -> None:
    rest = [each for each in images if each.digest not in marks and not each.is_known]
    # The keys name the images, so that a click cannot reach a page that was drawn after it.
    shown = hash(tuple(each.digest for each in images))
    choices: dict[Verdict, str] = {"ood": "OOD", "normal": "normal"}
    with pickers.toolbar():
        for verdict, word in choices.items():
            st.button(
                f"Mark the {len(rest)} unmarked as {word}",
                key=f"page-{verdict}-{shown}",
                on_click=_mark,
                args=(queue, rest, verdict, False),
                disabled=not (rest and can_save),
            )
        st.button(
            "Undo this page's marks",
            key=f"page-undo-{shown}",
            on_click=_saving,
            args=(lambda: queue.unmark(images),),
            type="tertiary",
            disabled=not (can_save and any(each.digest in marks for each in images)),
        )


def _key(widget: str, image: Candidate) -> str:
    """A widget's key. A late click thus marks no other image, and a class stays with its run."""
    return f"{widget}-{image.sample}-{hash(image)}"


def _mark(
    queue: ReviewQueue, images: Sequence[Candidate], verdict: Verdict, replace: bool = True
) -> None:
    labels = {each: st.session_state.get(_key("class", each)) or None for each in images}
    _saving(lambda: queue.mark(labels, verdict, replace))


def _saving(change: Callable[[], None]) -> None:
    """Change the marks in a widget's callback, and keep any error for the page to show."""
    try:
        change()
    except UserError as error:
        st.session_state[_FAILED] = str(error)


def _learn(run: RunResults, file: MarksFile, marks: Mapping[int, Mark]) -> None:
    st.subheader("Learn from the marks", anchor=False)
    ood = sum(each.verdict == "ood" for each in marks.values())
    if marks:
        total = f"{ood:,} OOD and {len(marks) - ood:,} normal, over all batches, in {file.path}."
        st.caption(text.plain(total))
    try:
        step = learning_step(run)
    except UserError as error:
        st.caption(text.prose(str(error)))
        return
    st.code(step.command, "bash", wrap_lines=True)
    st.caption(text.prose(" ".join(step.notes)))


@st.fragment(run_every=2)
def _watch(file: MarksFile, seen: object) -> None:
    """Redraw the page when another tab or a notebook changes the marks."""
    if file_version(file.path) != seen:
        st.rerun()
