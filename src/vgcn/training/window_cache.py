"""A cache of window graphs, which do not depend on the labels and so serve every fold."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from threading import Lock

import numpy as np

from vgcn.graphs.set_builder import ProgressCallback
from vgcn.graphs.windows import TiledImage, WindowGraph
from vgcn.tiling import Box

MAX_CACHED_BYTES = 2**30  # Further windows are built again when they are needed.


@dataclass
class WindowCache:
    """The windows that were built with the latest settings."""

    settings: Hashable = None
    windows: dict[Hashable, WindowGraph] = field(default_factory=dict)
    byte_count: int = 0
    lock: Lock = field(default_factory=Lock)


class CachedTiledImage(TiledImage):
    """A `TiledImage` that keeps its windows in ``cache``, if there is one, under ``image_key``."""

    cache: WindowCache | None = None
    image_key: Hashable = None

    def build_window(
        self, box: Box, zoom: float = 1.0, progress: ProgressCallback | None = None
    ) -> WindowGraph:
        if (cache := self.cache) is None:
            return super().build_window(box, zoom, progress)
        key = self.image_key, self.make_cell_grid(zoom).select_tiles(box).bounds, zoom
        # A trained model's pixel format also describes its images, which changes no graph.
        settings = replace(self.settings, pixel_format=None)
        with cache.lock:
            if cache.settings != settings:
                cache.settings, cache.windows, cache.byte_count = settings, {}, 0
            if window := cache.windows.get(key):
                return window
        window = super().build_window(box, zoom, progress)._replace(preview_strips=[])
        if isinstance(window.labels, np.ndarray):
            byte_count = sum(array.nbytes for array in (window.labels, *window.graphs.arrays))
            with cache.lock:
                if cache.byte_count + byte_count <= MAX_CACHED_BYTES:
                    cache.windows[key] = window
                    cache.byte_count += byte_count
        return window
