"""Images, from where the user keeps them to batches of pixels.

`spec` parses a SOURCE, one of `formats` (or `in_memory`) lists its samples as a `Source`,
`selection` narrows and checks that, and `batches` decodes it into `Batch`es.
"""

__all__: list[str] = []
