"""Rendering of predicted classes on class maps and video frames."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from vgcn.settings.units import format_length
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.viz.overlay import to_rgb

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SIDE_PIXELS = 1400
PANEL_INCHES = 6.0
PANEL_PIXELS = 1024  # About the width of a panel in the saved figure.
OPACITY = 0.65
OUTLINED_OPACITY = 0.15
MAX_LEGEND_CLASSES = 20
HATCH_PATTERN = "////"
OUTLINE_COLOUR = (31, 107, 255)


def get_class_colours(count: int, given: Sequence[Sequence[int]] | None = None) -> np.ndarray:
    """Return a ``count`` x 3 uint8 array of RGB colours: the ``given`` ones, or else defaults."""
    if given:
        return np.array(given, np.uint8)
    from matplotlib import colormaps

    colours = (
        colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])  # Saturated colours before pale ones.
        if count <= 20
        else colormaps["turbo"](np.arange(count) * 0.618034 % 1)  # Golden-ratio steps add contrast.
    )
    return np.round(255 * colours[:, :3]).astype(np.uint8)


def save_map(
    path: Path | IO[bytes],
    image: np.ndarray,
    labels: np.ndarray | RunLengthArray,
    classes: np.ndarray,
    colours: np.ndarray,
    captions: dict[int, str],
    *,
    hatched: tuple[np.ndarray, str] | None,
    pixel_size: float | None,
    format: str,
    outlined: bool = False,
) -> None:
    """Save a figure with the image on the left and its regions, coloured by class, on the right.

    Args:
        path: The output path or binary file.
        image: H x W x C pixels that cover the same area as ``labels``, at any resolution.
        labels: The label map, -1 outside the mask.
        classes: The class index of each region.
        colours: The RGB colour of each class, in 0..255.
        captions: The legend text by class index, in display order.
        hatched: A boolean mask of the regions to hatch, and its legend text.
        pixel_size: The width of a pixel of ``labels`` in microns, for the scale bar.
        format: A Matplotlib output format, such as "png".
        outlined: Whether to outline each region over the image, instead of filling it.
    """
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    step = math.ceil(max(labels.shape) / MAX_SIDE_PIXELS)
    zoom = max(PANEL_PIXELS // max(labels.shape), 1) if outlined else 1  # Keeps outlines thin.
    regions, colours = labels[::step, ::step].repeat(zoom, 0).repeat(zoom, 1), colours / 255
    legend_classes = list(captions)[:MAX_LEGEND_CLASSES]
    rgb = to_rgb(image, regions.shape[::-1]) / 255
    grey = rgb.mean(axis=2, keepdims=True)
    opacity = np.where(_find_outlines(regions), 1, OUTLINED_OPACITY) if outlined else OPACITY
    overlay = grey + (opacity * (regions >= 0))[..., None] * (colours[classes[regions]] - grey)

    aspect_ratio = min(max(labels.shape[0] / labels.shape[1], 0.25), 2)
    size = PANEL_INCHES * np.array([2 / max(aspect_ratio, 1), min(aspect_ratio, 1)]) + (3.2, 0)
    figure = Figure((size[0], max(size[1], 0.25 * (len(legend_classes) + 2))), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, pixels in zip(panels, (rgb, overlay), strict=True):
        axes.imshow(pixels)
        axes.set_axis_off()
        axes.autoscale(False)
    legend_colours = 0.75 + OPACITY * (colours - 0.75)
    handles = [
        Patch(facecolor=legend_colours[i], edgecolor="grey", linewidth=0.5) for i in legend_classes
    ]
    texts = [captions[i] for i in legend_classes]
    if hatched:
        _draw_hatching(panels[1], hatched[0][regions] & (regions >= 0))
        handles.append(
            Patch(facecolor="white", edgecolor="black", hatch=HATCH_PATTERN, linewidth=0.5)
        )
        texts.append(hatched[1])
    if pixel_size:
        _add_scale_bar(panels[0], regions.shape[1], pixel_size * step / zoom)
    legend = figure.legend(
        handles, [f" {text}" for text in texts], loc="outside right center", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, format=format, dpi=170, facecolor="white")


def _find_outlines(regions: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels that have another label nearby."""
    from scipy.ndimage import morphological_gradient

    return morphological_gradient(regions, size=4) > 0


def _draw_hatching(axes: Axes, mask: np.ndarray) -> None:
    padded = np.pad(mask, 1)  # Padding closes the contours at the image border.
    x, y = (np.arange(length) - 1 for length in padded.shape[::-1])
    axes.contourf(x, y, padded, [0.5, 1.5], colors=[(1, 1, 1, 0.3)], hatches=[HATCH_PATTERN])


def _add_scale_bar(axes: Axes, width: int, pixel_size: float) -> None:
    """Add the longest bar of (1, 2 or 5) * 10**n microns that fits in a third of ``width``."""
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar  # type: ignore[import-untyped]

    max_length = width * pixel_size / 3
    power = 10 ** math.floor(math.log10(max_length))
    length = power * max((digit for digit in (2, 5) if digit * power <= max_length), default=1)
    bar = AnchoredSizeBar(
        axes.transData, length / pixel_size, format_length(length), "lower left", pad=0.3, sep=3
    )
    bar.size_bar.get_children()[0].set_linewidth(2.5)
    bar.patch.set(alpha=0.85, linewidth=0)
    axes.add_artist(bar)


def draw_frame(frame: np.ndarray, labels: np.ndarray, caption: str) -> np.ndarray:
    """Return the RGB ``frame`` with ``caption`` and the outlines of ``labels``, resized to fit."""
    height, width, _ = frame.shape
    regions = np.asarray(Image.fromarray(labels).resize((width, height), Image.Resampling.NEAREST))
    outline = np.zeros((height, width), bool)
    outline[1:] = regions[1:] != regions[:-1]
    outline[:, 1:] |= regions[:, 1:] != regions[:, :-1]
    canvas = Image.fromarray(frame)
    canvas.paste(OUTLINE_COLOUR, mask=Image.fromarray(outline * np.uint8(150)))
    font_size = max(10, height // 18)
    ImageDraw.Draw(canvas).text(
        (font_size / 2, font_size / 3),
        caption,
        "white",
        stroke_fill="black",
        font_size=font_size,
        stroke_width=1 + font_size // 12,
    )
    return np.asarray(canvas)
