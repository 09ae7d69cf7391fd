"""The scores: one file for each algorithm, which declares it. Nothing here reads or writes a file.

`declaration.py` says how to declare one. `--help` imports these files to build the scores' flags,
so they import torch only inside functions and for annotations.
"""

__all__: list[str] = []
