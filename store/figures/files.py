"""Charts as SVG, PDF or PNG files, drawn by Kaleido in a Chrome without a window."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from store.errors import UserError
from store.extras import install_line
from store.figures.canvas import WIDTH, Chart

_SECONDS_TO_START, _SECONDS_TO_CLOSE = 60, 10


class CannotDrawError(UserError):
    """Kaleido or its browser is missing, or does not work."""


def drawn(wanted: Sequence[tuple[Chart, str]]) -> list[bytes]:
    """The contents of a file for each chart, in the format given with it."""
    if not wanted:
        return []
    if find_spec("kaleido") is None:
        raise CannotDrawError(f"Figures as files need Kaleido: run `{install_line('figures')}`.")
    from kaleido.errors import ChromeNotFoundError

    # On a thread of its own, since a notebook's is running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, _draw(wanted)).result()
        except ChromeNotFoundError as error:
            raise CannotDrawError(
                "Figures as files need Chrome or Chromium. Install one, or run kaleido_get_chrome."
            ) from error
        except Exception as error:  # the errors of Kaleido and its browser have no common base
            cause = str(next(iter(error.args), "")).partition("\n")[0].rstrip(". ")
            raise CannotDrawError(
                "Figures as files need a Chrome that starts, and this one failed "
                f"({cause or type(error).__name__}). Name another in $BROWSER_PATH."
            ) from error


async def _draw(wanted: Sequence[tuple[Chart, str]]) -> list[bytes]:
    from kaleido import Kaleido

    files = []
    # MathJax would be fetched from the network.
    kaleido = Kaleido(mathjax=False)
    try:
        await asyncio.wait_for(kaleido.open(), _SECONDS_TO_START)
        for chart, form in wanted:
            figure = chart.figure()
            size = {"width": WIDTH, "height": figure.layout.height}
            files.append(await kaleido.calc_fig(figure.to_dict(), opts={"format": form, **size}))
    finally:
        # Once cancelled, it kills a browser that does not answer.
        await asyncio.wait_for(kaleido.close(), _SECONDS_TO_CLOSE)
    return files
