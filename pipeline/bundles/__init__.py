"""Bundles: a calibrated detector in one folder, which runs without the store.

`module` is the detector as one `nn.Module`. `export` writes it as a `program`, an `onnx_model` and
the parts for a `rebuild`, and adds the `standalone` files. `loading` opens a bundle with
`pipeline.runtime`, or else as a `torch_bundle`, and `detector` runs it on images.

`loading` and `detector` import torch, pandas and pyarrow only when they are needed.
"""

__all__: list[str] = []
