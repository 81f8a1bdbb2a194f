"""Infer how a set of masks encodes its classes: as integers, colours, or black and white."""

import numpy as np

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import Legend
from vgcn.annotations.class_tables import WILDCARD, ClassTable
from vgcn.annotations.labels import VOID, Colour, Label, unpack_rgb
from vgcn.annotations.legends import MAX_CLASSES, LabelRules, is_colour_legend
from vgcn.annotations.mask_statistics import (
    MIN_INTERIOR_FRACTION,
    MIN_WHITE_LEVEL,
    MaskStatistics,
    is_mid_grey,
    sum_by_code,
)
from vgcn.settings.option_format import format_flag, format_option

WHITE = 255
BINARY_THRESHOLD = 128  # In a binary mask, grey levels from this up are white.
MAX_GREY_CHROMA = 12  # Lossy compression can move the bands of a grey pixel this far apart.
MAX_FLAT_GREY_FRACTION = 0.1  # If more of the mid-grey pixels lie in flat areas, they are a class.
MAX_EDGE_CODES = 16  # This many edge-only codes can still be classes drawn as thin scribbles.
MIN_GREY_LEVEL_GAP = 32  # Levels this far apart were chosen to be visible, so white is a class.


def infer_labels(
    masks: list[MaskStatistics], table: ClassTable | None, rules: LabelRules, accounting: Accounting
) -> list[list[Label]]:
    """Return the label of each code of each mask file, with one encoding for all ``masks``."""
    rows, legend = table.rows if table else (), rules.legend
    palette = _find_shared_palette(masks)
    mask_values = [
        mask.codes if palette or mask.colours is None else mask.colours & 255 for mask in masks
    ]
    values = np.unique(np.concatenate(mask_values)).tolist()
    chroma = max(_compute_max_chroma(mask.colours) for mask in masks)
    by_colour = legend is not None and is_colour_legend(legend)
    if rows and all(row.colour for row in rows) and all(row.value is None for row in rows):
        colours = {colour for mask in masks for colour in _get_colours(mask).tolist()}
        by_colour |= set(map(unpack_rgb, colours)) <= {row.colour for row in rows}

    if not by_colour and chroma <= MAX_GREY_CHROMA and _is_binary(masks, mask_values, rows, legend):
        if table and len(rows) != 2:
            raise ValueError(
                f"{table.source} has {len(rows)} name(s), but the masks are black and white. "
                "It needs two lines: the class name of black, then that of white."
            )
        black_name, white_name = [row.name for row in sorted(rows, key=_get_level)] or (None, None)
        is_one = legend and legend.values == (0, 1) and not rules.has_rule_for(Label(value=WHITE))
        black, white = Label(black_name, 0), Label(white_name, 1 if is_one else WHITE)
        return [
            [white if value >= BINARY_THRESHOLD else black for value in values.tolist()]
            for values in mask_values
        ]

    if WILDCARD not in rules.class_map or any(mask.is_lossy for mask in masks):
        reject_lossy_masks(masks, len(rows))
    if by_colour or (chroma and not palette):
        mask_values = list(map(_get_colours, masks))
        names = {row.colour: row.name for row in rows if row.colour}
        if table and not names:
            accounting.add_note("The class table is not used, because it has no colours.")
            table = None
        labels = {
            code: Label(names.get(unpack_rgb(code)), None, unpack_rgb(code))
            for code in np.unique(np.concatenate(mask_values)).tolist()
        }
    else:
        labels = _label_values(values, palette, rows, rules)
    for code, label in labels.items():
        if table and label.name is None and not rules.has_rule_for(label):
            mask = next(
                mask for mask, codes in zip(masks, mask_values, strict=True) if code in codes
            )
            raise ValueError(
                f"{mask.info.name} has the value {label.identifier}, which {table.source} does not "
                "name. Add a line for each value, or pass "
                f"{format_option('ignore', label.identifier)}."
            )
    if not rules.has_rule_for(Label(value=WHITE)) and labels.get(WHITE) == Label(VOID, WHITE):
        _reject_mixed_foregrounds(masks, mask_values, values)
    if table and table.is_per_image:
        labels = {
            code: Label(label.name) if label.name else label for code, label in labels.items()
        }
    return [[labels[value] for value in values.tolist()] for values in mask_values]


def find_foreground_codes(mask: MaskStatistics) -> np.ndarray:
    """Return for each code of a mask of one class whether it is in the class."""
    colours = _get_colours(mask)
    values = mask.codes if mask.colours is None else mask.colours & 255
    if _compute_max_chroma(mask.colours) <= MAX_GREY_CHROMA and _is_binary(
        [mask], [values], (), None
    ):
        return values >= BINARY_THRESHOLD
    return (mask.codes if mask.is_indexed and colours.all() else colours) != 0


def is_binary_mask(mask: MaskStatistics) -> bool:
    """Return whether ``mask`` has one code besides 0, or is black and white with soft edges."""
    values = mask.codes if mask.colours is None else mask.colours & 255
    return int(np.count_nonzero(mask.codes)) <= 1 or _is_binary([mask], [values], (), None)


