"""Sources of images, and their decoding."""

__all__: list[str] = []
