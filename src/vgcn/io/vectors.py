"""Read polygons, lines and points from GeoJSON, shapefiles and GeoPackages with GDAL."""

import json
import re
import sqlite3
import tempfile
import warnings
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgcn.io.errors import UnreadableFileError
from vgcn.io.georeference import Place, get_gdal_error_type

# GDAL chooses a driver by content, and some drivers read other files or URLs. So a binary file must
# have its format's signature, and JSON is given to the GeoJSON driver by name.
SIGNATURES = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0"}
VECTOR_SUFFIXES = (".geojson", ".json", *SIGNATURES)
LOCAL_CRS_TYPES = ("name", "epsg", "ogc")  # GDAL downloads a `crs` of type "link" or "url".
WGS84_CRS = "EPSG:4326"
MAX_WRAPPED_DEGREES = 90  # The widest shape that is taken to cross the antimeridian.
FOOTPRINT_MARGIN_DEGREES = 0.1  # A footprint is computed from the corners only.
SHAPEFILE_SIDECAR_SUFFIXES = (".dbf", ".shx", ".prj", ".cpg")
# GDAL implements virtual tables that read other files. A GeoPackage needs only this one.
_SPATIAL_INDEX_PATTERN = re.compile(
    r"""CREATE VIRTUAL TABLE ("[^"]*"|'[^']*'|\w+) USING rtree ?\([\w,\s"]*\)""", re.IGNORECASE
)


class Shapes(NamedTuple):
    geometries: np.ndarray  # Shapely geometries, or None for a feature without a readable one.
    crs: str | None
    fields: dict[str, np.ndarray]  # Attribute columns, with one value per geometry.


def is_vector(path: Path) -> bool:
    return path.suffix.lower() in VECTOR_SUFFIXES


def read_shapes(path: Path) -> Shapes:
    """Read the single spatial layer of a vector file. The most recent file is cached."""
    sidecars = [path.with_suffix(suffix) for suffix in SHAPEFILE_SIDECAR_SUFFIXES]
    files = [path, *filter(Path.is_file, [*sidecars, Path(f"{path}-wal")])]
    versions = [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files)]
    return _read_shapes_cached(path.absolute(), *versions)


