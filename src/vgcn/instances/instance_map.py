"""The objects of an image, with their counts, measurements and export formats."""

from __future__ import annotations  # Keeps `inspect.signature` working without PyG's names.

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from vgcn.annotations.annotation import Legend
from vgcn.annotations.labels import OBJECT
from vgcn.exports.qgis_styles import write_style_sidecar
from vgcn.exports.rasters import RasterWriter
from vgcn.exports.suffixes import GEOTIFF_SUFFIXES, INSTANCE_SUFFIXES, POLYGON_SUFFIXES
from vgcn.graphs.pooling import LabelMap, build_index_map
from vgcn.instances.figure import save_figure
from vgcn.instances.files import (
    PolygonChunks,
    open_table_writer,
    write_object_geojson,
    write_object_geopackage,
)
from vgcn.instances.graph import build_object_graph, list_feature_names
from vgcn.instances.merging import remap_labels
from vgcn.instances.polygons import iter_polygons
from vgcn.instances.sums import ObjectSums, sum_objects
from vgcn.instances.table import (
    Table,
    choose_length_unit,
    compute_measurements,
    compute_pixel_axes,
    make_size_column_names,
    measure_pixel_sides,
)
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.resample import compute_nearest_indices
from vgcn.io.source import ArraySource, ImageInfo, ImageSource, mask_non_finite
from vgcn.settings.inputs import InputContract, ReadOptions
from vgcn.settings.option_format import format_flag, format_option
from vgcn.settings.units import (
    MICRONS_PER_UNIT,
    SQUARE_MICRONS_PER_UNIT,
    choose_area_unit,
    parse_area,
)
from vgcn.storage.files import PathLike, validate_suffix, write_atomically
from vgcn.tiling import Box
from vgcn.viz.classes import get_class_colours
from vgcn.viz.overlay import render_png

if TYPE_CHECKING:
    from shapely import MultiPolygon, Polygon
    from torch_geometric.data import Data

PIXELS_PER_MEGAPIXEL = 1e6


def resolve_min_area(min_area: float | str, info: ImageInfo) -> tuple[str, float]:
    """Return the table column that ``min_area`` refers to, and its value in that column's unit."""
    area, is_physical = parse_area(format_flag("min_area"), min_area)
    unit = choose_length_unit(info) if is_physical else "px"
    if is_physical and unit == "px":
        raise ValueError(
            f"{info.name} states no pixel size, so {format_flag('min_area')} cannot be {min_area}. "
            f"Give an area in pixels, or the pixel size with {format_option('mpp')}."
        )
    return make_size_column_names(unit)[0], area / MICRONS_PER_UNIT.get(unit, 1) ** 2


