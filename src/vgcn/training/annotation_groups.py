"""Groups of annotated images, and of their labels, that share ground or pixels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vgcn.annotations.annotation import AnnotatedDataset, Annotation
from vgcn.datasets.duplicates import find_duplicates
from vgcn.datasets.image_hashes import MAX_COPY_COUNT, compute_hashes, find_orientation
from vgcn.datasets.leakage import (
    MAX_CLASS_FRACTION,
    REENCODING_DISTANCE,
    compute_split_units,
    label_components,
    pair_equal_keys,
)
from vgcn.graphs.graphset import GraphSet
from vgcn.io.footprints import (
    compute_copy_matrix,
    compute_ground_matrix,
    find_overlapping_pairs,
    make_image_outline,
    transform_geometries,
)
from vgcn.training.label_pieces import PieceFilter, Pieces, make_id_layer, trace_pieces

MIN_IMAGE_GROUPS = 5  # With fewer, and no named groups, the labels are grouped within the images.
BLOCKS_PER_SIDE = 5  # Of a dense mask that is grouped within the image.
TOUCH_DISTANCE = 0.5  # In pixels.
MAX_GROUP_FRACTION = 0.5  # Of the labelled area. Touching labels that exceed it are wall-to-wall.
NO_PAIRS = np.empty((0, 2), np.int64)

type SegmentationData = AnnotatedDataset | GraphSet  # The images are `LoadedImage`s.


class PieceGroups(NamedTuple):
    """The groups within images. The arrays are indexed by piece ID."""

    group_ids: np.ndarray
    shape_ids: np.ndarray  # The piece's shape in its file, or -1 for a part of a mask.
    layers: list[list[Annotation]]  # For each image, those of its `PieceFilter`.
    has_blocks: bool
    shape_pieces: Sequence[np.ndarray | None]  # For each image, those of its `PieceFilter`.

    def filter_labels(self, data: AnnotatedDataset, is_kept: np.ndarray) -> AnnotatedDataset:
        """Return ``data`` with a `PieceFilter` of ``is_kept`` on each annotation."""
        rows = zip(data.annotations, self.layers, self.shape_pieces, strict=True)
        filters = [PieceFilter(item, layers, is_kept, pieces) for item, layers, pieces in rows]
        return replace(data, annotations=[*filters])


class Grouping:
    """Finds the images and labels of ``data`` that must be on the same side of a split.

    Duplicates and neighbouring georeferenced images form a scene, in whose coordinates the pieces
    of their labels are compared. Nothing is computed before it is needed.
    """

    def __init__(self, data: SegmentationData, threads: int) -> None:
        self._data, self._threads = data, threads
        self._ranks = np.zeros(len(data), np.int8) if data.splits is None else data.splits

    @cached_property
    def pieces(self) -> list[Pieces]:
        data = self._data
        return trace_pieces(data, self._threads) if isinstance(data, AnnotatedDataset) else []

    @cached_property
    def image_classes(self) -> np.ndarray:
        """A row (image, class) for each class that an image has."""
        if isinstance(data := self._data, GraphSet):
            sums = np.add.reduceat(data.arrays.class_fractions, data.offsets[0, :-1])
            return np.argwhere(sums > 0)
        rows = [(i, k) for i, item in enumerate(self.pieces) for k in item.present_classes]
        return np.array(rows, np.int64).reshape(-1, 2)

    @cached_property
    def image_pairs(self) -> np.ndarray:
        """The pairs of images that share pixels, ground or a shape."""
        if isinstance(self._data, GraphSet):
            return self._duplicate_pairs
        scenes = [members for members in self._scenes if len(members) > 1]
        links = [_link_touching(*self._transform_pieces(members)) for members in scenes]
        shared = self._piece_images[np.vstack([self._shape_pairs, *links])]
        return np.vstack([self._duplicate_pairs, self._find_overlaps(-TOUCH_DISTANCE), shared])

    @cached_property
    def image_group_ids(self) -> np.ndarray:
        indices = np.arange(len(self._data))
        return compute_split_units(indices, self._data.groups, pairs=self.image_pairs)

    def should_group_pieces(self, image_mask: np.ndarray) -> bool:
        """Return whether the images in ``image_mask`` form too few groups of their own."""
        min_count = MIN_IMAGE_GROUPS if self._data.groups is None else 2
        group_count = len(np.unique(self.image_group_ids[image_mask]))
        return isinstance(self._data, AnnotatedDataset) and group_count < min_count

    def group_pieces(self) -> PieceGroups:
        """Group the touching labels, and cut dense masks into blocks. A shape is never cut."""
        import shapely

        data, classes = self._data, np.concatenate([item.classes for item in self.pieces])
        assert isinstance(data, AnnotatedDataset)
        shape_ids = np.concatenate([item.shape_ids for item in self.pieces])
        if data.has_instances:
            return self._group_objects(data, shape_ids)
        links, piece_count = [self._shape_pairs], len(classes)
        layers: list[list[Annotation]] = [[] for _ in data.images]
        for members in self._scenes:
            ids, polygons = self._transform_pieces(members)
            scene_links = _link_touching(ids, polygons)
            has_blocks = any(self.pieces[index].is_dense for index in members)
            if len(ids):
                groups = label_components(len(ids), ids.searchsorted(scene_links))
                areas = np.bincount(groups, shapely.area(polygons))
                is_largest = groups == areas.argmax()
                is_mixed = np.ptp(classes[ids[is_largest]]) > 0
                if is_mixed and areas.max() > MAX_GROUP_FRACTION * areas.sum():
                    scene_links = scene_links[np.equal(*classes[scene_links.T])]
                    has_blocks |= (shape_ids[ids[is_largest]] < 0).any()
            if has_blocks:
                blocks = self._make_blocks(members, polygons)
                block_ids = piece_count + np.arange(len(blocks))
                piece_count += len(blocks)
                scene_links = scene_links[(shape_ids[scene_links] >= 0).all(axis=1)]
            links.append(scene_links)
            for index in members:
                geometry, item = data.images[index].geometry, self.pieces[index]
                if has_blocks:
                    local = transform_geometries(blocks, np.linalg.inv(self._matrices[index]))
                    layers[index].append(make_id_layer(geometry, local, block_ids))
                whole = np.flatnonzero(item.shape_ids >= (0 if has_blocks else -1))
                if len(whole):
                    whole_ids = self._piece_starts[index] + whole
                    layers[index].append(make_id_layer(geometry, item.polygons[whole], whole_ids))
        shape_ids = np.append(shape_ids, np.full(piece_count - len(classes), -1))
        group_ids = label_components(piece_count, np.vstack(links))
        return PieceGroups(
            group_ids, shape_ids, layers, piece_count > len(classes), [None] * len(data)
        )

    def _group_objects(self, data: AnnotatedDataset, shape_ids: np.ndarray) -> PieceGroups:
        """Cut each scene into blocks, and group each whole object with the block of its centre."""
        import shapely

        links, piece_count = [self._shape_pairs], len(shape_ids)
        layers: list[list[Annotation]] = [[] for _ in data.images]
        shape_pieces, is_anchor = [], np.zeros(piece_count, bool)
        for start, item in zip(self._piece_starts, self.pieces, strict=False):
            # An object is represented by its largest piece, and never by its ring.
            order = np.lexsort((-shapely.area(item.polygons), item.classes == 0))
            order = order[item.shape_ids[order] >= 0]
            shapes, first = np.unique(item.shape_ids[order], return_index=True)
            shape_pieces.append(np.full(shapes.max(initial=-1) + 2, -1, np.int32))
            shape_pieces[-1][shapes] = start + order[first]
            is_anchor[start + order[first]] = True
        for members in self._scenes:
            ids, polygons = self._transform_pieces(members)
            ids, polygons = ids[is_anchor[ids]], polygons[is_anchor[ids]]
            blocks = self._make_blocks(members, polygons)
            indices = shapely.STRtree(blocks).query_nearest(
                shapely.centroid(polygons), all_matches=False
            )
            links.append(np.column_stack([ids[indices[0]], piece_count + indices[1]]))
            # Another image of the scene can show the same object, or the rest of it.
            pairs = _link_touching(ids, polygons)
            links.append(pairs[np.not_equal(*self._piece_images[pairs.T])])
            for index in members:
                local = transform_geometries(blocks, np.linalg.inv(self._matrices[index]))
                block_ids = piece_count + np.arange(len(blocks))
                layers[index].append(make_id_layer(data.images[index].geometry, local, block_ids))
            piece_count += len(blocks)
        shape_ids = np.append(shape_ids, np.full(piece_count - len(shape_ids), -1))
        group_ids = label_components(piece_count, np.vstack(links))
        return PieceGroups(group_ids, shape_ids, layers, True, shape_pieces)

    @cached_property
    def _thumbnails(self) -> np.ndarray:
        if isinstance(self._data, GraphSet):
            return self._data.arrays.records["thumbnail"]
        return np.stack([image.thumbnail for image in self._data.images])

    @cached_property
    def _duplicate_pairs(self) -> np.ndarray:
        """Identical images, and near-duplicates unless most of the set has their appearance."""
        data, pairs = self._data, NO_PAIRS
        if len(self._thumbnails) > 1:
            pairs, distances = find_duplicates(self._thumbnails, self._ranks)
            for max_distance in (REENCODING_DISTANCE, -1):
                clusters = label_components(len(data), pairs)
                sizes = np.bincount(clusters)[clusters[pairs[:, 0]]]
                is_kept = sizes <= max(MAX_CLASS_FRACTION * len(data), MAX_COPY_COUNT)
                is_kept |= distances <= max_distance
                pairs, distances = pairs[is_kept], distances[is_kept]
        identities = (
            data.identities
            if isinstance(data, GraphSet)
            else np.array([image.identity for image in data.images], np.uint64)
        )
        return np.vstack([pairs, _pair_with_highest_rank(identities, self._ranks)])

    def _find_overlaps(self, margin: float) -> np.ndarray:
        assert isinstance(self._data, AnnotatedDataset)
        infos = [image.geometry.info for image in self._data.images]
        has_places = sum(info.place is not None for info in infos) > 1
        return find_overlapping_pairs(infos, margin) if has_places else NO_PAIRS

    @cached_property
    def _piece_starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(item.classes) for item in self.pieces)])

    @cached_property
    def _piece_images(self) -> np.ndarray:
        return np.arange(len(self.pieces)).repeat(np.diff(self._piece_starts))

    @cached_property
    def _shape_pairs(self) -> np.ndarray:
        """The pairs of pieces of one shape, which may lie on several tiles or dates."""
        assert isinstance(self._data, AnnotatedDataset)
        sources = [item.source_id or id(item) for item in self._data.annotations]
        source_indices = np.unique(sources, return_inverse=True)[1][self._piece_images]
        shape_ids = np.concatenate([item.shape_ids for item in self.pieces])
        ids = np.flatnonzero(shape_ids >= 0)
        keys = source_indices[ids] << 32 | shape_ids[ids]
        return ids[_pair_with_highest_rank(keys, self._ranks[self._piece_images[ids]])]

    @cached_property
    def _scenes(self) -> list[np.ndarray]:
        """The indices of each scene's images."""
        pairs = [
            self._duplicate_pairs,
            self._find_overlaps(TOUCH_DISTANCE),
            self._piece_images[self._shape_pairs],
        ]
        scene_ids = label_components(len(self._data), np.vstack(pairs))
        return np.split(scene_ids.argsort(kind="stable"), np.bincount(scene_ids).cumsum()[:-1])

    @cached_property
    def _matrices(self) -> np.ndarray:
        """For each image, the affine matrix from its pixels to those of one image of its scene."""
        assert isinstance(self._data, AnnotatedDataset)
        infos = [image.geometry.info for image in self._data.images]
        clusters = label_components(len(infos), self._duplicate_pairs)
        hashes = compute_hashes(self._thumbnails)
        matrices = np.tile(np.eye(3), (len(infos), 1, 1))
        for members in self._scenes:
            root, *others = sorted(members.tolist(), key=lambda index: not infos[index].place)
            originals = {clusters[root]: root}
            for index in others:
                if (original := originals.setdefault(clusters[index], index)) == index:
                    matrices[index] = compute_ground_matrix(infos[index], infos[root])
                    continue
                orientation = find_orientation(self._thumbnails[index], hashes[original])
                to_original = compute_copy_matrix(infos[index], infos[original], orientation)
                matrices[index] = matrices[original] @ to_original
        return matrices

    def _transform_pieces(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the IDs of a scene's pieces, and their polygons in its coordinates."""
        ids = [np.arange(*self._piece_starts[index : index + 2]) for index in members]
        parts = [transform_geometries(self.pieces[i].polygons, self._matrices[i]) for i in members]
        return np.concatenate(ids), np.concatenate(parts)

    def _make_blocks(self, members: np.ndarray, polygons: np.ndarray) -> np.ndarray:
        """Return a grid over a scene's dense images and traced ``polygons``.

        For instance labels, it divides the extent of ``polygons``, and its outer blocks extend to
        the borders of the images.
        """
        import shapely

        assert isinstance(self._data, AnnotatedDataset)
        extents, has_instances = [polygons], self._data.has_instances
        for index in (index for index in members if has_instances or self.pieces[index].is_dense):
            outline = make_image_outline(self._data.images[index].geometry.info.full_shape)
            extents.append(transform_geometries(outline, self._matrices[index]))
        start, stop = shapely.total_bounds(np.concatenate(extents)).reshape(2, 2)
        lines = np.linspace(np.floor(start), np.ceil(stop), BLOCKS_PER_SIDE + 1)
        if has_instances and len(polygons):
            start, stop = shapely.total_bounds(polygons).reshape(2, 2)
            lines[1:-1] = np.linspace(start, stop, len(lines))[1:-1]
        x, y = lines.round().T
        return shapely.box(x[:-1], y[:-1, None], x[1:], y[1:, None]).ravel()


def _link_touching(ids: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """Return the pairs of ``ids`` whose ``polygons`` touch or overlap."""
    import shapely

    return ids[shapely.STRtree(polygons).query(polygons, "dwithin", TOUCH_DISTANCE).T]


def _pair_with_highest_rank(keys: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Pair each item with the item of the highest rank among those that have its key."""
    order = np.argsort(-ranks, kind="stable")
    return order[pair_equal_keys(keys[order])]