def _label_values(
    values: list[int], palette: dict[int, Colour], rows: tuple[Label, ...], rules: LabelRules
) -> dict[int, Label]:
    """Name the values of index masks. 255 is unlabelled, unless it is one class among others."""
    levels = (rules.legend and rules.legend.values) or ()
    if WHITE not in levels:
        is_spread = (
            not palette
            and len(values) > 2
            and (
                np.diff(values).min() >= MIN_GREY_LEVEL_GAP
                or np.allclose(values, np.linspace(0, WHITE, len(values)), atol=2)
            )
        )
        levels = tuple(values) if is_spread and WHITE in values else ()
    if any(row.value is not None for row in rows):
        rows_by_value = {row.value: row for row in rows}
    else:
        keys = levels if len(levels) == len(rows) else range(len(rows))
        rows_by_value = dict(zip(keys, rows, strict=True))
    labels = {}
    for value in values:
        row = rows_by_value.get(value, Label())
        labels[value] = Label(row.name, value, palette.get(value, row.colour))
    is_void = not levels and WHITE not in rows_by_value and WILDCARD not in rules.class_map
    # With 254 or with values above 255, the numbering passes through 255.
    if is_void and WHITE in values and values[-1] == WHITE and WHITE - 1 not in values:
        labels[WHITE] = Label(VOID, WHITE)
    return labels


def _get_level(row: Label) -> int:
    return row.value or 0


def _reject_mixed_foregrounds(
    masks: list[MaskStatistics], mask_values: list[np.ndarray], values: list[int]
) -> None:
    """Raise `ValueError` if some masks are 0 and 1, and all others are 0 and 255."""
    if values == [0, 1, WHITE] and not any(1 in codes and WHITE in codes for codes in mask_values):
        first, second = (
            next(
                mask.info.name
                for mask, codes in zip(masks, mask_values, strict=True)
                if value in codes
            )
            for value in (1, WHITE)
        )
        raise ValueError(
            f"{first} has the values 0 and 1, but {second} has 0 and 255. If 255 is the same class "
            f"as 1, pass {format_flag('class_map')} with the row 255,1. If it is unlabelled, pass "
            f"{format_option('ignore', WHITE)}."
        )


def _find_shared_palette(masks: list[MaskStatistics]) -> dict[int, Colour]:
    """Return the colour of each palette index, or {} if the indices do not identify classes."""
    if any(mask.colours is not None and not mask.is_indexed for mask in masks):
        return {}
    entries = {
        entry
        for mask in masks
        if mask.colours is not None
        for entry in zip(mask.codes.tolist(), mask.colours.tolist(), strict=True)
    }
    palette = dict(entries)
    if len(palette) < len(entries):
        return {}
    if len(set(palette.values())) < len(palette):
        # A colour has two indices. They are distinct classes only if one mask uses both.
        if not any(len(set(_get_colours(mask).tolist())) < len(mask.codes) for mask in masks):
            return {}
    elif not _compute_max_chroma(np.array(list(palette.values()), np.int64)):
        return {}  # An encoder has converted a greyscale mask to a palette.
    return {code: unpack_rgb(colour) for code, colour in palette.items()}


def _is_binary(
    masks: list[MaskStatistics],
    mask_values: list[np.ndarray],
    rows: tuple[Label, ...],
    legend: Legend | None,
) -> bool:
    """Return whether ``masks`` are black and white, possibly with soft edges or JPEG noise."""
    values, (pixel_counts, interior_counts) = sum_by_code(
        np.concatenate(mask_values),
        np.hstack([[mask.pixel_counts, mask.interior_counts] for mask in masks]),
    )
    if not len(values) or not MIN_WHITE_LEVEL <= values[-1] <= WHITE:
        return False
    if set(values.tolist()) <= {0, WHITE}:
        # With more known classes, these are index masks that use only 0 and unlabelled.
        return len(rows) <= 2 and (legend is None or len(legend.classes) <= 2)
    if (is_grey := is_mid_grey(values)).any():
        grey_area = pixel_counts[is_grey].sum()
        return (
            interior_counts[is_grey].sum() < MIN_INTERIOR_FRACTION * grey_area
            and sum(mask.flat_grey_area for mask in masks) < MAX_FLAT_GREY_FRACTION * grey_area
            and grey_area < pixel_counts[~is_grey].sum()
        )
    return len(values[values >= MIN_WHITE_LEVEL]) > 2 or any(mask.is_lossy for mask in masks)


def reject_lossy_masks(masks: list[MaskStatistics], name_count: int) -> None:
    for mask in masks:
        edge_code_count = np.count_nonzero(
            (mask.interior_counts < MIN_INTERIOR_FRACTION * mask.pixel_counts)
            & (mask.codes >= name_count)
        )
        # Of hundreds of 16-bit classes, many can be only a pixel wide.
        has_many_classes = mask.colours is None and mask.codes.max(initial=0) in range(
            WHITE + 1, MAX_CLASSES + 1
        )
        is_mixed = edge_code_count > MAX_EDGE_CODES and not has_many_classes
        if (mask.is_lossy and len(mask.codes) > 1) or is_mixed:
            raise ValueError(
                f"The mask {mask.info.name} has {len(mask.codes):,} distinct values, because "
                "lossy compression (such as JPEG) or interpolation has mixed its classes. Export "
                "the masks again as PNG or TIFF, and resize them only by nearest neighbour."
            )


def _get_colours(mask: MaskStatistics) -> np.ndarray:
    """Return the colour of each code as 0xRRGGBB, also for a greyscale mask."""
    return mask.codes * 0x010101 if mask.colours is None else mask.colours


def _compute_max_chroma(colours: np.ndarray | None) -> int:
    """Return the largest difference between two bands of any of the packed ``colours``."""
    if colours is None:
        return 0
    return int(np.ptp([colours >> shift & 255 for shift in (16, 8, 0)], axis=0).max(initial=0))
