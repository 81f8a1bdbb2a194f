"""The paper's Figure 4: the Voronoi diagram in blue and the Delaunay graph in green."""

import math
from io import BytesIO
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from matplotlib.axes import Axes

    from vgcn.geometry.voronoi import VoronoiDiagram

FORMATS = ("png", "svg")

# Fraction of the dtype's range. An image whose 99th percentile is lower, as is common in
# fluorescence microscopy, is brightened.
DARK_THRESHOLD = 0.3
_VORONOI_COLOUR = "#1f6bff"
_DELAUNAY_COLOUR = "#12c93a"
_GENERATOR_COLOUR = "#ff3b30"
_CASING_COLOUR = (1.0, 1.0, 1.0, 0.55)  # Drawn under each line, for contrast with the image.

# Output size. It exceeds the default if regions would be smaller than _REGION_SIDE_PIXELS.
_DPI = 128  # A power of two, so that converting pixels to inches and back is exact.
_DEFAULT_SIDE_PIXELS = 840
_MAX_SIDE_PIXELS = 2400
_MIN_SIDE_PIXELS = 48
_REGION_SIDE_PIXELS = 48

_SEGMENTS_PER_PATH = 2_000  # Agg rejects a path that covers too many pixels.
_MAX_VECTOR_ITEMS = 100_000  # A layer with more items is rasterised in SVG output.


