"""What a visitor does in a browser."""

import re
from urllib.parse import urlencode

import pytest

from app.menu import MENU
from tests.app.server import settle

expect = pytest.importorskip("playwright.sync_api").expect


def visit(page, site, path, **address):
    page.goto(f"{site[0]}/{path}?{urlencode(address, doseq=True)}")
    settle(page)


def go_to(page, title):
    job = next(job for job, pages in MENU.items() if title in [each.title for each in pages])
    page.get_by_test_id("stTopNavSection").filter(has_text=job, visible=True).last.click()
    page.get_by_test_id("stTopNavPopover").get_by_text(title, exact=True).click()
    expect(page.locator("h1")).to_have_text(title)
    settle(page)


def choose(page, name, option):
    page.locator(f".st-key-pick-{name} input").click()
    page.get_by_role("option", name=option, exact=True).click()


def row(page, table, first):
    starts = page.locator("td:first-child").filter(has_text=re.compile(f"^{re.escape(first)}$"))
    return page.locator(f'[data-table="{table}"] tr').filter(has=starts).first.locator("td")


def tile(page, label):
    return page.locator(f'[data-tile="{label}"] b')


def download(page, name):
    with page.expect_download() as started:
        page.locator(f".st-key-download-{name} button:visible").click()
    return started.value.path()


def drag(page, start, end):
    """Across the first chart, between two places given as shares of its width and height."""
    plot = page.locator(".nsewdrag").first.bounding_box()
    (x0, y0), (x1, y1) = (
        (plot["x"] + x * plot["width"], plot["y"] + y * plot["height"]) for x, y in (start, end)
    )
    page.mouse.move(x0, y0)
    page.mouse.down()
    page.mouse.move(x1, y1, steps=4)
    page.mouse.up()
