"""Read georeferenced rasters, and codecs that only GDAL supports, with rasterio."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning

from vgcn.io.errors import (
    UnsupportedImageError,
    check_image_size,
    reject_as_unsupported,
    translate_read_errors,
)
from vgcn.io.files import ImageFile
from vgcn.io.georeference import Place
from vgcn.io.pixels import composite_on_white, get_full_scale
from vgcn.io.source import ImageInfo, ImageSource, Window, compute_block_rows, mask_non_finite
from vgcn.storage.band_files import normalize_band_name
from vgcn.storage.sidecars import check_sidecars
from vgcn.storage.vrt import read_vrt

MAX_EAGER_READ_VALUES = 2**22  # A scene up to this size is decoded while it is first open.
ALPHA_SAMPLE_SIDE = 512  # Pixels. A sample of this size distinguishes alpha from data.
RGB_BANDS = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
# A forked child inherits GDAL's thread pool without its threads, and would wait for them forever.
_IMPORTING_PROCESS_ID = os.getpid()


def open_scene(file: ImageFile, driver: str) -> ImageSource:
    """Open ``file`` with the GDAL ``driver``. Its overviews become the pyramid levels."""
    with translate_read_errors(file.name):
        open_overview = partial(_open_resolved_dataset, file, _resolve_source(file, driver), driver)
    with translate_read_errors(file.name), open_overview(0) as dataset:
        if any(dtype.startswith("complex") for dtype in dataset.dtypes):
            raise UnsupportedImageError("its samples are not real numbers. Save their magnitude.")
        place = read_georeference(dataset)
        if place and not (place.crs or file.is_legacy):
            place = place._replace(crs=_read_prj_file(file))
        bands, alpha_band = _split_alpha_band(dataset, file.min_bands)
        colours = [dataset.colorinterp[band - 1] for band in bands]
        is_palette = colours == [ColorInterp.palette]
        has_rgb_bands = set(RGB_BANDS) <= set(colours)
        info = ImageInfo(
            file.name,
            dataset.shape,
            pixel_size=place and place.pixel_size(*dataset.shape),
            place=place,
            is_slide=place is not None,
            is_rgb=set(colours) == set(RGB_BANDS) or is_palette,
            colours=tuple(map(colours.index, RGB_BANDS)) if has_rgb_bands else None,
            band_names=None if is_palette else _read_band_names(dataset, bands),
            calibrations=None if is_palette else _read_calibrations(dataset, bands),
        )

        def open_level(level: int) -> SceneSource:
            reopen = partial(open_overview, level)
            with translate_read_errors(file.name), reopen() as overview:
                return SceneSource(info, reopen, overview, bands, alpha_band)

        scene = SceneSource(info, partial(open_overview, 0), dataset, bands, alpha_band)
        scene.levels = [
            (dataset.width / factor, partial(open_level, level))
            for level, factor in enumerate([1, *dataset.overviews(1)])
        ]
        return scene


def open_dataset(
    file: ImageFile, driver: str, level: int
) -> AbstractContextManager[rasterio.DatasetReader]:
    """Open one pyramid level. A fixed ``driver`` excludes formats that link to files or URLs."""
    return _open_resolved_dataset(file, _resolve_source(file, driver), driver, level)


def _resolve_source(file: ImageFile, driver: str) -> Path | str | None:
    """Return what GDAL may open: a path, the validated XML of a VRT, or None for bytes."""
    if file.data is not None:
        return None
    with reject_as_unsupported():
        if driver != "VRT":
            check_sidecars(file.name)
            return Path(file.name).absolute()
        raster = read_vrt(Path(file.name))
    for path, source_driver in raster.drivers.items():
        if source_driver != "VRT":
            with _open_resolved_dataset(file, path, source_driver, 0):
                pass  # Opening a source checks its overview link, before the VRT can follow it.
    return raster.xml


@contextmanager
def _open_resolved_dataset(
    file: ImageFile, source: Path | str | None, driver: str, level: int
) -> Iterator[rasterio.DatasetReader]:
    threads = file.threads if os.getpid() == _IMPORTING_PROCESS_ID else 1
    options = {"overview_level": level - 1} if level else {}
    # By default GDAL lists the directory on every open, which is slow if it has many tiles.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE", GDAL_NUM_THREADS=threads):
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
            dataset = rasterio.open(source or file.open(), driver=driver, **options)
        with dataset:
            if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
                raise UnsupportedImageError(
                    "its metadata or its sidecar refers to an OVERVIEW_FILE. Remove that item."
                )
            yield dataset


def read_georeference(dataset: rasterio.DatasetReader) -> Place | None:
    if not dataset.transform.is_identity:
        return Place(dataset.transform, dataset.crs)
    if dataset.gcps[0]:
        return Place(*dataset.gcps)
    return Place(dataset.rpcs, rasterio.CRS.from_epsg(4326)) if dataset.rpcs else None


def _read_prj_file(file: ImageFile) -> rasterio.CRS | None:
    """Return the CRS in the .prj file that accompanies a world file. GDAL ignores it."""
    path = Path(file.name).with_suffix(".prj")
    if file.data is not None or not path.is_file():
        return None
    return rasterio.CRS.from_wkt(path.read_text(encoding="utf-8-sig"))


def _read_band_names(dataset: rasterio.DatasetReader, bands: list[int]) -> tuple[str, ...] | None:
    """Return the descriptions of ``bands``, or else their colours, if these are distinct."""
    descriptions, colours = dataset.descriptions, dataset.colorinterp
    names = [descriptions[band - 1] or "" for band in bands]
    is_enumeration = [name.lower() for name in names] == [f"band {band}" for band in bands]
    if all(names) and not is_enumeration:
        names = [normalize_band_name(name) or name for name in names]
    elif set(RGB_BANDS) <= set(colours):
        names = [colours[band - 1].name if colours[band - 1] in RGB_BANDS else "" for band in bands]
        other_names = (f"other {number}" for number in range(1, len(bands) + 1))
        names = [name or next(other_names) for name in names]
    else:
        return None
    return tuple(names) if 1 < len(set(names)) == len(names) else None


def _read_calibrations(
    dataset: rasterio.DatasetReader, bands: list[int]
) -> tuple[tuple[float, float], ...] | None:
    """Return the scale and offset of each of ``bands``, or None if they change no value."""
    pairs = list(zip(dataset.scales, dataset.offsets, strict=True))
    calibrations = tuple(pairs[band - 1] for band in bands)
    is_valid = np.isfinite(calibrations).all() and all(scale for scale, _ in calibrations)
    return calibrations if is_valid and set(calibrations) != {(1, 0)} else None


def _split_alpha_band(
    dataset: rasterio.DatasetReader, min_bands: int
) -> tuple[list[int], int | None]:
    """Return the 1-based numbers of the data bands and of the alpha band.

    By default GDAL marks the fourth of four 8-bit bands as alpha, although it is often infrared.
    A band counts as alpha only if at least half of its nonzero values are fully opaque.
    """
    bands = list(dataset.indexes)
    if ColorInterp.alpha not in dataset.colorinterp or len(bands) <= max(min_bands, 1):
        return bands, None
    alpha_band = dataset.colorinterp.index(ColorInterp.alpha) + 1
    alpha = dataset.read(
        alpha_band, out_shape=tuple(min(side, ALPHA_SAMPLE_SIDE) for side in dataset.shape)
    )
    opaque_count = np.count_nonzero((alpha == get_full_scale(alpha.dtype)) | (alpha == 255))
    if 2 * opaque_count < np.count_nonzero(alpha):
        return bands, None
    return [band for band in bands if band != alpha_band], alpha_band


class SceneSource(ImageSource):
    """A GDAL raster. It is reopened for each window, which also clears GDAL's block cache."""

    def __init__(
        self,
        info: ImageInfo,
        reopen: Callable[[], AbstractContextManager[rasterio.DatasetReader]],
        dataset: rasterio.DatasetReader,
        bands: list[int],
        alpha_band: int | None,
    ) -> None:
        self._reopen, self._bands, self._alpha_band = reopen, bands, alpha_band
        self._palette = None
        dtype, channels = np.result_type(*set(dataset.dtypes)), len(bands)
        if dataset.colorinterp[0] == ColorInterp.palette and len(bands) == 1:
            self._palette = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
            dtype, channels = self._palette.dtype, 3
        tile_height = dataset.block_shapes[0][0]
        check_image_size(tile_height, dataset.width, dataset.count)
        super().__init__(info, (*dataset.shape, channels), dtype, compute_block_rows(tile_height))
        is_eager = (
            self.area * dataset.count <= MAX_EAGER_READ_VALUES and info.full_shape <= dataset.shape
        )
        self._decoded = self._decode_window(dataset, None) if is_eager else None

    def with_bands(self, bands: tuple[int, ...]) -> ImageSource:
        """Return a source that decodes only ``bands`` and ignores no-data in the other bands."""
        if self._palette is not None:
            return super().with_bands(bands)
        info = self.info.with_bands(bands, max(bands) <= 3)
        with translate_read_errors(info.name), self._reopen() as dataset:
            file_bands = [self._bands[band - 1] for band in bands]
            return SceneSource(info, self._reopen, dataset, file_bands, self._alpha_band)

    def _read(self, rows: range, columns: range) -> Window:
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        if self._decoded:
            return self._decoded.crop(slice(*window[0]), slice(*window[1]))
        with self._reopen() as dataset:
            return self._decode_window(dataset, window)

    def _decode_window(
        self, dataset: rasterio.DatasetReader, window: tuple[tuple[int, int], ...] | None
    ) -> Window:
        if len(set(dataset.dtypes)) == 1:
            planes = dataset.read(self._bands, window=window)
        else:  # A VRT can mix dtypes, which rasterio reads only one at a time.
            planes = np.array([dataset.read(b, window=window) for b in self._bands], self.dtype)
        pixels = np.ascontiguousarray(planes.transpose(1, 2, 0))
        if self._palette is not None:
            pixels = self._palette.take(pixels[..., 0], axis=0, mode="clip")
        valid = None
        flags, unmasked = dataset.mask_flag_enums, {MaskFlags.all_valid, MaskFlags.alpha}
        if any(unmasked.isdisjoint(flags[band - 1]) for band in self._bands):
            masks = dataset.read_masks(self._bands, window=window) != 0
            # A valid colour can have 0 or 255 in one band, so these count as no-data only in all
            # bands. Any other no-data value invalidates the pixel from a single band.
            requires_all_bands = dataset.nodata == 0 or set(dataset.dtypes) == {"uint8"}
            valid = masks.any(axis=0) if requires_all_bands else masks.all(axis=0)
        if self._alpha_band:
            alpha = dataset.read(self._alpha_band, window=window)
            if self.info.place:
                pixels[alpha == 0] = get_full_scale(pixels.dtype)
                valid = alpha != 0 if valid is None else valid & (alpha != 0)
            else:
                pixels = composite_on_white(pixels, alpha[..., None])
        return mask_non_finite(pixels, valid)
