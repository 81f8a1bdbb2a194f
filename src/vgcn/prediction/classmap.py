"""The per-region classification of an image, with its statistics and export formats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from vgcn.annotations.annotation import Legend
from vgcn.exports.qgis_styles import write_category_names, write_style_sidecar
from vgcn.exports.rasters import RasterWriter
from vgcn.exports.suffixes import GEOTIFF_SUFFIXES, MAP_SUFFIXES
from vgcn.geometry.voronoi import VoronoiDiagram
from vgcn.graphs.export import to_map_coordinates
from vgcn.graphs.pooling import build_index_map, measure_regions
from vgcn.io.georeference import Place
from vgcn.io.source import FULL_SLICE
from vgcn.prediction.vectors import RegionPolygon, VectorWriter
from vgcn.settings.units import SQUARE_MICRONS_PER_UNIT, choose_area_unit, format_area
from vgcn.storage.files import PathLike, validate_suffix, write_atomically
from vgcn.storage.run_length_encoding import RunLengthArray
from vgcn.viz.classes import get_class_colours, save_map
from vgcn.viz.overlay import render_png

ROW_CHUNK_SIZE = 64
POINT_CHUNK_SIZE = 2**16
MAX_MERGE_PIXELS = 2**25  # A larger label map is downsampled before its classes are outlined.
INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,8}")


@dataclass(eq=False, repr=False)
class ClassMap:
    """The class probabilities of each region of an image, as returned by a model's ``map``.

    Attributes:
        classes: The model's classes.
        probabilities: Of shape (regions, classes). For a tile classifier, each row is the mean
            over the windows that overlap the region, weighted by the area of overlap.
        labels: The region index of each pixel, or -1 where nothing was mapped. For a slide that
            is too large for memory, it may be a disk-backed array that supports slicing.
        image: The image at the model's scale, downsampled if that is very large. It may be
            smaller than ``labels``.
        steps: The height and width of one pixel of ``labels``, in full-resolution pixels.
        shape: The height and width at full resolution.
        place: The georeference of a GeoTIFF, or None.
        unfamiliar: Whether each region is out-of-distribution, by a vote of a classifier's windows
            or of the regions around it. Such a region keeps its class. None if the model has no
            detector.
        pixel_size: The size of a full-resolution pixel in microns, or None if it is unknown.
        legend: The values and colours of ``classes`` in the training annotations, or None.
        merged: The default of the ``merged`` argument of `save`.
        pixel_aspect: The height of a pixel divided by its width, if there is no ``place``.

    Examples:
        >>> import numpy as np, vgcn
        >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
        >>> image = np.zeros((2, 2, 3), np.uint8)
        >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
        >>> class_map.predictions.tolist(), class_map.values
        (['land', 'sea'], [0, 1])
    """

    classes: np.ndarray
    probabilities: np.ndarray
    labels: np.ndarray | RunLengthArray
    image: np.ndarray
    steps: tuple[float, ...]
    shape: tuple[int, int]
    place: Place | None = None
    unfamiliar: np.ndarray | None = None
    pixel_size: float | None = None
    legend: Legend | None = None
    merged: bool = False
    pixel_aspect: float = 1.0

    @property
    def predictions(self) -> np.ndarray:
        """The most probable class of each region."""
        return self.classes[self.probabilities.argmax(axis=1)]

    @property
    def colours(self) -> np.ndarray:
        """The uint8 RGB colour of each class: that of the annotations, or else a default."""
        return get_class_colours(len(self.classes), self.legend and self.legend.colours)

    @property
    def values(self) -> list[int]:
        """The raster value of each class: its number in the training labels, or else its index."""
        if self.legend and self.legend.values and max(map(abs, self.legend.values)) < 2**31:
            return list(map(int, self.legend.values))
        names = self._class_names
        if self.classes.dtype.kind == "f":
            names = [name.removesuffix(".0") for name in names]
        is_numbered = all(map(INTEGER_PATTERN.fullmatch, names))
        return list(map(int, names) if is_numbered else range(len(names)))

    @property
    def _class_names(self) -> list[str]:
        return list(map(str, self.classes.tolist()))

    @property
    def area_unit(self) -> str | None:
        """The unit of `areas`: "ha" for terrain, "mm2" for microscopy, None without a scale."""
        return choose_area_unit(self.pixel_size, bool(self.place and self.place.crs))

    def shares(self) -> dict[str | int | float, float]:
        """Compute the fraction of the mapped area that each class covers.

        Returns:
            A fraction for each of ``classes``. The fractions sum to 1.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.shares()
            {'land': 0.75, 'sea': 0.25}
        """
        return self._sum_class_areas(self._region_areas.sum())

    def areas(self) -> dict[str | int | float, float] | None:
        """Compute the area that each class covers.

        Returns:
            An area in `area_unit` for each of ``classes``, or None if ``pixel_size`` is None.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.pixel_size = 1000
            >>> class_map.areas(), class_map.area_unit
            ({'land': 3.0, 'sea': 1.0}, 'mm2')
        """
        unit = self.area_unit
        return self._sum_class_areas(SQUARE_MICRONS_PER_UNIT[unit]) if unit else None

    def unfamiliar_share(self) -> float | None:
        """Compute the fraction of the mapped area that is out-of-distribution.

        Returns:
            The fraction that the `unfamiliar` regions cover, or None if that attribute is None.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.unfamiliar = np.array([False, True])
            >>> class_map.unfamiliar_share()
            0.25
        """
        if self.unfamiliar is None:
            return None
        return float(self._region_areas[self.unfamiliar].sum() / self._region_areas.sum())

    def _sum_class_areas(self, unit_area: float) -> dict[str | int | float, float]:
        totals = np.bincount(
            self.probabilities.argmax(axis=1), self._region_areas, len(self.classes)
        )
        return dict(zip(self.classes.tolist(), (totals / unit_area).tolist(), strict=True))

    @cached_property
    def _region_areas(self) -> np.ndarray:
        """The area of each region in square microns, or else in full-resolution pixels."""
        y_edges, x_edges = (  # The last row and column of a downsampled image may be partial.
            np.minimum(np.arange(count + 1) * step, length)
            for count, step, length in zip(self.labels.shape, self.steps, self.shape, strict=True)
        )
        areas, centroids = measure_regions(self.labels, len(self.probabilities), y_edges, x_edges)
        nominal_pixel_area = (self.pixel_size or 1) ** 2
        if not self.place:
            return areas * nominal_pixel_area
        # The ground area of a pixel varies across a scene.
        chunks = np.split(centroids, range(POINT_CHUNK_SIZE, len(centroids), POINT_CHUNK_SIZE))
        pixel_areas = np.concatenate(list(map(self.place.pixel_areas, chunks)))
        return areas * np.nan_to_num(pixel_areas, nan=nominal_pixel_area)

    def regions(self, rows: slice = FULL_SLICE) -> np.ndarray:
        """Rasterize the region indices at full resolution.

        Args:
            rows: The full-resolution rows to return. The default is all rows.

        Returns:
            An int32 array of shape (rows, width), with -1 where nothing was mapped.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.regions(slice(1, 2))
            array([[0, 1]], dtype=int32)
        """
        return self._rasterize_rows(np.arange(len(self.probabilities), dtype=np.int32), rows)

    def class_indices(self, rows: slice = FULL_SLICE) -> np.ndarray:
        """Rasterize the predicted classes at full resolution.

        Args:
            rows: The full-resolution rows to return. The default is all rows.

        Returns:
            An int16 array of shape (rows, width) of indices into ``classes``, with -1 where
            nothing was mapped.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.class_indices().tolist()
            [[0, 0], [0, 1]]
        """
        return self._rasterize_rows(self.probabilities.argmax(axis=1).astype(np.int16), rows)

    def _rasterize_rows(self, region_values: np.ndarray, rows: slice) -> np.ndarray:
        """Return the full-resolution ``rows``, with each pixel set to the value of its region."""
        y, x = (
            np.minimum((np.arange(length) + 0.5) / step, count - 1).astype(np.intp)
            for count, step, length in zip(self.labels.shape, self.steps, self.shape, strict=True)
        )
        return self._sample_region_values(region_values, y[rows], x)

    def _sample_region_values(
        self, region_values: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Look up ``region_values`` at ``rows`` x ``columns`` of ``labels``, keeping any -1."""
        table = np.append(region_values, -1).astype(region_values.dtype)
        out = np.empty((len(rows), len(columns)), table.dtype)
        is_full_width = np.array_equal(columns, np.arange(self.labels.shape[1]))
        for top in range(0, len(rows), ROW_CHUNK_SIZE):
            regions = self.labels[rows[top : top + ROW_CHUNK_SIZE]]
            regions = regions if is_full_width else regions.take(columns, axis=1)
            out[top : top + ROW_CHUNK_SIZE] = table.take(regions)
        return out

    def polygons(self) -> list[RegionPolygon]:
        """Trace the outline of each region.

        Returns:
            One Shapely polygon per region, in the map coordinates of a GeoTIFF, or else in
            full-resolution pixels.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> [polygon.bounds for polygon in class_map.polygons()]
            [(0.0, 0.0, 2.0, 2.0), (1.0, 1.0, 2.0, 2.0)]
        """
        return self._trace_polygons(self.labels, 1)

    def _trace_polygons(
        self, labels: np.ndarray | RunLengthArray, stride: int
    ) -> list[RegionPolygon]:
        """Trace ``labels``, which has one pixel per ``stride`` pixels of ``self.labels``."""
        diagram = VoronoiDiagram(np.asarray(labels)).scale_to_shape(
            np.multiply(self.steps, stride), self.shape
        )
        return to_map_coordinates(diagram.polygons(), self.place)

    def save(self, path: PathLike, *, merged: bool | None = None) -> None:
        """Write the map as a figure, a class raster or polygons.

        Args:
            path: The output file. Its suffix selects the format: .png or .svg for a figure, .tif
                or .tiff for a raster of `values`, and .geojson or .gpkg for polygons. A scene's
                raster also gets an .aux.xml file and its GeoJSON a .qml file, for QGIS.
            merged: Whether to write one multipolygon per class instead of one polygon per region.
                The unfamiliar regions of a class form a separate multipolygon. None uses the
                attribute ``merged``.

        Raises:
            ValueError: If the suffix of ``path`` is not supported.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.save("classes.geojson", merged=True)
        """
        suffix = validate_suffix(path, MAP_SUFFIXES)
        with write_atomically(path) as temporary_path:
            if suffix in GEOTIFF_SUFFIXES:
                writer = self._make_raster_writer(self.class_indices)
                writer.write_classes(temporary_path, self.values, self._class_names, self.colours)
            elif suffix == ".geojson":
                self._make_vector_writer(merged).write_geojson(temporary_path)
            elif suffix == ".gpkg":
                self._make_vector_writer(merged).write_geopackage(temporary_path)
            else:
                self._save_figure(temporary_path, suffix[1:])
        if suffix in GEOTIFF_SUFFIXES and self.place:
            write_category_names(Path(path), self.values, self._class_names, self.colours)
        elif suffix == ".geojson" and self.place:
            write_style_sidecar(Path(path), self._class_names, self.colours)

    def save_probabilities(self, path: PathLike) -> None:
        """Write a GeoTIFF with one float32 band per class, and NaN where nothing was mapped.

        Args:
            path: The output file, with the suffix .tif or .tiff.

        Raises:
            ValueError: If ``path`` has another suffix.

        Examples:
            >>> import numpy as np, vgcn
            >>> classes, labels = np.array(["land", "sea"]), np.int32([[0, 0], [0, 1]])
            >>> image = np.zeros((2, 2, 3), np.uint8)
            >>> class_map = vgcn.ClassMap(classes, np.eye(2), labels, image, (1, 1), (2, 2))
            >>> class_map.save_probabilities("probabilities.tif")
        """
        validate_suffix(path, GEOTIFF_SUFFIXES)
        with write_atomically(path) as temporary_path:
            writer = self._make_raster_writer(self.regions)
            writer.write_probabilities(temporary_path, self.probabilities, self._class_names)

    def _make_raster_writer(self, read_rows: Callable[[slice], np.ndarray]) -> RasterWriter:
        return RasterWriter(read_rows, self.shape, self.place, self.pixel_size, self.pixel_aspect)

    def _make_vector_writer(self, merged: bool | None) -> VectorWriter:
        merged = self.merged if merged is None else merged
        classes = self.probabilities.argmax(axis=1)
        polygons, classes, probabilities, unfamiliar, areas = (
            self._merge_regions(classes)
            if merged
            else (self.polygons(), classes, self.probabilities, self.unfamiliar, self._region_areas)
        )
        unit = self.area_unit or ("ha" if self.place and self.place.crs else "px")
        return VectorWriter(
            polygons,
            classes,
            probabilities,
            unfamiliar,
            areas / SQUARE_MICRONS_PER_UNIT.get(unit, 1),
            unit,
            merged,
            self._class_names,
            self.colours,
            self.place,
        )

    def _merge_regions(
        self, classes: np.ndarray
    ) -> tuple[list[RegionPolygon], np.ndarray, np.ndarray, np.ndarray | None, np.ndarray]:
        """Group the regions by their index in ``classes`` and by their unfamiliar flag.

        Return the polygon, class index, area-weighted mean probabilities, flag and area of each.
        """
        keys = (2 * classes + (0 if self.unfamiliar is None else self.unfamiliar)).astype(np.int32)
        stride = int(np.ceil(np.sqrt(np.prod(self.labels.shape) / MAX_MERGE_PIXELS)))
        rows, columns = (
            np.minimum(np.arange(0, length, stride) + stride // 2, length - 1)
            for length in self.labels.shape
        )
        labels = self._sample_region_values(keys, rows, columns)
        is_present = np.zeros(2 * len(self.classes) + 1, bool)  # The last entry is for -1.
        is_present[labels] = True  # Downsampling can remove a small group.
        group_keys = np.flatnonzero(is_present[:-1])
        labels = build_index_map(is_present[:-1])[labels]
        means = [
            np.average(self.probabilities[in_group], 0, self._region_areas[in_group])
            for in_group in (keys == key for key in group_keys)
        ]
        return (
            self._trace_polygons(labels, stride) if len(group_keys) else [],
            group_keys // 2,
            np.array(means).reshape(-1, len(self.classes)),
            None if self.unfamiliar is None else group_keys % 2 == 1,
            np.bincount(keys, self._region_areas)[group_keys],
        )

    def _save_figure(self, file: Path | IO[bytes], format: str) -> None:
        areas, unit = self.areas(), self.area_unit
        captions = {}
        for index, (name, fraction) in sorted(
            enumerate(self.shares().items()), key=lambda entry: -entry[1][1]
        ):
            if fraction:
                area = f", {format_area(areas[name], unit)}" if areas and unit else ""
                captions[index] = f"{name}, {fraction:.1%}{area}"
        pixel_width = (self.place and self.place.pixel_width(*self.shape)) or (
            self.pixel_size and self.pixel_size / self.pixel_aspect**0.5
        )
        ood_fraction = self.unfamiliar_share()
        save_map(
            file,
            self.image,
            self.labels,
            self.probabilities.argmax(axis=1),
            self.colours,
            captions,
            hatched=(self.unfamiliar, f"unfamiliar, {ood_fraction:.1%}")
            if ood_fraction and self.unfamiliar is not None
            else None,
            pixel_size=pixel_width and pixel_width * self.steps[1],
            format=format,
        )

    def _repr_png_(self) -> bytes:
        return render_png(self._save_figure)

    def __repr__(self) -> str:
        return f"ClassMap(regions={len(self.probabilities)}, image={self.shape[0]}x{self.shape[1]})"
