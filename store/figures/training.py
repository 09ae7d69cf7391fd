"""Training curves."""

from collections.abc import Sequence
from dataclasses import astuple, fields

from store.figures.canvas import Chart, axis, drawing, percent_axis
from store.figures.colours import nth
from store.records import Epoch

_QUANTITIES = {
    "loss": "Training loss",
    "accuracy": "Training accuracy",
    "learning_rate": "Learning rate",
    "undef_bias": "Undefined-class bias c",
}


def quantities(epochs: Sequence[Epoch]) -> list[str]:
    """The fields of `Epoch` that a training recorded."""
    return [field for field in _QUANTITIES if getattr(epochs[0], field) is not None]


def training_curve(run: str, epochs: Sequence[Epoch], quantity: str) -> Chart:
    """One quantity over the epochs, with a line for each chain."""
    chains: dict[int, list[Epoch]] = {}
    for epoch in epochs:
        chains.setdefault(epoch.chain, []).append(epoch)
    traces = [
        {
            "type": "scatter",
            "mode": "lines" if len(found) > 12 else "lines+markers",
            "name": f"Chain {chain}",
            "x": [each.epoch for each in found],
            "y": [getattr(each, quantity) for each in found],
            "line": {"color": nth(chain - 1), "width": 1.8},
        }
        for chain, found in chains.items()
    ]
    few, title = max(epoch.epoch for epoch in epochs) <= 12, _QUANTITIES[quantity]
    return Chart(
        f"Training of {run}",
        title,
        "A chain is one independent training. Accuracy is on the augmented training batches.",
        drawing(
            traces,
            300,
            xaxis=axis("Epoch", dtick=1) if few else axis("Epoch"),
            yaxis=percent_axis(title) if quantity == "accuracy" else axis(title),
        ),
        [field.name for field in fields(Epoch)],
        lambda: map(astuple, epochs),
    )
