"""From images to logits and features, and from those to scores."""

__all__: list[str] = []
