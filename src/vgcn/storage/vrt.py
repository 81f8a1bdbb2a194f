"""Parse GDAL virtual rasters (VRT), allowing only plain references to local rasters.

GDAL never reads the user's VRT file. It gets a copy that contains only known elements, with every
path resolved and checked.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from vgcn.storage.sidecars import TIFF_SIGNATURES, check_sidecars, resolve_linked_file

MAX_VRT_BYTES = 2**26  # Including nested VRT files, once for each reference.
MAX_VRT_DEPTH = 4
MAX_ELEMENT_DEPTH = 8
ELEMENT_PATTERN = re.compile(
    "VRTDataset|SRS|GeoTransform|GCPList|GCP|VRTRasterBand|MaskBand|Description|UnitType|Offset|"
    "Scale|NoDataValue|NodataValue|HideNoDataValue|ColorInterp|ColorTable|Entry|"
    "(Simple|Complex|Averaged|NoDataFromMask)Source|Source(Filename|Band|Properties)|SrcRect|"
    "DstRect|NODATA|UseMaskBand|ScaleOffset|ScaleRatio|ColorTableComponent|Exponent|"
    "(Src|Dst)(Min|Max)|LUT|MaskValueThreshold|RemappedValue"
)
ATTRIBUTE_PATTERN = re.compile(
    "(raster|block)[xy]size|datatype|band|relativetovrt|shared|resampling|[xy](off|size)|name|"
    "dataaxistosrsaxismapping|coordinateepoch|c[1-4]|projection|id|info|pixel|line|[xyz]|clip",
    re.IGNORECASE,
)
IGNORED_ELEMENTS = {
    "Metadata",
    "Histograms",
    "CategoryNames",
    "GDALRasterAttributeTable",
    "Overview",
    "OverviewList",
}
# GDAL chooses the driver of a source by its name and its first bytes, so both are checked.
SOURCE_NAME_PATTERN = re.compile(r"[^<]*\.(g?tiff?|geotiff|cog|jp2|png|jpe?g)", re.IGNORECASE)
DRIVER_SIGNATURES = {
    "GTiff": TIFF_SIGNATURES,
    "JP2OpenJPEG": (b"\0\0\0\x0cjP  ",),
    "PNG": (b"\x89PNG\r\n\x1a\n\0",),
    "JPEG": (b"\xff\xd8\xff",),
}


@dataclass
class VirtualRaster:
    """A validated VRT file."""

    xml: str = ""  # With absolute paths, and nested VRT files inlined.
    drivers: dict[Path, str] = field(default_factory=dict)  # The GDAL driver of each linked file.
    is_band_stack: bool = False  # Whether its bands come from different files.
    byte_count: int = 0


def is_raster_vrt(path: Path) -> bool:
    """Return whether a .vrt file describes a raster. OGR uses the same suffix for vector layers."""
    with path.open("rb") as file:
        return b"<VRTDataset" in file.read(1024)


def read_vrt(path: Path) -> VirtualRaster:
    """Parse ``path``. Raise `ValueError` if it is invalid or has an unsupported element."""
    raster = VirtualRaster()
    root = _load_document(path, raster, 1)
    raster.xml = ElementTree.tostring(root, encoding="unicode")
    band_sources = {
        frozenset(name.text for name in band.iterfind("*/SourceFilename"))
        for band in root.iterfind("VRTRasterBand")
    }
    raster.is_band_stack = len(band_sources) > 1
    return raster


def _load_document(path: Path, raster: VirtualRaster, depth: int) -> ElementTree.Element:
    raster.byte_count += path.stat().st_size
    if depth > MAX_VRT_DEPTH or raster.byte_count > MAX_VRT_BYTES:
        raise ValueError(
            f"a VRT may have {MAX_VRT_DEPTH} levels of nesting and {MAX_VRT_BYTES >> 20} MiB of "
            "XML. Convert it with gdal_translate."
        )
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"{path.name} is not valid XML ({error}). Create it again.") from error
    _filter_element(root, 1)
    texts: dict[str, str] = {}  # Each band of a mosaic lists the same files.
    for element in list(root.iter("SourceFilename")):
        if len(element):
            raise ValueError("its SourceFilename contains an element. Create it again.")
        name = (element.text or "").strip()
        if name in texts:
            raster.byte_count += len(texts[name])
        if name not in texts or raster.byte_count > MAX_VRT_BYTES:
            texts[name] = _load_source(resolve_linked_file(path, name), raster, depth)
        element.text, element.attrib = texts[name], {"relativeToVRT": "0"}
    return root


def _load_source(path: Path, raster: VirtualRaster, depth: int) -> str:
    """Return the GDAL dataset name of a source: its path, or the XML of a nested VRT."""
    if path.suffix.lower() == ".vrt":
        raster.drivers[path] = "VRT"
        return ElementTree.tostring(_load_document(path, raster, depth + 1), encoding="unicode")
    with path.open("rb") as file:
        header = file.read(16)
    drivers = [name for name, prefixes in DRIVER_SIGNATURES.items() if header.startswith(prefixes)]
    if not (drivers and SOURCE_NAME_PATTERN.fullmatch(str(path))):
        raise ValueError(
            f"its source {path.name} is not a TIFF, JPEG 2000, PNG or JPEG file. Convert the VRT "
            "with gdal_translate."
        )
    raster.drivers[path] = drivers[0]
    check_sidecars(str(path))
    return str(path)


def _filter_element(element: ElementTree.Element, depth: int) -> None:
    """Remove the ignored descendants of ``element``, and raise `ValueError` for unknown ones."""
    if element.get("subClass") == "VRTSourcedRasterBand":  # The default.
        del element.attrib["subClass"]
    unsupported = [
        f'{name}="{value}"'
        for name, value in element.items()
        if not ATTRIBUTE_PATTERN.fullmatch(name)
    ]
    if depth > MAX_ELEMENT_DEPTH or not ELEMENT_PATTERN.fullmatch(element.tag):
        unsupported.append(f"the element {element.tag}")
    if unsupported:
        raise ValueError(
            f"it uses {unsupported[0]}. A VRT may stack, crop and mosaic rasters, but not warp "
            "them, run pixel functions or read raw files. Convert it with gdal_translate."
        )
    element[:] = [child for child in element if child.tag not in IGNORED_ELEMENTS]
    for child in element:
        _filter_element(child, depth + 1)
