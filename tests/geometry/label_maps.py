"""Generators of difficult label maps, and brute-force references for their geometry."""

import numpy as np
import shapely
from hypothesis import strategies as st
from scipy import ndimage


def relabel_consecutive(labels):
    """Relabel the regions consecutively from 0, preserving -1."""
    result = np.full(labels.shape, -1, np.int32)
    inside = labels >= 0
    result[inside] = np.unique(labels[inside], return_inverse=True)[1]
    return result


def label_components(labels):
    """Give each 4-connected component its own label."""
    result = np.full(labels.shape, -1)
    for region in range(labels.max() + 1):
        components, _ = ndimage.label(labels == region)
        result[components > 0] = components[components > 0] + result.max() + 1
    return relabel_consecutive(result)


def make_random_label_map(seed, max_side=24):
    """Return noise, blobs, contour bands or cells, with random impulse noise, mask and splits."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, max_side + 1, 2))

    def make_smooth_field():
        return ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0.5, max_side / 6))

    match rng.integers(4):
        case 0:
            labels = rng.integers(rng.integers(2, 6), size=shape)
        case 1:
            labels = np.argmax([make_smooth_field() for _ in range(rng.integers(2, 6))], axis=0)
        case 2:
            heights = make_smooth_field()
            levels = np.linspace(heights.min(), heights.max(), rng.integers(3, 14))
            labels = np.digitize(heights, levels) % rng.integers(2, 8)
        case _:
            labels = label_nearest_site(rng.random((rng.integers(1, 20), 2)) * shape[::-1], shape)
    if rng.random() < 0.4:
        noise_mask = rng.random(shape) < rng.uniform(0, 0.15)
        labels[noise_mask] = rng.integers(labels.max() + 2, size=noise_mask.sum())
    if rng.random() < 0.4:
        heights = make_smooth_field()
        labels[heights < np.quantile(heights, rng.uniform(0, 0.6))] = -1
    return label_components(labels) if rng.random() < 0.5 else relabel_consecutive(labels)


label_maps = st.integers(0, 2**32).map(make_random_label_map)


def label_nearest_site(sites, shape):
    y, x = np.indices(shape)[..., None] + 0.5
    return np.hypot(x - sites[:, 0], y - sites[:, 1]).argmin(axis=2).astype(np.int32)


def make_pixel_polygon(mask):
    y, x = np.nonzero(mask)
    return shapely.union_all(shapely.box(x, y, x + 1, y + 1))


def find_voronoi_vertices(labels):
    """Return the set of (x, y) pixel corners that meet the definition of a Voronoi vertex."""
    height, width = labels.shape
    padded = np.pad(labels, 1, constant_values=-1)
    vertices = set()
    for y, x in np.ndindex(height + 1, width + 1):
        nw, ne, sw, se = corner_labels = padded[y : y + 2, x : x + 2].ravel().tolist()
        is_diagonal = nw == se and ne == sw and nw != ne
        is_image_corner = x in (0, width) and y in (0, height) and max(corner_labels) >= 0
        if len(set(corner_labels)) >= 3 or is_diagonal or is_image_corner:
            vertices.add((x, y))
    return vertices
