"""Give exported maps the legend that QGIS shows: a name and a colour for each class."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from vgcn.storage.files import write_atomically
from vgcn.storage.sidecars import PAM_SUFFIX

STYLE_HEADER = b"<!-- Written by vgcn, and replaced together with its map. -->\n"
NON_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
MAX_PALETTE_VALUE = 65535
STYLE_TABLE_SQL = """
CREATE TABLE layer_styles (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, f_table_catalog TEXT, f_table_schema TEXT,
    f_table_name TEXT, f_geometry_column TEXT, styleName TEXT, styleQML TEXT, styleSLD TEXT,
    useAsDefault BOOLEAN, description TEXT, owner TEXT, ui TEXT, update_time DATETIME
)
"""
INSERT_STYLE_SQL = """
INSERT INTO layer_styles (
    f_table_catalog, f_table_schema, f_table_name, f_geometry_column, styleName, styleQML,
    useAsDefault
) VALUES ('', '', ?, 'geom', 'classes', ?, 1)
"""


def build_polygon_style(names: Sequence[str], colours: np.ndarray) -> str:
    """Return a QML document that fills each polygon by its ``class`` attribute."""
    root = Element("qgis", version="3.22.0", styleCategories="Symbology")
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr="class")
    categories, symbols = SubElement(renderer, "categories"), SubElement(renderer, "symbols")
    for index, (name, colour) in enumerate(zip(names, colours.tolist(), strict=True)):
        SubElement(categories, "category", value=name, label=name, symbol=str(index), render="true")
        symbol = SubElement(symbols, "symbol", name=str(index), type="fill", alpha="1")
        layer = SubElement(symbol, "layer", {"class": "SimpleFill", "enabled": "1"})
        options = SubElement(layer, "Option", type="Map")
        rgba = ",".join(map(str, [*colour, 255]))
        for key, value in {"color": rgba, "style": "solid", "outline_style": "no"}.items():
            SubElement(options, "Option", name=key, value=value, type="QString")
    return _serialize_xml(root)


def embed_style(path: Path, layer: str, style: str) -> None:
    """Make the QML ``style`` the default style of ``layer`` in the GeoPackage ``path``."""
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute(STYLE_TABLE_SQL)
        database.execute(INSERT_STYLE_SQL, (layer, style))


def write_style_sidecar(path: Path, names: Sequence[str], colours: np.ndarray) -> None:
    """Write the .qml file of the polygons in ``path``, unless the user has saved a style there."""
    target = path.with_suffix(".qml")
    if not target.exists() or target.read_bytes().startswith(STYLE_HEADER):
        with write_atomically(target) as temporary_path:
            temporary_path.write_bytes(STYLE_HEADER + build_polygon_style(names, colours).encode())


def write_category_names(
    path: Path, values: Sequence[int], names: Sequence[str], colours: np.ndarray
) -> None:
    """Write GDAL's sidecar for the class raster ``path``. GeoTIFF has no tag for these names."""
    if min(values) < 0 or max(values) > MAX_PALETTE_VALUE:
        return
    root = Element("PAMDataset")
    band = SubElement(root, "PAMRasterBand", band="1")
    categories, palette = SubElement(band, "CategoryNames"), SubElement(band, "ColorTable")
    classes = dict(zip(values, zip(names, colours.tolist(), strict=True), strict=True))
    # The TIFF palette has an entry for every possible value. This one keeps the legend short.
    for value in range(max(values) + 1):
        name, (red, green, blue) = classes.get(value, ("", (0, 0, 0)))
        SubElement(categories, "Category").text = name
        alpha = 255 if value in classes else 0
        SubElement(palette, "Entry", c1=str(red), c2=str(green), c3=str(blue), c4=str(alpha))
    with write_atomically(path.with_name(path.name + PAM_SUFFIX)) as temporary_path:
        temporary_path.write_text(_serialize_xml(root), encoding="utf-8")


def _serialize_xml(root: Element) -> str:
    return NON_XML_CHARACTERS.sub("\ufffd", tostring(root, encoding="unicode"))
