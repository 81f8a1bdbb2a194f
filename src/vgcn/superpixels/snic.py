"""Simple Non-Iterative Clustering (Achanta and Süsstrunk, CVPR 2017).

Regions grow from their seeds one pixel at a time. When a region gains a pixel, it updates its mean
colour and position, and pushes the pixel's unassigned neighbours on a priority queue with the key

    |colour - mean colour|^2 / compactness^2 + |position - mean position|^2 / spacing^2.

The entry with the lowest key is assigned next, so each region is 4-connected by construction. The
other metrics use the sum or the maximum of the per-axis differences, or the length of the path from
the seed in colour and position. Each metric is compiled separately.

The queue is a bucket queue with constant-time operations. Keys are quantized to 64 buckets per
doubling, each bucket is a linked stack, and a two-level bitmap finds the lowest non-empty bucket.
The hot loop casts indices to unsigned, which removes Numba's check for negative indices.
"""

from functools import partial

import numpy as np
from numpy import uintp

from vgcn._jit import StaticInt, as_channel_count, as_static_int, inline, kernel
from vgcn._scan import count_trailing_zeros, prefetch_element
from vgcn.settings.graphs import METRICS
from vgcn.superpixels import windows
from vgcn.superpixels.colour import to_perceptual_colours
from vgcn.superpixels.request import SegmentationRequest

EUCLIDEAN, MANHATTAN, CHEBYSHEV, GEODESIC = range(4)
MIN_KEY = 2.0**-20
KEY_SHIFT = 52 - 6  # A float64's exponent and top 6 mantissa bits approximate its logarithm.
KEY_BIAS = (1023 - 20) << 6
BUCKET_COUNT = 64 * 64
DISCARD_BUCKET = BUCKET_COUNT - 1  # Pushing a rejected entry here is cheaper than a branch.
ASSIGNED = -1
END_OF_STACK = 0xFFFFFFFF
MAX_CACHED_PIXELS = 2**14  # Larger images exceed the CPU cache, and need prefetching.
EMPTY_MASK = np.empty(0, bool)
# The columns of `means`. COUNT is the region's pixel count plus 1, for the next pixel.
COUNT, INVERSE_COUNT, X, Y, COLOUR = range(5)


