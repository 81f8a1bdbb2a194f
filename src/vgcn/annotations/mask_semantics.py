"""Recognize masks whose values are not classes: numbered objects, and scribbles on zeros."""

from dataclasses import replace

import numpy as np

from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import AUTO_TASK, INSTANCE_TASK, SEMANTIC_TASK
from vgcn.annotations.class_tables import WILDCARD
from vgcn.annotations.labels import BACKGROUND, OBJECT, Label
from vgcn.annotations.legends import LabelRules
from vgcn.annotations.mask_encoding import WHITE, is_binary_mask
from vgcn.annotations.mask_reader import Mask, open_mask
from vgcn.annotations.mask_statistics import MIN_INTERIOR_FRACTION, MaskStatistics
from vgcn.settings.option_format import format_option

MIN_OBJECT_COUNT = 5  # In the fullest mask. Fewer consecutive numbers are as likely to be classes.
MIN_DISTINCT_OBJECT_COUNTS = 3  # Or 2, if there are `MIN_UNUSUAL_CODE_COUNT` codes.
MIN_UNUSUAL_CODE_COUNT = 12
MIN_UNAMBIGUOUS_CODE_COUNT = 24  # More classes that are each one connected area are rare.
MIN_CONSECUTIVE_FRACTION = 0.9  # Of the numbers from 1 to the highest. An editor can delete some.
MIN_CONNECTED_FRACTION = 0.8  # Of the codes; and of a code's area, in its largest component.
SAMPLE_MASK_COUNT = 8
SAMPLE_SIDE = 2048  # In pixels.
MAX_SCRIBBLE_MASK_COUNT = 20
MAX_SCRIBBLE_AREA_FRACTION = 0.05
MAX_SCRIBBLE_WIDTH = 16  # In pixels.


def resolve_mask_semantics(
    masks: dict[Mask, MaskStatistics], rules: LabelRules, accounting: Accounting
) -> LabelRules:
    """Return ``rules``, changed to read instances if ``masks`` number their objects.

    Raises:
        ValueError: If the masks could mean two things, and no option says which.
    """
    statistics = list(masks.values())
    is_zero_a_class = rules.background is not None and rules.background.value == 0
    if (
        rules.legend
        or rules.has_instances
        or is_zero_a_class
        or rules.class_map.keys() - {BACKGROUND}
    ):
        return rules
    counts = [np.count_nonzero(mask.codes) for mask in statistics]
    fullest = statistics[int(np.argmax(counts))]
    if max(counts) >= MIN_OBJECT_COUNT and _has_background(fullest) and _has_connected_codes(masks):
        is_numbered = (
            np.mean([_is_consecutive(mask) for mask in statistics]) >= MIN_CONSECUTIVE_FRACTION
        )
        code_count = np.count_nonzero(
            np.unique(np.concatenate([mask.codes for mask in statistics]))
        )
        min_distinct = MIN_DISTINCT_OBJECT_COUNTS - (code_count >= MIN_UNUSUAL_CODE_COUNT)
        has_own_counts = is_numbered and len(set(counts) - {0}) >= min_distinct
        if has_own_counts or code_count >= MIN_UNAMBIGUOUS_CODE_COUNT:
            is_semantic = rules.task == SEMANTIC_TASK
            accounting.add_note(
                "The masks number their objects, which are read as "
                f"{f'the class {OBJECT}' if is_semantic else 'instances'}. If the numbers are "
                f"classes, pass {format_option('background', 0)}."
            )
            if not is_semantic:
                return rules.for_instances()
            background = rules.class_map.get(BACKGROUND, BACKGROUND)
            return replace(rules, class_map=rules.class_map | {"0": background, WILDCARD: OBJECT})
        if rules.task == AUTO_TASK:
            accounting.add_note(
                f"The masks' {code_count} values are read as classes. If they number objects, pass "
                f"{format_option('task', INSTANCE_TASK)}."
            )
    zero = Label(value=0)
    if not rules.background and not rules.has_rule_for(zero) and _has_scribbles(statistics):
        raise ValueError(
            f"{fullest.info.name} is 0 apart from thin marks. If these are scribbles and 0 is "
            f"unlabelled, pass {format_option('ignore', 0)}. If 0 is a "
            f"class, pass {format_option('background', 0)}."
        )
    return rules


def _is_consecutive(mask: MaskStatistics) -> bool:
    values = mask.codes if mask.colours is None or mask.is_indexed else mask.codes & 255
    return bool(np.count_nonzero(values) >= MIN_CONSECUTIVE_FRACTION * values.max(initial=0))


def _has_background(mask: MaskStatistics) -> bool:
    """Return whether 0 has far more pixels than a typical code, and the others fill areas.

    Unlabelled pixels can replace 0, but only among too many codes for scribbles of classes.
    """
    areas, interior_areas = mask.pixel_counts[mask.codes > 0], mask.interior_counts[mask.codes > 0]
    background_area = mask.pixel_counts[mask.codes == 0].sum()
    if not background_area and len(areas) >= MIN_UNAMBIGUOUS_CODE_COUNT:
        background_area = np.prod(mask.info.full_shape) - areas.sum()
    return bool(
        background_area > 4 * np.median(areas)
        and interior_areas.sum() >= MIN_INTERIOR_FRACTION * areas.sum()
        and not (mask.is_lossy or is_binary_mask(mask))
    )


def _has_connected_codes(masks: dict[Mask, MaskStatistics]) -> bool:
    """Return whether nearly every code of a sample of ``masks`` is one connected area."""
    from scipy import ndimage

    is_connected = []
    for mask in list(masks)[:: -(-len(masks) // SAMPLE_MASK_COUNT)]:
        codes = open_mask(mask).read_codes(slice(SAMPLE_SIDE), slice(SAMPLE_SIDE))
        indices = np.where(codes > 0, masks[mask].codes.searchsorted(codes) + 1, 0)
        for index, box in enumerate(ndimage.find_objects(indices), 1):
            if box:
                components, _ = ndimage.label(indices[box] == index, np.ones((3, 3)))
                areas = np.bincount(components.ravel())[1:]
                is_connected.append(areas.max() >= MIN_CONNECTED_FRACTION * areas.sum())
    return bool(sum(is_connected) > MIN_CONNECTED_FRACTION * len(is_connected))


def _has_scribbles(masks: list[MaskStatistics]) -> bool:
    """Return whether a few masks have two or more thin, sparse classes, and no other void code."""
    if len(masks) > MAX_SCRIBBLE_MASK_COUNT:
        return False
    codes, areas, interior_areas = np.hstack(
        [[mask.codes, mask.pixel_counts, mask.interior_counts] for mask in masks]
    )
    total_area = sum(np.prod(mask.info.full_shape) for mask in masks)
    drawn_area = areas[codes > 0].sum()
    return bool(
        len(set(codes) - {0, WHITE}) > 1
        and not any(is_binary_mask(mask) and len(mask.codes) > 2 for mask in masks)
        and areas.sum() == total_area
        and drawn_area < MAX_SCRIBBLE_AREA_FRACTION * total_area
        and drawn_area < MAX_SCRIBBLE_WIDTH * (drawn_area - interior_areas[codes > 0].sum())
    )
