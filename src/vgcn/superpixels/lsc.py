"""Linear Spectral Clustering (Li and Chen, CVPR 2015).

Each colour channel and each coordinate is mapped to a point on a circle. Weighted k-means on these
points has the same optimum as the normalised cut whose similarity is their dot product.
"""

import numpy as np

from vgcn.superpixels.colour import to_perceptual_colours
from vgcn.superpixels.kmeans import WEIGHTED, cluster_pixels
from vgcn.superpixels.request import SegmentationRequest

COLOUR_RADIUS = 20
CHROMA_SCALE = 2.55
# Position radius / colour radius, per unit of compactness. The default compactness of 12.5 gives
# OpenCV's default ratio of 0.075.
POSITION_RADIUS_RATIO = 0.075 / 12.5


def segment_lsc(request: SegmentationRequest) -> np.ndarray:
    colours = np.moveaxis(request.apply_mask(to_perceptual_colours(request.pixels)), 3, 0)
    if len(colours) in (1, 3):
        lightness, *chroma = colours if len(colours) == 3 else (colours[0], 0, 0)
        coordinates = [
            (COLOUR_RADIUS, lightness / 100),
            *((CHROMA_SCALE * COLOUR_RADIUS, (c + 128) / 255) for c in chroma),
        ]
    else:
        channel_weight = len(colours) ** -0.5
        coordinates = [
            (COLOUR_RADIUS * channel_weight, channel / (100 * channel_weight))
            for channel in colours
        ]
    position_radius = COLOUR_RADIUS * POSITION_RADIUS_RATIO * request.compactness
    coordinates += [
        (position_radius, axis / request.spacing) for axis in np.indices(request.shape, sparse=True)
    ]

    points = np.empty((len(request.pixels), 2 * len(coordinates), *request.shape), np.float32)
    for i, (radius, coordinate) in enumerate(coordinates):
        angle = np.float32(np.pi / 2) * np.asarray(coordinate, np.float32)
        points[:, 2 * i], points[:, 2 * i + 1] = radius * np.cos(angle), radius * np.sin(angle)
    means = np.einsum("ndyx,yx->nd", points, request.valid_mask / request.valid_mask.sum())
    weights = np.einsum("ndyx,nd->nyx", points, means.astype(np.float32)).clip(min=1)
    points /= weights[:, None]
    return cluster_pixels(request, points, 0, WEIGHTED, weights)
