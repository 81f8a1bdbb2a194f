"""Region adjacency: the dual of the Voronoi diagram, computed directly from the label map."""

import numpy as np
from numpy import uintp as at

from vgcn._jit import inline, kernel
from vgcn._scan import SCAN_WIDTH, compare_labels, pop_lowest_bit

FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio, for hashing.


def encode_pairs(pairs: np.ndarray) -> np.ndarray:
    """Encode each row of the E x 2 ``pairs`` as the int64 key ``min << 32 | max``."""
    first, second = pairs.astype(np.int64).T
    return np.minimum(first, second) << 32 | np.maximum(first, second)


def find_adjacent_pairs(
    labels: np.ndarray, region_count: int, *, corners: bool, rows: range | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the regions that share a pixel side or, if ``corners`` is true, a pixel corner.

    ``labels`` is N x H x W int32, negative outside the mask. Return the pairs (E x 2, lower index
    first, in scan order), the length of each pair's shared boundary, and the N + 1 offsets of the
    images' pairs. ``rows`` limits the scan to contacts within those rows and with the row below.
    """
    capacity = 4 * region_count  # Sufficient unless regions have several connected components.
    offsets = np.zeros(len(labels) + 1, np.int64)
    rows = rows or range(labels.shape[1])
    while True:
        pairs = np.empty((len(labels) * capacity, 2), np.int32)
        lengths = np.empty(len(pairs), np.int32)
        table_bits = (4 * capacity).bit_length()
        if _collect_pairs(
            labels, rows.start, rows.stop, corners, capacity, table_bits, pairs, lengths, offsets
        ):
            return pairs[: offsets[-1]], lengths[: offsets[-1]], offsets
        capacity *= 4


@inline
def _append_contact(contacts: np.ndarray, count: int, a: int, b: int) -> int:
    """Append labels (a, b) unless they are equal or one is negative. Return the new count."""
    contacts[at(count)] = np.int64(min(a, b)) << 32 | max(a, b)
    return count + ((a != b) & ((a | b) >= 0))


@inline
def _append_side_contacts(
    labels: np.ndarray, a: int, b: int, length: int, contacts: np.ndarray, count: int
) -> int:
    """Append the contacts between ``length`` pixels at the flat offsets ``a`` and ``b``."""
    for left in range(0, length, SCAN_WIDTH):
        bits = compare_labels(labels, a + left, b + left, length - left)
        while bits:
            x, bits = pop_lowest_bit(bits)
            count = _append_contact(
                contacts, count, labels[at(a + left + x)], labels[at(b + left + x)]
            )
    return count


@inline
def _collect_row_contacts(
    labels: np.ndarray, row: int, below: int, width: int, corners: bool, contacts: np.ndarray
) -> tuple[int, int]:
    """Collect a row's side contacts, then its corner contacts. Return both end indices."""
    count = _append_side_contacts(labels, row, below, width, contacts, np.int64(0))
    count = side_count = _append_side_contacts(labels, row, row + 1, width - 1, contacts, count)
    for left in range(0, width - 1 if corners else 0, SCAN_WIDTH):
        a, c, length = row + left, below + left, width - 1 - left
        # Where fewer than four boundaries meet, regions on a diagonal also share a side.
        bits = compare_labels(labels, a, c, length) & compare_labels(labels, a, a + 1, length)
        if bits:
            bits &= compare_labels(labels, c + 1, a + 1, length) & compare_labels(
                labels, c + 1, c, length
            )
        while bits:
            x, bits = pop_lowest_bit(bits)
            count = _append_contact(contacts, count, labels[at(a + x)], labels[at(c + x + 1)])
            count = _append_contact(contacts, count, labels[at(a + x + 1)], labels[at(c + x)])
    return side_count, count


@kernel
def _collect_pairs(
    labels: np.ndarray,
    start: int,
    stop: int,
    corners: bool,
    capacity: int,
    table_bits: int,
    pairs: np.ndarray,
    lengths: np.ndarray,
    offsets: np.ndarray,
) -> bool:
    """Fill the output arrays. Return False if an image has more than ``capacity`` pairs."""
    image_count, height, width = labels.shape
    contacts = np.empty(4 * width, np.int64)
    # A linear-probing hash table of indices into `keys`, which is small enough for the CPU cache.
    # An image's pairs are numbered from 1, and index 0 marks an empty slot.
    table, keys = np.empty(1 << table_bits, np.uint32), np.empty(capacity + 1, np.int64)
    keys[0] = 0
    flat_labels, pair_count = labels.reshape(-1), 0
    for image in range(image_count):
        table.fill(0)
        first_pair = pair_count
        for y in range(start, stop):
            row = (image * height + y) * width
            below = row + width * (y + 1 < height)
            side_count, count = _collect_row_contacts(
                flat_labels, row, below, width, corners, contacts
            )
            for i in range(count):
                key = contacts[i]
                slot = (np.uint64(key) * FIBONACCI_MULTIPLIER) >> np.uint64(64 - table_bits)
                while keys[table[slot]] != key:
                    if table[slot] != 0:
                        slot = at((np.int64(slot) + 1) & (len(table) - 1))
                        continue
                    if pair_count - first_pair == capacity:
                        return False
                    table[slot] = pair_count - first_pair + 1
                    keys[table[slot]] = key
                    pairs[at(pair_count), 0], pairs[at(pair_count), 1] = key >> 32, key & 0xFFFFFFFF
                    lengths[at(pair_count)] = 0
                    pair_count += 1
                lengths[at(first_pair + table[slot] - 1)] += i < side_count
        offsets[image + 1] = pair_count
    return True
