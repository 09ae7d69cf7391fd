"""One colour for each dataset and each score, the same on every page and in both themes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from store.analysis.run_results import dataset_names, score_families
from store.db.reader import Store
from store.records import CALIBRATION, ID

BLUE, GREY = "#2F86CE", "#8A8F98"

# After Okabe and Ito's and Tol's sets for colour-blind readers, without the colours that vanish
# on white or on near-black. Far down the list, hue alone no longer tells all of them apart.
_OTHERS = (
    "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#8E6BD8", "#999933", "#6CC3EE", "#B8456B",
    "#44BBAA", "#A9744F", "#EE8866", "#7788AA", "#C9B52E", "#AA4499", "#5E9C3A", "#F19CBB",
    "#3E7F8C", "#B3A2E8", "#C23B3B",
)  # fmt: skip
PALETTE = (BLUE, *_OTHERS)
_FIRST = ("ens_entropy", "entropy", "energy", "mutual_information")

DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")


class Colours:
    """A member score shares its colour with its average, and is drawn dashed or hatched."""

    def __init__(self, datasets: Sequence[str], families: Mapping[str, str]) -> None:
        """`families` gives an average's member score, and any other score itself."""
        self._datasets = {name: nth(place + 1) for place, name in enumerate(datasets)}
        self._datasets |= {ID: BLUE, CALIBRATION: GREY}
        places = {name: n for n, name in enumerate(dict.fromkeys([*_FIRST, *families.values()]))}
        self._scores = {score: nth(places[family]) for score, family in families.items()}

    def dataset(self, name: str) -> str:
        return self._datasets.get(name, GREY)

    def score(self, name: str) -> str:
        return self._scores.get(name, GREY)


@lru_cache(maxsize=1)
def colours_of(store: Store) -> Colours:
    """The colours of a store's names. Names added later leave the earlier ones theirs."""
    return Colours(dataset_names(store), score_families(store))


def nth(place: int) -> str:
    """A colour for anything else that is counted from 0."""
    return PALETTE[place % len(PALETTE)]


def faded(colour: str, opacity: float) -> str:
    """A #RRGGBB colour made translucent."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity:.2f})"
