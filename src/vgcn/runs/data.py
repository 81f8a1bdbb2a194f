"""The ``DATA`` of a command, and how a classifier's run splits it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vgcn.datasets.groups import extract_groups_by_pattern
from vgcn.datasets.load import load_dataset
from vgcn.datasets.samples import EXCLUDED, TEST, TRAIN, VAL, Dataset
from vgcn.datasets.splits import TEST_FRACTION, assign_folds, complete_splits, get_training_classes
from vgcn.graphs.graphset import GraphSet, load_graphs
from vgcn.graphs.storage import has_shards
from vgcn.settings.checks import check_choice, check_integer

SPLIT_METHODS = ("auto", "groups", "random", "paper")
NO_FOLD = -2  # The fold of a test image that came with the data, and of an excluded image.
MAX_FOLD_COUNT = 1000
PAPER_IMAGE_COUNT = 60_000
MIN_CLASS_SIZE = 3  # The fewest images of which a fifth rounds to one.


def is_graph_set_path(source: str | Path) -> bool:
    return Path(source).suffix.lower() == ".safetensors" or has_shards(Path(source))


def load_data(source: str | Path, group: str | None = None) -> Dataset | GraphSet:
    """Read a saved graph set, or anything that `load_dataset` reads."""
    if not is_graph_set_path(source):
        return load_dataset(source, group=group)
    graphs = load_graphs(source)
    if graphs.y is None and not graphs.node_classes:
        raise ValueError(
            f"{source} has no labels. Build it from class directories, a CSV file or annotations."
        )
    if group is None:
        return graphs
    if graphs.paths is None:
        raise ValueError(f"{source} has no file names to take groups from. Leave the group out.")
    groups = extract_groups_by_pattern(list(map(Path, graphs.paths)), group)
    return replace(graphs, groups=groups.tolist(), grouped_by=f"pattern {group}")


def select_paper_subset(data: Dataset | GraphSet) -> Dataset | GraphSet:
    """Return the 60,000 images of the paper's Table 1, taking training before test images."""
    if len(data) <= PAPER_IMAGE_COUNT:
        return data
    order = np.arange(len(data)) if data.splits is None else np.argsort(data.splits, kind="stable")
    return data.select(np.isin(np.arange(len(data)), order[:PAPER_IMAGE_COUNT]))


def check_fold_count(folds: int) -> int:
    if check_integer("folds", folds, 2) > MAX_FOLD_COUNT:
        raise ValueError(
            f"Each fold trains a model, so ask for at most {MAX_FOLD_COUNT}, not {folds}."
        )
    return folds


def split_graphs(
    graphs: GraphSet, method: str, validation_fraction: float, fold_count: int | None, seed: int
) -> tuple[GraphSet, str, np.ndarray | None]:
    """Return the graphs with complete splits, how the test split was made, and each one's fold.

    ``auto`` keeps the data's own splits and groups, ``groups`` only those, and the others neither.
    """
    if check_choice("split", method, SPLIT_METHODS) == "groups":
        if graphs.groups is None:
            raise ValueError("--split groups needs groups. Name them with --group.")
        graphs = replace(graphs, splits=None)
    elif method != "auto":
        graphs = replace(graphs, splits=None, groups=None, grouped_by=None)
    (classes, y), is_given_test = get_training_classes(graphs), graphs.in_split(TEST)
    description = "the data's own test split"
    if not is_given_test.any():
        description = (
            f"groups ({graphs.grouped_by})" if graphs.groups else "random, stratified by class"
        )
        sizes = np.bincount(y[graphs.in_split(TRAIN)])
        if sizes.min() < MIN_CLASS_SIZE:
            raise ValueError(
                f"The class {classes[sizes.argmin()].item()!r} has {sizes.min()} image(s), too few "
                f"to split into training and test. Give it {MIN_CLASS_SIZE} or more, or remove it."
            )
    splits = complete_splits(graphs, {TEST: TEST_FRACTION, VAL: validation_fraction}, seed)
    if TEST not in splits:
        alternative = ", or ignore the groups with --split random" if graphs.groups else ""
        raise ValueError(
            "Nothing can be held out for testing: each class is a single group or copies of one "
            f"image. Add other images{alternative}."
        )
    folds = None
    if fold_count is not None:
        folds, mask = np.full(len(y), NO_FOLD), ~is_given_test & (splits != EXCLUDED)
        folds[mask] = assign_folds(y[mask], graphs.split_group_ids[mask], fold_count, seed)
    return replace(graphs, splits=splits), description, folds
