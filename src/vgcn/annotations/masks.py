"""Per-pixel annotations from an image file or an array."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from vgcn.annotations.annotation import UNLABELLED, Annotation, LabelRaster
from vgcn.annotations.labels import Label
from vgcn.annotations.legends import PendingAnnotation
from vgcn.annotations.mask_encoding import find_foreground_codes
from vgcn.annotations.mask_reader import (
    MAX_STRIP_PIXELS,
    NO_DATA,
    Mask,
    MaskReader,
    encode_runs,
    open_mask,
)
from vgcn.annotations.mask_statistics import MaskStatistics
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.georeference import get_gdal_error_type
from vgcn.io.masks import (
    check_aspect_ratio,
    compute_nearest_indices,
    reproject_plane,
    should_reproject,
)
from vgcn.io.source import ImageInfo, ImageSource


@dataclass(eq=False)
class MaskAnnotation(Annotation):
    """A mask that is decoded on demand. Each image pixel gets the label under its centre."""

    mask: Mask
    info: ImageInfo
    codes: np.ndarray  # Sorted, starting with `NO_DATA`.
    class_indices: np.ndarray  # Per code.

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        labels = np.full((len(rows), len(columns)), UNLABELLED, self.class_indices.dtype)
        if not labels.size:
            return LabelRaster(labels)
        with add_image_name_to_errors(source):
            if should_reproject(source.info, self.info):
                top, left, bottom, right = compute_mask_window(self.info, source, rows, columns)
                read_strip, mask_area = self._reproject_strip, (bottom - top) * (right - left)
            else:
                check_aspect_ratio(source.info, self.info.full_shape, self.info.name)
                read_strip = self._resize_strip
                mask_area = labels.size * math.prod(self.info.full_shape) // source.area
            reader = open_mask(self.mask)
            strip_height = max(len(rows) * MAX_STRIP_PIXELS // max(mask_area, 1), 1)
            for start in range(0, len(rows), strip_height):
                strip = slice(start, start + strip_height)
                labels[strip] = read_strip(reader, source, rows[strip], columns)
        return LabelRaster(labels)

    def compute_bounding_boxes(self, source: ImageSource) -> np.ndarray:
        if not should_reproject(source.info, self.info):
            return super().compute_bounding_boxes(source)
        points = _reproject_points(_sample_box(0, 0, *self.info.full_shape), self.info, source.info)
        scale = np.divide(source.shape[:2], source.info.full_shape)[::-1]
        return np.array([_compute_padded_box(points * scale, source.shape)])

    def _resize_strip(
        self, reader: MaskReader, source: ImageSource, rows: range, columns: range
    ) -> np.ndarray:
        y, x = compute_nearest_indices(rows, columns, reader.shape, source.shape)
        codes = reader.read_codes(slice(y[0], y[-1] + 1), slice(x[0], x[-1] + 1))
        if reader.shape != source.shape[:2]:
            codes = codes.take(y - y[0], axis=0).take(x - x[0], axis=1)
        return self._to_class_indices(codes)

    def _reproject_strip(
        self, reader: MaskReader, source: ImageSource, rows: range, columns: range
    ) -> np.ndarray:
        from rasterio import Affine

        top, left, bottom, right = compute_mask_window(self.info, source, rows, columns)
        if top == bottom or left == right:
            return np.array(UNLABELLED)  # It is broadcast over the strip.
        labels = self._to_class_indices(reader.read_codes(slice(top, bottom), slice(left, right)))
        offset = Affine.translation(left, top)
        # Shift `UNLABELLED` to 0, which is the fill value outside the mask.
        return (
            reproject_plane(labels - UNLABELLED, offset, self.info, source, rows, columns)
            + UNLABELLED
        )

    def _to_class_indices(self, codes: np.ndarray) -> np.ndarray:
        run_codes, run_lengths = encode_runs(codes)
        labels = self.class_indices.take(self.codes.searchsorted(run_codes), mode="clip")
        return labels.repeat(run_lengths).reshape(codes.shape)


@dataclass(eq=False)
class LayeredAnnotation(Annotation):
    """One binary mask per class. A later layer overwrites an earlier one."""

    layers: list[MaskAnnotation]  # Their class indices are indices into `class_indices`.
    class_indices: np.ndarray  # That of the pixels in no layer, then one per layer.

    def rasterize_window(self, source: ImageSource, rows: range, columns: range) -> LabelRaster:
        windows = (layer.rasterize_window(source, rows, columns).labels for layer in self.layers)
        indices = reduce(np.maximum, windows)
        return LabelRaster(np.append(self.class_indices, np.int16(UNLABELLED))[indices])


def prepare_mask_annotation(
    mask: Mask, statistics: MaskStatistics, labels: list[Label], no_data_label: Label
) -> PendingAnnotation:
    no_data_area = math.prod(statistics.info.full_shape) - statistics.pixel_counts.sum()
    return PendingAnnotation(
        statistics.info.name,
        [no_data_label if no_data_area else Label(), *labels],
        np.append(no_data_area, statistics.pixel_counts),
        statistics.info.pixel_size if statistics.info.place else None,
        partial(MaskAnnotation, mask, statistics.info, np.append(NO_DATA, statistics.codes)),
    )


def prepare_layered_annotation(
    layers: list[tuple[Mask, MaskStatistics, Label]], default_label: Label
) -> PendingAnnotation:
    """Combine binary masks. Where they overlap, the one with the smaller area is on top."""
    entries = []
    for mask, statistics, label in layers:
        is_foreground = find_foreground_codes(statistics)
        area = statistics.pixel_counts[is_foreground].sum()
        entries.append((area, label if area else Label(), mask, statistics, is_foreground))
    entries.sort(key=lambda entry: -entry[0])
    annotations = [
        MaskAnnotation(
            mask,
            statistics.info,
            np.append(NO_DATA, statistics.codes),
            np.append(UNLABELLED, is_foreground * index).astype(np.int16),
        )
        for index, (_, _, mask, statistics, is_foreground) in enumerate(entries, 1)
    ]
    info, areas = annotations[0].info, [entry[0] for entry in entries]
    uncovered_area = math.prod(info.full_shape) - sum(areas)
    return PendingAnnotation(
        info.name,
        [default_label if uncovered_area else Label(), *(entry[1] for entry in entries)],
        np.array([max(uncovered_area, 0), *areas]),
        info.pixel_size if info.place else None,
        partial(LayeredAnnotation, annotations),
    )


def compute_mask_window(
    mask: ImageInfo, source: ImageSource, rows: range, columns: range
) -> list[int]:
    """Return the (top, left, bottom, right) of a georeferenced mask over a window of ``source``."""
    points = _sample_box(rows.start, columns.start, rows.stop, columns.stop)
    scale = np.divide(source.info.full_shape, source.shape[:2])[::-1]
    return _compute_padded_box(
        _reproject_points(points * scale, source.info, mask), mask.full_shape
    )


def _sample_box(top: int, left: int, bottom: int, right: int) -> np.ndarray:
    """Return a grid of (x, y) points over a box, since its sides can bend when reprojected."""
    grid = np.meshgrid(np.linspace(left, right, 9), np.linspace(top, bottom, 9))
    return np.reshape(grid, (2, -1)).T


def _reproject_points(points: np.ndarray, origin: ImageInfo, target: ImageInfo) -> np.ndarray:
    """Convert ``points`` from the pixel coordinates of ``origin`` to those of ``target``."""
    assert origin.place
    assert target.place
    try:
        return target.place.to_pixels(origin.place.to_map(points), origin.place.crs)
    except get_gdal_error_type():  # The points are outside the domain of the target projection.
        return np.full_like(points, -np.inf)


def _compute_padded_box(points: np.ndarray, shape: tuple[int, ...]) -> list[int]:
    """Return the (top, left, bottom, right) of ``points`` plus one pixel, clipped to ``shape``."""
    corners = np.floor(points.min(axis=0)) - 1, np.ceil(points.max(axis=0)) + 1
    return np.clip(np.fliplr(corners), 0, shape[:2]).astype(int).ravel().tolist()
