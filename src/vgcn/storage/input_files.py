"""List every file that is read when an input is opened."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from vgcn.storage.band_files import SCENE_SUFFIX, find_band_files
from vgcn.storage.ome import OME_SUFFIXES, find_multi_file_image, read_description
from vgcn.storage.sidecars import list_sidecar_paths, may_contain_sidecars
from vgcn.storage.vrt import read_vrt

SINGLE_FILE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff")  # A fast path.


def iter_input_files(paths: Iterable[str]) -> Iterator[str]:
    """Yield each of ``paths``, followed by its sidecars and the files that it refers to."""
    has_sidecars = cache(may_contain_sidecars)
    for path in paths:
        for file in (path, *map(str, list_linked_files(path))):
            yield file
            if has_sidecars(os.path.dirname(file)):  # noqa: PTH120
                yield from filter(os.path.exists, list_sidecar_paths(file))


def list_linked_files(name: str) -> list[Path]:
    """Return the other files of a multi-file image, or none if it is invalid."""
    lowercase = name.lower()
    if lowercase.endswith(SINGLE_FILE_SUFFIXES) and not lowercase.endswith(OME_SUFFIXES):
        return []
    with suppress(Exception):  # The reader reports the error when the image is opened.
        if name.endswith(SCENE_SUFFIX):
            return [band.path for band in find_band_files(Path(name))]
        if lowercase.endswith(".vrt"):
            return list(read_vrt(Path(name)).drivers)
        if lowercase.endswith(OME_SUFFIXES):
            image = find_multi_file_image(Path(name), read_description(Path(name)))
            return image.files if image else []
        if lowercase.endswith(".mrxs"):
            return _list_descendants(Path(name).with_suffix(""))
        if lowercase.endswith((".dcm", ".vms", ".vmu")):
            return sorted(filter(Path.is_file, Path(name).parent.iterdir()))
        if os.path.isdir(name):  # noqa: PTH112
            return _list_descendants(Path(name))
    return []


def _list_descendants(directory: Path) -> list[Path]:
    return sorted(filter(Path.is_file, directory.rglob("*", recurse_symlinks=False)))
