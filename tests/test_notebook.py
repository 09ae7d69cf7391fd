"""The example notebook, in a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def test_it_runs_and_shows_tables_figures_and_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    bars = [each.data["text/html"] for each in cells[0].outputs if "data" in each]
    assert bars
    assert all('<progress value="1.0000">' in bar for bar in bars)
    for cell in cells[1:]:
        shown = cell.outputs[-1].data
        assert "<table" in shown.get("text/html", "") or "application/vnd.plotly.v1+json" in shown
