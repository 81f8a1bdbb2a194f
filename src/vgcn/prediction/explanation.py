"""Per-region attributions of a prediction, as numbers and as a figure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

import numpy as np

from vgcn.storage.files import PathLike, is_path, validate_suffix, write_atomically
from vgcn.storage.spreadsheets import open_csv_writer
from vgcn.viz.overlay import render_png
from vgcn.viz.values import create_axes, draw_overlay, make_display_image, show_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from vgcn.graphs.graph import Graph

EXPLANATION_SUFFIXES = (".png", ".svg", ".jpg", ".pdf", ".csv")
PANEL_WIDTH_INCHES = 4.0


@dataclass(eq=False, repr=False)
class Explanation:
    """The contribution of each region of an image to the probability of one class.

    `VGCNClassifier.explain` returns it.

    Attributes:
        label: The explained class.
        probability: The model's probability of ``label``.
        contributions: Of shape (regions,): what each region adds to the log-odds of ``label``,
            relative to a region with the mean features of the training set. A positive value is
            evidence for the class. For ``vgcn-attend``, these are the model's own region scores,
            and with two classes they sum to the log-odds.
        graph: The graph of the image. ``contributions[graph.labels]`` has a value per pixel.
        unfamiliar: Whether the image is out-of-distribution. None if the model has no detector.

    Examples:
        >>> import numpy as np, vgcn
        >>> graph = vgcn.image_to_graph(np.zeros((8, 8, 3), np.uint8), 4)
        >>> explanation = vgcn.Explanation("cat", 0.9, np.array([2.0, 0.5, -0.3, 0]), graph)
        >>> explanation.contributions[graph.labels].shape
        (8, 8)
    """

    label: str | int | float
    probability: float
    contributions: np.ndarray
    graph: Graph
    unfamiliar: bool | None = None

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the image in grey, with positive contributions in red and negative ones in blue.

        Args:
            ax: The Matplotlib axes to draw on. None creates a new figure.

        Returns:
            The axes.

        Raises:
            ValueError: If ``graph`` has no label map.

        Examples:
            >>> import numpy as np, vgcn
            >>> from matplotlib.figure import Figure
            >>> graph = vgcn.image_to_graph(np.zeros((8, 8, 3), np.uint8), 4)
            >>> explanation = vgcn.Explanation("cat", 0.9, np.array([2.0, 0.5, -0.3, 0]), graph)
            >>> ax = explanation.plot(Figure().subplots())
        """
        from matplotlib import colormaps

        ax = ax or create_axes()
        normalized = self.contributions / self._max_magnitude
        colours = colormaps["bwr"](np.sign(normalized) / 2 + 0.5)
        colours[:, 3] = 0.75 * abs(normalized)
        outlines = self.graph.outlines  # Raises ValueError if the graph has no label map.
        assert self.graph.labels is not None
        draw_overlay(ax, self.graph.image, self.graph.labels, outlines, colours)
        return ax

    def save(self, file: PathLike | IO[bytes], format: str = "png", *, bare: bool = False) -> None:
        """Write a figure of the image and its overlay, or write the contributions as a table.

        Args:
            file: A binary file object, or a path whose suffix selects the format: .png, .svg,
                .jpg or .pdf for the figure, or .csv for one row per region.
            format: The figure format if ``file`` is a file object.
            bare: Whether to omit the title and the colour bar.

        Raises:
            ValueError: If the suffix of ``file`` is not supported.

        Examples:
            >>> import numpy as np, pathlib, vgcn
            >>> graph = vgcn.image_to_graph(np.zeros((8, 8, 3), np.uint8), 4)
            >>> explanation = vgcn.Explanation("cat", 0.9, np.array([2.0, 0.5, -0.3, 0]), graph)
            >>> explanation.save("contributions.csv")
            >>> pathlib.Path("contributions.csv").read_text("utf-8-sig").splitlines()[0]
            'region,x,y,contribution'
        """
        if not is_path(file):
            self._save_figure(file, format, bare)
        elif (suffix := validate_suffix(file, EXPLANATION_SUFFIXES)) == ".csv":
            rows = zip(self.graph.full_pos.tolist(), self.contributions.tolist(), strict=True)
            with open_csv_writer(file, ["region", "x", "y", "contribution"]) as write_row:
                for region, (position, contribution) in enumerate(rows):
                    write_row([region, *position, contribution])
        else:
            with write_atomically(file) as temporary_path:
                self._save_figure(temporary_path, suffix[1:], bare)

    def _save_figure(self, file: PathLike | IO[bytes], format: str, bare: bool = False) -> None:
        from matplotlib.cm import ScalarMappable
        from matplotlib.colors import CenteredNorm
        from matplotlib.figure import Figure

        shape = self.graph.shape
        width = 2 * PANEL_WIDTH_INCHES
        height = PANEL_WIDTH_INCHES * min(max(shape[0] / shape[1], 0.25), 2)
        figure = Figure(
            (width, height) if bare else (width + 1, height + 0.4), layout="constrained"
        )
        image_axes, overlay_axes = figure.subplots(1, 2)
        show_image(image_axes, make_display_image(self.graph.image, shape), shape)
        self.plot(overlay_axes)
        if not bare:
            warning = ", but the image is unfamiliar" if self.unfamiliar else ""
            figure.suptitle(f"{self.label} ({self.probability:.1%}){warning}", parse_math=False)
            scale = ScalarMappable(CenteredNorm(halfrange=self._max_magnitude), "bwr")
            figure.colorbar(scale, ax=overlay_axes, label="contribution to the log-odds")
        figure.savefig(file, format=format, dpi=70 if bare else 140)

    @property
    def _max_magnitude(self) -> float:
        return float(np.abs(self.contributions).max()) or 1.0

    def _repr_png_(self) -> bytes | None:
        return None if self.graph.labels is None else render_png(self._save_figure)

    def __repr__(self) -> str:
        return (
            f"Explanation(label={self.label!r}, probability={self.probability:.3f}, "
            f"regions={len(self.contributions)})"
        )
