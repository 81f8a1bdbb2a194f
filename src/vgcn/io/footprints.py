"""Where images lie relative to each other, by their georeferences."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from vgcn.io.georeference import get_gdal_error_type
from vgcn.io.source import ImageInfo

# A closed path along the border of the unit square, as (x, y).
_STEPS = np.linspace(0, 1, 4, endpoint=False)
UNIT_OUTLINE = np.c_[
    np.r_[_STEPS, [1] * 4, 1 - _STEPS, [0] * 4], np.r_[[0] * 4, _STEPS, [1] * 4, 1 - _STEPS]
]


def find_overlapping_pairs(infos: Sequence[ImageInfo], margin: float) -> np.ndarray:
    """Return the Px2 indices of the images that intersect when grown by ``margin`` pixels.

    Both orders of a pair are listed. A georeference without a CRS counts only if no image has a
    CRS, and then not at the origin, where programs put images of unknown position.
    """
    import shapely

    georeferences = {index: info.place for index, info in enumerate(infos) if info.place}
    crs_names = {str(place.crs) for place in georeferences.values() if place.crs}
    footprints, first_longitude = np.full(len(infos), None), None
    for index, place in georeferences.items():
        if not place.crs and (crs_names or not place.to_map(np.zeros((1, 2))).any()):
            continue
        size = np.array(infos[index].full_shape[::-1])
        points = place.to_map(UNIT_OUTLINE * (size + 2 * margin) - margin)
        with suppress(get_gdal_error_type()):  # The CRS or the image is not on Earth.
            if len(crs_names) > 1:
                from rasterio import warp

                longitudes, latitudes = warp.transform(place.crs, "EPSG:4326", *points.T)
                # Keep neighbours on both sides of the antimeridian together.
                first_longitude = first_longitude or longitudes[0]
                longitudes = np.unwrap([first_longitude, *longitudes], period=360)[1:]
                points = np.column_stack([longitudes, latitudes])
            footprints[index] = shapely.Polygon(points) if np.isfinite(points).all() else None
    pairs = shapely.STRtree(footprints).query(footprints, "intersects").T
    return pairs[pairs[:, 0] != pairs[:, 1]]


def fit_affine_matrix(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the 3x3 matrix that maps Nx2 ``sources`` to ``targets``, by least squares."""
    solution = np.linalg.lstsq(np.c_[sources, np.ones(len(sources))], targets)[0]
    return np.vstack([solution.T, [0, 0, 1]])


def compute_ground_matrix(source: ImageInfo, target: ImageInfo) -> np.ndarray:
    """Return the affine matrix between the pixels of two images of the same ground.

    Without two georeferences, the images are taken to have the same extent.
    """
    points = UNIT_OUTLINE * source.full_shape[::-1]
    if source.place and target.place:
        crs = None if source.place.crs == target.place.crs else source.place.crs
        with suppress(get_gdal_error_type(), np.linalg.LinAlgError):
            return fit_affine_matrix(
                points, target.place.to_pixels(source.place.to_map(points), crs)
            )
    return compute_copy_matrix(source, target, 0)


def compute_copy_matrix(source: ImageInfo, target: ImageInfo, orientation: int) -> np.ndarray:
    """Return the affine matrix from the pixels of an image to those of a resized, flipped copy.

    Bit 0 of ``orientation`` mirrors x, bit 1 mirrors y, and then bit 2 transposes.
    """
    points = np.where([orientation & 1, orientation & 2], 1 - UNIT_OUTLINE, UNIT_OUTLINE)
    points = points[:, ::-1] if orientation & 4 else points
    return fit_affine_matrix(
        UNIT_OUTLINE * source.full_shape[::-1], points * target.full_shape[::-1]
    )


def make_image_outline(shape: Sequence[int]) -> np.ndarray:
    """Return an array of one polygon that covers an image of ``shape``."""
    import shapely

    return shapely.box(0, 0, [shape[1]], [shape[0]])


def transform_geometries(geometries: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    import shapely

    return shapely.transform(geometries, lambda points: points @ matrix[:2, :2].T + matrix[:2, 2])
