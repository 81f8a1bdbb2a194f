"""A disk cache of backbone outputs, keyed by the input pixels, so interrupted jobs can resume."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from threading import get_ident

import numpy as np
from xxhash import xxh3_64_digest, xxh3_128

from vgcn.datasets.downloads import get_cache_directory
from vgcn.storage.files import evict_cache_files

MAX_CACHE_BYTES = 2**32  # Least recently used entries beyond this are evicted at the next start.
CHECKSUM_BYTES = 8
ENTRY_PATTERN = "[0-9a-f]" * 32 + ".*npy"


def load_or_compute_features(
    pixels: np.ndarray, key_prefix: str, compute: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the cached result for ``key_prefix`` and ``pixels``, or ``compute`` and cache it.

    An entry is an NPY file followed by its checksum, which is seeded with the key. A damaged entry
    is recomputed, and errors in reading or writing the cache are ignored.
    """
    key = xxh3_128(f"{key_prefix} {pixels.shape}".encode())
    key.update(np.ascontiguousarray(pixels).data)
    path = _prepare_directory(get_cache_directory() / "features") / f"{key.hexdigest()}.npy"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[-CHECKSUM_BYTES:] == xxh3_64_digest(entry[:-CHECKSUM_BYTES], key.intdigest()):
            with suppress(OSError):
                path.touch()
            return np.load(BytesIO(entry))
    features = compute()
    np.save(buffer := BytesIO(), features)
    buffer.write(xxh3_64_digest(buffer.getvalue(), key.intdigest()))
    with suppress(OSError):  # The fsync of `write_atomically` would take longer than `compute`.
        temporary_path = path.with_suffix(f".{os.getpid()}-{get_ident()}.npy")
        temporary_path.write_bytes(buffer.getvalue())
        temporary_path.replace(path)
    return features


@lru_cache(maxsize=1)
def _prepare_directory(directory: Path) -> Path:
    """Create ``directory`` and evict old entries, once per process."""
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        evict_cache_files(directory.glob(ENTRY_PATTERN), MAX_CACHE_BYTES)
    return directory
