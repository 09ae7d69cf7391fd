"""Figure builders: data in, Plotly figure out."""
