"""From images, labelled or all normal, to a calibrated detector, by chaining the other jobs."""

__all__: list[str] = []
