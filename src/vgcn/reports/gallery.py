"""A figure of a classifier's predictions for a few test images."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vgcn.classifier import VGCNClassifier
from vgcn.datasets.samples import TEST, Dataset
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.single_image import image_to_graph
from vgcn.storage.files import write_atomically

COLUMN_COUNT = 5
PANEL_INCHES = 2.4


def draw_test_images(model: VGCNClassifier, data: Dataset, graphs: GraphSet, path: Path) -> None:
    """Draw the first test image of each class with its graph and its predicted class."""
    test_indices = np.flatnonzero(graphs.splits == TEST)
    indices = test_indices[np.unique(data.y[test_indices], return_index=True)[1]]
    row_count = math.ceil(len(indices) / COLUMN_COUNT)
    figure = Figure(
        (COLUMN_COUNT * PANEL_INCHES, row_count * (PANEL_INCHES + 0.3)), layout="constrained"
    )
    for position, (index, probabilities) in enumerate(
        zip(indices, model.predict_proba(graphs[indices]), strict=True)
    ):
        axes = figure.add_subplot(row_count, COLUMN_COUNT, position + 1)
        image_to_graph(data.images[index], settings=model.settings_).plot(ax=axes)
        predicted_class, true_class = (
            model.classes_[probabilities.argmax()],
            data.classes[data.y[index]],
        )
        correction = "" if predicted_class == true_class else f", but it is {true_class}"
        axes.set_title(
            f"{predicted_class} ({probabilities.max():.0%}){correction}", parse_math=False
        )
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=130)
