"""Write the classes, probabilities or objects of a map as a GeoTIFF, strip by strip."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vgcn.exports.errors import translate_write_errors
from vgcn.io.georeference import Place, get_gdal_error_type
from vgcn.settings.units import MICRONS_PER_UNIT

if TYPE_CHECKING:
    from rasterio.io import DatasetWriter

TILE_SIZE = 256  # In pixels.
GDAL_CACHE_BYTES = 2**27  # GDAL's default is 5% of the machine's memory.
NO_DATA_CANDIDATES = 255, 65535, -1  # The first that is not a class value is used.
CREATION_OPTIONS = {
    "tiled": True,
    "blockxsize": TILE_SIZE,
    "blockysize": TILE_SIZE,
    "interleave": "band",
    "compress": "deflate",
    "zlevel": 3,
    "bigtiff": "if_safer",
}


@dataclass
class RasterWriter:
    """Writes a raster whose pixels are indices into a lookup table, or -1 for no-data."""

    read_rows: Callable[[slice], np.ndarray]
    shape: tuple[int, int]
    place: Place | None
    pixel_size: float | None  # In microns.
    pixel_aspect: float

    def write_classes(
        self, path: Path, values: Sequence[int], names: list[str], colours: np.ndarray
    ) -> None:
        """Store ``names`` and ``colours`` as band metadata, and ``colours`` also as a palette."""
        is_8_bit = 0 <= min(values) <= max(values) <= 255  # Pillow cannot read a 16-bit palette.
        candidates = (*(range(255, -1, -1) if is_8_bit else ()), *NO_DATA_CANDIDATES)
        no_data = next((value for value in candidates if value not in values), min(values) - 1)
        entries = [*values, no_data]
        table = np.array(entries, np.result_type(*map(np.min_scalar_type, entries)))
        with self._create_geotiff(path, table[None], "nearest") as file:
            file.set_band_description(1, "class")
            for value, name, colour in zip(values, names, colours, strict=True):
                hex_colour = f"#{colour.tobytes().hex()}"
                file.update_tags(1, **{f"CLASS_{value}": name, f"COLOUR_{value}": hex_colour})
            if table.dtype in (np.uint8, np.uint16):  # Only these dtypes can have a palette.
                file.write_colormap(1, dict(zip(values, colours.tolist(), strict=True)))

    def write_probabilities(self, path: Path, probabilities: np.ndarray, names: list[str]) -> None:
        tables = np.full((len(names), len(probabilities) + 1), np.nan, np.float32)
        tables[:, :-1] = probabilities.T
        with self._create_geotiff(path, tables, "average") as file:
            file.descriptions = names

    def write_ids(self, path: Path, count: int) -> None:
        """Store the indices of ``count`` objects as IDs from 1, and -1 as 0."""
        table = np.roll(np.arange(count + 1, dtype=np.uint16 if count < 2**16 else np.uint32), -1)
        with self._create_geotiff(path, table[None], "nearest") as file:
            file.set_band_description(1, "id")
            file.nodata = None  # In a numbered mask, 0 is background and not unlabelled.

    @contextmanager
    def _create_geotiff(
        self, path: Path, tables: np.ndarray, resampling: str
    ) -> Iterator[DatasetWriter]:
        """Yield the open file for setting metadata, then write one band per row of ``tables``.

        Each row is a lookup table whose last entry is the no-data value.
        """
        import rasterio
        from rasterio.enums import Resampling
        from rasterio.errors import NotGeoreferencedWarning, RasterioError

        height, width = self.shape
        bands = {"count": len(tables), "dtype": tables.dtype, "nodata": tables[0, -1].item()}
        options = bands | CREATION_OPTIONS | self._get_georeference_options()
        # Halve the resolution until the raster fits into one tile.
        overview_count = max(((max(self.shape) - 1) // TILE_SIZE).bit_length(), 1)
        with (
            translate_write_errors(path, RasterioError, get_gdal_error_type()),
            rasterio.Env(GDAL_PAM_ENABLED="NO", GDAL_CACHEMAX=GDAL_CACHE_BYTES),  # No .aux.xml.
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        ):
            with rasterio.open(path, "w", "GTiff", width, height, **options) as file:
                if self.pixel_size and not self.place:
                    pixels_per_cm = MICRONS_PER_UNIT["cm"] / self.pixel_size
                    file.update_tags(
                        TIFFTAG_RESOLUTIONUNIT=3,  # Centimetres.
                        TIFFTAG_XRESOLUTION=pixels_per_cm * self.pixel_aspect**0.5,
                        TIFFTAG_YRESOLUTION=pixels_per_cm / self.pixel_aspect**0.5,
                    )
                yield file
                for top in range(0, height, TILE_SIZE):
                    indices = self.read_rows(slice(top, top + TILE_SIZE)).astype(np.intp)
                    window = (top, top + len(indices)), (0, width)
                    for band, table in enumerate(tables, 1):
                        file.write(table.take(indices), band, window=window)
                file.build_overviews(
                    [2 << level for level in range(overview_count)], Resampling[resampling]
                )
            # Closing raises no error if the disk is full, but reading the last tiles does.
            with rasterio.open(path, driver="GTiff", overview_level=overview_count - 1) as overview:
                overview.read()

    def _get_georeference_options(self) -> dict[str, object]:
        from rasterio.rpc import RPC

        if not self.place:
            return {}
        transform, crs = self.place
        if isinstance(transform, RPC):
            return {"rpcs": transform}
        return {"gcps" if isinstance(transform, list) else "transform": transform, "crs": crs}
