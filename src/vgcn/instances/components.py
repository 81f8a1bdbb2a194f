"""The connected components of a semantic segmentation, computed strip by strip."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vgcn._jit import kernel
from vgcn.annotations.annotation import Legend
from vgcn.annotations.labels import BACKGROUND
from vgcn.graphs.pooling import LabelMap
from vgcn.instances.merging import group_ids, merge_labels, stack_strips
from vgcn.instances.runs import STRIP_AREA, find_runs
from vgcn.settings.option_format import format_flag
from vgcn.tiling import Box

NO_BACKGROUND = "none"
UNNAMED_BACKGROUNDS = ("0", "#000000")

type ClassNames = str | int | Sequence[str | int]


class Instances(NamedTuple):
    """The leading arguments of `InstanceMap`."""

    labels: LabelMap
    class_indices: np.ndarray
    confidence: np.ndarray


def find_background_indices(legend: Legend, background: ClassNames | None) -> tuple[int, ...]:
    """Return the indices of the classes that give no objects, which ``background`` may name."""
    names = list(map(str, legend.classes))
    if background is None:
        defaults = {BACKGROUND, dict(legend.class_map).get(BACKGROUND), *UNNAMED_BACKGROUNDS}
        defaults = {name.casefold() for name in defaults if name}
        return tuple(index for index, name in enumerate(names) if name.casefold() in defaults)
    requested = list(map(str, np.atleast_1d(np.array(background, object))))
    for name in requested:
        if name not in (*names, NO_BACKGROUND):
            raise ValueError(
                f"{format_flag('background')} must be {NO_BACKGROUND} or one of the model's "
                f"classes ({', '.join(names)}), not {name!r}."
            )
    return tuple(index for index, name in enumerate(names) if name in requested)


def find_components(
    regions: LabelMap, probabilities: np.ndarray, background_indices: Sequence[int]
) -> Instances:
    """Return the 4-connected components of each class that is not in ``background_indices``.

    ``regions`` holds each pixel's row of ``probabilities``, or -1. The confidence of a component
    is the mean probability of its class over its pixels.
    """
    region_classes, region_confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    region_classes[np.isin(region_classes, background_indices)] = -1
    region_classes = np.append(region_classes, -1)
    classes, areas, confidence_sums = [], [], []  # For each strip, one value per provisional ID.
    seam_pairs = [np.empty((0, 2), np.int32)]

    def generate_id_strips() -> Iterator[np.ndarray]:
        id_count, previous_ids, previous_classes = 0, None, None
        for box in Box.from_shape(regions.shape).iter_strips(STRIP_AREA):
            strip = np.ascontiguousarray(regions[box.top : box.bottom], np.int32)
            runs = find_runs(strip)
            runs = runs.compress(region_classes[runs[:, 0]] >= 0, axis=0)
            run_classes, lengths = region_classes[runs[:, 0]], runs[:, 3] - runs[:, 2]
            groups, count = group_ids(len(runs), _find_touching_runs(runs, run_classes))
            classes.append(np.empty(count, np.intp))
            classes[-1][groups] = run_classes
            areas.append(np.bincount(groups, lengths))
            confidence_sums.append(np.bincount(groups, lengths * region_confidence[runs[:, 0]]))
            ids = np.full(box.shape, -1, np.int32)
            _paint_runs(runs, groups + np.int32(id_count), ids)
            if previous_ids is not None:
                is_joined = (previous_classes == region_classes[strip[0]]) & (ids[0] >= 0)
                pairs = np.column_stack([previous_ids[is_joined], ids[0, is_joined]])
                seam_pairs.append(np.unique(pairs, axis=0))
            previous_ids, previous_classes = ids[-1], region_classes[strip[-1]]
            id_count += count
            yield ids

    provisional_ids = stack_strips(generate_id_strips(), regions)
    id_classes = np.concatenate(classes)
    labels, objects = merge_labels(provisional_ids, len(id_classes), np.concatenate(seam_pairs))
    object_areas, totals = (
        np.bincount(objects, np.concatenate(parts)) for parts in (areas, confidence_sums)
    )
    class_indices = np.empty(len(object_areas), np.intp)
    class_indices[objects] = id_classes
    return Instances(labels, class_indices, (totals / object_areas).astype(np.float32))


@kernel
def _find_touching_runs(runs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index pairs of the runs that have the same class and share a pixel side."""
    # There is at most one horizontal pair per run, and the vertical pairs number under two per run.
    pairs, count, first_above = np.empty((3 * len(runs), 2), np.int64), 0, 0
    for run in range(len(runs)):
        y, start, stop = runs[run, 1], runs[run, 2], runs[run, 3]
        if run and runs[run - 1, 1] == y and runs[run - 1, 3] == start:
            pairs[count, 0], pairs[count, 1] = run - 1, run
            count += classes[run - 1] == classes[run]
        while runs[first_above, 1] < y - 1 or (
            runs[first_above, 1] == y - 1 and runs[first_above, 3] <= start
        ):
            first_above += 1
        above = first_above
        while runs[above, 1] < y and runs[above, 2] < stop:
            pairs[count, 0], pairs[count, 1] = above, run
            count += classes[above] == classes[run]
            above += 1
    return pairs[:count]


@kernel
def _paint_runs(runs: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for run in range(len(runs)):
        for x in range(runs[run, 2], runs[run, 3]):
            out[runs[run, 1], x] = values[run]
