"""Image sources: parsing a SOURCE, listing and selecting samples, and decoding batches.

A SOURCE text becomes a `SourceSpec` (`spec`). Its `Format` (`formats`) lists the samples in a
`Catalog`, `selection` turns that into a `Source`, and `batches` decodes it into `Batch`es.
"""

__all__: list[str] = []
