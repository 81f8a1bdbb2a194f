"""Preprocessed images that stay in memory, so that the passes of one job decode each file once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock

from vgcn.io.source import ArraySource, ImageSource

MAX_CACHED_BYTES = 2**29  # About 900 photos at the largest initial working size.


class SourceCache:
    """The first images that fit. Every pass reads them all, so eviction would only lose hits."""

    def __init__(self) -> None:
        self.sources: dict[tuple, ImageSource] = {}
        self._byte_count, self._lock = 0, Lock()

    def add_source(self, key: tuple, source: ImageSource) -> None:
        if isinstance(source, ArraySource):
            byte_count = sum(array.nbytes for array in source.read() if array is not None)
            with self._lock:
                if self._byte_count + byte_count <= MAX_CACHED_BYTES:
                    self._byte_count += byte_count
                    self.sources[key] = source


ACTIVE_CACHE = ContextVar[SourceCache | None]("source_cache", default=None)


@contextmanager
def cache_sources(is_enabled: bool) -> Iterator[None]:
    """Give one cache to every `SetBuilder` that this thread creates in the context."""
    token = ACTIVE_CACHE.set(SourceCache() if is_enabled else None)
    try:
        yield
    finally:
        ACTIVE_CACHE.reset(token)
