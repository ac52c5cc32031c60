"""The picture of validation losses by stage and autoregressive position."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reeltune.training.scores import Row

MOST_LABELLED_POSITIONS = 16


def draw_heat_map(rows: Sequence[Row], path: Path) -> None:
    """`rows` come from `scores.by_position`."""
    stages, positions = range(len(rows[0]) - 1), range(len(rows))
    grid = [[row[f"stage_{stage}"] for row in rows] for stage in stages]

    figure = Figure(
        figsize=(2.5 + 0.6 * min(len(positions), 20), 1.4 + 0.6 * len(stages)), layout="constrained"
    )
    axes = figure.subplots()
    image = axes.imshow(grid, aspect="auto")
    axes.set(title="Validation loss", xlabel="position (latent frame)", ylabel="stage", yticks=stages)
    axes.xaxis.set_major_locator(MaxNLocator(MOST_LABELLED_POSITIONS, integer=True, min_n_ticks=1))
    figure.colorbar(image)
    lowest, highest = image.get_clim()
    if len(positions) <= MOST_LABELLED_POSITIONS:
        for stage, position in itertools.product(stages, positions):
            loss = grid[stage][position]
            colour = "black" if loss > lowest + 0.6 * (highest - lowest) else "white"
            axes.text(position, stage, f"{loss:.3f}", color=colour, ha="center", va="center", fontsize=8)
    figure.savefig(path, dpi=120, metadata={"Software": None})
