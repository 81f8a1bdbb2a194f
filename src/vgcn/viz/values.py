"""Plots of an image with its regions coloured by user-supplied values."""

import math
from typing import TYPE_CHECKING

import numpy as np

from vgcn.viz.classes import get_class_colours
from vgcn.viz.overlay import to_rgb

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

    from vgcn.geometry.voronoi import VoronoiDiagram
    from vgcn.storage.run_length_encoding import RunLengthArray

MAX_SIDE_PIXELS = 1200  # Larger images are subsampled.
OPACITY = 0.7
MAX_CLASSES = 20  # Integers with more distinct values are treated as continuous.


def draw_values(
    image: np.ndarray | None,
    labels: np.ndarray | RunLengthArray,
    diagram: VoronoiDiagram,
    region_count: int,
    values: ArrayLike,
    ax: Axes | None,
) -> Axes:
    """Colour each region by its value, over the greyscale image. NaN values are transparent."""
    values = np.asarray(values.numpy(force=True) if hasattr(values, "detach") else values)  # type: ignore[union-attr]
    if values.shape not in ((region_count,), (region_count, 1), (region_count, 3)):
        raise ValueError(
            f"values must have a number, a name or an RGB row for each of {region_count} regions, "
            f"but has shape {values.shape}."
        )
    ax = ax or create_axes()
    colours = _map_values_to_colours(values.ravel() if values.size == region_count else values, ax)
    draw_overlay(ax, image, labels, diagram, colours)
    return ax


def create_axes() -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def make_display_image(image: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Return ``image`` as RGB in 0..1, at ``shape`` subsampled to at most MAX_SIDE_PIXELS."""
    size = tuple(math.ceil(side / _compute_stride(shape)) for side in shape[::-1])
    return to_rgb(image, size) / 255


def show_image(ax: Axes, rgb: np.ndarray, shape: tuple[int, ...]) -> None:
    height, width = shape
    ax.imshow(rgb, extent=(0, width, height, 0), interpolation="auto")
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()


def draw_overlay(
    ax: Axes,
    image: np.ndarray | None,
    labels: np.ndarray | RunLengthArray,
    diagram: VoronoiDiagram,
    colours: np.ndarray,
) -> None:
    """Blend the K x 4 RGBA ``colours`` over the greyscale image, and draw the region outlines."""
    from matplotlib.collections import LineCollection

    stride = _compute_stride(diagram.shape)
    rgba = np.vstack([colours, np.zeros(4)])[labels[::stride, ::stride]]
    background = 0.25 + 0.6 * make_display_image(image, diagram.shape).mean(axis=2, keepdims=True)
    show_image(ax, background + rgba[..., 3:] * (rgba[..., :3] - background), diagram.shape)
    lines = list(diagram.vertices[diagram.edges])
    ax.add_collection(LineCollection(lines, colors="black", alpha=0.25, linewidths=0.4))


def _compute_stride(shape: tuple[int, ...]) -> int:
    return math.ceil(max(shape) / MAX_SIDE_PIXELS)


def _map_values_to_colours(values: np.ndarray, ax: Axes) -> np.ndarray:
    """Return an RGBA colour per region, and add the matching legend or colour bar to ``ax``."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.patches import Patch

    if values.ndim == 2:
        rgb = values / 255 if values.dtype.kind in "iu" else values
        return np.column_stack([rgb.clip(0, 1), np.ones(len(values))])
    classes, indices = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and len(classes) > MAX_CLASSES):
        colours = (mappable := ScalarMappable()).to_rgba(np.ma.masked_invalid(values))
        ax.figure.colorbar(mappable, ax=ax)
        return colours * (1, 1, 1, OPACITY)
    palette = get_class_colours(len(classes)) / 255
    patches = [Patch(color=colour) for colour in palette[:MAX_CLASSES]]
    names = list(map(str, classes.tolist()[:MAX_CLASSES]))
    for text in ax.legend(
        patches, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    ).texts:
        text.set_parse_math(False)
    return np.column_stack([palette[indices], np.full(len(values), OPACITY)])
