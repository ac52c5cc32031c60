"""The picture of validation losses by stage and autoregressive position."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reeltune.training.scores import Cell

MOST_LABELLED_POSITIONS = 16


def draw_heat_map(cells: Sequence[Cell], path: Path) -> None:
    losses = {(cell["stage"], cell["position"]): cell["loss"] for cell in cells}
    stages, positions = (range(int(max(place)) + 1) for place in zip(*losses, strict=True))
    grid = [[losses.get((stage, position), float("nan")) for position in positions] for stage in stages]

    figure = Figure(
        figsize=(2.5 + 0.6 * min(len(positions), 20), 1.4 + 0.6 * len(stages)), layout="constrained"
    )
    axes = figure.subplots()
    image = axes.imshow(grid, aspect="auto")
    axes.set(title="Validation loss", xlabel="position (latent frame)", ylabel="stage", yticks=stages)
    axes.xaxis.set_major_locator(MaxNLocator(MOST_LABELLED_POSITIONS, integer=True, min_n_ticks=1))
    figure.colorbar(image)
    if len(positions) <= MOST_LABELLED_POSITIONS:
        for (stage, position), loss in losses.items():
            colour = "black" if image.norm(loss) > 0.6 else "white"
            axes.text(position, stage, f"{loss:.3f}", color=colour, ha="center", va="center", fontsize=8)
    figure.savefig(path, dpi=120, metadata={"Software": None})