@lru_cache(maxsize=1)
def _read_shapes_cached(path: Path, *cache_key: object) -> Shapes:
    import pyogrio
    import shapely
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        # GDAL warns about each malformed geometry, which is returned as None.
        with (
            tempfile.TemporaryDirectory() as directory,
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            source = _make_data_source(path, Path(directory))
            views = _check_database(path) if path.suffix.lower() == ".gpkg" else set()
            # A table without geometries is not a layer of shapes. QGIS saves styles in one.
            layers = [name for name, geometry_type in pyogrio.list_layers(source) if geometry_type]
            if len(layers) > 1:
                raise ValueError(f"it has the layers {', '.join(layers)}, and must have one")
            if not layers or layers[0].lower() in views:
                raise ValueError("it has no table of geometries")
            metadata, _, wkb, columns = pyogrio.raw.read(source, layer=layers[0], force_2d=True)
        with np.errstate(invalid="ignore"):  # The caller reports a NaN vertex.
            geometries = shapely.from_wkb([] if wkb is None else wkb, on_invalid="fix")
    except (
        DataLayerError,
        DataSourceError,
        RecursionError,
        ValueError,
        sqlite3.Error,
        shapely.errors.GEOSException,
    ) as error:
        if isinstance(error, UnicodeDecodeError) and path.suffix.lower() not in SIGNATURES:
            raise UnreadableFileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        raise UnreadableFileError(
            f"Cannot read the shapes in {path} ({error}). Export them again as GeoJSON."
        ) from error
    return Shapes(geometries, metadata["crs"], dict(zip(metadata["fields"], columns, strict=True)))


def _check_database(path: Path) -> set[str]:
    """Reject a GeoPackage in which reading runs a query of its own. Return its views' names."""
    has_journal = Path(f"{path}-wal").exists()  # Without one, `immutable` avoids creating it.
    uri = f"{path.as_uri()}?{'mode=ro' if has_journal else 'immutable=1'}"
    with closing(sqlite3.connect(uri, uri=True)) as database:
        entries = database.execute("SELECT type, name, sql FROM sqlite_master").fetchall()
    views = {
        str(name).lower() for entry_type, name, _ in entries if str(entry_type).lower() == "view"
    }
    for _, name, statement in entries:
        words = set(re.findall(r"\w+", str(statement).lower()))
        is_virtual = {"virtual", "using"} <= words and not _SPATIAL_INDEX_PATTERN.fullmatch(
            str(statement)
        )
        if is_virtual or (str(name).lower() in views and str(name).lower().startswith("gpkg")):
            raise ValueError(f"{name} is a virtual table or a view, which could read other files")
    return views


def _make_data_source(path: Path, temporary_directory: Path) -> str:
    """Return a GDAL data source name for ``path`` that cannot refer to another file or a URL."""
    if signature := SIGNATURES.get(path.suffix.lower()):
        with path.open("rb") as file:
            if file.read(len(signature)) != signature:
                raise ValueError(f"it lacks the signature of a {path.suffix} file")
        return str(path)
    document = json.loads(path.read_bytes(), object_hook=_reject_linked_crs)
    if isinstance(document, list):  # QuPath can save the features without their collection.
        document = {"type": "FeatureCollection", "features": document}
    (copy := temporary_directory / "shapes.geojson").write_text(json.dumps(document))
    return f"GeoJSON:{copy}"


def _reject_linked_crs(members: dict[str, object]) -> dict[str, object]:
    """Check one JSON object. GDAL compares keys as C strings, and without regard to case."""
    for key, crs in members.items():
        if isinstance(crs, dict) and key.partition("\0")[0].lower() == "crs":
            types = {str(crs[name]).lower() for name in crs if name.lower().startswith("type")}
            if types.difference(LOCAL_CRS_TYPES):
                raise ValueError("its crs is a link, and must be a name such as EPSG:32633")
    return members


def to_pixel_coordinates(
    geometries: np.ndarray, crs: str | None, place: Place | None, shape: tuple[int, int]
) -> np.ndarray:
    """Convert ``geometries`` to the pixels of an image of ``shape``, unless ``place`` is None.

    A geometry that is far from the image, or invalid in ``crs``, becomes empty.
    """
    import shapely
    from rasterio import CRS
    from rasterio.warp import transform_bounds

    if not place or not len(geometries):
        return geometries
    # GDAL assumes WGS 84 for GeoJSON without a CRS, even if the coordinates are out of range.
    if crs == WGS84_CRS and not is_in_degrees(geometries):
        crs = None

    def convert_geometry(geometry: np.ndarray) -> np.ndarray:
        return shapely.transform(geometry, lambda points: place.to_pixels(points, crs))

    output = np.full(len(geometries), shapely.Polygon())
    if place.crs and (source_crs := CRS.from_user_input(crs or place.crs)).is_geographic:
        corners = place.to_map(np.array([(x, y) for x in (0, shape[1]) for y in (0, shape[0])]))
        with suppress(get_gdal_error_type()):
            footprint = transform_bounds(place.crs, source_crs, *corners.min(0), *corners.max(0))
            geometries = _shift_to_footprint(geometries, footprint)
    indices = np.flatnonzero(~shapely.is_empty(geometries))
    try:
        output[indices] = convert_geometry(geometries[indices]) if len(indices) else []
    except get_gdal_error_type():
        for index in indices:
            with suppress(get_gdal_error_type()):  # It is outside the domain of the projection.
                output[index] = convert_geometry(geometries[index])
    points, owners = shapely.get_coordinates(output, return_index=True)
    output[owners[~np.isfinite(points).all(axis=1)]] = shapely.Polygon()
    return output


def is_in_degrees(geometries: np.ndarray) -> bool:
    """Return whether all coordinates are in the range of longitudes and latitudes."""
    import shapely

    return not (np.abs(shapely.total_bounds(geometries)) > (360, 90, 360, 90)).any()


def _shift_to_footprint(
    geometries: np.ndarray, footprint: tuple[float, float, float, float]
) -> np.ndarray:
    """Give each geometry the longitudes nearest to ``footprint``. Empty those that are far away."""
    import shapely

    west, south, east, north = footprint
    east += 360 * (east < west)
    points, owners = shapely.get_coordinates(geometries, return_index=True)
    bounds = shapely.bounds(geometries)
    unwrapped = np.column_stack([points[:, 0] % 360, points[:, 1]])
    unwrapped_bounds = shapely.bounds(shapely.set_coordinates(geometries.copy(), unwrapped))
    widths, unwrapped_widths = (item[:, 2] - item[:, 0] for item in (bounds, unwrapped_bounds))
    crosses = (widths > 180) & (unwrapped_widths > 0) & (unwrapped_widths < MAX_WRAPPED_DEGREES)
    points[crosses[owners]], bounds[crosses] = unwrapped[crosses[owners]], unwrapped_bounds[crosses]
    shifts = 360 * np.round(((west + east) - (bounds[:, 0] + bounds[:, 2])) / 720)
    points[:, 0] += shifts[owners]
    is_near = (
        (bounds[:, 0] + shifts <= east + FOOTPRINT_MARGIN_DEGREES)
        & (bounds[:, 2] + shifts >= west - FOOTPRINT_MARGIN_DEGREES)
        & (bounds[:, 1] <= north + FOOTPRINT_MARGIN_DEGREES)
        & (bounds[:, 3] >= south - FOOTPRINT_MARGIN_DEGREES)
    )
    return np.where(is_near, shapely.set_coordinates(geometries.copy(), points), shapely.Polygon())
