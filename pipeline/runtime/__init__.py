"""Runs a bundle with NumPy, Pillow and onnxruntime alone: decoding, preprocessing and verdicts.

`export` copies this package into each bundle, so its imports are relative. The rest of `pipeline`
decodes and preprocesses with it too. A few modules only re-export one of `store`, whose source
takes their place in a bundle (see `pipeline.bundles.standalone`).
"""

__all__: list[str] = []
