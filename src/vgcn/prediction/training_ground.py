"""The ground that a segmenter was trained on, as its model file stores it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from vgcn.io.footprints import UNIT_OUTLINE, fit_affine_matrix, make_image_outline
from vgcn.io.georeference import Place
from vgcn.io.source import ImageInfo

IMAGE_DTYPES = "<u8", "<i8", "<f8", "<i4"  # Of the arrays with one row per image.
MAX_VERTEX_COUNT = 50_000  # More are replaced by bounding boxes, or else by the whole images.
SIMPLIFY_TOLERANCE = 0.25  # In pixels. The outlines still contain the same pixel centres.


class TrainingGround(NamedTuple):
    """The position of each training image, and the outlines of its labels in its pixels.

    An image without an outline counts as labelled everywhere. The field names are stored keys.
    """

    identities: np.ndarray  # N.
    shapes: np.ndarray  # Nx2: the height and width.
    transforms: np.ndarray  # Nx6: from pixels to map coordinates, or zeros.
    crs_indices: np.ndarray  # N, into the lines of `crs_text`.
    crs_text: np.ndarray  # UTF-8 bytes: each distinct CRS as a line of WKT, which may be empty.
    vertices: np.ndarray  # Vx2: x and y.
    vertex_rings: np.ndarray  # V: the index of each vertex's ring.
    ring_polygons: np.ndarray  # The polygon of each ring. Its first ring is the exterior.
    polygon_images: np.ndarray  # The image of each polygon.

    @classmethod
    def from_outlines(
        cls, identities: Sequence[int], infos: Sequence[ImageInfo], outlines: Sequence[np.ndarray]
    ) -> Self:
        import shapely

        polygons = shapely.simplify(np.concatenate(outlines), SIMPLIFY_TOLERANCE)
        if shapely.get_num_coordinates(polygons).sum() > MAX_VERTEX_COUNT:
            polygons = shapely.envelope(polygons)
        if shapely.get_num_coordinates(polygons).sum() > MAX_VERTEX_COUNT:
            polygons = polygons[:0]
        rings, ring_polygons = shapely.get_rings(polygons, return_index=True)
        vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
        transforms, texts = np.zeros((len(infos), 6)), [""] * len(infos)
        for index, info in enumerate(infos):
            if place := info.place:
                points = UNIT_OUTLINE * info.full_shape[::-1]
                transforms[index] = fit_affine_matrix(points, place.to_map(points))[:2].ravel()
                texts[index] = place.crs.to_wkt() if place.crs else ""
        lines, crs_indices = np.unique(texts, return_inverse=True)
        polygon_images = np.arange(len(infos)).repeat(list(map(len, outlines)))[: len(polygons)]
        return cls(
            np.array(identities, np.uint64),
            np.array([info.full_shape for info in infos], np.int64),
            transforms,
            crs_indices.astype(np.int32),
            np.frombuffer("\n".join(lines).encode(), np.uint8),
            vertices.astype(np.float32),
            *(array.astype(np.int32) for array in (vertex_rings, ring_polygons, polygon_images)),
        )

    def check_consistency(self, image_count: int) -> None:
        shapes = (image_count,), (image_count, 2), (image_count, 6), (image_count,)
        if (
            [(a.dtype.str, a.shape) for a in self[:4]] != [*zip(IMAGE_DTYPES, shapes, strict=True)]
            or not set(self.crs_indices.tolist()) <= {*range(np.sum(self.crs_text == 10) + 1)}
            or self.vertices.shape != (*self.vertex_rings.shape, 2)
            or self.vertex_rings.max(initial=-1) + 1 != self.ring_polygons.size
            or self.ring_polygons.max(initial=-1) + 1 != self.polygon_images.size
        ):
            raise ValueError("its record of the training images is inconsistent")

    def list_infos(self) -> list[ImageInfo]:
        from rasterio import CRS, Affine

        lines = self.crs_text.tobytes().decode().split("\n")
        systems = [CRS.from_wkt(line) if line else None for line in lines]
        return [
            ImageInfo(
                "", (height, width), place=Place(Affine(*row), systems[i]) if any(row) else None
            )
            for (height, width), row, i in zip(
                *(array.tolist() for array in self[1:4]), strict=True
            )
        ]

    def list_outlines(self) -> list[np.ndarray]:
        """Return the polygons of each image."""
        import shapely

        polygons = np.empty(0, object)
        if len(self.vertices):
            rings = shapely.linearrings(self.vertices, indices=self.vertex_rings)
            polygons = shapely.polygons(rings, indices=self.ring_polygons)
        parts = np.split(polygons, self.polygon_images.searchsorted(range(1, len(self.shapes))))
        return [
            part if len(part) else make_image_outline(shape)
            for part, shape in zip(parts, self.shapes.tolist(), strict=True)
        ]
