"""The parts that pages share: the store, the selection, pickers, charts and tables."""
