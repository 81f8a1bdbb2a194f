"""Convert shapes from the coordinates of their file to the pixels of their image."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, JpegImagePlugin

from vgcn.annotations.shape_collection import ShapeCollection
from vgcn.io.errors import translate_read_errors
from vgcn.io.images import ImageLike
from vgcn.io.source import ImageInfo
from vgcn.io.vectors import WGS84_CRS, is_in_degrees, to_pixel_coordinates
from vgcn.storage.files import is_path

# For each EXIF orientation that swaps the axes, whether it then reverses x, and whether y.
_TRANSPOSING_ORIENTATIONS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class CoordinateCandidate(NamedTuple):
    parts: np.ndarray  # In the pixels of the canvas.
    canvas_shape: tuple[int, int]
    assumption: str | None = None  # The end of a sentence that starts with the file's name.


def list_coordinate_candidates(
    parts: np.ndarray, collection: ShapeCollection, image: ImageLike, info: ImageInfo | None
) -> Iterator[CoordinateCandidate]:
    """Yield ``parts`` for each plausible coordinate system, most likely first.

    ``info`` is None if and only if ``collection`` has a canvas shape.
    """
    import shapely

    if info is None:
        assert collection.canvas_shape
        yield _apply_orientation(parts, collection.canvas_shape, image)
        return
    crs, shape, place = collection.crs, info.full_shape, info.place
    if not len(parts) or (collection.in_pixels and not crs):
        yield CoordinateCandidate(parts, shape)
    elif place:
        if collection.in_pixels and not place.crs:
            yield CoordinateCandidate(parts, shape)
        is_assumed = not crs or (crs == WGS84_CRS and not is_in_degrees(parts))
        assumption = f"states no coordinate system, so its image's is assumed: {place.crs_name}"
        projected = to_pixel_coordinates(parts, crs, place, shape)
        yield CoordinateCandidate(
            projected, shape, assumption if is_assumed and place.crs else None
        )
        if collection.in_pixels:
            yield CoordinateCandidate(parts, shape)
        elif not crs and place.crs and is_in_degrees(parts):
            projected = to_pixel_coordinates(parts, WGS84_CRS, place, shape)
            assumption = "states no coordinate system, so longitude and latitude are assumed"
            yield CoordinateCandidate(projected, shape, assumption)
    else:
        bounds = shapely.total_bounds(parts).reshape(2, 2)
        # Read as pixels, longitudes and latitudes would fit into most images, but span under one.
        if not collection.in_pixels and crs == WGS84_CRS and 0 < np.ptp(bounds, axis=0).max() < 1:
            return
        if not collection.in_pixels and bounds[:, 1].sum() < 0:  # QGIS puts row y at -y.
            assumption = "has negative y coordinates, which are read as rows, as in QGIS"
            yield CoordinateCandidate(
                shapely.transform(parts, lambda xy: xy * (1, -1)), shape, assumption
            )
        yield CoordinateCandidate(parts, shape)


def _apply_orientation(
    parts: np.ndarray, canvas_shape: tuple[int, int], image: ImageLike
) -> CoordinateCandidate:
    """Rotate ``parts`` with a photo, if their canvas has the size that it has before rotation."""
    import shapely

    height, width = canvas_shape
    if height != width and is_path(image):
        with translate_read_errors(str(image)):
            stored_size, orientation = _read_jpeg_orientation(Path(image))
        if stored_size == (width, height) and orientation in _TRANSPOSING_ORIENTATIONS:
            is_reversed = _TRANSPOSING_ORIENTATIONS[orientation]
            parts = shapely.transform(
                parts, lambda xy: np.where(is_reversed, canvas_shape - xy[:, ::-1], xy[:, ::-1])
            )
            canvas_shape = width, height
    return CoordinateCandidate(parts, canvas_shape)


def _read_jpeg_orientation(path: Path) -> tuple[tuple[int, int] | None, int]:
    """Return the stored (width, height) and the EXIF orientation, or (None, 1) for other files."""
    if path.suffix.lower() in (".jpg", ".jpeg"):
        with path.open("rb") as file:
            if file.read(2) == b"\xff\xd8":
                file.seek(0)
                photo = JpegImagePlugin.JpegImageFile(file)
                return photo.size, photo.getexif().get(ExifTags.Base.Orientation, 1)
    return None, 1
