"""Pooling of pixel values into regions, and the inverse broadcast.

``regions`` is always an HxW label map with each pixel's region index, or -1 outside the mask. It
is read in strips, so it may be on disk.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from vgcn._jit import kernel
from vgcn.backbones.extractor import PatchGrid
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.tiling import Box

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ROW_CHUNK_SIZE = 256
MAX_CLASSES = np.iinfo(np.int16).max
type LabelMap = np.ndarray | RunLengthArray
type LabelStrips = Iterable[tuple[np.ndarray, np.ndarray]]  # (region indices, class indices)
type AxisCells = tuple[np.ndarray, np.ndarray, np.ndarray]  # See `_merge_grids`.


def count_class_pixels(
    regions: LabelMap, labels: LabelMap, region_count: int, class_count: int
) -> np.ndarray:
    """Return the pixel count of each class in each region, as float32 regions x classes.

    ``labels`` holds class indices, and has the shape of ``regions``. Negative values are ignored.
    """
    _check_same_shape(regions, labels)
    strips = ((regions[rows], labels[rows]) for rows in iter_row_slices(len(regions)))
    return _count_strip_pixels(strips, region_count, class_count)[:, 1:].astype(np.float32)


def compute_strip_fractions(strips: LabelStrips, region_count: int, class_count: int) -> np.ndarray:
    """Return the fraction of each region that each class covers, as float32 regions x classes."""
    counts = _count_strip_pixels(strips, region_count, class_count)
    return (counts[:, 1:] / np.maximum(counts.sum(axis=1, keepdims=True), 1)).astype(np.float32)


def _count_strip_pixels(strips: LabelStrips, region_count: int, class_count: int) -> np.ndarray:
    """Return int64 counts of regions x (1 + classes). Column 0 counts the unlabelled pixels."""
    counts = np.zeros((region_count, 1 + class_count), np.int64)
    for regions, labels in strips:
        _check_same_shape(regions, labels)
        _accumulate_class_counts(
            _validate_indices(regions, region_count),
            _validate_indices(labels, class_count, np.int16, "class"),
            counts,
        )
    return counts


def _check_same_shape(regions: LabelMap, labels: LabelMap) -> None:
    if regions.ndim != 2 or regions.shape != labels.shape:
        raise ValueError(
            f"labels and regions must have the same HxW shape, not {labels.shape} and "
            f"{regions.shape}."
        )


def compute_class_fractions(
    regions: LabelMap, region_count: int, mask: ArrayLike, classes: int | Sequence[int] | None
) -> np.ndarray:
    """Implement `Graph.targets`."""
    labels, class_count = _to_class_indices(mask, classes)
    if labels.shape != regions.shape:
        return _compute_region_means(
            regions,
            region_count,
            (*labels.shape, class_count),
            lambda rows: labels[rows, :, None] == np.arange(class_count),
        )
    strips = ((regions[rows], labels[rows]) for rows in iter_row_slices(len(regions)))
    return compute_strip_fractions(strips, region_count, class_count)


def pool_regions(regions: LabelMap, region_count: int, array: ArrayLike) -> np.ndarray:
    """Implement `Graph.pool`."""
    if np.ma.is_masked(array):
        with np.errstate(invalid="ignore"):  # A fully masked region gives 0 / 0, which is NaN.
            return pool_regions(regions, region_count, np.ma.filled(array, 0)) / pool_regions(
                regions, region_count, ~np.ma.getmaskarray(array)
            )
    values = np.asarray(array)
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"array must be HxW or HxWxD numbers, not {values.dtype} of shape {values.shape}."
        )
    values_3d = np.atleast_3d(values)
    means = _compute_region_means(regions, region_count, values_3d.shape, values_3d.__getitem__)
    return means if values.ndim == 3 else means[:, 0]


def pool_patches(regions: LabelMap, region_count: int, patches: PatchGrid, box: Box) -> np.ndarray:
    """Return each region's mean patch features. ``regions`` covers ``box`` of the image."""
    values = patches.compute_patches(box, regions)
    if not values.size:
        return np.empty((region_count, 0), np.float32)
    axes = _merge_patch_grid(patches, box)
    return _compute_region_means(regions, region_count, values.shape, values.__getitem__, axes)


