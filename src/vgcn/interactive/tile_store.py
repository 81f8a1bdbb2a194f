"""Bounded caches of tiles, and the background threads that fill them, nearest the view first."""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from enum import IntEnum

from vgcn.interactive.tile_source import TileSource
from vgcn.interactive.tiles import Tile, TileKey

MAX_TILE_BYTES = 384 * 2**20
MAX_SAMPLE_BYTES = 256 * 2**20
JOIN_TIMEOUT_SECONDS = 10  # A download cannot be cancelled.

type Job = tuple[TileKey, bool]  # A tile, and whether it gets backbone features.


class Priority(IntEnum):
    VISIBLE = 0
    LABELLED = 1
    OVERVIEW = 2  # Only its sample is needed.


class TileCache:
    """A least-recently-used cache with a limit in bytes. It is not thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._tiles: OrderedDict[TileKey, Tile] = OrderedDict()
        self.max_bytes, self.byte_count = max_bytes, 0

    def get_tile(self, key: TileKey) -> Tile | None:
        if key in self._tiles:
            self._tiles.move_to_end(key)
        return self._tiles.get(key)

    def store_tile(self, key: TileKey, tile: Tile, *, is_needed: bool = True) -> None:
        """Add ``tile``. Unless it ``is_needed``, it is dropped if half of the cache is in use."""
        if previous := self._tiles.get(key):
            if previous.has_backbone >= tile.has_backbone:
                return
            self.byte_count -= previous.byte_count
        elif not is_needed and self.byte_count + tile.byte_count > self.max_bytes / 2:
            return
        self._tiles[key] = tile
        self._tiles.move_to_end(key, last=bool(previous) or is_needed)
        self.byte_count += tile.byte_count
        while self.byte_count > self.max_bytes and len(self._tiles) > 1:
            self.byte_count -= self._tiles.popitem(last=False)[1].byte_count


class TileStore:
    """One thread builds plain tiles, and another adds backbone features, which take far longer.

    Args:
        on_built: Called with each new tile and its sample, before a cache can evict it.

    Attributes:
        built_count: How many tiles have been built.
        error: The message of the last failure in the background.
    """

    def __init__(
        self, source: TileSource, image_count: int, on_built: Callable[[TileKey, Tile, Tile], None]
    ) -> None:
        self._source, self._on_built = source, on_built
        self._tiles, self._samples = TileCache(MAX_TILE_BYTES), TileCache(MAX_SAMPLE_BYTES)
        self._condition = threading.Condition()
        self._queues: tuple[dict[TileKey, Priority], ...] = {}, {}  # Indexed by ``adds_backbone``.
        self._running: set[Job] = set()
        self._failed: set[Job] = set()
        self._unqueued_images = deque(range(image_count))
        self._view = 0, 0.0, 0.0  # An image's index, and y and x in it.
        self._needed: set[Job] = set()  # Those whose whole tile a view has requested.
        self._is_closed, self.built_count = False, 0
        self.error: str | None = None
        self._threads = [
            threading.Thread(target=self._run_worker, args=(flag,), name="vgcn-tiles", daemon=True)
            for flag in (False, True)
        ]

    def start_workers(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(JOIN_TIMEOUT_SECONDS)
        self._tiles, self._samples = TileCache(0), TileCache(0)

    def get_tile(self, key: TileKey, *, is_sample: bool = False) -> Tile | None:
        with self._condition:
            return (self._samples if is_sample else self._tiles).get_tile(key)

    def set_view(self, image_index: int, y: float, x: float) -> None:
        self._view = image_index, y, x

    def request_tiles(
        self,
        keys: Iterable[TileKey],
        adds_backbone: bool,
        priority: Priority,
        *,
        is_needed: bool = False,
    ) -> None:
        """Queue tiles. Only those that are needed whole may evict others from the cache."""
        if adds_backbone and not self._source.backbone_name:
            return
        with self._condition:
            queue = self._queues[adds_backbone]
            for key in keys:
                job = key, adds_backbone
                if is_needed:
                    self._needed.add(job)
                if job not in self._running and job not in self._failed:
                    queue[key] = min(priority, queue.get(key, priority))
                    self._condition.notify_all()

    def count_pending_tiles(self) -> int:
        with self._condition:
            return sum(map(len, (*self._queues, self._running, self._unqueued_images)))

    def wait_until_idle(self, timeout: float | None) -> bool:
        with self._condition:
            return self._condition.wait_for(
                lambda: self._is_closed or not self.count_pending_tiles(), timeout
            )

    def compute_tile(self, key: TileKey, adds_backbone: bool) -> Tile:
        """Return a tile from the cache, or else build it in the calling thread."""
        job = (
            key,
            (adds_backbone := adds_backbone and not self._source.prior),
        )  # Its tiles have one.
        with self._condition:
            self._condition.wait_for(lambda: job not in self._running)
            tile = self._tiles.get_tile(key)
            if tile and tile.has_backbone >= adds_backbone:
                return tile
            self._queues[adds_backbone].pop(key, None)
            self._running.add(job)
            self._needed.add(job)
        try:
            return self._build_tile(job)
        finally:
            self._finish_job(job)

    def _build_tile(self, job: Job) -> Tile:
        key, tile = job[0], self._source.build_tile(*job, self._check_open)
        sample = tile.make_sample(key.box)
        with self._condition:
            self._tiles.store_tile(key, tile, is_needed=job in self._needed)
            self._samples.store_tile(key, sample)
        self._on_built(key, tile, sample)
        return tile

    def _finish_job(self, job: Job) -> None:
        with self._condition:
            self._running.remove(job)
            self._needed.discard(job)
            self.built_count += 1
            self._condition.notify_all()

    def _check_open(self, *_: int) -> None:
        if self._is_closed:
            raise CancelledError

    def _run_worker(self, adds_backbone: bool) -> None:
        with suppress(CancelledError):
            while True:
                key = self._wait_for_job(adds_backbone)
                try:
                    if not adds_backbone or self._source.open_backbone():
                        self._build_tile((key, adds_backbone))
                except CancelledError:
                    raise
                except Exception as error:  # A blocking call builds the tile again, and raises.
                    self.error = str(error) or repr(error)
                    self._failed.add((key, adds_backbone))
                finally:
                    self._finish_job((key, adds_backbone))

    def _wait_for_job(self, adds_backbone: bool) -> TileKey:
        queue = self._queues[adds_backbone]
        while True:
            with self._condition:
                self._check_open()
                if queue:
                    key = min(queue, key=lambda key: (queue[key], self._compute_distance(key)))
                    self._running.add((key, adds_backbone))
                    del queue[key]
                    return key
                if adds_backbone or not self._unqueued_images:
                    self._condition.wait()
                    continue
            self._queue_next_image()

    def _queue_next_image(self) -> None:
        """Queue the samples of another image, as far as their cache is likely to hold them."""
        index = self._unqueued_images[0]
        try:
            if self._samples.byte_count < self._samples.max_bytes / 2:
                keys = (TileKey(index, box) for box in self._source.get_grid(index).iter_tiles())
                missing = [key for key in keys if not self.get_tile(key, is_sample=True)]
                self.request_tiles(missing, False, Priority.OVERVIEW)
        except (ValueError, OSError) as error:
            self.error = str(error)
        with self._condition:
            self._unqueued_images.popleft()
            self._condition.notify_all()

    def _compute_distance(self, key: TileKey) -> tuple[int, float]:
        (image_index, y, x), (top, left, bottom, right) = self._view, key.box
        distance = math.hypot((top + bottom) / 2 - y, (left + right) / 2 - x)
        return abs(key.image_index - image_index), distance
