"""Memory-mapped arrays, and chunked operations that bound resident memory."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO

import numpy as np

MAX_IN_MEMORY_BYTES = 2**29  # Larger sets of graphs or images stay on disk.
CHUNK_BYTES = 2**26
_VIEW_TYPES = np.ndarray | memoryview


class _Mapping(mmap.mmap):
    """A mapping created by `map_file`.

    Only these may be released: MADV_DONTNEED would discard a user's copy-on-write changes.
    """


def map_file(file: IO[bytes], *, writeable: bool) -> np.ndarray:
    """Map ``file`` as a uint8 array, which stays valid after the file is closed."""
    access = mmap.ACCESS_WRITE if writeable else mmap.ACCESS_READ
    return np.frombuffer(_Mapping(file.fileno(), 0, access=access), np.uint8)


def get_mapping(array: np.ndarray) -> mmap.mmap | None:
    """Return the mapping that backs ``array``, or None if `map_file` did not create it."""
    source: object = array
    while isinstance(source, _VIEW_TYPES):
        source = source.base if isinstance(source, np.ndarray) else source.obj
    return source if isinstance(source, _Mapping) else None


def release_pages(*arrays: np.ndarray) -> None:
    """Remove the pages of mapped arrays from the resident set. Their contents are preserved."""
    for array in arrays:
        if (mapping := get_mapping(array)) is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def _count_chunk_rows(array: np.ndarray) -> int:
    return max(1, CHUNK_BYTES // max(1, array[:1].nbytes))


def iter_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of ``array`` in chunks of `CHUNK_BYTES`, releasing mapped pages after each."""
    for start in range(0, len(array), chunk_rows := _count_chunk_rows(array)):
        yield array[start : start + chunk_rows]
        release_pages(array)


def concatenate_chunks(
    chunks: Iterable[np.ndarray], template: np.ndarray, total_rows: int
) -> np.ndarray:
    """Concatenate ``total_rows`` rows that have the dtype and row shape of ``template``.

    A result larger than `MAX_IN_MEMORY_BYTES` is mapped from a temporary file.
    """
    with ExitStack() as exit_stack:
        result = GrowingArray(template, exit_stack)
        row_count = 0
        for chunk in chunks:
            row_count += len(chunk)
            result.append(
                chunk,
                total_rows / max(row_count, 1),
                on_disk=total_rows * template[:1].nbytes > MAX_IN_MEMORY_BYTES,
            )
        return result.finish()


def concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    return concatenate_chunks(
        chain.from_iterable(map(iter_chunks, arrays)), arrays[0], sum(map(len, arrays))
    )


def select(array: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the rows of ``array`` where the boolean ``mask`` is true."""
    chunk_masks = np.split(
        mask, range(_count_chunk_rows(array), len(array), _count_chunk_rows(array))
    )
    chunks = (
        chunk[chunk_mask]
        for chunk, chunk_mask in zip(iter_chunks(array), chunk_masks, strict=False)
    )
    return concatenate_chunks(chunks, array, int(np.count_nonzero(mask)))


class GrowingArray:
    """An appendable array, stored in memory or in a temporary file that ``exit_stack`` closes."""

    def __init__(self, template: np.ndarray, exit_stack: ExitStack) -> None:
        self._rows = template[:0].copy()
        self._row_count = 0
        self._exit_stack = exit_stack
        self._file: IO[bytes] | None = None

    def append(self, rows: np.ndarray, growth_factor: float, *, on_disk: bool) -> None:
        """Append ``rows``, expecting a final length of ``growth_factor`` times the new length."""
        start, self._row_count = self._row_count, self._row_count + len(rows)
        if on_disk and self._file is None:
            self._file = self._exit_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._write_rows(self._rows[:start])
            self._rows = self._rows[:0].copy()
        if self._file is not None:
            self._write_rows(rows)
            return
        # Capacity that is never written uses no physical memory.
        if self._row_count > len(self._rows):
            buffer = np.empty(
                (int(1.25 * self._row_count * max(growth_factor, 1)), *rows.shape[1:]), rows.dtype
            )
            buffer[:start] = self._rows[:start]
            self._rows = buffer
        self._rows[start : self._row_count] = rows

    def _write_rows(self, rows: np.ndarray) -> None:
        assert self._file is not None
        try:
            self._file.write(np.ascontiguousarray(rows).data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}. Free disk space here, or set TMPDIR to another directory.",
                tempfile.gettempdir(),
            ) from error

    def finish(self) -> np.ndarray:
        """Return all appended rows as one array."""
        if self._file is None or not self._row_count:
            return self._rows[: self._row_count]
        data = map_file(self._file, writeable=True)
        return data.view(self._rows.dtype).reshape(self._row_count, *self._rows.shape[1:])
