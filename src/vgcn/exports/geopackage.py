"""Write polygons and their attributes as a GeoPackage, in chunks."""

import shutil
import sqlite3
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from vgcn.exports.errors import translate_write_errors
from vgcn.exports.qgis_styles import embed_style
from vgcn.io.georeference import Place


def write_geopackage(
    path: Path,
    layer: str,
    chunks: Iterable[tuple[Sequence[object] | np.ndarray, dict[str, np.ndarray]]],
    place: Place | None,
    style: str,
) -> None:
    """Write one layer with the QML ``style``.

    There is at least one chunk. Each has Shapely polygons and their columns, in which masked
    values are null.
    """
    import shapely
    from pyogrio import errors, raw

    error_types = errors.DataSourceError, errors.DataLayerError, sqlite3.Error
    # GDAL dictates the suffix and keeps a journal, so it gets a directory of its own.
    with TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        temporary_path = Path(directory, "polygons.gpkg")
        with translate_write_errors(temporary_path, *error_types):
            for index, (polygons, columns) in enumerate(chunks):
                raw.write(
                    temporary_path,
                    shapely.to_wkb(polygons),
                    [np.ascontiguousarray(column) for column in columns.values()],
                    _deduplicate_names(columns),
                    field_mask=[getattr(column, "mask", None) for column in columns.values()],
                    layer=layer,
                    driver="GPKG",
                    geometry_type="MultiPolygon",
                    promote_to_multi=True,
                    append=index > 0,
                    dataset_options={"VERSION": "1.2"},  # An older QGIS warns about version 1.4.
                    crs=place.crs.to_wkt() if place and place.crs else None,
                )
            embed_style(temporary_path, layer, style)
        with temporary_path.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append underscores until ``names`` differ without regard to case, as SQLite requires."""
    unique_names: dict[str, str] = {}
    for name in names:
        while name.lower() in unique_names:
            name += "_"
        unique_names[name.lower()] = name
    return list(unique_names.values())
