"""Find the files of an OME-TIFF image whose planes or metadata are stored in several files."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from vgcn.storage.sidecars import resolve_linked_file

OME_SUFFIXES = (".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf2", ".ome.tf8")


class MultiFileImage(NamedTuple):
    xml: str  # The OME-XML of only this image.
    files: list[Path]  # The other files, by real path.


def has_links(description: str) -> bool:
    """Return whether the OME-XML ``description`` names any file, which may be its own."""
    return "FileName" in description or "MetadataFile" in description


def find_multi_file_image(path: Path, description: str) -> MultiFileImage | None:
    """Return the image that has a plane in ``path``, or None if ``description`` links to no file.

    Raises:
        ValueError: If a file of that image is missing, or outside the directory tree of ``path``.
    """
    if not has_links(description):
        return None
    root, files = ElementTree.fromstring(description), []
    uuid = root.get("UUID")
    if (link := root.find("{*}BinaryOnly")) is not None:
        files.append(resolve_linked_file(path, link.get("MetadataFile", "")))
        is_tiff = files[0].name.lower().endswith(OME_SUFFIXES)
        root = ElementTree.fromstring(
            read_description(files[0]) if is_tiff else files[0].read_bytes()
        )

    def is_local(plane: ElementTree.Element) -> bool:
        return plane.get("FileName") == path.name or (plane.text or "").strip() == uuid

    if not files and all(map(is_local, root.iterfind(".//{*}UUID"))):
        return None
    images = root.findall("{*}Image")
    image = next((i for i in images if any(map(is_local, i.iterfind(".//{*}UUID")))), images[0])
    root[:] = [child for child in root if child is image or child not in images]
    for plane in image.iterfind(".//{*}UUID"):
        if is_local(plane):
            root.set("UUID", (plane.text or "").strip())  # tifffile finds this file by that UUID.
        else:
            files.append(resolve_linked_file(path, plane.get("FileName", "")))
    return MultiFileImage(ElementTree.tostring(root, encoding="unicode"), [*dict.fromkeys(files)])


def read_description(path: Path) -> str:
    """Return the ImageDescription tag of the first page of a TIFF file."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.description
