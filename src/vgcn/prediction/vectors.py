"""Write the classified polygons of a map as GeoJSON or as a GeoPackage."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vgcn.exports.geopackage import write_geopackage
from vgcn.exports.qgis_styles import build_polygon_style
from vgcn.graphs.export import write_feature_collection
from vgcn.io.georeference import Place
from vgcn.storage.spreadsheets import make_class_column_names

if TYPE_CHECKING:
    from shapely import MultiPolygon, Polygon

MAX_PROBABILITY_COLUMNS = 1000  # A GeoPackage table is limited to under 2,000 columns.

type RegionPolygon = Polygon | MultiPolygon  # Evaluated lazily, so Shapely is not imported.


@dataclass
class VectorWriter:
    """Writes one feature per polygon, which is a region or, if ``merged``, a union of regions."""

    polygons: list[RegionPolygon]
    class_indices: np.ndarray  # Per polygon.
    probabilities: np.ndarray  # Polygons x classes.
    unfamiliar: np.ndarray | None  # Per polygon.
    areas: np.ndarray  # Per polygon.
    area_unit: str
    merged: bool
    class_names: list[str]
    colours: np.ndarray  # Per class.
    place: Place | None

    def write_geojson(self, path: Path) -> None:
        write_feature_collection(path, [(self.polygons, self._iter_properties())], self.place)

    def _iter_properties(self) -> Iterator[dict[str, object]]:
        column_names = make_class_column_names("p", self.class_names)
        for index, class_index in enumerate(self.class_indices):
            probabilities = self.probabilities[index].astype(np.float64).round(4).tolist()
            unfamiliar = None if self.unfamiliar is None else bool(self.unfamiliar[index])
            yield {
                **({} if self.merged else {"region": index}),
                "class": self.class_names[class_index],
                "confidence": probabilities[class_index],
                "unfamiliar": unfamiliar,
                "area": float(self.areas[index]),
                "area_unit": self.area_unit,
                "probabilities": dict(zip(self.class_names, probabilities, strict=True)),
                # QuPath reads these three properties. Its measurements must be numbers.
                "objectType": "annotation" if self.merged else "detection",
                "classification": {
                    "name": self.class_names[class_index],
                    "color": self.colours[class_index].tolist(),
                },
                "measurements": {
                    "confidence": probabilities[class_index],
                    **dict(zip(column_names, probabilities, strict=True)),
                    **({} if unfamiliar is None else {"unfamiliar": int(unfamiliar)}),
                },
            }

    def write_geopackage(self, path: Path) -> None:
        layer, chunk = (
            "classes" if self.merged else "regions",
            (self.polygons, self._build_columns()),
        )
        style = build_polygon_style(self.class_names, self.colours)
        write_geopackage(path, layer, [chunk], self.place, style)

    def _build_columns(self) -> dict[str, np.ndarray]:
        rows = np.arange(len(self.class_indices))
        probabilities = self.probabilities.astype(np.float64).round(4)
        hex_colours = [f"#{colour.tobytes().hex()}" for colour in self.colours]
        columns = {
            **({} if self.merged else {"region": rows}),
            "class": np.array(self.class_names, object)[self.class_indices],
            "confidence": probabilities[rows, self.class_indices],
            "unfamiliar": np.ma.masked_all(len(rows), bool)
            if self.unfamiliar is None
            else self.unfamiliar,
            "area": self.areas,
            "area_unit": np.full(len(rows), self.area_unit, object),
            "colour": np.array(hex_colours, object)[self.class_indices],
        }
        if len(self.class_names) <= MAX_PROBABILITY_COLUMNS:
            names = make_class_column_names("p", self.class_names)
            columns.update(zip(names, probabilities.T, strict=True))
        return columns
