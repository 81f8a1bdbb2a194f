"""The values that `InteractiveSegmenter` returns."""

from typing import NamedTuple

import numpy as np

NO_CLASS = -1  # No-data and masked pixels, and all pixels before the first stroke.
PENDING = -2  # Pixels whose regions are still being computed.


class MapRaster(NamedTuple):
    """The map of a window.

    Attributes:
        classes: HxW int16 indices into ``class_names``, `NO_CLASS` or `PENDING`.
        uncertainty: HxW uint8: 255 times one minus the margin between the two most probable
            classes. It is 0 on strokes, and where there is no class.
        is_complete: Whether the raster is final for ``version``. Otherwise request it again.
        version: The model version that produced it.

    Examples:
        >>> import numpy as np, vgcn
        >>> editor = vgcn.InteractiveSegmenter([np.repeat([[0, 200]], 16, 1).repeat(32, 0) / 255])
        >>> editor.render_window(step=4).classes.shape
        (8, 8)
    """

    classes: np.ndarray
    uncertainty: np.ndarray
    is_complete: bool
    version: int


class EditorStatus(NamedTuple):
    """The state of the model and of the background work.

    Attributes:
        version: Increases whenever a complete `MapRaster` may have changed.
        revision: Increases whenever any `MapRaster` may have changed, so also with each tile.
        pending_tile_count: The tiles that are queued or in progress.
        drawn_class_count: The classes that have a stroke.
        uses_backbone: Whether the last fitted model uses backbone features.
        error: The message of the last failure in the background, or None.

    Examples:
        >>> import numpy as np, vgcn
        >>> editor = vgcn.InteractiveSegmenter([np.repeat([[0, 200]], 16, 1).repeat(32, 0) / 255])
        >>> stroke_ids = [editor.add_stroke([(x, 16)], name) for x, name in ((8, "a"), (24, "b"))]
        >>> editor.get_status().drawn_class_count
        2
    """

    version: int
    revision: int
    pending_tile_count: int
    drawn_class_count: int
    uses_backbone: bool
    error: str | None


class ClassAreas(NamedTuple):
    """The area of each class in one image, estimated on a regular grid of points.

    Attributes:
        fractions: For each of ``class_names``, its fraction of the mapped area.
        areas: The same in ``unit``.
        unit: "ha", "mm2", or "px" if the pixel size is unknown.
        coverage: The fraction of the image that has been computed so far.

    Examples:
        >>> import numpy as np, vgcn
        >>> editor = vgcn.InteractiveSegmenter([np.repeat([[0, 200]], 16, 1).repeat(32, 0) / 255])
        >>> stroke_ids = [editor.add_stroke([(x, 16)], name) for x, name in ((8, "a"), (24, "b"))]
        >>> np.round(editor.compute_class_areas(wait=True).fractions, 1).tolist()
        [0.5, 0.5]
    """

    fractions: list[float]
    areas: list[float]
    unit: str
    coverage: float


class Location(NamedTuple):
    """A point in full-resolution pixels.

    Examples:
        >>> import numpy as np, vgcn
        >>> editor = vgcn.InteractiveSegmenter([np.repeat([[0, 200]], 16, 1).repeat(32, 0) / 255])
        >>> stroke_ids = [editor.add_stroke([(x, 16)], name) for x, name in ((8, "a"), (24, "b"))]
        >>> editor.suggest_location(wait=True).image_index
        0
    """

    image_index: int
    x: float
    y: float
