"""Run-length encoding on disk, for label maps that are larger than memory."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vgcn.storage import mapped

ROW_CHUNK_SIZE = 64


class RunLengthArray:
    """An indexable HxW int32 array that decodes only the requested rows.

    ``np.asarray`` decodes all rows, into a temporary file if the result is large.
    """

    ndim = 2
    dtype = np.dtype(np.int32)

    def __init__(self, strips: Iterable[np.ndarray]) -> None:
        run_counts = [np.zeros(1, np.int64)]
        with ExitStack() as exit_stack:
            runs = mapped.GrowingArray(np.empty((0, 2), np.int32), exit_stack)
            for strip in strips:
                width = strip.shape[1]
                for top in range(0, len(strip), ROW_CHUNK_SIZE):
                    rows = strip[top : top + ROW_CHUNK_SIZE]
                    is_run_start = np.ones(rows.shape, bool)
                    np.not_equal(rows[:, 1:], rows[:, :-1], out=is_run_start[:, 1:])
                    starts = np.flatnonzero(is_run_start)
                    lengths = np.diff(starts, append=rows.size).astype(np.int32)
                    runs.append(np.stack([rows.take(starts), lengths], 1), 1, on_disk=True)
                    run_counts.append(np.bincount(starts // width))
            self._runs = runs.finish()
        self._row_offsets = np.concatenate(run_counts).cumsum()
        self.shape = len(self._row_offsets) - 1, width

    def remap_labels(self, lookup_table: np.ndarray) -> RunLengthArray:
        """Replace each label ``i`` with ``lookup_table[i]`` in place, and return ``self``."""
        for runs in mapped.iter_chunks(self._runs):
            runs[:, 0] = lookup_table[runs[:, 0]]
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def _decode_row(self, y: int | np.integer) -> np.ndarray:
        return np.repeat(*self._runs[self._row_offsets[y] : self._row_offsets[y + 1]].T)

    def __getitem__(self, key: Any) -> Any:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        y, x = np.arange(self.shape[0])[rows], np.arange(self.shape[1])[columns]
        if isinstance(rows, slice) or isinstance(columns, slice):
            result = np.empty(y.shape + x.shape, np.int32)
            for index, row in np.ndenumerate(y):
                result[index] = self._decode_row(row)[columns]
        else:
            y, x = np.broadcast_arrays(y, x)
            values = [
                self._decode_row(row)[column] for row, column in zip(y.flat, x.flat, strict=True)
            ]
            result = np.array(values, np.int32).reshape(y.shape)
        mapped.release_pages(self._runs)
        return result[()]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        chunks = (self[top : top + ROW_CHUNK_SIZE] for top in range(0, len(self), ROW_CHUNK_SIZE))
        return np.asarray(mapped.concatenate_chunks(chunks, self[:1], len(self)), dtype)

    def __repr__(self) -> str:
        return f"RunLengthArray(shape={self.shape})"
