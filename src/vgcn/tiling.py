"""Rectangles and grids of rectangles, shared by region growing, networks, backbones and maps."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np

type Span = tuple[int, int]  # Start (inclusive) and stop (exclusive) along one axis.


class Box(NamedTuple):
    """A rectangle of pixels. ``bottom`` and ``right`` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Self:
        """Return the box of a whole image of ``shape`` (height, width, ...)."""
        return cls(0, 0, shape[0], shape[1])

    @classmethod
    def from_boxes(cls, boxes: Sequence[Box]) -> Self:
        """Return the bounding box of one or more ``boxes``."""
        tops, lefts, bottoms, rights = zip(*boxes, strict=True)
        return cls(min(tops), min(lefts), max(bottoms), max(rights))

    @classmethod
    def from_window(cls, window: Sequence[int] | None, shape: Sequence[int]) -> Self:
        """Check a user's (left, top, right, bottom) in an image of ``shape``. None is all of it."""
        height, width = shape[:2]
        values = (0, 0, width, height) if window is None else tuple(window)
        if len(values) == 4 and all(isinstance(value, Integral) for value in values):
            left, top, right, bottom = map(int, values)
            if 0 <= left < right <= width and 0 <= top < bottom <= height:
                return cls(top, left, bottom, right)
        raise ValueError(
            f"window must be the integers (left, top, right, bottom) within the image's "
            f"{width}x{height} pixels, not {window}."
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def ranges(self) -> tuple[range, range]:
        """The rows and the columns."""
        return range(self.top, self.bottom), range(self.left, self.right)

    def expand(self, margin: int) -> Box:
        """Return the box grown by ``margin`` pixels on each side."""
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def intersect(self, other: Box) -> Box:
        """Return the part of this box that lies inside ``other``, which must overlap it."""
        return Box(
            max(self.top, other.top),
            max(self.left, other.left),
            min(self.bottom, other.bottom),
            min(self.right, other.right),
        )

    def iter_strips(self, max_area: int) -> Iterator[Box]:
        """Yield strips of the box's full width, of at most ``max_area`` pixels or else one row."""
        height = max(max_area // self.shape[1], 1)
        for top in range(self.top, self.bottom, height):
            yield self._replace(top=top, bottom=min(top + height, self.bottom))

    def to_slices(self, parent: Box) -> tuple[slice, slice]:
        """Return the index of this box in an array that covers ``parent``."""
        return (
            slice(self.top - parent.top, self.bottom - parent.top),
            slice(self.left - parent.left, self.right - parent.left),
        )


class TileGrid(NamedTuple):
    """A tile for each combination of a row span and a column span. Spans may overlap."""

    row_spans: list[Span]
    column_spans: list[Span]

    @classmethod
    def from_counts(cls, shape: Sequence[int], counts: Iterable[int]) -> Self:
        """Partition an image into ``counts`` (rows, columns) of disjoint, nearly equal tiles."""
        return cls._make(
            list(pairwise(length * index // count for index in range(count + 1)))
            for length, count in zip(shape[:2], counts, strict=True)
        )

    @classmethod
    def from_starts(cls, starts: Iterable[Iterable[int]], tile_shape: Iterable[int]) -> Self:
        """Return tiles of ``tile_shape`` at the given first rows and first columns."""
        return cls._make(
            [(start, start + size) for start in axis_starts]
            for axis_starts, size in zip(starts, tile_shape, strict=True)
        )

    @property
    def bounds(self) -> Box:
        """The smallest box that contains every tile."""
        rows, columns = self
        return Box(rows[0][0], columns[0][0], rows[-1][1], columns[-1][1])

    def select_tiles(self, box: Box) -> TileGrid:
        """Return the grid of the tiles that overlap ``box``."""
        return TileGrid._make(
            [(start, stop) for start, stop in spans if start < extent.stop and stop > extent.start]
            for spans, extent in zip(self, box.ranges, strict=True)
        )

    def iter_rows(self) -> Iterator[TileGrid]:
        return (TileGrid([span], self.column_spans) for span in self.row_spans)

    def iter_tiles(self) -> Iterator[Box]:
        """Yield the tiles in row-major order."""
        return (Box(top, left, bottom, right) for (top, bottom), (left, right) in product(*self))


def compute_blend_weights(tile_shape: Sequence[int], overlap: int) -> np.ndarray:
    """Return HxW float32 weights that fall linearly to 1 within ``overlap`` of a border."""
    ramps = (np.arange(1, length + 1, dtype=np.float32) for length in tile_shape)
    return np.outer(*(np.minimum(ramp, ramp[::-1]).clip(max=overlap + 1) for ramp in ramps))
