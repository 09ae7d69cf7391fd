"""Making an ensemble of one network: by dropout, a Laplace posterior, or views of the image."""

__all__: list[str] = []
