"""The two engines that run a network: torch (`pytorch`) and onnxruntime (`onnx`).

`selection` chooses between them. `graphs` and `kernels` speed up torch. Each optimisation must gain
10% on a common job: see docs/performance.md. `int8` runs on onnxruntime what `quantisation` makes.
"""

__all__: list[str] = []
