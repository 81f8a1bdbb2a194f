"""The georeference of an image. GDAL performs the projections."""

from __future__ import annotations  # Keeps `inspect.signature` working without rasterio's names.

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from rasterio import CRS, Affine, control, rpc

WGS84_EQUATORIAL_RADIUS = 6_378_137.0  # Metres.
WGS84_ECCENTRICITY = 0.081_819_190_8
# The nominal pixel size of a projection is used if its relative distortion is below this.
MAX_LENGTH_DISTORTION = 0.01
MAX_AREA_DISTORTION = 0.001  # The stricter limit for areas. UTM meets both within its zone.

# Maps the 2xNx2 displacement vectors of one column and one row to N lengths.
type LengthFunction = Callable[[np.ndarray], np.ndarray]


class Place(NamedTuple):
    """The georeference of an image: the mapping between its pixels and map coordinates.

    Points are Nx2 arrays of (x, y). Pixel coordinates refer to the full-resolution image, with
    (0, 0) at its top left corner.

    Attributes:
        transform: A rasterio affine transform, list of ground control points, or RPC object.
        crs: A rasterio CRS, or None if it is unknown.

    Examples:
        >>> from rasterio import CRS, Affine
        >>> from vgcn import Place
        >>> place = Place(Affine(10, 0, 500_000, 0, -10, 4_600_000), CRS.from_epsg(32632))
        >>> place.crs_name
        'urn:ogc:def:crs:EPSG::32632'
    """

    transform: Affine | list[control.GroundControlPoint] | rpc.RPC
    crs: CRS | None

    def to_map(self, points: np.ndarray) -> np.ndarray:
        """Convert pixel coordinates to map coordinates.

        Args:
            points: An Nx2 array of (x, y) in pixels.

        Returns:
            An Nx2 float array of (x, y) in the units of `crs`.

        Examples:
            >>> import numpy as np
            >>> from rasterio import Affine
            >>> from vgcn import Place
            >>> Place(Affine(10, 0, 500, 0, -10, 900), None).to_map(np.array([[2, 1]])).tolist()
            [[520.0, 890.0]]
        """
        from rasterio.transform import get_transformer

        with get_transformer(self.transform)() as transformer:
            return np.column_stack(transformer.xy(points[:, 1], points[:, 0], offset="ul"))

    def to_pixels(self, points: np.ndarray, crs: CRS | str | None = None) -> np.ndarray:
        """Convert map coordinates to pixel coordinates.

        Args:
            points: An Nx2 array of (x, y) in map units.
            crs: The CRS of `points`. By default, it is the CRS of the image.

        Returns:
            An Nx2 float array of (x, y) in pixels, without rounding.

        Examples:
            >>> import numpy as np
            >>> from rasterio import Affine
            >>> from vgcn import Place
            >>> Place(Affine(2, 0, 100, 0, -2, 500), None).to_pixels(np.array([[105, 498]]))
            array([[2.5, 1. ]])
        """
        import rasterio.warp

        x, y = rasterio.warp.transform(crs, self.crs, *points.T) if crs and self.crs else points.T
        with rasterio.transform.get_transformer(self.transform)() as transformer:
            return np.column_stack(transformer.rowcol(x, y, op=np.positive)[::-1])

    @property
    def crs_name(self) -> str | None:
        """The CRS as GDAL reads it from a GeoJSON file: an EPSG URN if there is one, or WKT."""
        code = self.crs and self.crs.to_epsg(100)
        return f"urn:ogc:def:crs:EPSG::{code}" if code else self.crs and self.crs.to_wkt()

    def pixel_size(self, height: int, width: int) -> float | None:
        """Return the square root of the ground area of the centre pixel.

        Args:
            height: The image height in pixels.
            width: The image width in pixels.

        Returns:
            The length in microns, or None if it is unknown.

        Examples:
            >>> from rasterio import CRS, Affine
            >>> from vgcn import Place
            >>> place = Place(Affine(10, 0, 500_000, 0, -40, 4_600_000), CRS.from_epsg(32632))
            >>> place.pixel_size(100, 100) / 1e6
            20.0
        """
        return self._measure_centre_pixel(height, width, _compute_equal_area_side)

    def pixel_width(self, height: int, width: int) -> float | None:
        """Return the ground length of the centre pixel along its row.

        In a geographic CRS, this is less than the height of the pixel.

        Args:
            height: The image height in pixels.
            width: The image width in pixels.

        Returns:
            The length in microns, or None if it is unknown.

        Examples:
            >>> from rasterio import CRS, Affine
            >>> from vgcn import Place
            >>> place = Place(Affine(10, 0, 500_000, 0, -40, 4_600_000), CRS.from_epsg(32632))
            >>> place.pixel_width(100, 100) / 1e6
            10.0
        """
        return self._measure_centre_pixel(height, width, lambda steps: np.hypot(*steps[0].T))

    def pixel_areas(self, points: np.ndarray) -> np.ndarray:
        """Return the ground area of a pixel centred on each point.

        Args:
            points: An Nx2 array of (x, y) in pixels.

        Returns:
            N areas in square microns, with NaN where the area is unknown.

        Examples:
            >>> import numpy as np
            >>> from rasterio import CRS, Affine
            >>> from vgcn import Place
            >>> place = Place(Affine(10, 0, 500_000, 0, -10, 4_600_000), CRS.from_epsg(32632))
            >>> place.pixel_areas(np.array([[0.5, 0.5]])) / 1e12
            array([100.])
        """
        sides = self._measure_pixels(points - 0.5, _compute_equal_area_side, MAX_AREA_DISTORTION)
        return sides**2

    def measure_pixel_sides(self, points: np.ndarray) -> np.ndarray:
        """Return the 3xN ground width, height and main diagonal of pixels centred on ``points``.

        The lengths are in microns, with NaN where they are unknown. `crs` must not be None.
        """
        return self._measure_pixels(
            points - 0.5,
            lambda steps: np.linalg.norm([*steps, steps.sum(axis=0)], axis=2),
            MAX_AREA_DISTORTION,
        )

    def _measure_centre_pixel(
        self, height: int, width: int, compute_length: LengthFunction
    ) -> float | None:
        centre = np.array([[width, height]]) / 2
        (length,) = self._measure_pixels(centre, compute_length, MAX_LENGTH_DISTORTION).tolist()
        return None if math.isnan(length) else length

    def _measure_pixels(
        self, points: np.ndarray, compute_length: LengthFunction, tolerance: float
    ) -> np.ndarray:
        """Return the lengths in microns of the pixels whose top left corners are ``points``."""
        from rasterio import errors, warp

        nominal = geodesic = np.full(len(points), np.nan)
        if not self.crs:
            return geodesic
        corners = self.to_map((points + np.array([[[0, 0]], [[1, 0]], [[0, 1]]])).reshape(-1, 2))
        with np.errstate(all="ignore"):
            with suppress(errors.CRSError):  # The CRS has angular units.
                origin, *ends = corners.reshape(3, -1, 2)
                lengths = _mask_degenerate_lengths(compute_length(ends - origin))
                nominal = lengths * self.crs.linear_units_factor[1]
            with suppress(get_gdal_error_type()):  # The CRS or the point is not on Earth.
                angles = np.radians(warp.transform(self.crs, "EPSG:4326", *corners.T)).T
                origin, *ends = angles.reshape(3, -1, 2)
                steps = _convert_radians_to_metres(ends - origin, origin[:, 1])
                geodesic = _mask_degenerate_lengths(compute_length(steps))
        use_nominal = (abs(geodesic / nominal - 1) < tolerance) | np.isnan(geodesic)
        return 1e6 * np.where(use_nominal, nominal, geodesic)


def _compute_equal_area_side(steps: np.ndarray) -> np.ndarray:
    """Return the square root of the area of each parallelogram that 2xNx2 ``steps`` span."""
    (a, b), (c, d) = steps.transpose(0, 2, 1)
    return np.sqrt(abs(a * d - b * c))


def _mask_degenerate_lengths(lengths: np.ndarray) -> np.ndarray:
    return np.where((lengths > 0) & (lengths < np.inf), lengths, np.nan)


def _convert_radians_to_metres(steps: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Convert small (longitude, latitude) ``steps`` to (east, north) on the WGS 84 ellipsoid."""
    root = np.sqrt(1 - (WGS84_ECCENTRICITY * np.sin(latitude)) ** 2)
    radii = np.column_stack([np.cos(latitude) / root, (1 - WGS84_ECCENTRICITY**2) / root**3])
    return ((steps + np.pi) % (2 * np.pi) - np.pi) * radii * WGS84_EQUATORIAL_RADIUS


def get_gdal_error_type() -> type[Exception]:
    """Return the exception type of a failed reprojection, which rasterio does not export."""
    try:
        from rasterio._err import CPLE_BaseError
    except ImportError:
        return Exception
    return CPLE_BaseError
