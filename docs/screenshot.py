"""Make docs/dashboard.png from the demo's store. It needs Chromium and the `test` extra.

ood-pipeline demo --db demo.duckdb
python -m docs.screenshot demo.duckdb
"""

import argparse
import io
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.app.server import CHROMIUM_FLAGS, dashboard, find_chromium, settle

TARGET = Path(__file__).with_name("dashboard.png")
WIDTH, HEIGHT, GAP = 1366, 860, 8
DATASETS = "dataset=held-out-digits&dataset=photo-patches"
VIEWS = (
    ("?metric=fpr95", "light"),
    ("curves?score=avg_energy&score=ens_entropy&log_rate=1&" + DATASETS, "dark"),
    ("threshold?score=avg_energy&" + DATASETS, "dark"),
    ("samples?samples=nearest&score=avg_energy&" + DATASETS, "light"),
)


def main() -> None:
    """Photograph four pages, and join them two by two."""
    parser = argparse.ArgumentParser(description="Make the README's screenshot.")
    parser.add_argument("database", type=Path)
    database = parser.parse_args().database.resolve(strict=True)
    sheet = Image.new("RGB", (2 * WIDTH + GAP, 2 * HEIGHT + GAP), "#888888")
    with dashboard(database) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        for place, (path, theme) in enumerate(VIEWS):
            page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}, color_scheme=theme)
            page.goto(f"{address}/{path}", wait_until="networkidle")
            settle(page)
            row, column = divmod(place, 2)
            picture = Image.open(io.BytesIO(page.screenshot(animations="disabled")))
            sheet.paste(picture, (column * (WIDTH + GAP), row * (HEIGHT + GAP)))
            page.close()
        browser.close()
    # A palette makes the file a third of the size.
    sheet.quantize(256, Image.Quantize.FASTOCTREE).save(TARGET, optimize=True)


if __name__ == "__main__":
    main()
