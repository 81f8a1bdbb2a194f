"""The exact outlines of objects, traced strip by strip."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from vgcn.geometry.voronoi import VoronoiDiagram
from vgcn.graphs.export import to_map_coordinates
from vgcn.graphs.pooling import LabelMap
from vgcn.instances.runs import find_runs
from vgcn.io.source import ImageInfo
from vgcn.tiling import Box

STRIP_AREA = 2**24  # In pixels. Joining the parts of an object takes longer than tracing them.


def iter_polygons(
    labels: LabelMap, bottoms: np.ndarray, info: ImageInfo
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and the Shapely polygons of the objects that end in each strip.

    ``bottoms`` is the row after each object's last. The coordinates are those of the map, or else
    full-resolution pixels.
    """
    import shapely

    steps = np.divide(info.full_shape, labels.shape)[::-1]
    local_indices = np.full(len(bottoms) + 1, -1, np.int32)  # The last entry maps -1 to -1.
    pending_parts = defaultdict(list)  # By object index.
    for box in Box.from_shape(labels.shape).iter_strips(STRIP_AREA):
        strip = np.ascontiguousarray(labels[box.top : box.bottom], np.int32)
        indices = np.unique(find_runs(strip)[:, 0])
        polygons = np.empty(len(indices), object)
        if len(indices):
            local_indices[indices] = np.arange(len(indices))
            diagram = VoronoiDiagram(local_indices[strip], alpha=0)
            diagram.vertices[:, 1] += box.top
            polygons[:] = diagram.polygons()
        is_complete = bottoms[indices] <= box.bottom
        for row, index in enumerate(indices.tolist()):
            if not is_complete[row]:
                pending_parts[index].append(polygons[row])
            elif index in pending_parts:
                polygons[row] = shapely.union_all([*pending_parts.pop(index), polygons[row]])
        polygons = polygons[is_complete]
        if labels.shape != info.full_shape:
            polygons = shapely.transform(polygons, lambda points: points * steps)
        if len(polygons):
            polygons[:] = to_map_coordinates(polygons, info.place)
        yield indices[is_complete], polygons
