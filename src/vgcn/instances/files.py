"""Write the table of objects as CSV, or with their polygons as GeoJSON or a GeoPackage."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from vgcn.exports.geopackage import write_geopackage
from vgcn.exports.qgis_styles import build_polygon_style
from vgcn.graphs.export import write_feature_collection
from vgcn.instances.table import Table
from vgcn.io.georeference import Place
from vgcn.storage.files import PathLike
from vgcn.storage.spreadsheets import open_csv_writer

ROW_CHUNK_SIZE = 2**12

type PolygonChunks = Iterable[tuple[np.ndarray, np.ndarray]]  # Object indices and their polygons.


@contextmanager
def open_table_writer(path: PathLike) -> Iterator[Callable[[Table], None]]:
    """Yield a function that appends a table to the CSV file ``path``, which is written on exit.

    The file has the columns of all tables, so they are held in a temporary file until then.
    """
    header: list[str] = []
    chunk_count = 0

    def append_table(table: Table) -> None:
        nonlocal chunk_count
        position = 0
        for name in table:  # A new column follows its predecessor in `table`.
            if name not in header:
                header.insert(position, name)
            position = header.index(name) + 1
        for start in range(0, len(table["id"]), ROW_CHUNK_SIZE):
            pickle.dump(_select_rows(table, slice(start, start + ROW_CHUNK_SIZE)), spool)
            chunk_count += 1

    with TemporaryFile() as spool:
        yield append_table
        spool.seek(0)
        text_count = header.index("class") + 1  # No later column can hold a user's text.
        with open_csv_writer(path, header) as write_row:
            for _ in range(chunk_count):
                chunk = pickle.load(spool)
                chunk["touches_border"] = np.where(chunk["touches_border"], "true", "false")
                missing = np.full(len(chunk["id"]), "")
                columns = [chunk.get(name, missing).tolist() for name in header]
                for row in zip(*columns, strict=True):
                    write_row(row[:text_count], row[text_count:])


def write_object_geojson(
    path: Path, chunks: PolygonChunks, table: Table, colours: dict[str, list], place: Place | None
) -> None:
    """Write the columns of ``table`` as properties, and again in the form that QuPath imports."""

    def iter_properties(indices: np.ndarray) -> Iterator[dict[str, object]]:
        columns = [column[indices].tolist() for column in table.values()]
        for row in zip(*columns, strict=True):
            properties = dict(zip(table, row, strict=True))
            # QuPath's measurements must be numbers.
            measurements = properties | {"touches_border": int(properties["touches_border"])}
            name = str(measurements.pop("class"))
            yield properties | {
                "class": name,
                "objectType": "detection",
                "classification": {"name": name, "color": colours[name]},
                "measurements": measurements,
            }

    features = ((polygons, iter_properties(indices)) for indices, polygons in chunks)
    write_feature_collection(path, features, place)


def write_object_geopackage(
    path: Path, chunks: PolygonChunks, table: Table, colours: dict[str, list], place: Place | None
) -> None:
    def select_columns(indices: np.ndarray) -> Table:
        columns = _select_rows(table, indices)
        return columns | {"class": columns["class"].astype(str).astype(object)}

    style = build_polygon_style(list(colours), np.array(list(colours.values())))
    features = ((polygons, select_columns(indices)) for indices, polygons in chunks)
    write_geopackage(path, "objects", features, place, style)


def _select_rows(table: Table, rows: slice | np.ndarray) -> Table:
    return {name: column[rows] for name, column in table.items()}
