"""Stack images of the same ground as channels: the band files of a scene, or several dates."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from vgcn.io.errors import UnsupportedImageError
from vgcn.io.files import ImageFile
from vgcn.io.georeference import Place
from vgcn.io.resample import compute_nearest_indices
from vgcn.io.scenes import open_dataset, read_georeference
from vgcn.io.source import ImageInfo, ImageSource, Window
from vgcn.storage.band_files import find_band_files

MAX_FOOTPRINT_SHIFT = 0.51  # In pixels of the coarser image. Landsat's band 8 is inset by 0.25.
BLOCK_ROWS = 1024  # The tile height of Sentinel-2's JPEG 2000 files.
RGB_NAMES = ("red", "green", "blue")
IDENTITY_CALIBRATION = (1.0, 0.0)

type FileOpener = Callable[[ImageFile], ImageSource]


def can_stack_band_files(paths: list[Path]) -> bool:
    """Return whether the files have one band each and cover the same ground.

    Files without a georeference qualify only if their names contain the word band.
    """
    infos = []
    for path in paths:
        driver = "JP2OpenJPEG" if path.suffix.lower() == ".jp2" else "GTiff"
        # A damaged file stays in its scene, which then reports it.
        with suppress(OSError, ValueError), open_dataset(ImageFile(str(path)), driver, 0) as file:
            place = read_georeference(file)
            if file.count > 1 or not (place or re.search(r"band[_ ]?\d", path.name.lower())):
                return False
            infos.append(ImageInfo(str(path), file.shape, place=place))
    return all(_has_same_footprint(infos[0], info) for info in infos[1:])


def open_band_files(file: ImageFile, open_file: FileOpener) -> ImageSource:
    """Open the scene whose virtual path is ``file.name``."""
    if not (bands := find_band_files(Path(file.name))):
        raise FileNotFoundError(file.name)
    members = [open_file(file._replace(name=str(band.path), min_bands=0)) for band in bands]
    stack = stack_sources(file.name, members)
    if stack.shape[2] == len(bands):
        names = tuple(band.name for band in bands)
        calibrations = _read_sentinel_calibrations(Path(file.name), names)
        has_rgb = set(RGB_NAMES) <= set(names)
        stack.info = stack.info._replace(
            is_rgb=has_rgb and len(names) == 3,
            colours=tuple(map(names.index, RGB_NAMES)) if has_rgb else None,
            band_names=names,
            calibrations=calibrations or stack.info.calibrations,
        )
    return stack


def stack_sources(name: str, members: list[ImageSource]) -> ImageSource:
    """Return the channels of all ``members``, on the pixel grid of the finest one."""
    finest = max(members, key=lambda member: member.area)
    for member in members:
        if not _has_same_footprint(finest.info, member.info):
            raise UnsupportedImageError(
                f"{member.info.name} and {finest.info.name} cover different areas, so they cannot "
                "be stacked. Crop them to one extent, for example with gdalwarp."
            )
    calibrations = tuple(
        calibration
        for member in members
        for calibration in member.info.calibrations or [IDENTITY_CALIBRATION] * member.shape[2]
    )
    info = finest.info._replace(
        name=name,
        is_rgb=False,
        colours=None,
        band_names=None,
        calibrations=calibrations if set(calibrations) != {IDENTITY_CALIBRATION} else None,
    )
    return StackedSource(info, members)


def _has_same_footprint(first: ImageInfo, second: ImageInfo) -> bool:
    if not (first.place and second.place):
        return first.full_shape == second.full_shape and first.place is second.place
    if first.place.crs != second.place.crs:
        return False
    coarse, fine = sorted((first, second), key=lambda info: info.full_shape)
    assert isinstance(coarse.place, Place)
    assert isinstance(fine.place, Place)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    actual = coarse.place.to_pixels(fine.place.to_map(corners * fine.full_shape[::-1]))
    return bool(abs(actual - corners * coarse.full_shape[::-1]).max() <= MAX_FOOTPRINT_SHIFT)


def _read_sentinel_calibrations(
    scene: Path, names: tuple[str, ...]
) -> tuple[tuple[float, float], ...] | None:
    """Return the reflectance scale and offset of each band of a scene in a SAFE product.

    The scene is in ``PRODUCT.SAFE/GRANULE/NAME/IMG_DATA``. Products since 2022 have an offset.
    """
    directories = scene.absolute().parents
    if directories[0].name != "IMG_DATA" or len(directories) < 4:
        return None
    if not (path := next(directories[3].glob("MTD_MSIL*.xml"), None)):
        return None
    root = ElementTree.parse(path)
    divisor = float(
        root.findtext(".//BOA_QUANTIFICATION_VALUE") or root.findtext(".//QUANTIFICATION_VALUE", "")
    )
    band_names = {
        band.get("bandId"): band.get("physicalBand") for band in root.iter("Spectral_Information")
    }
    offsets = {
        band_names[element.get("band_id")]: float(element.text or 0)
        for tag in ("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET")
        for element in root.iter(tag)
    }
    return tuple((1 / divisor, offsets.get(name, 0) / divisor) for name in names)


class StackedSource(ImageSource):
    """The channels of several sources. Coarser ones are enlarged by nearest-neighbour sampling."""

    def __init__(self, info: ImageInfo, members: list[ImageSource]) -> None:
        self._members = members
        channels = sum(member.shape[2] for member in members)
        dtype = np.result_type(*{member.dtype for member in members})
        super().__init__(info, (*info.full_shape, channels), dtype, BLOCK_ROWS)

    def with_bands(self, bands: tuple[int, ...]) -> ImageSource:
        """Return a source that decodes only ``bands`` and ignores no-data in the other bands."""
        origins = [
            (member, band) for member in self._members for band in range(1, member.shape[2] + 1)
        ]
        members = [
            member if member.shape[2] == 1 else member.with_bands((band,))
            for member, band in (origins[number - 1] for number in bands)
        ]
        return StackedSource(self.info.with_bands(bands, is_rgb=len(bands) == 3), members)

    def _read(self, rows: range, columns: range) -> Window:
        pixels = np.empty((len(rows), len(columns), self.shape[2]), self.dtype)
        valid, channel = None, 0
        for member in self._members:
            window = self._read_member(member, rows, columns)
            pixels[..., channel : channel + member.shape[2]] = window.pixels
            channel += member.shape[2]
            if window.valid is not None:
                valid = window.valid if valid is None else valid & window.valid
        return Window(pixels, valid)

    def _read_member(self, member: ImageSource, rows: range, columns: range) -> Window:
        if member.shape[:2] == self.shape[:2]:
            return member.read_ranges(rows, columns)
        y, x = compute_nearest_indices(rows, columns, member.shape, self.shape)
        pixels, valid = member.read_window(slice(y[0], y[-1] + 1), slice(x[0], x[-1] + 1))
        indices = np.ix_(y - y[0], x - x[0])
        return Window(pixels[indices], None if valid is None else valid[indices])
