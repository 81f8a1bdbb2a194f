"""Recognize by their names the files of a scene that is stored with one file per band.

Such a scene has the virtual path ``DIRECTORY/NAME.bands``, which does not exist on disk.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

SCENE_SUFFIX = ".bands"
STACK_SUFFIX = ".stack"  # A directory whose images are stacked as channels.
SAFE_SUFFIX = ".safe"  # A Sentinel-2 product directory.
RESOLUTION_DIRECTORY_PATTERN = re.compile(r"R\d+m")
# STAC's common band names in order of wavelength, followed by radar polarizations.
BAND_WORDS = (
    *("coastal", "blue", "green", "yellow", "red", "rededge", "rededge1", "rededge2", "rededge3"),
    *("nir", "nir08", "nir09", "cirrus", "swir16", "swir22", "lwir", "lwir11", "lwir12"),
    *("hh", "hv", "vv", "vh"),
)
_BAND = rf"(?:b|band[_ ]?)(?P<number>\d{{1,3}})(?P<variant>a|_vcid_\d)?|{'|'.join(BAND_WORDS)}"
BAND_PATTERN = re.compile(rf"(?:s[rt]_)?(?P<band>{_BAND})", re.IGNORECASE)
BAND_FILE_PATTERN = re.compile(
    rf"(?:(?P<prefix>.*?)[_. -])??{BAND_PATTERN.pattern}(?:_(?P<metres>\d+)m)?"
    r"(?P<tail>_\(raw\)|_doy\d+\w*)?\.(?:g?tiff?|jp2)",
    re.IGNORECASE,
)
# Quality layers and previews, which follow the scene's name.
AUXILIARY_PATTERN = re.compile(
    r"(\w*qa\w*|s[rt]_\w+|scl|tci|aot|wvp|pvi|fmask|[sv][az]a|thumb\w*|(true|false)_color|visual|"
    r"preview|overview)(_\d+m)?\.\w+",
    re.IGNORECASE,
)


class BandFile(NamedTuple):
    """Instances sort by band, and then from fine to coarse."""

    order: tuple[int, str]
    metres: int  # The resolution in the file name, or 0.
    name: str  # The normalized band name, such as B8A or nir.
    path: Path


def normalize_band_name(text: str) -> str | None:
    """Return B4 for B04, SR_B4 or band4, and nir for NIR. Return None for any other ``text``."""
    if not (match := BAND_PATTERN.fullmatch(text)):
        return None
    if not match["number"]:
        return match["band"].lower()
    return f"B{int(match['number'])}{(match['variant'] or '').upper()}"


def group_band_files(directory: Path, paths: Iterable[Path]) -> dict[Path, list[BandFile]]:
    """Map the virtual path of each scene in ``directory`` to its sorted files among ``paths``."""
    scenes = defaultdict(list)
    for path in paths:
        if match := BAND_FILE_PATTERN.fullmatch(path.name):
            name = normalize_band_name(match["band"]) or ""
            index = int(match["number"]) if match["number"] else 1000 + BAND_WORDS.index(name)
            stem = (match["prefix"] or directory.absolute().name) + (match["tail"] or "")
            band = BandFile((index, name), int(match["metres"] or 0), name, path)
            scenes[directory / (stem + SCENE_SUFFIX)].append(band)
    return {
        scene: sorted(bands)
        for scene, bands in scenes.items()
        if len({band.name for band in bands}) > 1
    }


def select_finest_bands(bands: list[BandFile]) -> list[BandFile]:
    """Return the finest file of each band in the sorted list ``bands``."""
    return sorted({band.name: band for band in reversed(bands)}.values())


def list_candidate_files(directory: Path) -> list[Path]:
    """List the visible files of ``directory`` and of its subdirectories such as R10m and R20m."""
    paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    for path in list(paths):
        if RESOLUTION_DIRECTORY_PATTERN.fullmatch(path.name) and path.is_dir():
            paths += list_candidate_files(path)
    return paths


def is_image_directory(path: Path) -> bool:
    """Return whether the name of the directory ``path`` marks it as a single image."""
    return path.suffix.lower() in (SAFE_SUFFIX, STACK_SUFFIX)


def is_virtual_scene(path: Path) -> bool:
    return path.suffix == SCENE_SUFFIX and not path.exists()


def find_band_files(scene: Path) -> list[BandFile]:
    """Return one file per band of the virtual path ``scene``, or none if there is no such scene."""
    scenes = group_band_files(scene.parent, list_candidate_files(scene.parent))
    return select_finest_bands(scenes.get(scene, []))


def is_auxiliary_file(path: Path, scene: Path) -> bool:
    """Return whether ``path`` is a quality layer or a preview of the virtual path ``scene``."""
    prefix = scene.stem.removesuffix("_(Raw)")
    remainder = path.name[len(prefix) + 1 :] if path.name.startswith(prefix) else path.name
    return bool(AUXILIARY_PATTERN.fullmatch(remainder))
