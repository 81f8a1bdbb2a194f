"""Write the page of `vgcn inspect`: the summary, and images with their labels drawn on."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter, minimum_filter

from vgcn.annotations.annotation import AnnotatedDataset, Annotation, LabelRaster
from vgcn.io.images import ImageLike, open_source
from vgcn.io.resample import resample_source
from vgcn.io.source import ImageSource
from vgcn.reports.figures import encode_png
from vgcn.reports.html_report import render_template
from vgcn.viz.classes import get_class_colours

MAX_PREVIEW_IMAGES = 24
PANEL_SIDE = 480  # Pixels along the longer side.
CROP_MARGIN_FRACTION = 0.1  # Of the labels' extent, on each side.
FILL_OPACITY = 0.45
STRETCH_PERCENTILES = 2, 98


def write_annotation_preview(
    path: Path,
    dataset: AnnotatedDataset,
    summary: Mapping[str, object],
    split_names: Sequence[str],
    bands: tuple[int, ...] | None,
) -> None:
    """Write the page. ``split_names`` holds the split of each image, and ``bands`` start at 1."""
    assert dataset.summary
    legend = dataset.legend
    colours = np.array(legend.colours or get_class_colours(len(legend.classes)), np.uint8)
    examples = [row["example_index"] for row in dataset.summary["classes"]]
    spaced = np.linspace(0, len(dataset) - 1, MAX_PREVIEW_IMAGES).round().astype(int).tolist()
    indices = list(dict.fromkeys(examples))[:MAX_PREVIEW_IMAGES]
    others = [index for index in dict.fromkeys(spaced) if index not in indices]
    rng = np.random.default_rng(0)
    indices += rng.permutation(others).tolist()[: MAX_PREVIEW_IMAGES - len(indices)]
    figures = []
    for index in sorted(indices):
        pixels, raster = _read_labelled_window(
            dataset.images[index], dataset.annotations[index], bands
        )
        labels, panels = raster.labels, (pixels, _draw_labels(pixels, raster, colours))
        figures.append(
            {
                "image": dataset.paths[index] if dataset.paths else index,
                "split": split_names[index],
                "classes": np.unique(labels[labels >= 0]).tolist(),
                "panels": [encode_png(Image.fromarray(panel)) for panel in panels],
            }
        )
    render_template(path, "preview.html", run=summary, colours=colours.tolist(), figures=figures)


def _read_labelled_window(
    image: ImageLike, annotation: Annotation, bands: tuple[int, ...] | None
) -> tuple[np.ndarray, LabelRaster]:
    """Return the RGB pixels and the labels of the area around all labels, at panel size."""
    source = open_source(image, -1)
    shape = np.array(source.shape[:2])
    boxes = annotation.compute_bounding_boxes(source)
    start, stop = (
        (boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)) if len(boxes) else (0 * shape, shape)
    )
    margin = np.maximum(CROP_MARGIN_FRACTION * (stop - start), (PANEL_SIDE - stop + start) / 2)
    start, stop = np.maximum(start - margin, 0), np.minimum(stop + margin, shape)
    scale = min(PANEL_SIDE / (stop - start).max(), 1)
    height, width = np.maximum(np.round(shape * scale), 1).astype(int).tolist()
    source = source.open_coarsest_level(width)
    source = resample_source(source.with_bands(bands) if bands else source, (height, width), 1)
    rows, columns = (
        range(length)[int(first * scale) : int(last * scale) + 1]
        for length, first, last in zip((height, width), start, stop, strict=True)
    )
    return read_rgb(source, rows, columns), annotation.rasterize_window(source, rows, columns)


def read_rgb(source: ImageSource, rows: range, columns: range) -> np.ndarray:
    """Read three bands, or one as grey. Unless they are 8-bit, stretch each between percentiles."""
    pixels, valid = source.read_ranges(rows, columns)
    pixels = pixels[
        ..., list(source.info.colours or ((0, 1, 2) if pixels.shape[2] > 2 else (0, 0, 0)))
    ]
    valid = np.ones(pixels.shape[:2], bool) if valid is None else valid
    if pixels.dtype != np.uint8 and valid.any():
        low, high = np.percentile(pixels[valid], STRETCH_PERCENTILES, axis=0)
        pixels = 255 * ((pixels - low) / np.where(high > low, high - low, 1)).clip(0, 1)
    return np.where(valid[..., None], pixels, 255).astype(np.uint8)


def _draw_labels(pixels: np.ndarray, raster: LabelRaster, colours: np.ndarray) -> np.ndarray:
    """Tint each labelled area of a grey copy of ``pixels``, and draw its outline opaque."""
    grey = pixels.mean(axis=2, keepdims=True)
    labels, object_ids = raster.labels, raster.object_ids
    areas = labels if object_ids is None else object_ids
    is_outline = minimum_filter(areas, 3) != maximum_filter(areas, 3)
    if object_ids is not None:  # Touching objects have one colour, so a black line divides them.
        colours = np.vstack([colours, [0, 0, 0]])
        is_outline &= object_ids >= 0
        is_contact = is_outline & (maximum_filter(object_ids, 3) != object_ids)
        labels = np.where(is_contact, len(colours) - 1, labels)
    opacity = ((labels >= 0) * np.where(is_outline, 1, FILL_OPACITY))[..., None]
    return (grey + opacity * (colours[labels] - grey)).astype(np.uint8)
