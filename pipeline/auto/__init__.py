"""From labelled images to a calibrated detector, out of the ordinary jobs."""

__all__: list[str] = []
