"""The registry of superpixel methods."""

from collections.abc import Callable

import numpy as np

from vgcn.superpixels.grid import segment_grid
from vgcn.superpixels.lsc import segment_lsc
from vgcn.superpixels.request import SegmentationRequest
from vgcn.superpixels.slic import segment_manifold_slic, segment_slic, segment_slico
from vgcn.superpixels.snic import grow_snic
from vgcn.superpixels.turbopixels import segment_turbopixels
from vgcn.superpixels.wavemesh import segment_wavemesh

METHODS: dict[str, Callable[[SegmentationRequest], np.ndarray]] = {
    "snic": grow_snic,
    "slic": segment_slic,
    "slico": segment_slico,
    "manifold-slic": segment_manifold_slic,
    "turbopixels": segment_turbopixels,
    "lsc": segment_lsc,
    "wavemesh": segment_wavemesh,
    "grid": segment_grid,
}
