"""The one set of Plotly figures, for the dashboard, the HTML report and `run.plot`."""

__all__: list[str] = []
