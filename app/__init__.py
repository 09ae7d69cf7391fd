"""The Streamlit dashboard."""

__all__: list[str] = []
