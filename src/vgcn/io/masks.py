"""Apply a user-supplied mask to an image: an array, an image file or polygons."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vgcn.io.errors import PixelError, UnreadableFileError
from vgcn.io.images import open_source
from vgcn.io.resample import compute_nearest_indices
from vgcn.io.source import MAX_IN_MEMORY_PIXELS, ImageInfo, ImageSource, Window
from vgcn.io.vectors import is_vector, read_shapes, to_pixel_coordinates
from vgcn.storage.files import is_path

if TYPE_CHECKING:
    from rasterio import Affine

ASPECT_RATIO_TOLERANCE = 0.02  # Relative difference between a mask and its image.
MAX_BINARY_MASK_VALUES = 8  # A black-and-white mask with more is antialiased, or was a JPEG.

type MaskReader = Callable[[range, range], np.ndarray]  # (rows, columns) -> HxW bool


class MaskedSource(ImageSource):
    """An image whose pixels outside a mask are invalid."""

    def __init__(self, source: ImageSource, read_mask: MaskReader) -> None:
        self._source, self._read_mask = source, read_mask
        super().__init__(source.info, source.shape, source.dtype, source.shape[0])

    def _read(self, rows: range, columns: range) -> Window:
        pixels, valid = self._source.read_ranges(rows, columns)
        mask = self._read_mask(rows, columns)
        return Window(pixels, mask if valid is None else mask & valid)


def apply_mask(source: ImageSource, mask: object) -> ImageSource:
    """Invalidate the pixels outside ``mask``: an array, a Shapely geometry or a path."""
    if not is_path(mask):
        if hasattr(mask, "geom_type"):
            return _apply_polygon_mask(source, np.array([mask]), None, "The mask")
        plane = as_plane("mask", mask, source.shape, source.info.full_shape) != 0
        if not plane.any():
            raise ValueError("The mask is empty. Set the pixels to segment to True.")
        return apply_plane_mask(source, plane)
    if not (path := Path(mask)).is_file():
        raise ValueError(f"The mask must be tissue or a file, but there is no file {path}.")
    if is_vector(path):
        shapes = read_shapes(path)
        return _apply_polygon_mask(source, shapes.geometries, shapes.crs, str(path))
    file_stat = path.stat()
    plane, mask_info = _read_mask_file(path, file_stat.st_mtime_ns, file_stat.st_size)
    if should_reproject(source.info, mask_info):
        return MaskedSource(source, partial(_reproject_mask_window, plane, mask_info, source))
    check_aspect_ratio(source.info, plane.shape, str(path))
    return apply_plane_mask(source, plane)


def apply_plane_mask(source: ImageSource, plane: np.ndarray) -> ImageSource:
    """Invalidate the pixels where ``plane``, which covers the image at any resolution, is false."""
    return MaskedSource(source, partial(_resize_mask_window, plane, source.shape))


def as_plane(name: str, value: object, *shapes: tuple[int, ...]) -> np.ndarray:
    """Return the argument ``name`` as a finite array with the HxW of one of ``shapes``."""
    plane = np.ascontiguousarray(value)
    if plane.shape not in [shape[:2] for shape in shapes]:
        raise ValueError(f"{name} has shape {plane.shape}, but the image is {shapes[-1][:2]}.")
    if plane.dtype.kind not in "biuf" or (plane.dtype.kind == "f" and not np.isfinite(plane).all()):
        raise ValueError(f"{name} must contain finite numbers or booleans.")
    return plane


def _resize_mask_window(
    mask: np.ndarray, shape: tuple[int, ...], rows: range, columns: range
) -> np.ndarray:
    """Return a window of ``mask`` after nearest-neighbour resizing to ``shape``."""
    if mask.shape == shape[:2]:
        return np.ascontiguousarray(mask[rows.start : rows.stop, columns.start : columns.stop])
    y, x = compute_nearest_indices(rows, columns, mask.shape, shape)
    return mask.take(y, axis=0).take(x, axis=1)


def compute_window_transform(
    source: ImageSource, rows: range, columns: range, shape: tuple[int, ...] | None = None
) -> Affine:
    """Return the transform from window pixels to image pixels at ``shape`` or full resolution."""
    from rasterio import Affine

    y_scale, x_scale = np.divide(shape or source.info.full_shape, source.shape[:2]).tolist()
    return Affine(x_scale, 0, x_scale * columns.start, 0, y_scale, y_scale * rows.start)


def check_aspect_ratio(image: ImageInfo, mask_shape: tuple[int, ...], mask_name: str) -> None:
    """Raise `PixelError` if the aspect ratios of the image and its mask differ."""
    height, width = image.full_shape
    tolerance = max(1, ASPECT_RATIO_TOLERANCE * mask_shape[0])
    if abs(mask_shape[0] - mask_shape[1] * height / width) > tolerance:
        raise PixelError(
            f"is {width}x{height}, but its mask {mask_name} is {mask_shape[1]}x{mask_shape[0]}. "
            "Use a mask with the same proportions."
        )


def should_reproject(image: ImageInfo, mask: ImageInfo) -> bool:
    """Return whether the image and the mask both have a CRS and their pixel grids differ."""
    if not (image.place and mask.place and image.place.crs and mask.place.crs):
        return False
    return (image.place, image.full_shape) != (mask.place, mask.full_shape)


def reproject_plane(
    plane: np.ndarray,
    plane_to_mask: Affine,
    mask: ImageInfo,
    source: ImageSource,
    rows: range,
    columns: range,
) -> np.ndarray:
    """Reproject ``plane`` onto a window of ``source``, with 0 outside its extent.

    ``plane_to_mask`` maps the pixels of ``plane`` to the full-resolution pixels of ``mask``.
    """
    from rasterio import Affine, warp

    if not (
        source.info.place
        and mask.place
        and isinstance(source.info.place.transform, Affine)
        and isinstance(mask.place.transform, Affine)
    ):
        raise PixelError(
            f"or its mask {mask.name} is georeferenced by control points. Use polygons instead."
        )
    output = np.zeros((len(rows), len(columns)), plane.dtype)
    warp.reproject(
        plane,
        output,
        src_transform=mask.place.transform @ plane_to_mask,
        src_crs=mask.place.crs,
        dst_transform=source.info.place.transform @ compute_window_transform(source, rows, columns),
        dst_crs=source.info.place.crs,
    )
    return output


def _apply_polygon_mask(
    source: ImageSource, geometries: np.ndarray, crs: str | None, mask_name: str
) -> ImageSource:
    import shapely
    from rasterio.features import rasterize

    polygons = to_pixel_coordinates(
        geometries[shapely.get_dimensions(geometries) == 2],
        crs,
        source.info.place,
        source.info.full_shape,
    )
    tree = shapely.STRtree(polygons)
    if not len(tree.query(shapely.box(0, 0, *source.info.full_shape[::-1]))):
        units = "the scene's CRS, unless it declares another" if source.info.place else "pixels"
        raise PixelError(
            f"intersects no polygon of {mask_name}. Its coordinates must be in {units}."
        )

    def rasterize_window(rows: range, columns: range) -> np.ndarray:
        transform = compute_window_transform(source, rows, columns)
        bounds = shapely.box(*(transform @ (0, 0)), *(transform @ (len(columns), len(rows))))
        candidates = polygons[tree.query(bounds)]
        mask = rasterize(candidates, (len(rows), len(columns)), transform=transform, dtype="uint8")
        return mask != 0

    return MaskedSource(source, rasterize_window)


def _reproject_mask_window(
    mask: np.ndarray, mask_info: ImageInfo, source: ImageSource, rows: range, columns: range
) -> np.ndarray:
    from rasterio import Affine

    upscaling = Affine.scale(*np.divide(mask_info.full_shape, mask.shape)[::-1].tolist())
    return reproject_plane(mask.view(np.uint8), upscaling, mask_info, source, rows, columns) != 0


@lru_cache(maxsize=1)
def _read_mask_file(path: Path, *cache_key: int) -> tuple[np.ndarray, ImageInfo]:
    """Return an HxW mask of the non-transparent pixels, or the non-black ones if all are opaque."""
    source = open_source(path, min_bands=4)
    if source.is_large:
        source = source.open_coarsest_level(
            source.shape[1] * (MAX_IN_MEMORY_PIXELS / source.area) ** 0.5 / 2
        )
    pixels, valid = source.read()
    if pixels.shape[2] in (2, 4):
        pixels = pixels[..., :-1] if pixels[..., -1].all() else pixels[..., -1:]
    values, threshold = pixels.max(axis=2), 0
    if values.dtype == np.uint8:
        counts = np.bincount(values[:: len(values) // 1024 + 1].ravel(), minlength=256)
        is_bimodal = counts[32:224].sum() < counts[224:].sum()
        threshold = 127 if is_bimodal and np.count_nonzero(counts) > MAX_BINARY_MASK_VALUES else 0
    mask = (values > threshold) & (True if valid is None else valid)
    if not mask.any():
        raise UnreadableFileError(f"The mask {path} is all black. Set the pixels to use to white.")
    return mask, source.info
