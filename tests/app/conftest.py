import pytest

from tests.app.server import CHROMIUM_FLAGS, find_chromium
from tests.synthetic import DATASETS, add_run, reference_scores

PATIENCE_MS = 120_000


class Made:
    """A store with two runs, and the arrays that went into the first."""

    def __init__(self, database):
        self.database = database
        others = {"blur": ("shift", 6.0, None), "calibration": ("calibration", 7.0, None)}
        made = add_run(database, "first", samples=400, datasets=DATASETS | others, pictures=True)
        add_run(database, "second", members=2, samples=50, seed=1)
        self.logits, self.labels = made["id"]
        self.scores = {name: reference_scores(logits) for name, (logits, _) in made.items()}

    def values(self, score, member=None):
        return {name: scores[score, member] for name, scores in self.scores.items()}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    return Made(tmp_path_factory.mktemp("dashboard") / "ood.duckdb")


@pytest.fixture(scope="module")
def browser():
    # Not for the session: Playwright keeps an event loop running, which other tests would meet.
    if not (executable := find_chromium()):
        pytest.skip("No Chromium: put `chromium` on PATH, or set OOD_TEST_CHROMIUM.")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=PATIENCE_MS)
    with api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        # One context, so that the browser fetches and compiles Streamlit's scripts once.
        context = chromium.new_context(viewport={"width": 1366, "height": 1000})
        context.set_default_timeout(PATIENCE_MS)
        yield context
        chromium.close()


@pytest.fixture
def page(browser):
    """A tab. It must meet no script error, and ask nothing of any other machine."""
    tab, faults = browser.new_page(), []
    local = ("http://127.0.0.", "data:", "blob:")
    tab.on("pageerror", faults.append)
    tab.on("request", lambda asked: asked.url.startswith(local) or faults.append(asked.url))
    yield tab
    tab.close()
    assert faults == []
