"""Write the HTML report and the figures of a segmentation run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image
from scipy.ndimage import maximum_filter

from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.io.images import ImageLike, open_source
from vgcn.io.resample import ResampledSource, compute_nearest_indices
from vgcn.prediction.classmap import ClassMap
from vgcn.reports.figures import draw_learning_curves, encode_png
from vgcn.reports.html_report import MAX_MATRIX_CLASSES, MAX_ROWS, render_template
from vgcn.storage.files import write_atomically
from vgcn.viz.overlay import to_rgb

MAX_WORST_IMAGES = 4
PANEL_SIDE = 520  # Pixels along the longer side.


def draw_worst_images(
    predict_map: Callable[[ImageLike], ClassMap],
    test_set: AnnotatedDataset,
    error_rates: dict[int, float],
) -> list[dict[str, object]]:
    """Render the image, labels and prediction of the test images with the highest error rates."""
    rows: list[dict[str, object]] = []
    for index in sorted(error_rates, key=lambda index: -error_rates[index])[:MAX_WORST_IMAGES]:
        class_map = predict_map(test_set.images[index])
        image, *label_maps = _render_panels(class_map, test_set, index)
        panels = [image, *(_blend_labels(image, item, class_map.colours) for item in label_maps)]
        rows.append(
            {
                "image": test_set.paths[index] if test_set.paths else index,
                "error_rate": error_rates[index],
                "panels": [encode_png(Image.fromarray(panel.astype(np.uint8))) for panel in panels],
                "colours": class_map.colours.tolist(),
            }
        )
    return rows


def draw_scribble_demo(
    class_map: ClassMap, data: AnnotatedDataset, path: Path, credit: str
) -> None:
    """Draw the first image with its dilated scribbles, beside its predicted map."""
    image, scribbles, predicted = _render_panels(class_map, data, 0)
    height, width = scribbles.shape
    scribbles = maximum_filter(scribbles, 5)
    outlined = np.where(maximum_filter(scribbles, 3)[..., None] < 0, image, 255)
    figure = Figure((10, 5 * height / width + 0.7), layout="constrained")
    panels = {
        "A few strokes": np.where(scribbles[..., None] < 0, outlined, class_map.colours[scribbles]),
        "The map that they give": _blend_labels(image, predicted, class_map.colours),
    }
    for axes, (title, panel) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.imshow(panel.astype(np.uint8))
        axes.set_title(title)
        axes.set_axis_off()
    handles = [
        Patch(color=colour / 255, label=name)
        for name, colour in zip(class_map.classes, class_map.colours, strict=True)
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.text(0.005, 0.03, credit, size=7, color="grey")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=100)


def _render_panels(
    class_map: ClassMap, data: AnnotatedDataset, index: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the RGB image, and the true and predicted class indices (-1: none), at panel size."""
    height, width = (max(1, side * PANEL_SIDE // max(class_map.shape)) for side in class_map.shape)
    source = ResampledSource(open_source(data.images[index], -1), height, width)
    annotation = data.annotations[index].rasterize_window(source, range(height), range(width))
    rows, columns = compute_nearest_indices(
        range(height), range(width), class_map.labels.shape, (height, width)
    )
    regions = np.stack([class_map.labels[row][columns] for row in rows])
    predicted = np.append(class_map.probabilities.argmax(axis=1), -1)[regions]
    return to_rgb(class_map.image, (width, height)), annotation.labels, predicted


def _blend_labels(image: np.ndarray, labels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Blend the class colours over a greyscale copy of ``image``."""
    grey = image.mean(axis=2, keepdims=True)
    return np.where(labels[..., None] < 0, grey, 0.25 * grey + 0.75 * colours[labels])


def write_segmentation_report(
    path: Path,
    metrics: dict[str, Any],
    worst_images: list[dict[str, object]],
    error_examples: dict[str, list[dict[str, object]]],
) -> None:
    render_template(
        path,
        "regions.html",
        run=metrics,
        worst_images=worst_images,
        error_examples=error_examples,
        max_rows=MAX_ROWS,
        max_matrix_classes=MAX_MATRIX_CLASSES,
        curves=metrics["history"] and draw_learning_curves(metrics["history"]),
    )
