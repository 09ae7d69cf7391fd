"""From labelled images to a calibrated detector, by chaining the other jobs."""

__all__: list[str] = []
