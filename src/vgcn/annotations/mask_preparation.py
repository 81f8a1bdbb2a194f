"""Scan the masks of a dataset, and give each of their values a label."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from vgcn._threads import map_in_order
from vgcn.annotations.accounting import Accounting
from vgcn.annotations.annotation import AUTO_TASK
from vgcn.annotations.class_tables import ClassTable, find_class_table
from vgcn.annotations.label_sources import LabelSource, MaskLayers, MaskWithTable
from vgcn.annotations.labels import BACKGROUND, Colour, Label, unpack_rgb
from vgcn.annotations.legends import LabelRules, PendingAnnotation
from vgcn.annotations.mask_encoding import infer_labels, is_binary_mask
from vgcn.annotations.mask_objects import (
    label_numbered_codes,
    prepare_layered_objects,
    prepare_mask_objects,
    prepare_object_files,
)
from vgcn.annotations.mask_reader import MAX_CHANNELS, Mask, MaskChannel, open_mask
from vgcn.annotations.mask_semantics import resolve_mask_semantics
from vgcn.annotations.mask_statistics import MaskStatistics, compute_mask_statistics
from vgcn.annotations.masks import prepare_layered_annotation, prepare_mask_annotation
from vgcn.annotations.shape_collection import BACKGROUND_LABEL, ShapeCollection
from vgcn.annotations.stacks import count_planes
from vgcn.io.errors import get_image_name
from vgcn.io.images import ImageLike, open_source
from vgcn.io.source import MAX_IN_MEMORY_PIXELS, ArraySource, ImageInfo

MAX_MASK_TO_IMAGE_AREA = 4  # For a mask of over `MAX_IN_MEMORY_PIXELS`.
MAX_GEOREFERENCED_MASK_PIXELS = 2**31  # Such a mask may cover much more than its image.

type MaskSource = Path | ArraySource | MaskWithTable | MaskLayers
type PreparedMasks = dict[MaskSource, tuple[PendingAnnotation, ImageInfo]]


def prepare_masks(
    images: Sequence[ImageLike],
    sources: Sequence[LabelSource],
    rules: LabelRules,
    accounting: Accounting,
    thread_count: int,
) -> tuple[PreparedMasks, LabelRules]:
    """Scan each distinct mask once. Return its annotation, and the rules that the masks imply."""
    object_files = {
        item: 0 for item in sources if isinstance(item, MaskLayers) and item.are_objects
    }
    if object_files and rules.task == AUTO_TASK:
        rules = rules.for_instances()
    indices = {
        source: index
        for index, source in enumerate(sources)
        if not isinstance(source, ShapeCollection)
        and not (rules.has_instances and source in object_files)
    }
    for mask, _ in (layer for item in object_files for layer in item.layers):
        accounting.record_format(mask, "mask with a file per object")
    files = [source for source in indices if isinstance(source, Path)]
    stacks = [
        item.info.name for item in indices if isinstance(item, ArraySource) and item.info.is_file
    ]
    table = find_class_table([*files, *map(Path, stacks)]) if files or stacks else None
    channel_counts = _count_class_channels(files)
    layered: dict[MaskSource, Sequence[tuple[Mask, Label]]] = {}
    plain: dict[MaskSource, tuple[Mask, ClassTable | None]] = {}
    for source in indices:
        if isinstance(source, MaskLayers):
            layered[source] = source.layers
        elif isinstance(source, MaskWithTable):
            plain[source] = source
        elif isinstance(source, ArraySource):
            plain[source] = source, table if source.info.is_file else None
        elif source in channel_counts:
            labels = _label_channels(source, channel_counts[source], table)
            layered[source] = [(MaskChannel(source, i), label) for i, label in enumerate(labels)]
        else:
            plain[source] = source, table
    image_indices = {mask: indices[source] for source, (mask, _) in plain.items()}
    image_indices |= {mask: indices[source] for source in layered for mask, _ in layered[source]}

    def scan_mask(mask: Mask) -> MaskStatistics:
        _check_mask_size(open_mask(mask).info, images[image_indices[mask]], image_indices[mask])
        return compute_mask_statistics(mask)

    results = map_in_order(scan_mask, list(image_indices), thread_count)
    scans = dict(zip(image_indices, results, strict=True))
    if unnamed := {mask: scans[mask] for mask, mask_table in plain.values() if not mask_table}:
        rules = resolve_mask_semantics(unnamed, rules, accounting)
    code_labels = _label_codes(plain.values(), scans, rules, accounting)
    for mask, _ in (layer for layers in layered.values() for layer in layers):
        if not is_binary_mask(scans[mask]) and not rules.has_instances:
            accounting.add_note("In the mask of one class, every value but 0 is that class.")
        kind = "channel" if isinstance(mask, MaskChannel) else "file"
        accounting.record_format(Path(scans[mask].info.name), f"mask with a {kind} per class")
    no_data_label = rules.background or Label()

    def prepare_source(source: MaskSource) -> tuple[PendingAnnotation, ImageInfo]:
        if source in plain:
            mask = plain[source][0]
            entry = mask, scans[mask], code_labels[mask]
            if rules.has_instances:
                return prepare_mask_objects([entry], no_data_label), scans[mask].info
            return prepare_mask_annotation(*entry, no_data_label), scans[mask].info
        if source not in layered:
            assert isinstance(source, MaskLayers)
            return prepare_object_files(mask for mask, _ in source.layers)
        layers = [(mask, scans[mask], label) for mask, label in layered[source]]
        if rules.has_instances:
            return prepare_layered_objects(layers, no_data_label), layers[0][1].info
        default_label = rules.background or BACKGROUND_LABEL
        return prepare_layered_annotation(layers, default_label), layers[0][1].info

    keys = list(indices | object_files)
    return dict(zip(keys, map_in_order(prepare_source, keys, thread_count), strict=True)), rules


def _label_codes(
    masks: Iterable[tuple[Mask, ClassTable | None]],
    scans: dict[Mask, MaskStatistics],
    rules: LabelRules,
    accounting: Accounting,
) -> dict[Mask, list[Label]]:
    """Return the label of each code of each mask. Files with one table share one encoding."""
    labels, files_by_table, numbered = {}, defaultdict(list), []
    has_class_values = any(
        re.fullmatch(r"\d+|#[0-9a-f]{6}", key) and name not in ("", BACKGROUND)
        for key, name in rules.class_map.items()
    )
    for mask, table in masks:
        info = scans[mask].info
        accounting.record_format(*((Path(info.name), "mask") if info.is_file else (mask, "array")))
        if rules.has_instances and not table and not has_class_values:
            numbered.append(mask)
        elif info.is_file:
            files_by_table[table].append(mask)
        else:  # The values of an array are class numbers as they are.
            labels[mask] = [Label(value=code) for code in scans[mask].codes.tolist()]
    inferred = label_numbered_codes([scans[mask] for mask in numbered], rules)
    labels.update(zip(numbered, inferred, strict=True))
    for table, files in files_by_table.items():
        inferred = infer_labels([scans[file] for file in files], table, rules, accounting)
        labels.update(zip(files, inferred, strict=True))
    return labels


def _count_class_channels(files: list[Path]) -> dict[Path, int]:
    """Return the number of channels of each file that has one per class."""
    counts = {}
    for file in files:
        if (planes := count_planes(file)).is_named:
            raise ValueError(
                f"The mask {file} is a stack of {planes.slice_count} slices, but its image is not. "
                "Use a stack of the same length, or save the planes as channels, one per class."
            )
        if planes.has_channels:
            counts[file] = open_source(file, min_bands=MAX_CHANNELS).shape[2]
    if set(counts.values()) == {3} and open_source(next(iter(counts))).dtype == "uint8":
        # Three planes are also the way in which ImageJ saves a composite of red, green and blue.
        colours: set[Colour] = set()
        for file in counts:
            colours.update(map(unpack_rgb, compute_mask_statistics(file).codes.tolist()))
        if len({level for colour in colours for level in colour} - {0}) > 1 or all(
            len(set(colour)) == 1 for colour in colours
        ):
            return {}
    return {file: count for file, count in counts.items() if count > 1}


def _label_channels(file: Path, count: int, table: ClassTable | None) -> list[Label]:
    if count > MAX_CHANNELS:
        raise ValueError(
            f"The mask {file} has {count:,} channels, and the limit is {MAX_CHANNELS}."
        )
    if table and len(table.rows) != count:
        raise ValueError(
            f"The mask {file} has {count} channels, but {table.source} has {len(table.rows)} "
            "name(s). List one class per channel."
        )
    rows = table.rows if table else (Label(),) * count
    return [row._replace(value=channel) for channel, row in enumerate(rows)]


def _check_mask_size(mask: ImageInfo, image: ImageLike, index: int) -> None:
    """Reject a mask that is far larger than its image, before its pixels are scanned."""
    if (area := math.prod(mask.full_shape)) <= MAX_IN_MEMORY_PIXELS or not mask.is_file:
        return
    info = open_source(image, -1).info
    limit = MAX_MASK_TO_IMAGE_AREA * math.prod(info.full_shape)
    if area > max(limit, MAX_GEOREFERENCED_MASK_PIXELS if mask.place and info.place else 0):
        raise ValueError(
            f"The mask {mask.name} has {mask.full_shape[1]}x{mask.full_shape[0]} pixels, but "
            f"{get_image_name(image, index)} has only {info.full_shape[1]}x{info.full_shape[0]}. "
            "Crop or resize the mask to its image."
        )
