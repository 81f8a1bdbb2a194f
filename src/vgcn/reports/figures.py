"""Render the figures of a report as base64-encoded PNG data."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from vgcn.classifier import VGCNClassifier
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.single_image import build_graph_with_settings
from vgcn.io.images import ImageLike
from vgcn.prediction.trained_model import EpochLog
from vgcn.settings.inputs import ReadOptions, get_user_mask
from vgcn.viz.overlay import to_rgb

type Images = np.ndarray | Sequence[ImageLike]

THUMBNAIL_SIDE = 160  # Pixels.


@dataclass
class ImageRenderer:
    """Renders a run's images by index. ``images`` is None for a run on saved graphs."""

    model: VGCNClassifier
    graphs: GraphSet
    images: Images | None

    def draw_thumbnail(self, index: int) -> str:
        """Return the image after the model's preprocessing, or an empty string without images."""
        if self.images is None:
            return ""
        graph = build_graph_with_settings(
            self.model.settings_.changed(backbone=None),
            self.images[index],
            ReadOptions(mask=get_user_mask(self.model.mask)),
            1,
        )
        scale = min(1, THUMBNAIL_SIDE / max(graph.shape))
        size = tuple(max(1, round(scale * side)) for side in graph.shape[::-1])
        return encode_png(Image.fromarray(to_rgb(graph.image, size)))

    @property
    def can_draw_explanations(self) -> bool:
        """Whether images or label maps are available to draw explanations on."""
        return self.images is not None or bool(len(self.graphs.arrays.labels))

    def draw_explanation(self, index: int, label: object) -> str:
        source = self.graphs[index] if self.images is None else self.images[index]
        self.model.explain(source, label).save(buffer := io.BytesIO(), bare=True)
        return _encode_base64(buffer)


def draw_learning_curves(history: list[EpochLog]) -> str:
    figure = Figure((9, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("accuracy", "loss"), strict=True):
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if points := [(log["epoch"], v) for log in history if (v := log.get(key)) is not None]:
                axes.plot(*zip(*points, strict=True), ".-", label=label, markersize=4)
        axes.set(title=name.capitalize(), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].legend(frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return _encode_base64(buffer)


def encode_png(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "png", compress_level=1)
    return _encode_base64(buffer)


def _encode_base64(buffer: io.BytesIO) -> str:
    return base64.b64encode(buffer.getvalue()).decode()
