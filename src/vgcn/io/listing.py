"""Combine the image files of a directory that belong to one image."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vgcn.storage.band_files import (
    BAND_WORDS,
    BandFile,
    group_band_files,
    is_auxiliary_file,
    select_finest_bands,
)
from vgcn.storage.input_files import list_linked_files
from vgcn.storage.ome import OME_SUFFIXES
from vgcn.storage.vrt import is_raster_vrt, read_vrt

LINKING_SUFFIXES = (".vrt", *OME_SUFFIXES)
RASTER_ENDINGS = ("tif", "tiff", ".jp2", *LINKING_SUFFIXES)
# A necessary condition for a file to be combined with others, on lowercase names.
CANDIDATE_PATTERN = re.compile(rf"\.vrt|\.ome\.|b(?:and[_ ]?)?\d|{'|'.join(BAND_WORDS)}")


def has_multi_file_names(names: Iterable[str]) -> bool:
    """Return False if no file in ``names`` can be part of a multi-file image. This is fast."""
    rasters = [name for name in map(str.lower, names) if name.endswith(RASTER_ENDINGS)]
    return bool(CANDIDATE_PATTERN.search("/".join(rasters)))


def find_combined_images(directory: Path, paths: list[Path]) -> tuple[list[Path], set[Path]]:
    """Return the virtual scenes to add to the image ``paths``, and the files to remove from them.

    A file is removed if it is a part of another image, or if it only repeats other images.
    """
    parts: set[Path] = set()
    real_directory = None
    for path in paths:
        name = path.name.lower()
        if not name.endswith(LINKING_SUFFIXES) or path in parts:
            continue
        if name.endswith(".vrt") and _is_redundant_vrt(path):
            parts.add(path)
            continue
        real_directory = real_directory or directory.resolve()
        parts.update(
            directory / file.relative_to(real_directory)
            for file in list_linked_files(str(path))
            if file.is_relative_to(real_directory)
        )
    candidates = [path for path in paths if path not in parts] if parts else paths
    groups = group_band_files(directory, candidates)
    scenes = [scene for scene, bands in groups.items() if _is_one_scene(bands)]
    parts.update(band.path for scene in scenes for band in groups[scene])
    remaining = [path for path in candidates if path not in parts] if scenes else []
    parts.update(
        path for path in remaining if any(is_auxiliary_file(path, scene) for scene in scenes)
    )
    return scenes, parts


def _is_redundant_vrt(path: Path) -> bool:
    """Return whether ``path`` is a vector layer, or a mosaic of files that are listed anyway."""
    with suppress(OSError, ValueError):  # An invalid file stays listed, so that it is reported.
        return not is_raster_vrt(path) or not read_vrt(path).is_band_stack
    return False


def _is_one_scene(bands: list[BandFile]) -> bool:
    """Check the first two bands. The names alone could be the wells of a plate, or tiles."""
    from vgcn.io.band_stacks import can_stack_band_files

    return can_stack_band_files([band.path for band in select_finest_bands(bands)[:2]])
