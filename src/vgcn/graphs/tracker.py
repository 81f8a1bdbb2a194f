"""Graphs of video frames, with region indices that are consistent over time."""

from functools import lru_cache

import numpy as np

from vgcn._threads import count_threads
from vgcn.features.blocks import COLOUR
from vgcn.graphs.graph import Graph
from vgcn.graphs.single_image import build_graph_with_settings
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.source import ImageSource
from vgcn.settings.graphs import GraphSettings, resolve_settings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS
from vgcn.superpixels.downsample import get_downsampled_shape
from vgcn.superpixels.regions import count_halvings
from vgcn.superpixels.seeds import make_grid_seeds

SCENE_CUT_THRESHOLD = 0.06  # Median change of the region colours, on a [0, 1] scale.
MAX_SEED_DRIFT = 1.0  # Distance from the grid position along each axis, in seed spacings.


class RegionTracker:
    """Builds the graphs of consecutive video frames. Call it on each frame to get its `Graph`.

    Region i grows from its centroid in the previous frame. That seed is clamped near its grid
    position, or the regions would cluster in areas with motion. The seeds are reset after a scene
    cut or a change of frame size.

    Args:
        n_segments: Number of regions per frame. The default is 64.
        n_jobs: Number of threads for a large frame; -1 is one per core.
        settings: Base settings, such as a model's ``settings_``.
        **options: Fields of `GraphSettings` to override.

    Attributes:
        cut: Whether the seeds were reset for the last frame.

    Raises:
        ValueError: If an option is invalid.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> tracker = vgcn.RegionTracker(4)
        >>> for frame in np.zeros((2, 8, 8), np.uint8):
        ...     print(tracker(frame).num_nodes, tracker.cut)
        4 True
        4 False
    """

    def __init__(
        self,
        n_segments: int | None = None,
        *,
        n_jobs: int | None = -1,
        settings: GraphSettings | None = None,
        **options: object,
    ) -> None:
        self.settings = resolve_settings(settings, n_segments, options)
        self.n_jobs = n_jobs
        self.cut = True
        self.read_options = DEFAULT_READ_OPTIONS
        self.channel_axis: int | None = None
        # The shape, centroids and region colours of the previous frame, if it can be tracked.
        self._previous: tuple[tuple[int, ...], np.ndarray, np.ndarray] | None = None

    def __call__(self, frame: ImageLike) -> Graph:
        with add_image_name_to_errors(frame):
            source = open_preprocessed_image(
                frame, self.settings, self.read_options, channel_axis=self.channel_axis
            ).load_into_memory()
        can_track = self.settings.has_fixed_region_count and source.read().valid is None
        graph, self.cut = (
            self._track_frame(source, *self._previous[1:])
            if can_track and self._previous and self._previous[0] == source.shape
            else (self._build_graph(source), True)
        )
        self._previous = (
            (source.shape, graph.pos.copy(), _get_colours(graph).copy()) if can_track else None
        )
        return graph

    def _track_frame(
        self, source: ImageSource, previous_pos: np.ndarray, previous_colours: np.ndarray
    ) -> tuple[Graph, bool]:
        """Return the graph of the next frame, and whether that frame follows a scene cut."""
        graph = self._build_graph(source, self._compute_seeds(previous_pos, *source.shape[:2]))
        is_cut = _is_scene_cut(previous_colours, graph)
        return self._build_graph(source) if is_cut else graph, is_cut

    def _build_graph(self, source: ImageSource, seeds: np.ndarray | None = None) -> Graph:
        return build_graph_with_settings(
            self.settings, source, self.read_options, count_threads(self.n_jobs), seeds=seeds
        )

    def _compute_seeds(self, pos: np.ndarray, height: int, width: int) -> np.ndarray:
        """Clamp ``pos`` near the grid, with at most one seed per pixel of the downsampled frame."""
        halvings = count_halvings(self.settings, height * width)
        coarse_width, grid = _compute_grid_positions(height, width, halvings, len(pos))
        max_drift = MAX_SEED_DRIFT * np.sqrt(height * width / len(pos))
        seeds = pos.clip(grid + 0.5 - max_drift, grid + 0.5 + max_drift).astype(np.int64)
        while True:  # Reset colliding seeds to their grid positions, which never collide.
            coarse_indices = (seeds >> halvings) @ (1, coarse_width)
            if not (is_colliding := np.bincount(coarse_indices)[coarse_indices] > 1).any():
                return seeds
            seeds[is_colliding] = grid[is_colliding]


class IndependentFrameTracker(RegionTracker):
    """Builds the same graph for each frame as for a still image, and detects scene cuts.

    Tracked regions converge to shapes that a model of still images was not trained on, which
    lowers its accuracy. Region indices remain consistent, because region i always has grid seed i.
    """

    def _track_frame(
        self, source: ImageSource, previous_pos: np.ndarray, previous_colours: np.ndarray
    ) -> tuple[Graph, bool]:
        graph = self._build_graph(source)
        return graph, _is_scene_cut(previous_colours, graph)


def _is_scene_cut(previous_colours: np.ndarray, graph: Graph) -> bool:
    has_changed = abs(_get_colours(graph) - previous_colours).max(axis=1) > SCENE_CUT_THRESHOLD
    return bool(2 * np.count_nonzero(has_changed) > len(previous_colours))


@lru_cache(maxsize=4)
def _compute_grid_positions(
    height: int, width: int, halvings: int, seed_count: int
) -> tuple[int, np.ndarray]:
    """Return the downsampled width, and each seed's grid position as full-resolution (x, y)."""
    rows, columns = get_downsampled_shape((height, width), halvings)
    blocks = np.stack(divmod(make_grid_seeds(rows, columns, seed_count), columns)[::-1], axis=1)
    return columns, np.minimum((2 * blocks + 1) << halvings >> 1, (width - 1, height - 1))


def _get_colours(graph: Graph) -> np.ndarray:
    """Return the mean colour of each region, on the scale that segmentation uses."""
    colours = graph.x[:, graph.layout.get_columns(COLOUR)]
    ranges = graph.settings.pixel_format and graph.settings.pixel_format.stretch_ranges
    return colours / np.diff(ranges).T if ranges else colours