def grow_snic(request: SegmentationRequest) -> np.ndarray:
    """Return the SNIC labels of `request`. Every component of its mask must contain a seed."""
    height, width = request.shape
    area = height * width if request.mask is None else int(np.count_nonzero(request.mask))
    grow = partial(
        _grow_with_single_queue,
        metric=METRICS.index(request.metric),
        colour_weight=request.compactness**-2,
        space_weight=len(request.seeds) / area,
    )
    if (
        height * width <= windows.MAX_UNWINDOWED_PIXELS
        or request.custom_seeds is not None
        or not request.allow_windows
    ):
        return grow(request.pixels, request.mask, request.seeds)

    def grow_window(pixels: np.ndarray, mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return grow(pixels[None], mask, seeds[0] * mask.shape[1] + seeds[1])[0]

    grow_image = windows.make_windowed_grower(grow_window, request.spacing)
    seeds = np.stack(np.divmod(request.seeds, width))
    return np.stack([grow_image(image, request.valid_mask, seeds) for image in request.pixels])


def _grow_with_single_queue(
    pixels: np.ndarray,
    mask: np.ndarray | None,
    seeds: np.ndarray,
    metric: int,
    colour_weight: float,
    space_weight: float,
) -> np.ndarray:
    image_count, height, width, channels = pixels.shape
    labels = np.empty((image_count, height, width), np.int32)
    _grow_regions(
        to_perceptual_colours(pixels).reshape(image_count, -1),
        as_channel_count(channels),
        width,
        EMPTY_MASK if mask is None else ~mask.ravel(),
        seeds,
        as_static_int(metric),
        colour_weight,
        space_weight,
        # Allocate scratch with NumPy, which unlike Numba requests huge pages: access is random.
        np.empty(4 * height * width, np.uint32),
        np.empty(height * width, np.int16),
        labels.reshape(image_count, -1),
    )
    return labels


@inline
def _quantize_key(key: float) -> int:
    bits = int(np.float64(key + MIN_KEY).view(np.int64))
    return min((bits >> KEY_SHIFT) - KEY_BIAS, DISCARD_BUCKET - 1)


@inline
def _accumulate_distance(total: float, difference: float, metric: StaticInt) -> float:
    if len(metric) == MANHATTAN:
        return total + abs(difference)
    return max(total, abs(difference)) if len(metric) == CHEBYSHEV else total + difference**2


@inline
def _push_entry(queue: tuple, summary_bits: int, bucket: int, entry: int) -> int:
    """Push `entry` on `bucket`. Return `summary_bits`, which flags the non-zero bitmap words."""
    heads, next_entries, bitmap = queue
    next_entries[uintp(entry)] = heads[uintp(bucket)]
    heads[uintp(bucket)] = entry
    bitmap[uintp(bucket >> 6)] |= 1 << (bucket & 63)
    return summary_bits | 1 << (bucket >> 6)


@inline
def _pop_entry(queue: tuple, summary_bits: int) -> tuple[int, int, np.int64, np.int64]:
    """Pop from the lowest bucket. Return (summary_bits, bucket, entry, the bucket's next entry)."""
    heads, next_entries, bitmap = queue
    word = count_trailing_zeros(summary_bits)
    bits = bitmap[uintp(word)]
    bucket = word << 6 | count_trailing_zeros(bits)
    entry = np.int64(heads[uintp(bucket)])
    heads[uintp(bucket)] = next_entry = next_entries[uintp(entry)]
    bitmap[uintp(word)] = bits = bits & (bits - (next_entry == END_OF_STACK))
    return summary_bits & (summary_bits - (bits == 0)), bucket, entry, np.int64(next_entry)


@kernel
def _grow_regions(
    colours: np.ndarray,
    static_channels: StaticInt,
    width: int,
    excluded: np.ndarray,
    seeds: np.ndarray,
    metric: StaticInt,
    colour_weight: float,
    space_weight: float,
    next_entries: np.ndarray,
    min_buckets: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Write the regions of each image to `labels`.

    `next_entries` and `min_buckets` are scratch arrays: the links of the stacks, and each pixel's
    lowest bucket or `ASSIGNED`.
    """
    channels = len(static_channels)
    size = labels.shape[1]
    # Indexing a tuple would compile to a jump that is usually mispredicted.
    neighbour_offsets = np.empty(4, np.int64)
    neighbour_offsets[0], neighbour_offsets[1], neighbour_offsets[2], neighbour_offsets[3] = (
        -1,
        1,
        -width,
        width,
    )
    # Entry 4 * p + d is pushed by pixel p for its neighbour in direction d, so none is allocated.
    queue = np.empty(BUCKET_COUNT, np.uint32), next_entries, np.empty(64, np.int64)
    path_lengths = np.zeros(size * (len(metric) == GEODESIC))  # Of each pixel's best entry.
    means = np.empty((len(seeds), COLOUR + channels))

    for image in range(len(colours)):
        image_colours, image_labels = colours[image], labels[image]
        queue[0].fill(END_OF_STACK)
        queue[2].fill(0)
        means.fill(0)
        summary_bits = 0
        min_buckets.fill(DISCARD_BUCKET)
        area = size
        for p in range(len(excluded)):
            min_buckets[p], image_labels[p] = ASSIGNED if excluded[p] else DISCARD_BUCKET, -1
            area -= excluded[p]
        for region in range(len(seeds)):
            min_buckets[seeds[region]] = ASSIGNED
            means[region, COUNT] = means[region, INVERSE_COUNT] = 1
        path_lengths.fill(0)

        for iteration in range(area):
            if iteration < len(seeds):
                region, p = iteration, seeds[iteration]
            else:
                while True:
                    summary_bits, bucket, entry, next_entry = _pop_entry(queue, summary_bits)
                    if size > MAX_CACHED_PIXELS:  # `next_entry` is likely to be popped soon.
                        next_pixel = (next_entry >> 2) + neighbour_offsets[uintp(next_entry & 3)]
                        prefetch_element(next_entries, next_entry)
                        prefetch_element(image_labels, next_entry >> 2)
                        for nearby_pixel in (next_pixel - width, next_pixel, next_pixel + width):
                            prefetch_element(min_buckets, nearby_pixel)
                            prefetch_element(image_colours, nearby_pixel * channels)
                    p = (entry >> 2) + neighbour_offsets[uintp(entry & 3)]
                    if bucket == DISCARD_BUCKET or min_buckets[uintp(p)] != ASSIGNED:
                        break
                if bucket == DISCARD_BUCKET:  # No seed can reach the remaining pixels.
                    break
                region = image_labels[uintp(entry >> 2)]
            image_labels[uintp(p)] = region
            min_buckets[uintp(p)] = ASSIGNED

            y = np.int64(np.uint32(p) // np.uint32(width))
            x = p - y * width
            r = uintp(region)
            inverse_count = means[r, INVERSE_COUNT]
            means[r, COUNT] += 1
            means[r, INVERSE_COUNT] = 1 / means[r, COUNT]
            means[r, X] += (x - means[r, X]) * inverse_count
            means[r, Y] += (y - means[r, Y]) * inverse_count
            for c in range(channels):
                mean = means[r, COLOUR + c]
                means[r, COLOUR + c] = (
                    mean + (image_colours[uintp(p * channels + c)] - mean) * inverse_count
                )

            dx, dy = x - means[r, X], y - means[r, Y]
            # At the image border, p replaces the neighbour, and is discarded as already assigned.
            neighbours = (
                (p - 1 if x > 0 else p, dx - 1, dy),
                (p + 1 if x + 1 < width else p, dx + 1, dy),
                (p - width if y > 0 else p, dx, dy - 1),
                (p + width if p + width < size else p, dx, dy + 1),
            )
            for direction in range(4):
                q, offset_x, offset_y = neighbours[direction]
                colour_distance = 0.0
                for c in range(channels):
                    reference = (
                        image_colours[uintp(p * channels + c)]
                        if len(metric) == GEODESIC
                        else means[r, COLOUR + c]
                    )
                    colour_distance = _accumulate_distance(
                        colour_distance, image_colours[uintp(q * channels + c)] - reference, metric
                    )
                if len(metric) == GEODESIC:
                    key = path_lengths[uintp(p)] + np.sqrt(
                        colour_distance * colour_weight + space_weight
                    )
                elif len(metric) == EUCLIDEAN:
                    key = (
                        colour_distance * colour_weight + (offset_x**2 + offset_y**2) * space_weight
                    )
                else:
                    distance = _accumulate_distance(abs(offset_x), offset_y, metric) * np.sqrt(
                        space_weight
                    )
                    key = _accumulate_distance(
                        distance, colour_distance * np.sqrt(colour_weight), metric
                    )
                bucket, min_bucket = (
                    _quantize_key(key if len(metric) == EUCLIDEAN else key * key),
                    min_buckets[uintp(q)],
                )
                if len(metric) == GEODESIC and bucket < min_bucket:
                    path_lengths[uintp(q)] = key
                min_buckets[uintp(q)] = min(bucket, min_bucket)
                summary_bits = _push_entry(
                    queue,
                    summary_bits,
                    bucket if bucket < min_bucket else DISCARD_BUCKET,
                    4 * p + direction,
                )