def compute_pooling_matrix(
    regions: LabelMap, region_count: int, box: Box, patches: PatchGrid, window: Box
) -> csr_array:
    """Return regions x patches of ``window``: the weights of `pool_patches` within that window."""
    from scipy.sparse import csr_array

    shared = patches.get_pixel_box(window).intersect(box)
    rows, columns = shared.to_slices(box)
    corner, axes = patches.get_patch_box(shared)[:2], []
    for axis, (pixels, cells, lengths) in enumerate(_merge_patch_grid(patches, shared)):
        cells = cells + corner[axis] - window[axis]
        is_inside = (cells >= 0) & (cells < window.shape[axis])
        axes.append((pixels[is_inside], cells[is_inside], lengths[is_inside]))
    (pixel_y, patch_y, heights), (pixel_x, patch_x, widths) = axes
    labels = regions[rows][:, columns][np.ix_(pixel_y, pixel_x)]
    is_valid = labels >= 0
    labels, areas = labels[is_valid], np.outer(heights, widths)[is_valid]
    patch_indices = np.add.outer(patch_y * window.shape[1], patch_x)[is_valid]
    weights = (areas / np.bincount(labels, areas)[labels]).astype(np.float32)
    return csr_array((weights, (labels, patch_indices)), (region_count, window.area))


def _merge_patch_grid(patches: PatchGrid, box: Box) -> list[AxisCells]:
    """Return `_merge_grids` for each axis of ``box``, with patches counted from its first."""
    corner = patches.get_patch_box(box)[:2]
    return list(
        map(_merge_grids, patches.image_shape, patches.shape, box.ranges, corner, strict=True)
    )


def transfer_region_values(
    regions: LabelMap, region_count: int, source_regions: LabelMap, values: np.ndarray
) -> np.ndarray:
    """Average ``values``, with one row per region of ``source_regions``, over ``regions``.

    The weights are the overlap areas. A region without any overlap gets 0.
    """
    _check_same_shape(regions, source_regions)
    sums = np.zeros((region_count, values.shape[1]), np.float32)
    areas = np.zeros((region_count, 1))
    for rows in iter_row_slices(len(regions)):
        _accumulate_overlaps(
            _validate_indices(regions[rows], region_count).ravel(),
            _validate_indices(source_regions[rows], len(values)).ravel(),
            values,
            sums,
            areas,
        )
    return np.divide(sums, areas, out=sums, where=areas > 0)


def paint_regions(
    regions: np.ndarray, region_count: int, values: ArrayLike, fill_value: ArrayLike | None
) -> np.ndarray:
    """Implement `Graph.paint`."""
    rows = np.asarray(values)
    if rows.shape[:1] != (region_count,):
        raise ValueError(
            f"values must have a row for each of {region_count} regions, not shape {rows.shape}."
        )
    fill_row = np.zeros((1, *rows.shape[1:]), rows.dtype)  # Appended, so that index -1 selects it.
    if fill_value is None:
        fill_value = {"f": np.nan, "i": -1}.get(rows.dtype.kind)
    if fill_value is not None:
        fill_row[:] = fill_value
    return np.concatenate([rows, fill_row]).take(regions, axis=0)


