"""Sidecar files, which other programs keep beside a file and apply to it."""

import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

PAM_SUFFIX = ".aux.xml"  # GDAL's persistent auxiliary metadata.
RASTER_SIDECAR_SUFFIXES = (".ovr", ".msk")  # GDAL's external overviews and mask.
TIFF_SIGNATURES = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
SHAPEFILE_SUFFIXES = (".dbf", ".shx", ".prj", ".cpg")
# The elements of a PAM file that affect pixels or their location. Statistics do not.
PAM_READER_ELEMENTS = {"GeoTransform", "GCPList", "NoDataValue", "Scale", "Offset", "ColorInterp"}
SIDECAR_NAME_ENDINGS = ("w", ".wld", ".xml", ".ovr", ".msk", ".prj", ".dbf", "-wal")
MAX_TIMESTAMP_RESOLUTION_SECONDS = 2  # That of FAT.


def may_contain_sidecars(directory: str) -> bool:
    """Return False if no name in ``directory`` is a sidecar's, which saves a dozen probes."""
    with suppress(OSError):
        status = os.stat(directory or ".")  # noqa: PTH116 - Faster than `Path.stat`.
        # A directory that has just changed can change again without a new timestamp.
        if time.time() - status.st_ctime > MAX_TIMESTAMP_RESOLUTION_SECONDS:
            key = status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            return _has_sidecar_names(directory or ".", key)
    return True


@lru_cache(maxsize=4096)
def _has_sidecar_names(directory: str, cache_key: tuple[int, ...]) -> bool:
    names = os.listdir(directory)  # noqa: PTH208
    return any(name.lower().endswith(SIDECAR_NAME_ENDINGS) for name in names)


def list_world_file_paths(path: str) -> list[str]:
    """Return the possible world files of ``path``: a.tfw, a.tifw and a.wld for a.tif."""
    stem, _, extension = path.rpartition(".")
    extensions = [f"{extension[:1]}{extension[-1:]}w", f"{extension}w", "wld"]
    return [f"{stem}.{case(name)}" for name in extensions for case in (str.lower, str.upper)]


def list_sidecar_paths(path: str) -> list[str]:
    """Return every path at which a reader of ``path`` looks for a sidecar."""
    stem = path.rpartition(".")[0]
    if path.lower().endswith(".shp"):
        return [stem + case(suffix) for suffix in SHAPEFILE_SUFFIXES for case in (str, str.upper)]
    appended = [path + suffix for suffix in (PAM_SUFFIX, *RASTER_SIDECAR_SUFFIXES, "-wal")]
    return [*appended, *list_world_file_paths(path), f"{stem}.prj"]


def has_gdal_sidecar(path: str) -> bool:
    """Return whether a sidecar of ``path`` holds a georeference, no-data, a scale or a mask."""
    if not may_contain_sidecars(os.path.dirname(path)):  # noqa: PTH120
        return False
    if any(map(_is_present, [*list_world_file_paths(path), f"{path}.msk"])):
        return True
    return any(element.tag in PAM_READER_ELEMENTS for element in _list_pam_elements(path))


def check_sidecars(path: str) -> None:
    """Raise `ValueError` if a sidecar of ``path`` is not TIFF, and so could refer to any file."""
    for suffix in RASTER_SIDECAR_SUFFIXES:
        for sidecar in filter(_is_present, (path + suffix, path + suffix.upper())):
            with Path(sidecar).open("rb") as file:
                if file.read(4) not in TIFF_SIGNATURES:
                    raise ValueError(f"its sidecar {sidecar} is not a TIFF file. Remove it.")
            check_sidecars(sidecar)


def resolve_linked_file(owner: Path, name: str) -> Path:
    """Return the real path of the file ``name`` that ``owner`` refers to.

    Raises:
        ValueError: If the file is missing, or outside the directory tree of ``owner``.
    """
    directory = owner.parent.resolve()
    path = (directory / name.replace("\\", "/")).resolve()
    if "://" in name or not path.is_relative_to(directory):
        raise ValueError(
            f"it refers to {name}, and may only refer to local files in its own directory tree. "
            "Move the files there."
        )
    if not path.is_file():
        raise ValueError(f"it refers to {name}, which is missing. Restore that file.")
    return path


def _list_pam_elements(path: str) -> list[ElementTree.Element]:
    if not _is_present(path + PAM_SUFFIX):
        return []
    text = Path(path + PAM_SUFFIX).read_text(encoding="utf-8-sig", errors="replace").strip()
    try:
        return list(ElementTree.fromstring(text).iter()) if text else []
    except ElementTree.ParseError as error:
        raise ValueError(
            f"its sidecar {path}{PAM_SUFFIX} is not valid XML ({error}). Repair or remove it."
        ) from error


def _is_present(path: str) -> bool:
    return os.access(path, os.F_OK)  # Faster than `Path.exists`, which catches an exception.
