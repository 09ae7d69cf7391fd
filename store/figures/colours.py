"""The colour, marker and dash of each dataset, score and category, on every chart."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from store.analysis.run_results import dataset_names, score_families
from store.db.reader import Store
from store.records import CALIBRATION, ID

BLUE, RED, GREY = "#2F86CE", "#C01810", "#8A8F98"

# Each was picked to lie far from the earlier ones in OKLab, for normal vision and for all three
# kinds of dichromacy, among the colours that show on both white and near-black. Only one is blue.
PALETTE = (
    BLUE, "#E69F00", "#40C890", RED, "#785098", "#007058", "#D0A0F8", "#F05810", "#905040",
    "#A8A060", "#A0C060", "#E06880", "#68B0A8", "#7048C8", "#B87858", "#F898D0", "#689000",
    "#B84878", "#906898", "#A890F8", "#B02080", "#808840", "#D8A888", "#586800", "#A06838",
    "#E888E0", "#C06070", "#C89080", "#F080B0", "#D090C8", "#E08840", "#508040", "#D04090",
    "#A84858", "#9038B0", "#70A840",
)  # fmt: skip
SAFE_COLOURS = 8
"""A colour-blind reader can tell this many apart. Further ones need their marker or dash too."""

SCORE_SCALE = ((0, "#5A4BC8"), (0.5, "#D0508A"), (1, "#F0B000"))
"""From low to high scores. It brightens steadily, so that it can be read without its hues."""

# Colours that share a marker are far apart: a change to either list must keep that so.
_SYMBOLS = (
    "circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star", "cross", "bowtie",
    "hourglass", "triangle-left",
)  # fmt: skip
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_FIRST_SCORES = (
    "ens_entropy", "entropy", "fused", "mutual_information", "energy", "knn", "ens_msp",
    "mahalanobis_norm", "msp", "nci", "gen", "fdbd", "vim", "max_logit",
)  # fmt: skip
"""The scores that are most often drawn together get the most distinct colours."""


def nth_colour(place: int) -> str:
    """Return the palette's colour at an index, wrapping around."""
    return PALETTE[place % len(PALETTE)]


def nth_symbol(place: int) -> str:
    """Return the Plotly marker that goes with `nth_colour`."""
    return _SYMBOLS[place % len(_SYMBOLS)]


def nth_dash(place: int) -> str:
    """Return a Plotly dash pattern, solid first. After the named ones, each has one more dot."""
    if place < len(_DASHES):
        return _DASHES[place]
    return "9px,3px" + ",2px,3px" * (place - len(_DASHES) + 2)


def faded(colour: str, opacity: float) -> str:
    """A #RRGGBB colour made translucent."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity:.2f})"


class Colours:
    """One colour and marker for each dataset and score, the same on every page and in both themes.

    `id` is the only blue dataset. A member score shares its colour and marker with its average.
    """

    def __init__(self, datasets: Sequence[str], families: Mapping[str, str]) -> None:
        """`families` maps each average to its member score, and any other score to itself."""
        self._datasets = {name: place for place, name in enumerate([ID, *datasets])}
        ordered = dict.fromkeys([*_FIRST_SCORES, *families.values()])
        places = {family: place for place, family in enumerate(ordered)}
        self._scores = {score: places[family] for score, family in families.items()}

    def dataset(self, name: str) -> str:
        if name == CALIBRATION or name not in self._datasets:
            return GREY
        place, others = self._datasets[name], PALETTE[1:]
        return others[(place - 1) % len(others)] if place else BLUE

    def dataset_symbol(self, name: str) -> str:
        return nth_symbol(self._datasets.get(name, -1))

    def dataset_dash(self, name: str) -> str:
        """Return the dash of a dataset's line, which is solid for the safe colours."""
        return nth_dash(self._datasets.get(name, 0) // SAFE_COLOURS)

    def score(self, name: str) -> str:
        return nth_colour(self._scores[name]) if name in self._scores else GREY

    def score_symbol(self, name: str) -> str:
        return nth_symbol(self._scores.get(name, 0))


@lru_cache(maxsize=1)
def colours_of(store: Store) -> Colours:
    """Return a store's colours. Adding runs or datasets does not change existing colours."""
    return Colours(dataset_names(store), score_families(store))
