"""Bundles: a calibrated detector in one folder, which runs without the store.

`module` is the detector as one `nn.Module`. `export` writes it as a `program`, an `onnx_model` and
the parts for a `rebuild`. `loading` opens one of these, and `detector` runs it on images.
"""

__all__: list[str] = []