def look_up_labels(
    table: np.ndarray, labels: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """Return ``table[labels]`` for a 1D ``table``, whose last entry is for the label -1.

    NumPy would first copy int32 ``labels`` to int64, which takes longer than the lookup.
    """
    if table.dtype.kind not in "biuf" or table.dtype == np.float16:
        return table.take(labels, out=out)
    out = np.empty(labels.shape, table.dtype) if out is None else out
    _look_up_labels(table, labels.astype(np.int32, copy=False).ravel(), out.reshape(-1))
    return out


@kernel
def _look_up_labels(table: np.ndarray, labels: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(labels)):
        out[i] = table[min(np.uintp(np.uint32(labels[i])), np.uintp(len(table) - 1))]


def measure_regions(
    regions: LabelMap, region_count: int, y_edges: np.ndarray, x_edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the areas and (x, y) centroids, from the H + 1 and W + 1 pixel edge coordinates."""
    if (len(y_edges) - 1, len(x_edges) - 1) != regions.shape:
        raise ValueError(
            f"{len(y_edges)} y_edges and {len(x_edges)} x_edges do not fit a label map of shape "
            f"{regions.shape}."
        )
    sums = np.zeros((region_count, 3))
    y_edges, x_edges = y_edges.astype(float), x_edges.astype(float)
    for rows in iter_row_slices(len(regions)):
        strip = _validate_indices(regions[rows], region_count)
        _accumulate_moments(strip, y_edges[rows.start :], x_edges, sums)
    return sums[:, 0], sums[:, 1:] / np.where(sums[:, :1], sums[:, :1], 1)


def _to_class_indices(mask: Any, classes: Any) -> tuple[np.ndarray, int]:
    """Return each pixel's class index as int16, -1 if unlabelled, and the number of classes."""
    values = np.asarray(mask)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biu":
        raise ValueError(f"mask must be HxW integers, not {values.dtype} of shape {values.shape}.")
    labels = np.full(values.shape, -1, np.int16)
    is_labelled = (values >= 0) & ~np.ma.getmask(mask)
    if classes is not None and not isinstance(classes, Integral):
        for index, value in enumerate(classes):
            labels[is_labelled & (values == value)] = index
        return labels, len(classes)
    # A boolean mask has two classes, even if it is all False.
    max_value = int(values.max(initial=values.dtype == bool, where=is_labelled))
    class_count = max_value + 1 if classes is None else int(classes)
    if max_value >= class_count or class_count >= MAX_CLASSES:
        raise ValueError(
            f"mask has the value {max_value}, so its classes cannot be 0 to "
            f"{min(class_count, MAX_CLASSES) - 1}. Pass the class values as a list in classes."
        )
    np.copyto(labels, values, casting="unsafe", where=is_labelled)
    return labels, class_count


def _compute_region_means(
    regions: LabelMap,
    region_count: int,
    shape: tuple[int, ...],
    read_rows: Callable[[slice], np.ndarray],
    axes: Sequence[AxisCells] = (),
) -> np.ndarray:
    """Return area-weighted region means of an HxWxD array of ``shape``.

    ``axes`` relates the rows and the columns of the two grids. By default their extents are equal.
    """
    (region_rows, value_rows, heights), (region_columns, value_columns, widths) = axes or [
        _merge_grids(size, shape[axis], range(size), 0) for axis, size in enumerate(regions.shape)
    ]
    sums, areas = np.zeros((region_count, shape[2])), np.zeros((region_count, 1))
    for cells in iter_row_slices(len(heights)):
        region_y, value_y = region_rows[cells], value_rows[cells]
        _accumulate_cells(
            _validate_indices(regions[region_y[0] : region_y[-1] + 1], region_count),
            np.array(read_rows(slice(value_y[0], value_y[-1] + 1)), np.float32, order="C"),
            region_y - region_y[0],
            value_y - value_y[0],
            heights[cells],
            region_columns,
            value_columns,
            widths,
            sums,
            areas,
        )
    return np.divide(sums, areas, out=sums, where=areas > 0).astype(np.float32)


def _merge_grids(size_a: int, size_b: int, span_a: range, start_b: int) -> AxisCells:
    """Split ``span_a`` of an axis into cells at the pixel edges of two uniform grids.

    Return each cell's index in ``span_a``, its index in grid B from ``start_b``, and its length in
    pixels of grid A.
    """
    edges_a = np.arange(span_a.start, span_a.stop + 1) * size_b
    edges = np.union1d(edges_a, np.arange((start_b + 1) * size_a, edges_a[-1], size_a))
    return (
        edges[:-1] // size_b - span_a.start,
        edges[:-1] // size_a - start_b,
        np.diff(edges) / size_b,
    )


def iter_row_slices(height: int) -> Iterator[slice]:
    return (slice(top, top + ROW_CHUNK_SIZE) for top in range(0, height, ROW_CHUNK_SIZE))


def _validate_indices(
    indices: np.ndarray, count: int, dtype: type = np.int32, kind: str = "region"
) -> np.ndarray:
    """Check that ``indices`` are below ``count``, and return them contiguous, for a kernel."""
    if indices.size and (max_index := indices.max()) >= count:
        raise ValueError(f"A pixel is in {kind} {max_index}, but the {kind} count is {count}.")
    return np.ascontiguousarray(indices, dtype)


@kernel
def _accumulate_class_counts(regions: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> None:
    for y in range(regions.shape[0]):
        for x in range(regions.shape[1]):
            if regions[y, x] >= 0:
                counts[regions[y, x], max(labels[y, x] + 1, 0)] += 1


@kernel
def _accumulate_overlaps(
    regions: np.ndarray,
    source_regions: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
    areas: np.ndarray,
) -> None:
    start = 0
    for stop in range(1, len(regions) + 1):
        region, source = regions[start], source_regions[start]
        if stop < len(regions) and regions[stop] == region and source_regions[stop] == source:
            continue
        if region >= 0 and source >= 0:
            areas[region, 0] += stop - start
            for d in range(values.shape[1]):
                sums[region, d] += (stop - start) * values[source, d]
        start = stop


@kernel
def _accumulate_moments(
    regions: np.ndarray, y_edges: np.ndarray, x_edges: np.ndarray, sums: np.ndarray
) -> None:
    height, width = regions.shape
    for y in range(height):
        start = 0
        for stop in range(1, width + 1):
            region = regions[y, start]
            if stop < width and regions[y, stop] == region:
                continue
            if region >= 0:
                area = (y_edges[y + 1] - y_edges[y]) * (x_edges[stop] - x_edges[start])
                sums[region, 0] += area
                sums[region, 1] += area * (x_edges[start] + x_edges[stop]) / 2
                sums[region, 2] += area * (y_edges[y] + y_edges[y + 1]) / 2
            start = stop


@kernel
def _accumulate_cells(
    regions: np.ndarray,
    values: np.ndarray,
    region_rows: np.ndarray,
    value_rows: np.ndarray,
    heights: np.ndarray,
    region_columns: np.ndarray,
    value_columns: np.ndarray,
    widths: np.ndarray,
    sums: np.ndarray,
    areas: np.ndarray,
) -> None:
    """Add area-weighted values, merging runs of cells with the same region and value pixel."""
    for y in range(len(heights)):
        region_row, width = regions[region_rows[y]], 0.0
        for x in range(len(widths)):
            region, width = region_row[region_columns[x]], width + widths[x]
            is_last = x + 1 == len(widths)
            if (
                not is_last
                and value_columns[x + 1] == value_columns[x]
                and region_row[region_columns[x + 1]] == region
            ):
                continue
            if region >= 0:
                area = width * heights[y]
                value, total = values[value_rows[y], value_columns[x]], sums[region]
                areas[region, 0] += area
                for d in range(len(value)):
                    total[d] += area * value[d]
            width = 0.0


def build_index_map(keep_mask: np.ndarray) -> np.ndarray:
    """Return each region's new int32 index, or -1 if dropped. A last entry maps -1 to -1."""
    return np.append(np.where(keep_mask, keep_mask.cumsum() - 1, -1), -1).astype(np.int32)
