"""Read windows of a TIFF by decoding only the tiles or strips that intersect them."""

from itertools import batched, groupby, product
from typing import TYPE_CHECKING, Any

import numpy as np

from vgcn._threads import map_in_order
from vgcn.io.errors import check_image_size
from vgcn.io.files import ImageFile
from vgcn.io.source import ImageInfo, ImageSource, Window, compute_block_rows, mask_non_finite
from vgcn.io.tiff_colours import convert_samples

if TYPE_CHECKING:
    from tifffile import TiffPageSeries

TILES_PER_TASK = 8


def can_read_windows(series: TiffPageSeries) -> bool:
    """Return whether the stored rows of ``series`` are the image rows, in top-down order."""
    return (
        series.axes != "QYX"
        and series.axes.replace("S", "").endswith("YX")
        and series.keyframe.imagedepth == 1
        and series.keyframe.tags.valueof("Orientation", 1) == 1
    )


class TiledTiffSource(ImageSource):
    """The first time point and depth of a series, with its bands in one page or several."""

    def __init__(self, info: ImageInfo, file: ImageFile, series: TiffPageSeries) -> None:
        page = self._page = series.keyframe
        self._file = file
        height, width = page.imagelength, page.imagewidth
        self._plane_count, self._samples_per_plane = page.shaped[0], page.shaped[4]

        outer_axes = {
            axis: length
            for axis, length in zip(series.axes, series.shape, strict=True)
            if axis not in page.axes
        }
        page_grid = np.arange(len(series)).reshape(*outer_axes.values() or [-1])
        page_indices = page_grid[tuple(slice(None if axis in "CS" else 1) for axis in outer_axes)]
        # A missing page is None, which raises below and is reported as a damaged file.
        pages: list[Any] = [series[index] for index in page_indices.ravel().tolist()]
        self._offsets = np.array([band_page.dataoffsets for band_page in pages], np.int64)
        self._byte_counts = np.array([band_page.databytecounts for band_page in pages], np.int64)
        handles = [band_page.parent.filehandle for band_page in pages]
        # The pages of an OME-TIFF image can be in several files.
        self._page_files = [
            file._replace(name=handle.path) if series.is_multifile else file for handle in handles
        ]
        if ((self._offsets + self._byte_counts).max(axis=1) > [h.size for h in handles]).any():
            raise EOFError("its pixel data extends past the end of the file")

        # Uncompressed rows support random access, whatever the strip height.
        self._is_raw = page.is_final and not page.is_tiled and len(pages) == 1
        self._tile_shape = (
            (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        )
        min_rows = 1 if self._is_raw else self._tile_shape[0]
        self._band_count = len(pages) * self._plane_count * self._samples_per_plane
        check_image_size(min(min_rows, height), width, self._band_count)
        self._decode_tile = page.decode
        # Convert one pixel to determine the channel count and dtype of the output.
        pixel = convert_samples(
            np.zeros((1, 1, self._band_count), page.dtype),
            page,
            file,
            is_full_image=False,
        )
        super().__init__(
            info, (height, width, pixel.shape[2]), pixel.dtype, compute_block_rows(min_rows)
        )

    def _read(self, rows: range, columns: range) -> Window:
        samples = np.empty((len(rows), len(columns), self._band_count), self._page.dtype)
        valid = None
        if self._is_raw:
            self._read_raw_rows(rows, columns, samples)
        else:
            valid = self._read_tiles(rows, columns, samples)
        is_full_image = samples.shape[:2] == self.shape[:2]
        return mask_non_finite(
            convert_samples(samples, self._page, self._file, is_full_image=is_full_image),
            valid,
        )

    def _read_raw_rows(self, rows: range, columns: range, samples: np.ndarray) -> None:
        dtype = samples.dtype.newbyteorder(self._page.parent.byteorder)
        row_bytes = self.shape[1] * self._samples_per_plane * dtype.itemsize
        for plane in range(self._plane_count):
            with self._page_files[0].open() as stream:
                stream.seek(self._offsets[0, 0] + (plane * self.shape[0] + rows.start) * row_bytes)
                values = np.frombuffer(stream.read(len(rows) * row_bytes), dtype)
            values = values.reshape(len(rows), self.shape[1], -1)[:, columns.start : columns.stop]
            samples[..., plane : plane + self._samples_per_plane] = values

    def _read_tiles(self, rows: range, columns: range, samples: np.ndarray) -> np.ndarray | None:
        """Fill ``samples`` and return the mask of scanned pixels, or None if no tile is empty."""
        valid = None if self._byte_counts.all() else np.ones(samples.shape[:2], bool)
        tile_height, tile_width = self._tile_shape
        grid_rows, grid_columns = -(-self.shape[0] // tile_height), -(-self.shape[1] // tile_width)
        tiles = product(
            range(len(self._offsets)),
            range(self._plane_count),
            range(rows.start - rows.start % tile_height, rows.stop, tile_height),
            range(columns.start - columns.start % tile_width, columns.stop, tile_width),
        )

        def decode_tiles(task: tuple[tuple[int, int, int, int], ...]) -> None:
            with self._page_files[task[0][0]].open() as stream:
                for page_index, plane, y, x in task:
                    index = (plane * grid_rows + y // tile_height) * grid_columns + x // tile_width
                    stream.seek(self._offsets[page_index, index])
                    tile = self._decode_tile(
                        stream.read(self._byte_counts[page_index, index]) or None,
                        index,
                        jpegtables=self._page.jpegtables,
                        jpegheader=self._page.jpegheader,
                    )[0]
                    top, left = y - rows.start, x - columns.start
                    band = (page_index * self._plane_count + plane) * self._samples_per_plane
                    area = np.s_[max(top, 0) : top + tile_height, max(left, 0) : left + tile_width]
                    target = samples[area][..., band : band + self._samples_per_plane]
                    if tile is not None:
                        target[...] = tile[0, max(-top, 0) :, max(-left, 0) :][
                            : len(target), : target.shape[1]
                        ]
                    else:  # An empty tile was not scanned.
                        assert valid is not None
                        target[...], valid[area] = 0, False

        tasks = [
            task
            for _, page_tiles in groupby(tiles, lambda tile: self._page_files[tile[0]].name)
            for task in batched(page_tiles, TILES_PER_TASK, strict=False)
        ]
        list(map_in_order(decode_tiles, tasks, self._file.threads))
        return valid
