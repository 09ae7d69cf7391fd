"""Importing logits, features (`logits`) and scores (`scores`) that were computed elsewhere."""

__all__: list[str] = []
