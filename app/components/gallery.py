"""A paged gallery of samples, and the dialog with one sample's details."""

import base64
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from html import escape

import streamlit as st

from app.components import output, selection, text
from store.analysis import samples
from store.analysis.heatmaps import has_heatmaps, with_heatmap
from store.analysis.run_results import RunResults
from store.analysis.samples import Detail, Hit, SampleInfo, SampleList
from store.analysis.thresholds import DetectionScore
from store.analysis.unlabelled import Neighbour, nearest_training_images
from store.errors import UserError, plural
from store.heatmaps import key_html
from store.records import Series
from store.wording import command

_PAGE_SIZE = 20
_LISTED = "gallery.listed"


def show(
    run: RunResults,
    series: Series,
    found: SampleList,
    reading: str,
    which: Hashable,
    also: Series | None = None,
    is_flagged: Callable[[Hit], bool] = lambda _: False,
    members: tuple[int, ...] | None = None,
) -> None:
    """Draw a gallery. It returns to its first page when the identifier `which` changes.

    `also` adds a second score to the download. `members` are those of a subset's score.
    """
    listed = run.name, series, which
    if st.session_state.get(_LISTED, listed) != listed:
        selection.keep("page")
    st.session_state[_LISTED] = listed
    reading += " Click one to see it with each member's results."
    download(run, series, found, plural(len(found), "image"), reading, "samples", also)
    pages = max(1, -(-len(found) // _PAGE_SIZE))
    page = int(selection.number("page", 1, 1, pages))
    hits = found.hits(run, (page - 1) * _PAGE_SIZE, page * _PAGE_SIZE)
    rows, jpegs = samples.describe(run, hits, series.member), samples.pictures(run, hits)
    if not all(jpegs):
        st.caption(text.prose(_why_no_pictures(run, any(jpegs))))
    jpegs = with_heatmaps(run, DetectionScore(*series, members), hits, jpegs)
    nearest = _nearest(run, hits)
    with st.grid(10 if any(jpegs) else 5, min_column_width=90, key="gallery"):
        for place, (row, jpeg) in enumerate(zip(rows, jpegs, strict=True)):
            with st.container(gap=None, key=f"tile-{place}"):
                st.html(_tile(row, jpeg, is_flagged(row.hit), nearest.get(row.hit, [])))
                st.button(
                    "Details",
                    key=f"open-{place}",
                    on_click=selection.put,
                    args=("sample", row.hit.dataset, row.hit.sample),
                    type="tertiary",
                    width="stretch",
                )
    if pages > 1:
        st.pagination(pages, **selection.bound("page", page))
    _open_chosen(run, series, dict(zip(hits, jpegs, strict=True)))


def with_heatmaps(
    run: RunResults,
    detection: DetectionScore,
    hits: Sequence[Hit],
    jpegs: list[bytes | None],
    originals: Container[Hit] = (),
) -> list[bytes | None]:
    """If the run has heat maps, draw their toggle and key, and return the pictures to show.

    The pictures are thumbnails, except for those of `originals`.
    """
    if not (has_heatmaps(run) and any(jpegs) and selection.toggle("Heat maps", "heatmaps", True)):
        return jpegs
    st.html(key_html())
    try:
        return [
            jpeg and with_heatmap(run, detection.used(run), hit, jpeg, hit in originals)
            for hit, jpeg in zip(hits, jpegs, strict=True)
        ]
    except UserError as error:
        st.caption(text.prose(f"No heat maps: {error}"))
        return jpegs


def download(
    run: RunResults,
    series: Series,
    found: SampleList,
    title: str,
    reading: str,
    name: str,
    also: Series | None = None,
) -> None:
    """Draw a heading with a button that downloads the list as NAME.csv."""

    def rows() -> Iterator[Sequence[object]]:
        for hit, *facts in samples.describe(run, found.hits(run), series.member):
            other = [samples.score_of(run, also, hit.dataset, hit.sample)] if also else []
            yield *hit, *other, *facts

    scores = [series.score]
    if also:
        scores.append(also.score if also.score != series.score else f"{also.score}_{also.member}")
    header = ("dataset", "sample", *scores, "source", "label", "prediction")
    output.section(title, reading, name, header, rows)


def _nearest(run: RunResults, hits: Sequence[Hit]) -> dict[Hit, list[Neighbour]]:
    """Return the nearest training images of each hit that is in an unlabelled dataset."""
    found: dict[Hit, list[Neighbour]] = {}
    try:
        for name in run.named("unlabelled"):
            if own := [hit for hit in hits if hit.dataset == name]:
                neighbours = nearest_training_images(run, name, [hit.sample for hit in own])
                found.update(zip(own, neighbours, strict=True))
    except UserError as error:
        st.caption(text.prose(str(error)))
    return found


def _why_no_pictures(run: RunResults, has_some: bool) -> str:
    if not run.record.has_networks and not has_some:
        return (
            "No pictures: imported results have none, and scored ones keep theirs in "
            f"{run.store.files.root.name}, beside the database."
        )
    return (
        f"{'Some pictures are left out' if has_some else 'No pictures'}: their files in "
        f"{run.store.files.root.name}, beside the database, are missing or damaged. "
        f"Make them again: `{command('score', run.name)}`"
    )


def _picture(jpeg: bytes | None, source: str) -> str:
    if jpeg is None:
        return ""
    data = base64.b64encode(jpeg).decode()
    return f'<img src="data:image/jpeg;base64,{data}" alt="{escape(source)}">'


def _tile(row: SampleInfo, jpeg: bytes | None, flagged: bool, nearest: Sequence[Neighbour]) -> str:
    lines = [f"{row.hit.dataset} #{row.hit.sample}"]
    lines += [f"is {row.label}"] if row.label else []
    lines += [f"seen as {row.prediction}"] if row.prediction else []
    source = escape(row.source)
    name = f'<div class="ood-name" title="{source}"><bdi>{source}</bdi></div>'
    small = "".join(_picture(each.jpeg, each.source) for each in nearest)
    return (
        f'<div class="ood-sample{" flagged" if flagged else ""}">{_picture(jpeg, row.source)}'
        f"<div><b>{text.value(row.hit.value)}</b>{' flagged' if flagged else ''}</div>"
        f"{''.join(f'<div>{escape(line)}</div>' for line in lines)}"
        f"{'' if jpeg and not nearest else name}"
        f'<div class="ood-nearest">{small}</div></div>'
    )


def _open_chosen(run: RunResults, series: Series, tiles: Mapping[Hit, bytes | None]) -> None:
    match selection.get("sample"):
        case [dataset, number] if run.has(dataset, series) and number.isdecimal():
            value = samples.score_of(run, series, dataset, int(number[:12]))
            if value is not None:
                hit = Hit(dataset, int(number), value)
                _detail(run, hit, next((v for k, v in tiles.items() if k[:2] == hit[:2]), None))
                return
    selection.keep("sample")


@st.dialog("One image", width="large", on_dismiss=lambda: selection.put("sample"))
def _detail(run: RunResults, hit: Hit, tile: bytes | None) -> None:
    """`tile` is its picture in the gallery, which is shown too if it has a heat map."""
    [row], [jpeg] = samples.describe(run, [hit], None), samples.pictures(run, [hit])
    names, rows = _detail_table(run, samples.detail(run, hit.dataset, hit.sample))
    left, right = st.columns([1, 4], gap="medium")
    with left:
        facts = [f"{hit.dataset} #{hit.sample}", *([f"is {row.label}"] if row.label else [])]
        lines = "".join(f"<p>{escape(fact)}</p>" for fact in (*facts, row.source))
        shown = "".join(_picture(each, row.source) for each in dict.fromkeys([jpeg, tile]))
        st.html(f'<div class="ood-sample">{shown}{lines}</div>')
    with right:
        for neighbours in _nearest(run, [hit]).values():
            st.markdown("**The nearest training images**")
            tiles = "".join(
                f'<div class="ood-sample">{_picture(each.jpeg, each.source)}'
                f"<p>{escape(each.label or '')}<br>{escape(each.source)}</p></div>"
                for each in neighbours
            )
            st.html(f'<div class="ood-neighbours">{tiles}</div>')
        output.titled_table(
            "Every member's view",
            "Higher scores mean more OOD.",
            "sample",
            {"": None} | dict.fromkeys(names, lambda v: v if isinstance(v, str) else text.value(v)),
            rows,
        )


def _detail_table(run: RunResults, found: Detail) -> tuple[list[str], list[Sequence[object]]]:
    """The headings and rows of one sample's table. An average goes in its member score's row."""
    members = sorted(m for m in {*found.predictions, *(s.member for s in found.scores)} if m)
    rows: list[Sequence[object]] = []
    if found.predictions:
        ensemble, *single = (found.predictions.get(m, (None, None)) for m in (None, *members))
        for place, name in enumerate(("Prediction", "Its probability")):
            rows.append((name, ensemble[place], None, *(each[place] for each in single)))
    for score in sorted(run.labels, key=lambda score: bool(run.members(score))):
        average = run.average_of(score)
        values = [
            found.scores.get(Series(score)),
            found.scores.get(Series(average)) if average else None,
            *(found.scores.get(Series(score, member)) for member in members),
        ]
        in_another_row = run.averaged(score) in run.labels or score in run.repeats
        if not in_another_row and any(value is not None for value in values):
            rows.append((run.labels[score], *values))
    if run.repeats:
        return ["Member 1"], [(row[0], row[-1]) for row in rows if row[-1] is not None]
    return ["Ensemble", "Members' average", *(f"Member {member}" for member in members)], rows
