"""The package's optional dependencies, and the command that installs each."""

import shlex

EXTRAS = {
    "timm": ["timm>=1.0.15"],
    "video": ["av>=17.1"],
    "figures": ["kaleido>=1.1"],
    "hf": ["transformers>=5.4"],
    "onnx": ["onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.6"],
}
"""As in pyproject.toml. They are repeated here, since a source tree has no package metadata."""


def install_line(extra: str) -> str:
    """The pip command for an extra. It names the libraries, since this package is on no index.

    >>> install_line("hf")
    "pip install 'transformers>=5.4'"
    """
    return shlex.join(["pip", "install", *EXTRAS[extra]])
