"""Training curves."""

from collections.abc import Sequence
from dataclasses import astuple, fields

from store.figures.chart import Chart, axis, drawing, percent_axis
from store.figures.colours import SAFE_COLOURS, nth_colour, nth_dash
from store.records import Epoch

_QUANTITIES = {
    "loss": "Training loss",
    "accuracy": "Training accuracy",
    "validation_accuracy": "Validation accuracy",
    "learning_rate": "Learning rate",
    "undef_bias": "Undefined-class bias c",
}


def quantities(epochs: Sequence[Epoch]) -> list[str]:
    """List the fields of `Epoch` that this training recorded."""
    recorded = [
        name for name in _QUANTITIES if any(getattr(each, name) is not None for each in epochs)
    ]
    # Linear probes are fitted by L-BFGS, so they have no learning rate to plot.
    has_steps = any(each.learning_rate for each in epochs)
    return [name for name in recorded if has_steps or name != "learning_rate"]


def training_curve(run: str, epochs: Sequence[Epoch], quantity: str) -> Chart:
    """Plot a quantity, such as the loss, against the epoch, with a line for each chain."""
    chains: dict[int, list[Epoch]] = {}
    for epoch in epochs:
        if getattr(epoch, quantity) is not None:
            chains.setdefault(epoch.chain, []).append(epoch)
    traces = [
        {
            "type": "scatter",
            "mode": "lines" if len(found) > 12 else "lines+markers",
            "name": f"Chain {chain}",
            "x": [each.epoch for each in found],
            "y": [getattr(each, quantity) for each in found],
            "line": {
                "color": nth_colour(chain - 1),
                "dash": nth_dash((chain - 1) // SAFE_COLOURS),
                "width": 1.8,
            },
        }
        for chain, found in chains.items()
    ]
    few, title = max(epoch.epoch for epoch in epochs) <= 12, _QUANTITIES[quantity]
    return Chart(
        f"Training of {run}",
        title,
        "A chain is one independent training. Training accuracy is on the augmented batches, "
        "and validation accuracy on held-out images after each epoch.",
        drawing(
            traces,
            300,
            xaxis=axis("Epoch", dtick=1) if few else axis("Epoch"),
            yaxis=percent_axis(title) if quantity.endswith("accuracy") else axis(title),
        ),
        [field.name for field in fields(Epoch)],
        lambda: map(astuple, epochs),
    )
