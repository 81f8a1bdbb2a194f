"""Count the codes of a mask, and measure whether each fills areas or occurs only along edges."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgcn.annotations.mask_reader import MAX_STRIP_PIXELS, NO_DATA, Mask, encode_runs, open_mask
from vgcn.io.source import ImageInfo

MAX_CODES = 2**14  # Only numbered objects have more, so a directory of photos is rejected early.
MIN_INTERIOR_FRACTION = 0.25  # A code with fewer interior pixels occurs only along edges.
MAX_BLACK_LEVEL = 31
MIN_WHITE_LEVEL = 224  # Grey levels between these two are mid-grey.
SAMPLE_STRIDE = 4  # In pixels.
NOISE_LEVEL = 16  # Over `SAMPLE_STRIDE`, a soft edge changes by more and JPEG noise by less.


class MaskStatistics(NamedTuple):
    info: ImageInfo
    codes: np.ndarray  # Sorted, without `NO_DATA`.
    pixel_counts: np.ndarray  # Per code.
    interior_counts: np.ndarray  # Per code: pixels equal to their right and lower neighbours.
    flat_grey_area: int  # The estimated number of pixels in uniform mid-grey areas.
    colours: np.ndarray | None  # Per code, as 0xRRGGBB. None for a greyscale mask.
    is_indexed: bool  # Whether the codes are palette indices.
    is_lossy: bool  # Whether the file format uses lossy compression.


def compute_mask_statistics(mask: Mask) -> MaskStatistics:
    reader = open_mask(mask)
    codes, totals, flat_grey_area = np.empty(0, np.int64), np.empty((2, 0)), 0
    strip_height = max(MAX_STRIP_PIXELS // reader.shape[1], 2)
    for top in range(0, reader.shape[0], strip_height):
        strip = reader.read_codes(slice(top, top + strip_height))
        sample = strip[::SAMPLE_STRIDE, ::SAMPLE_STRIDE].astype(np.int64)
        flat_grey_area += _estimate_flat_grey_area(
            (sample if reader.palette is None else reader.palette[sample]) & 255
        )
        run_codes, run_lengths = encode_runs(strip)
        inner = strip[:-1, :-1]
        edges = inner[(inner != strip[1:, :-1]) | (inner != strip[:-1, 1:])]
        edges = np.concatenate([edges, strip[-1], strip[:-1, -1]]).astype(np.int64)
        # Row 0 counts all pixels. Row 1 counts all pixels minus the edge pixels.
        weights = [totals, np.outer([1, 1], run_lengths), np.outer([0, -1], np.ones(len(edges)))]
        codes, totals = sum_by_code(np.concatenate([codes, run_codes, edges]), np.hstack(weights))
        interior_fraction = totals[1, codes > 0].sum() / max(totals[0, codes > 0].sum(), 1)
        if len(codes) > MAX_CODES and interior_fraction < MIN_INTERIOR_FRACTION:
            raise ValueError(
                f"The mask {reader.info.name} has over {MAX_CODES:,} distinct values, which "
                "suggests a photo or JPEG compression. Export it again as PNG or TIFF, with one "
                "value per class."
            )
    codes, totals = codes[codes != NO_DATA], totals[:, codes != NO_DATA]
    palette_colours = None if reader.palette is None else reader.palette[codes]
    return MaskStatistics(
        reader.info,
        codes,
        pixel_counts=totals[0],
        interior_counts=totals[1],
        flat_grey_area=flat_grey_area,
        colours=codes if reader.is_colour else palette_colours,
        is_indexed=reader.palette is not None,
        is_lossy=isinstance(mask, Path) and _is_lossy_format(mask),
    )


def is_mid_grey(levels: np.ndarray) -> np.ndarray:
    return (levels > MAX_BLACK_LEVEL) & (levels < MIN_WHITE_LEVEL)


def _estimate_flat_grey_area(levels: np.ndarray) -> int:
    """Estimate the pixels in uniform mid-grey areas from ``levels``, at `SAMPLE_STRIDE`."""
    inner = levels[:-1, :-1]
    is_flat = np.maximum(abs(inner - levels[1:, :-1]), abs(inner - levels[:-1, 1:])) < NOISE_LEVEL
    return SAMPLE_STRIDE**2 * int((is_flat & is_mid_grey(inner)).sum())


def sum_by_code(codes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted unique ``codes``, and the sum per code of each row of ``weights``."""
    unique_codes = np.unique(codes)
    indices = unique_codes.searchsorted(codes)
    return unique_codes, np.array([np.bincount(indices, row, len(unique_codes)) for row in weights])


def _is_lossy_format(path: Path) -> bool:
    """Return whether ``path`` has the signature of JPEG or of lossy WebP."""
    with path.open("rb") as file:
        header = file.read(16)
    return header.startswith(b"\xff\xd8") or header[8:] == b"WEBPVP8 "