def draw_graph(
    image: NDArray[np.unsignedinteger] | None,
    pos: NDArray[np.floating],
    pairs: NDArray[np.integer],
    voronoi: VoronoiDiagram,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a graph over its image, in pixel coordinates with y pointing down.

    Args:
        image: H x W x C, uint8 or uint16 over the dtype's full range, or None for white. It is
            stretched over the diagram. Two bands are shown as their mean, and more than three as
            the first three.
        pos: K x 2 generators, as (x, y).
        pairs: E x 2 indices of the generators to join.
        voronoi: The diagram of the same image.
        ax: The target axes. By default, a new pyplot figure without margins.

    Returns:
        The axes.
    """
    height, width = voronoi.shape
    output_width, output_height = _compute_output_size(voronoi.shape, len(pos))
    if ax is None:
        import matplotlib.pyplot as plt

        inches_per_pixel = 6 / max(output_width, output_height)
        figure_size = output_width * inches_per_pixel, output_height * inches_per_pixel
        ax = plt.figure(figsize=figure_size).add_axes((0, 0, 1, 1))
    rgb = to_rgb(image, (min(width, output_width), min(height, output_height)))
    ax.imshow(
        rgb,
        extent=(0, width, height, 0),
        origin="upper",
        aspect=(output_height / height) / (output_width / width),
        # With "none", SVG output embeds the original pixels and requests pixelated scaling.
        interpolation="none" if max(height, width) < max(ax.bbox.size) else "antialiased",
    )
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()

    ax.apply_aspect()
    region_side_points = _compute_region_side(ax.bbox.size, len(pos)) * 72 / ax.figure.dpi
    line_width = min(region_side_points / 28, 2.0)
    pos = np.asarray(pos)
    _draw_segments(ax, voronoi.vertices[voronoi.edges], _VORONOI_COLOUR, line_width, "voronoi")
    _draw_segments(ax, pos[pairs], _DELAUNAY_COLOUR, 0.85 * line_width, "delaunay")
    ax.plot(
        *pos.T,
        linestyle="none",
        marker="o",
        markersize=4 * line_width,
        markerfacecolor=_GENERATOR_COLOUR,
        markeredgecolor="white",
        markeredgewidth=0.4 * line_width,
        rasterized=len(pos) > _MAX_VECTOR_ITEMS,
        gid="generators",
        zorder=3,
    )
    return ax


def save_graph(
    file: Path | IO[bytes],
    image: NDArray[np.unsignedinteger] | None,
    pos: NDArray[np.floating],
    pairs: NDArray[np.integer],
    voronoi: VoronoiDiagram,
    *,
    format: str,
) -> None:
    """Save the figure of ``draw_graph`` as "png" or "svg", regardless of the suffix of ``file``.

    A small image is enlarged by an integer factor and a large one is reduced, to at most 2,400
    pixels per side. A side shorter than 48 pixels is stretched to 48.
    """
    from matplotlib.figure import Figure

    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    width, height = _compute_output_size(voronoi.shape, len(pos))
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    draw_graph(image, pos, pairs, voronoi, ax=figure.add_axes((0, 0, 1, 1)))
    # Explicit bounding box and background arguments override the user's `savefig` settings.
    figure.savefig(
        file,
        format=format,
        dpi=_DPI,
        bbox_inches=figure.bbox_inches,
        facecolor="white",
        transparent=False,
    )


def render_png(draw: Callable[[IO[bytes], str], None]) -> bytes:
    """Return the bytes that ``draw(file, "png")`` writes, for display in a notebook."""
    draw(file := BytesIO(), "png")
    return file.getvalue()


def _compute_output_size(shape: tuple[int, int], n_regions: int) -> tuple[int, int]:
    """Return the output (width, height) in pixels for an image of ``shape`` (H, W)."""
    height, width = shape
    target_scale = max(
        _DEFAULT_SIDE_PIXELS / max(shape),
        1,
        _REGION_SIDE_PIXELS / _compute_region_side(shape, n_regions),
    )
    max_scale = _MAX_SIDE_PIXELS / max(shape)
    scale = max_scale if max_scale < 1 else min(round(target_scale), math.floor(max_scale))
    return max(round(width * scale), _MIN_SIDE_PIXELS), max(round(height * scale), _MIN_SIDE_PIXELS)


def _compute_region_side(shape: tuple[float, float], n_regions: int) -> float:
    """Return the side of a square with the mean area of a region."""
    return math.sqrt(shape[0] * shape[1] / max(n_regions, 1))


def _draw_segments(ax: Axes, segments: NDArray, colour: str, width: float, name: str) -> None:
    """Draw N x 2 x 2 segments as a few long paths, which is much faster than one path each."""
    from matplotlib.collections import PathCollection
    from matplotlib.path import Path as MplPath

    codes = np.tile([MplPath.MOVETO, MplPath.LINETO], _SEGMENTS_PER_PATH)
    batches = (
        segments[start : start + _SEGMENTS_PER_PATH].reshape(-1, 2)
        for start in range(0, len(segments), _SEGMENTS_PER_PATH)
    )
    paths = [MplPath(batch, codes[: len(batch)]) for batch in batches]
    for gid, stroke, stroke_width, zorder in (
        (f"{name}-casing", _CASING_COLOUR, 1.7 * width, 1),
        (name, colour, width, 2),
    ):
        layer = PathCollection(
            paths,
            facecolors="none",
            edgecolors=[stroke],
            linewidths=stroke_width,
            capstyle="round",
            snap=False,
            rasterized=len(segments) > _MAX_VECTOR_ITEMS,
            gid=gid,
            zorder=zorder,
        )
        ax.add_collection(layer, autolim=False)


def to_rgb(image: NDArray[np.unsignedinteger] | None, size: tuple[int, ...]) -> NDArray[np.uint8]:
    """Convert ``image`` to 8-bit RGB at ``size`` (width, height), and brighten it if it is dark."""
    from PIL import Image

    if image is None:
        return np.full((1, 1, 3), 255, np.uint8)
    if image.ndim != 3 or image.size == 0:
        raise ValueError(f"image must be H x W x C, got shape {image.shape}")
    if image.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"image must be uint8 or uint16, got {image.dtype}")

    # Strided subsampling bounds the cost for any image size; the box filter finishes the resize.
    bands = image[:: len(image) // size[1] or 1, :: image.shape[1] // size[0] or 1, :3]
    max_value = np.iinfo(bands.dtype).max
    low, high = np.quantile(bands[::4, ::4].max(axis=2), (0.01, 0.99))
    if low < high < DARK_THRESHOLD * max_value:
        bands = np.minimum(bands * np.float32(max_value / high), max_value).astype(bands.dtype)
    if bands.dtype == np.uint16:
        bands = (bands >> 8).astype(np.uint8)
    if bands.shape[2] < 3:
        bands = bands.mean(axis=2, dtype=np.float32).astype(np.uint8)
    return np.asarray(
        Image.fromarray(bands).resize((size[0], size[1]), Image.Resampling.BOX).convert("RGB")
    )
