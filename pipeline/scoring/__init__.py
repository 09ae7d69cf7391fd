"""The scoring job: run the networks on images, compute the scores and store them.

Start with `job`, which calls `plan`, `forward`, `derive` and `publish` in that order.
"""

__all__: list[str] = []
