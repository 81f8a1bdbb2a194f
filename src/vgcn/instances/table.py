"""The measurements of objects, in full-resolution pixels and in physical units."""

import numpy as np

from vgcn.instances.sums import ObjectSums
from vgcn.io.source import ImageInfo, ImageSource
from vgcn.settings.units import MICRONS_PER_UNIT, choose_area_unit
from vgcn.storage.spreadsheets import make_class_column_names

POINT_CHUNK_SIZE = 2**16
RGB_NAMES = ("red", "green", "blue")
SIZE_COLUMNS = ("area", "perimeter", "major_axis", "minor_axis")  # Each gets a unit as a suffix.

type Table = dict[str, np.ndarray]
type PixelSides = np.ndarray  # 3xN or 3x1: the width, height and main diagonal of a pixel.


def choose_length_unit(info: ImageInfo) -> str:
    """Return "m" for terrain, "um" for microscopy, and "px" if the pixel size is unknown."""
    area_unit = choose_area_unit(info.pixel_size, bool(info.place and info.place.crs))
    return {"ha": "m", "mm2": "um", None: "px"}[area_unit]


def make_size_column_names(unit: str) -> list[str]:
    area, *lengths = (f"{name}_{unit}" for name in SIZE_COLUMNS)
    return [area if unit == "px" else f"{area}2", *lengths]


def make_band_column_names(source: ImageSource) -> list[str]:
    info, band_count = source.info, source.shape[2]
    is_rgb = band_count == 3 and info.is_rgb
    return make_class_column_names(
        "mean", info.band_names or (RGB_NAMES if is_rgb else range(1, band_count + 1))
    )


def measure_pixel_sides(info: ImageInfo, points: np.ndarray) -> PixelSides:
    """Return the size in microns of the full-resolution pixels at ``points``."""
    assert info.pixel_size
    width, height = info.pixel_size * info.pixel_aspect ** np.array([-0.5, 0.5])
    nominal = np.array([[width], [height], [np.hypot(width, height)]])
    if not (info.place and info.place.crs and len(points)):
        return nominal
    chunks = np.split(points, range(POINT_CHUNK_SIZE, len(points), POINT_CHUNK_SIZE))
    sides = np.hstack(list(map(info.place.measure_pixel_sides, chunks)))
    return np.where(np.isnan(sides).any(axis=0), nominal, sides)


def compute_pixel_axes(sides: PixelSides) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (a, b, c) such that a step of (x, y) pixels is (a * x + b * y, c * y) in the world."""
    width, height, diagonal = sides
    shear = (diagonal**2 - width**2 - height**2) / (2 * width)
    return width, shear, np.sqrt(height**2 - shear**2)


def compute_measurements(sums: ObjectSums, source: ImageSource) -> Table:
    """Return the columns of `InstanceMap.table` that follow ``confidence``."""
    info, unit = source.info, choose_length_unit(source.info)
    steps = np.divide(info.full_shape, source.shape[:2])[::-1]
    areas = sums.moments[:, 0]
    _, x, y, xx, xy, yy = sums.moments.T / areas
    covariance = (xx - x * x, xy - x * y, yy - y * y)
    # From the top left corner of the image, as `Place` expects.
    centroids = (sums.bounds[:, :2] + np.column_stack([x, y]) + 0.5) * steps
    table = {"centroid_x": centroids[:, 0] - 0.5, "centroid_y": centroids[:, 1] - 0.5}
    if info.place:
        points = info.place.to_map(centroids) if len(centroids) else centroids
        table["map_x"], table["map_y"] = points.T
    # Round as nearest-neighbour upsampling does.
    edges = np.floor(sums.bounds * np.tile(steps, 2) + 0.5 - 1e-6).astype(np.int64)
    table.update(zip(("left", "top", "right", "bottom"), edges.T, strict=True))
    axes_by_unit: dict[str, tuple] = {"px": (1.0, 0.0, 1.0)}
    if unit != "px":
        sides = measure_pixel_sides(info, centroids) / MICRONS_PER_UNIT.get(unit, 1)
        axes_by_unit[unit] = compute_pixel_axes(sides)
    for name, (a, b, c) in axes_by_unit.items():
        a, b, c = a * steps[0], b * steps[1], c * steps[1]
        major, minor, orientation = _fit_ellipses(covariance, a, b, c)
        horizontal, vertical, diagonal = sums.boundary_steps.T
        perimeter = horizontal * a + vertical * np.hypot(b, c)
        perimeter += diagonal * (np.hypot(a + b, c) + np.hypot(a - b, c)) / 2
        sizes = areas * (a * c), perimeter, major, minor
        table.update(zip(make_size_column_names(name), sizes, strict=True))
    table["orientation_rad"] = orientation
    ratios = np.divide(minor, major, out=np.ones(len(major)), where=major > 0)
    table["eccentricity"] = np.sqrt(1 - ratios**2)
    table["solidity"] = areas / sums.convex_areas
    table.update(zip(make_band_column_names(source), sums.band_sums.T / areas, strict=True))
    table["touches_border"] = sums.touches_border
    return table


def _fit_ellipses(
    covariance: tuple[np.ndarray, ...], a: np.ndarray, b: np.ndarray, c: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the axis lengths and the orientation, with the axes of `compute_pixel_axes`."""
    xx, xy, yy = covariance
    xx, xy, yy = a * a * xx + 2 * a * b * xy + b * b * yy, a * c * xy + b * c * yy, c * c * yy
    mean, radius = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    minor = 4 * np.sqrt(np.maximum(mean - radius, 0))
    return 4 * np.sqrt(mean + radius), minor, np.arctan2(2 * xy, yy - xx) / 2
