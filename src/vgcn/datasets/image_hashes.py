"""Similarity hashes, by which a model recognises near-duplicates of its training images.

Each bit is the sign of a fixed random projection of the normalised thumbnail (SimHash), so the
Hamming distance of two hashes estimates the angle between the thumbnails.
"""

from functools import cache
from hashlib import shake_128

import numpy as np

from vgcn.datasets.duplicates import CHUNK_SIZE, normalise_thumbnails

HASH_BYTES = 32
MAX_DUPLICATE_BITS = 16  # The Hamming distance of thumbnails that are about 0.2 apart.
# More similar images than this are a common appearance, such as that of parts from one mould.
MAX_COPY_COUNT = 8
# So is a continuum of similar images, as of stripes. They are counted beyond the duplicates, and
# within MIN_RADIUS + RADIUS_FACTOR * (the least distance) bits.
MAX_SIMILAR_COUNT = 1
MIN_RADIUS = 40
RADIUS_FACTOR = 4
ORIENTATION_COUNT = 8


def apply_orientation(images: np.ndarray, orientation: int) -> np.ndarray:
    """Mirror x for bit 0 of ``orientation``, mirror y for bit 1, and then transpose for bit 2."""
    images = images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return images.swapaxes(-1, -2) if orientation & 4 else images


def find_orientation(thumbnail: np.ndarray, reference_hash: np.ndarray) -> int:
    """Return the orientation in which ``thumbnail`` is closest to ``reference_hash``."""
    oriented = np.stack([apply_orientation(thumbnail, i) for i in range(ORIENTATION_COUNT)])
    return int(np.bitwise_count(compute_hashes(oriented) ^ reference_hash).sum(axis=1).argmin())


@cache
def _make_projection(pixel_count: int) -> np.ndarray:
    """Return a matrix of random signs that, unlike NumPy's generators, no release can change."""
    digest = shake_128(b"vgcn").digest(pixel_count * HASH_BYTES)
    signs = 2 * np.unpackbits(np.frombuffer(digest, np.uint8)).astype(np.float32) - 1
    return signs.reshape(pixel_count, -1)


def compute_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Return N x `HASH_BYTES` uint8 hashes of NxSxS thumbnails. A blank thumbnail gives zeros."""
    pixel_count = thumbnails.shape[1] ** 2
    chunks = np.split(thumbnails, range(CHUNK_SIZE, len(thumbnails), CHUNK_SIZE))
    vectors = (normalise_thumbnails(chunk).reshape(-1, pixel_count) for chunk in chunks)
    return np.vstack([np.packbits(v @ _make_projection(pixel_count) > 0, axis=1) for v in vectors])


def match_hashes(thumbnails: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return a row (thumbnail index, hash index) for each pair of near-duplicates.

    A thumbnail is compared with ``hashes`` only if it shares a 32-bit word with one of them.
    """
    words, pairs = np.ascontiguousarray(hashes).view(np.uint32), []
    sorted_words, columns = np.sort(words.T), words.view(np.uint64).T.copy()
    for orientation in range(ORIENTATION_COUNT):
        queries = compute_hashes(apply_orientation(thumbnails, orientation)).view(np.uint32)
        has_candidate = np.zeros(len(queries), bool)
        for column, values in zip(sorted_words, queries.T, strict=True):
            has_candidate |= column.take(column.searchsorted(values), mode="clip") == values
        for index in np.flatnonzero(has_candidate & queries.any(axis=1)).tolist():
            query = queries[index].view(np.uint64)[:, None]
            # The first 64 bits of a neighbour have a quarter of its differences, on average.
            near = np.flatnonzero(np.bitwise_count(columns[0] ^ query[0]) <= MAX_DUPLICATE_BITS)
            distances = np.bitwise_count(columns.take(near, axis=1) ^ query).sum(axis=0)
            if not 0 < len(matches := near[distances <= MAX_DUPLICATE_BITS]) <= MAX_COPY_COUNT:
                continue
            radius = MIN_RADIUS + RADIUS_FACTOR * distances.min()
            max_count = len(matches) + MAX_SIMILAR_COUNT
            if (  # The first test is faster, and fails for most look-alikes.
                np.sum(distances <= radius) <= max_count
                and np.sum(np.bitwise_count(columns ^ query).sum(axis=0) <= radius) <= max_count
            ):
                pairs += [(index, match) for match in matches]
    return np.array(pairs, np.int64).reshape(-1, 2)
