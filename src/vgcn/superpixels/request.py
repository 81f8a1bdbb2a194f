"""The input of every superpixel method."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vgcn.superpixels.seeds import make_grid_seeds, make_mask_seeds


@dataclass
class SegmentationRequest:
    """A stack of images, and the parameters with which to segment them.

    A method returns NxHxW int32 labels: connected regions numbered from 0, and -1 outside `mask`.
    """

    pixels: np.ndarray  # NxHxWxC
    region_count: int
    compactness: float
    metric: str = "euclidean"
    mask: np.ndarray | None = None
    custom_seeds: np.ndarray | None = None
    allow_windows: bool = True  # Whether SNIC may process a large image in windows.

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]

    @cached_property
    def seeds(self) -> np.ndarray:
        """The flat pixel index of each region's seed."""
        if self.custom_seeds is not None:
            return self.custom_seeds
        if self.mask is None:
            return make_grid_seeds(*self.shape, self.region_count)
        return make_mask_seeds(self.mask, self.region_count)

    @property
    def can_move_seeds(self) -> bool:
        """Whether a method may choose the seed positions itself."""
        return self.mask is None and self.custom_seeds is None

    @property
    def valid_mask(self) -> np.ndarray:
        return np.ones(self.shape, bool) if self.mask is None else self.mask

    @property
    def spacing(self) -> float:
        """The side in pixels of a square with the mean region area."""
        return float(np.sqrt(np.count_nonzero(self.valid_mask) / len(self.seeds)))

    def apply_mask(self, stack: np.ndarray) -> np.ndarray:
        """Return the NxHxWxC `stack` with zeros outside `mask`, to remove those pixels' effect."""
        return stack if self.mask is None else stack * self.mask[..., None]
