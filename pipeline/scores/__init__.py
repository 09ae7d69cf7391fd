"""The scores: one file for each score or family of scores. Nothing here reads or writes a file.

`declaration.py` says how to declare one. The command line builds its flags from these files,
so they import torch only inside functions and for annotations.
"""

__all__: list[str] = []
