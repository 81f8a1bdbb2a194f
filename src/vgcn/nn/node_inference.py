"""Running a node classifier over a graph of any size."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vgcn.graphs.crops import Crop, gather_crops, get_graph_box, is_inside, make_network_grid
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.batch import GraphBatch, collate
from vgcn.nn.hardware import Hardware
from vgcn.nn.thread_limit import iter_with_thread_limit
from vgcn.tiling import Box


@torch.inference_mode()
def infer_nodes(
    function: Callable[[GraphBatch], Tensor],
    graphs: GraphSet,
    index: int,
    class_count: int,
    hardware: Hardware,
    box: Box | None = None,
) -> Tensor:
    """Return the logits that ``function`` gives each node of graph ``index``, on the CPU.

    The graph is taken in the tiles of `make_network_grid`. With ``box``, only the tiles that
    overlap it are computed, and the other nodes' rows are zero.
    """
    bounds, first_row = get_graph_box(graphs, index), graphs.offsets[0, index]
    grid, halo = make_network_grid(bounds.shape, graphs.settings.compute_region_side(bounds.area))
    outputs = torch.zeros(graphs.arrays.sizes[index, 0], class_count)
    for tile in iter_with_thread_limit(grid.select_tiles(box or bounds).iter_tiles()):
        if tile == bounds and len(outputs):
            return function(collate(graphs, np.array([index])).to(*hardware)).cpu()
        crop = Crop.from_graph(graphs, index, tile.expand(halo).intersect(bounds))
        if (is_core := is_inside(graphs.arrays.pos[crop.node_rows], tile)).any():
            batch = collate(gather_crops(graphs, [crop]), np.zeros(1, np.int64))
            outputs[crop.node_rows[is_core] - first_row] = function(batch.to(*hardware)).cpu()[
                is_core
            ]
    return outputs
