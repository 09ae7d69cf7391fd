"""The kinds of file beside a store's database, and the ways in which one is damaged."""

import re

_OUTPUTS, _SCORES = r"\w+/\w+/\d+\.", r"data/\w+/scores/\w+/"

KINDS = {
    "logits": rf"data/{_OUTPUTS}logits\.npy",
    "features": rf"data/{_OUTPUTS}features\.npy",
    "patch distances": rf"(data|fit)/{_OUTPUTS}patch_distances-\w+\.npy",
    "patch sample": rf"fit/{_OUTPUTS}patch_sample\.npy",
    "thumbnails": r"data/\w+/pictures/\d+\.arrow",
    "perturbed values": rf"data/{_OUTPUTS}\w+-[\w-]+\.npy",
    "neighbours": r"data/\w+/neighbours-\w+\.npy",
    "neighbours' names": r"data/\w+/neighbours-\w+\.json",
    "subsets' scores": rf"{_SCORES}subsets\.npy",
    "subsets' names": rf"{_SCORES}subsets\.json",
    "rounding": rf"{_SCORES}rounding\.json",
    "pending columns": rf"{_SCORES}pending/[\w-]+\.npy",
    "pending names": rf"{_SCORES}pending/(ensemble|member-\d+)\.json",
    "pending findings": rf"{_SCORES}pending/(classification\.json|member-\d+\.findings)",
    "fit logits": rf"fit/{_OUTPUTS}logits\.npy",
    "fit features": rf"fit/{_OUTPUTS}features\.npy",
    "fit digests": r"fit/\w+/pictures/\d+\.arrow",
    "fit labels": r"fit/\w+/labels-\w+\.npy",
    "fitted sums": r"fit/\w+/\w+/fit-\w+\.(npz|safetensors)",
    "fitted state": r"fit/\w+/\w+/(?!fit-)[\w-]+\.npz",
    "signatures": r"seen/\w+\.npy",
    "quantised network": r"int8/\w+\.npz",
    "weights": r"weights/\w+\.safetensors",
    "head": r"weights/\w+\.head\.safetensors",
    "trained weights": r"training/\w+/chain-\d+/epoch-\d+\.safetensors",
    "trained weights' hash": r"training/\w+/chain-\d+/epoch-\d+\.json",
    "training history": r"training/\w+/chain-\d+/history\.json",
    "training state": r"training/\w+/chain-\d+/state\.pt",
    "network's code": r"code/\w+/nets\.py",
    "code's data": r"code/\w+/width\.txt",
    "code's list of data": r"code/\w+/kept-data\.json",
    "score's code": r"code/\w+/own\.py",
    "score's list of files": r"code/[\w-]+\.reads\.json",
    "stored module": r"code/\w+\.module",
    "model's config": r"code/\w+\.hf\.json",
    "paired tests": r"paired_tests\.json",
    "list of obsolete files": r"obsolete\.json",
    "lock": r"locks/\w+\.lock",
}
"""By their path from the run's folder."""

REBUILT = {
    *("logits", "features", "thumbnails", "subsets' scores", "subsets' names", "rounding"),
    *("fit logits", "fit features", "fit digests", "fit labels"),
    *("patch distances", "patch sample"),
}
"""The kinds that a bare `score` must notice and write again."""

WAYS = ("cut", "garbled", "deleted")


def kind_of(path):
    """None for a file of no known kind."""
    inner = re.sub(r".*\.files/(runs/\w+/)?", "", path.as_posix())
    return next((kind for kind, pattern in KINDS.items() if re.fullmatch(pattern, inner)), None)


def damage(path, way, generator, header_only=False):
    """Damage a file in place, so that its hard links share the damage."""
    content = bytearray(path.read_bytes())
    if way == "deleted":
        path.unlink()
    elif way == "cut":
        path.write_bytes(content[: generator.randrange(max(1, len(content)))])
    else:
        content = content or bytearray(1)
        start = generator.choice(_header(path, content) if header_only else range(len(content)))
        for place in range(start, min(start + generator.choice([1, 8]), len(content))):
            content[place] ^= generator.randrange(128, 256)
        path.write_bytes(content)


def _header(path, content):
    """The places at which a file without a checksum can be told from a whole one."""
    if path.suffix == ".arrow":  # which is read from its end
        return range(len(content) - 6, len(content))
    return range({".npy": 60, ".safetensors": 60}.get(path.suffix, len(content)))