@dataclass(eq=False, repr=False)
class InstanceMap:
    """The objects of an image, as returned by a segmenter's ``predict_instances``.

    ``len`` gives the number of objects. The object at index ``i`` has the ID ``i + 1``.

    Attributes:
        labels: The object index of each pixel of ``source``, or -1. Every object has a pixel. For
            a slide that is too large for memory, it is a disk-backed array that supports slicing.
        class_indices: The index into ``classes`` of each object.
        confidence: The confidence of each object, from 0 to 1.
        classes: The model's classes.
        source: The image at the model's scale, which may be coarser than the file. It is read on
            the first access to `table` or `densities`.
        legend: The colours of ``classes`` in the training annotations, or None.
        background_indices: The indices of the ``classes`` that give no objects.

    Examples:
        >>> import numpy as np, vgcn
        >>> mask = np.array([[1, 1, 0, 2], [1, 1, 0, 2]])
        >>> objects = vgcn.InstanceMap.from_label_map(mask, 100 * mask)
        >>> objects.counts, objects.table["area_px"].tolist()
        ({'object': 2}, [4.0, 2.0])
    """

    labels: LabelMap
    class_indices: np.ndarray
    confidence: np.ndarray
    classes: np.ndarray
    source: ImageSource
    legend: Legend | None = None
    background_indices: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.labels.shape != self.source.shape[:2]:
            raise ValueError(
                f"labels has shape {self.labels.shape}, but the image is {self.source.shape[:2]}."
            )
        if len(self.confidence) != len(self):
            raise ValueError(
                f"confidence has {len(self.confidence)} values, but class_indices has {len(self)}."
            )

    @classmethod
    def from_label_map(
        cls, label_map: ArrayLike, image: ImageLike, *, mpp: float | str | None = None
    ) -> Self:
        """Wrap a numbered mask from any source, to measure or export its objects.

        Args:
            label_map: HxW integers, with 0 for no object. Objects keep their order, and gaps in
                their numbers are closed. The invalid pixels of ``image`` belong to no object.
            image: The image, with the same height and width.
            mpp: The pixel size, such as ``0.5`` (microns) or ``"10m"``, if ``image`` states none.

        Returns:
            Objects with the class "object" and a confidence of 1.

        Raises:
            ValueError: If ``image`` cannot be read, or ``label_map`` has another shape or dtype.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.array([[3, 3, 0, 7]])
            >>> objects = vgcn.InstanceMap.from_label_map(mask, 10 * mask, mpp=0.5)
            >>> objects.label_map.tolist(), objects.table["area_um2"].tolist()
            ([[1, 1, 0, 2]], [0.5, 0.25])
        """
        options = ReadOptions.from_keywords(mpp=mpp, level=0)
        source = open_preprocessed_image(image, InputContract(), options)
        pixels, valid = mask_non_finite(*source.read())
        source = ArraySource(source.info, pixels, valid)
        ids = np.asarray(label_map)
        if ids.shape != source.shape[:2] or ids.dtype.kind not in "biu":
            raise ValueError(
                f"label_map must be integers of shape {source.shape[:2]}, not {ids.dtype} of shape "
                f"{ids.shape}."
            )
        is_object = ids > 0 if valid is None else (ids > 0) & valid
        labels = np.full(ids.shape, -1, np.int32)
        numbers, labels[is_object] = np.unique(ids[is_object], return_inverse=True)
        class_indices, confidence = np.zeros(len(numbers), np.intp), np.ones(len(numbers))
        return cls(labels, class_indices, confidence, np.array([OBJECT]), source)

    def __len__(self) -> int:
        return len(self.class_indices)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width at full resolution."""
        return self.source.info.full_shape

    @cached_property
    def label_map(self) -> np.ndarray:
        """HxW int32 at full resolution: the ID of each pixel's object, or 0. See `read_labels`."""
        return self.read_labels(None)

    def read_labels(self, box: Box | tuple[int, int, int, int] | None) -> np.ndarray:
        """Read a window of `label_map`, without building the rest of it.

        Args:
            box: (left, top, right, bottom) in full-resolution pixels, or None for the whole image.

        Returns:
            An int32 array with the ID of each pixel's object, or 0.

        Raises:
            ValueError: If ``box`` is not inside the image.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.array([[1, 1, 0, 2], [1, 1, 0, 2]])
            >>> vgcn.InstanceMap.from_label_map(mask, mask).read_labels((1, 0, 4, 1)).tolist()
            [[1, 0, 2]]
        """
        window = (box.left, box.top, box.right, box.bottom) if isinstance(box, Box) else box
        box = Box.from_window(window, self.shape)
        if self.labels.shape == self.shape:
            labels = self.labels[box.top : box.bottom, box.left : box.right]
        else:
            y, x = compute_nearest_indices(*box.ranges, self.labels.shape, self.shape)
            labels = self.labels[y[0] : y[-1] + 1, x[0] : x[-1] + 1]
            labels = labels.take(y - y[0], axis=0).take(x - x[0], axis=1)
        return np.add(labels, 1, dtype=np.int32)

    @property
    def colours(self) -> np.ndarray:
        """The uint8 RGB colour of each class: that of the annotations, or else a default."""
        return get_class_colours(len(self.classes), self.legend and self.legend.colours)

    @property
    def counts(self) -> dict[str | int, int]:
        """The number of objects of each class that is not background."""
        counts = np.bincount(self.class_indices, minlength=len(self.classes)).tolist()
        return {
            name: counts[index]
            for index, name in enumerate(self.classes.tolist())
            if index not in self.background_indices
        }

    @property
    def area_unit(self) -> str:
        """The unit of `valid_area`: "ha" for terrain, "mm2" for microscopy, and else "Mpx"."""
        info = self.source.info
        return choose_area_unit(info.pixel_size, bool(info.place and info.place.crs)) or "Mpx"

    @cached_property
    def valid_area(self) -> float:
        """The area in `area_unit` of the pixels that are neither masked nor no-data."""
        (height, width), (_, valid_counts) = self.shape, self._sums
        row_areas = valid_counts * (height * width / self.source.area)
        if not self.source.info.pixel_size:
            return float(row_areas.sum() / PIXELS_PER_MEGAPIXEL)
        y = (np.arange(len(row_areas)) + 0.5) * height / len(row_areas)
        row_centres = np.column_stack([np.full(len(y), width / 2), y])
        a, _, c = compute_pixel_axes(measure_pixel_sides(self.source.info, row_centres))
        return float((row_areas * a * c).sum() / SQUARE_MICRONS_PER_UNIT[self.area_unit])

    @property
    def densities(self) -> dict[str | int, float]:
        """The `counts` divided by `valid_area`."""
        return {name: count / self.valid_area for name, count in self.counts.items()}

    @cached_property
    def table(self) -> Table:
        """The measurements, as a dict of NumPy columns that ``pandas.DataFrame`` accepts.

        Each row is an object. [Objects](objects.md#columns) lists the columns.
        """
        return {
            "id": np.arange(1, len(self) + 1),
            "class": self.classes[self.class_indices],
            "confidence": self.confidence,
            **compute_measurements(self._sums[0], self.source),
        }

    @cached_property
    def _sums(self) -> tuple[ObjectSums, np.ndarray]:
        return sum_objects(self.labels, len(self), self.source)

    def filter(self, keep: ArrayLike | None = None, *, min_area: float | str = 0) -> Self:
        """Select objects. They keep their order, and are numbered from 1 again.

        Args:
            keep: A boolean for each object, or None for all.
            min_area: The smallest area to keep: a number of full-resolution pixels, or text with
                a unit, such as ``"20um2"`` or ``"5m2"``.

        Returns:
            A map of the objects that meet both conditions.

        Raises:
            ValueError: If ``keep`` has another shape or dtype, or if ``min_area`` has a unit and
                the pixel size is unknown.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.array([[1, 0, 2, 2]])
            >>> objects = vgcn.InstanceMap.from_label_map(mask, 100 * mask)
            >>> objects.filter(min_area=2).label_map.tolist()
            [[0, 0, 1, 1]]
            >>> len(objects.filter(objects.table["mean_1"] > 150))
            1
        """
        is_kept = np.ones(len(self), bool) if keep is None else np.asarray(keep)
        if is_kept.shape != (len(self),) or is_kept.dtype != bool:
            raise ValueError(
                f"keep must be {len(self)} booleans, not {is_kept.dtype} of shape {is_kept.shape}."
            )
        column, threshold = resolve_min_area(min_area, self.source.info)
        if threshold:  # The tolerance is for the rounding errors of unit conversions.
            is_kept = is_kept & (self.table[column] >= threshold * (1 - 1e-9))
        if is_kept.all():
            return self
        selection = replace(
            self,
            labels=remap_labels(self.labels, build_index_map(is_kept)),
            class_indices=self.class_indices[is_kept],
            confidence=self.confidence[is_kept],
        )
        if "_sums" in vars(self):
            sums, valid_counts = self._sums
            selection._sums = ObjectSums._make(array[is_kept] for array in sums), valid_counts
        return selection

    def polygons(self) -> list[Polygon | MultiPolygon]:
        """Trace the outline of each object, along the sides of its pixels.

        Returns:
            One Shapely polygon per object, in the map coordinates of a GeoTIFF, or else in
            full-resolution pixels. An object with disjoint parts is a multipolygon.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.array([[1, 1, 0, 2], [1, 0, 0, 2]])
            >>> [polygon.area for polygon in vgcn.InstanceMap.from_label_map(mask, mask).polygons()]
            [3.0, 2.0]
        """
        result = np.empty(len(self), object)
        for indices, polygons in self._iter_polygons():
            result[indices] = polygons
        return result.tolist()

    def _iter_polygons(self) -> PolygonChunks:
        return iter_polygons(self.labels, self._sums[0].bounds[:, 3], self.source.info)

    def to_pyg(self, *, max_edge_length: float | str | None = None) -> Data:
        """Build the graph of the objects, joined by the Delaunay triangulation of their centroids.

        Args:
            max_edge_length: The longest edge to keep: a number of full-resolution pixels, or text
                with a unit, such as ``"30um"``. None keeps all edges.

        Returns:
            A PyG ``Data`` with a node per object. ``x`` holds the `table` columns that its
            ``feature_names`` lists, ``pos`` the centroids in pixels, ``y`` the class indices, and
            ``edge_attr`` each edge's length, in the unit of the features.

        Raises:
            ValueError: If ``max_edge_length`` has a unit and the pixel size is unknown.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.array([[1, 0, 2, 0, 0, 0, 3]])
            >>> data = vgcn.InstanceMap.from_label_map(mask, mask).to_pyg(max_edge_length=3)
            >>> data.num_nodes, data.edge_index.tolist()
            (3, [[0, 1], [1, 0]])
        """
        from vgcn.graphs.pyg import as_data

        arrays = build_object_graph(self.table, self.source, max_edge_length)
        data = as_data(arrays | {"y": self.class_indices.astype(np.int64)})
        data.feature_names = list_feature_names(self.source)
        return data

    def save(self, path: PathLike) -> None:
        """Write the objects as a table, polygons, a label raster or a figure.

        Args:
            path: The output file. Its suffix selects the format: .csv for `table`, .geojson or
                .gpkg for `polygons` with that table, .tif or .tiff for `label_map`, and .png or
                .svg for a figure. A scene's GeoJSON also gets a .qml file, for QGIS.

        Raises:
            ValueError: If the suffix of ``path`` is not supported.

        Examples:
            >>> import numpy as np, vgcn
            >>> mask = np.array([[1, 1, 0, 2]])
            >>> vgcn.InstanceMap.from_label_map(mask, mask).save("objects.csv")
        """
        suffix, info = validate_suffix(path, INSTANCE_SUFFIXES), self.source.info
        if suffix == ".csv":
            with open_table_writer(path) as append_table:
                append_table(self.table)
            return
        names = list(map(str, self.classes.tolist()))
        with write_atomically(path) as temporary_path:
            if suffix in GEOTIFF_SUFFIXES:
                RasterWriter(
                    self._read_indices, self.shape, info.place, info.pixel_size, info.pixel_aspect
                ).write_ids(temporary_path, len(self))
            elif suffix in POLYGON_SUFFIXES:
                write = write_object_geojson if suffix == ".geojson" else write_object_geopackage
                colours = dict(zip(names, self.colours.tolist(), strict=True))
                write(temporary_path, self._iter_polygons(), self.table, colours, info.place)
            else:
                self._save_figure(temporary_path, suffix[1:])
        if suffix == ".geojson" and info.place:
            write_style_sidecar(Path(path), names, self.colours)

    def _read_indices(self, rows: slice) -> np.ndarray:
        height, width = self.shape
        return self.read_labels((0, rows.start, width, min(rows.stop, height))) - 1

    def _save_figure(self, file: Path | IO[bytes], format: str) -> None:
        names = self.classes.tolist()
        captions = {
            names.index(name): f"{name}, {count:,}"
            for name, count in sorted(self.counts.items(), key=lambda item: -item[1])
        }
        save_figure(
            file, format, self.source, self.labels, self.class_indices, self.colours, captions
        )

    def _repr_png_(self) -> bytes:
        return render_png(self._save_figure)

    def __repr__(self) -> str:
        return f"InstanceMap(objects={len(self)}, image={self.shape[0]}x{self.shape[1]})"
