"""How fine a segmenter's regions are, from the usual size down to single pixels."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from vgcn._threads import map_in_order
from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.datasets.samples import TRAIN
from vgcn.features.blocks import POSITION
from vgcn.graphs.crops import compute_label_areas
from vgcn.graphs.graphset import GraphSet
from vgcn.nn.models.multi_hop import LOGIT_SCALE
from vgcn.planning.evaluation import OutOfFoldPredictions, is_significantly_better
from vgcn.settings.models import KERNEL_MODEL, SPECTRAL_MODEL
from vgcn.settings.plan import SEGMENTATION, Plan
from vgcn.settings.training import Recipe
from vgcn.training.annotated_images import AnnotatedImages, list_annotated_windows
from vgcn.training.data import TrainingData
from vgcn.training.kernel_ridge import KernelRidgeSolver, assign_node_folds, label_components

SIDE_FACTORS = {"fast": 1.4, "balanced": 1.0, "best": 0.85}
MEASURED_IMAGE_COUNT = 12
MAX_MEASURED_WINDOWS = 6  # Per image.
REGIONS_PER_RUN = 6  # A typical run of one label along a row is this many regions long.
# Sides of regions, in pixels.
MIN_REGION_SIDE = 3
USUAL_REGION_SIDE = 8
MAX_REGION_SIDE = 48
REGIONS_PER_SIDE_RANGE = (36, 80)  # Of a small image.
INTERACTIVE_REGIONS_PER_SIDE = 110
MAX_IMAGE_REGIONS = 2**21
MAX_DATASET_REGIONS = 2**23
REFINEMENT_FACTOR = 0.6  # On the side, in each step.
MAX_USEFUL_FACTOR = 0.9  # A step that memory limits to more than this is not taken.
MIN_REFINED_SIDE = 2
MIN_RELATIVE_AREA = 0.7  # Of a class's regions, over a typical region.
MAX_REFINED_NODE_COUNT = 2**21
# Regions resolve a class if this fraction of its area lies in regions that it dominates, and if
# their colour differs from that of its pixels by under this many within-class standard deviations.
MIN_DOMINATED_FRACTION = 0.4
MAX_COLOUR_SHIFT = 0.75
TOTAL_VARIANCE_WEIGHT = 0.1  # Added to the within-class variance, since clean classes have little.
MAX_SMALL_CLASS_NODES = 256  # Only a class with fewer labelled regions has its colours compared.
MAX_PHOTO_CHANNELS = 4


def select_region_size(train: AnnotatedDataset, preset: str, threads: int) -> float:
    """Return a side that is fine enough to follow the labels, and coarse enough for memory."""

    def measure_labels(index: int) -> np.ndarray:
        """Return the windows' area, the labelled area, and the number of runs of one label."""
        windows = [
            box.intersect(tile)
            for tile, box in list_annotated_windows(train, index, USUAL_REGION_SIDE)
        ]
        sample, sums = windows[:: len(windows) // MAX_MEASURED_WINDOWS + 1], np.zeros(2)
        for box in sample:
            labels = (
                train.annotations[index]
                .rasterize_window(train.images[index].geometry, *box.ranges)
                .labels
            )
            runs = sum(
                np.count_nonzero((a[1:] != a[:-1]) & (a[1:] >= 0)) for a in (labels, labels.T)
            )
            sums += np.array([np.count_nonzero(labels >= 0), runs])
        return np.r_[sum(box.area for box in windows), sums * len(windows) / max(len(sample), 1)]

    indices = np.unique(np.linspace(0, len(train) - 1, MEASURED_IMAGE_COUNT).astype(int)).tolist()
    means = np.mean(list(map_in_order(measure_labels, indices, threads)), axis=0)
    window_area, labelled_area, run_count = means * len(train)
    areas = [image.geometry.area for image in train.images]
    image_side, (fewest, most) = math.sqrt(np.median(areas)), REGIONS_PER_SIDE_RANGE
    min_side = np.clip(image_side / most, MIN_REGION_SIDE, USUAL_REGION_SIDE)
    max_side = np.clip(image_side / fewest, min_side, MAX_REGION_SIDE)
    side = np.clip(2 * labelled_area / (run_count or 1) / REGIONS_PER_RUN, min_side, max_side)
    min_area = max(max(areas) / MAX_IMAGE_REGIONS, window_area / MAX_DATASET_REGIONS)
    return round(max(float(side) * SIDE_FACTORS[preset], math.sqrt(min_area)), 1)


def select_interactive_region_size(areas: list[int]) -> float:
    """Return a side for images of ``areas`` pixels, before any label is known."""
    side = np.clip(
        math.sqrt(np.median(areas)) / INTERACTIVE_REGIONS_PER_SIDE,
        MIN_REGION_SIDE,
        USUAL_REGION_SIDE,
    )
    return round(max(float(side), math.sqrt(max(areas) / MAX_IMAGE_REGIONS)), 1)


def refine_regions(data: AnnotatedImages) -> AnnotatedImages:
    """Shrink the regions until they resolve every class, as far as memory allows."""
    side = data.settings.region_size or 0
    while side > MIN_REFINED_SIDE:
        graphs = data.graphs.select(data.graphs.in_split(TRAIN))
        relative_area = _measure_smallest_objects(graphs)
        if relative_area > MIN_RELATIVE_AREA and _resolves_all_classes(data, graphs):
            break
        min_side = side * math.sqrt(len(data.graphs.arrays.x) / MAX_REFINED_NODE_COUNT)
        side *= REFINEMENT_FACTOR * math.sqrt(min(relative_area, 1))
        side = round(max(side, min_side, MIN_REFINED_SIDE), 1)
        if side > MAX_USEFUL_FACTOR * (data.settings.region_size or 0):
            break
        data = AnnotatedImages(data.dataset, data.settings.changed(region_size=side), data.request)
    return data


def _measure_smallest_objects(graphs: GraphSet) -> float:
    """Return the least mean area of a class's regions, over that of a typical region.

    A region that follows a small object is small itself, and boundary smoothing would erase it.
    """
    areas = compute_label_areas(graphs)
    region_areas = areas.sum(axis=1) / np.maximum(graphs.arrays.class_fractions.sum(axis=1), 1e-9)
    totals = areas.sum(axis=0)
    return float(((region_areas @ areas)[totals > 0] / totals[totals > 0]).min())


def _resolves_all_classes(data: AnnotatedImages, graphs: GraphSet) -> bool:
    areas = compute_label_areas(graphs)
    dominated = np.bincount(areas.argmax(axis=1), areas.max(axis=1), areas.shape[1])
    if (dominated < MIN_DOMINATED_FRACTION * areas.sum(axis=0)).any():
        return False
    node_counts = np.count_nonzero(areas, axis=0)
    small_classes = np.flatnonzero((node_counts > 0) & (node_counts < MAX_SMALL_CLASS_NODES))
    if not len(small_classes):
        return True
    pixels, bands = data.pixel_graphs, slice(graphs.layout.channels)
    spectra, y = pixels.arrays.x[:, bands], pixels.arrays.class_fractions.argmax(axis=1)
    differences = spectra - graphs.arrays.x[_find_pixel_nodes(pixels, graphs), bands]
    variances = np.mean([spectra[y == label].var(axis=0) for label in np.unique(y)], axis=0)
    variances += TOTAL_VARIANCE_WEIGHT * spectra.var(axis=0) + 1e-12
    shifts = [
        np.mean(differences[y == label].mean(axis=0) ** 2 / variances)
        for label in np.intersect1d(small_classes, y)
    ]
    return max(shifts, default=0) < MAX_COLOUR_SHIFT**2


def _find_pixel_nodes(pixels: GraphSet, graphs: GraphSet) -> np.ndarray:
    """Return, for each node of ``pixels``, the nearest node of ``graphs`` that has its class."""
    identities = np.unique(graphs.identities)

    def locate_nodes(nodes: GraphSet) -> tuple[np.ndarray, np.ndarray]:
        """Return a node and a point for each label. Images and classes lie far apart."""
        rows, labels = np.nonzero(nodes.arrays.class_fractions)
        images = identities.searchsorted(nodes.identities).repeat(nodes.arrays.sizes[:, 0])
        positions = nodes.arrays.x[rows, nodes.layout.get_columns(POSITION)]
        return rows, np.c_[positions, 2 * images[rows], 2 * labels]

    rows, points = locate_nodes(graphs)
    return rows[KDTree(points).query(locate_nodes(pixels)[1])[1]]


class SpectralTrial(NamedTuple):
    is_preferred: bool
    reason: str


def compare_spectral_model(data: TrainingData) -> SpectralTrial | None:
    """Cross-validate a classifier of single pixels against one of regions, on the same pixels.

    The regions must win significantly, with each connected annotation as one sample. Return None
    for photos of objects that the usual regions resolve, and if nothing can be held out.
    """
    graphs = data.graphs.select(data.graphs.in_split(TRAIN))
    has_small_objects = (graphs.settings.region_size or 0) < MIN_REGION_SIDE * SIDE_FACTORS[
        data.request.preset
    ]
    if not has_small_objects and graphs.layout.channels <= MAX_PHOTO_CHANNELS:
        return None
    pixels, folds = data.pixel_graphs, np.full(len(graphs.arrays.x), -1)
    labelled = np.flatnonzero(graphs.arrays.class_fractions.any(axis=1))
    folds[labelled], pixel_nodes = (
        assign_node_folds(graphs, labelled),
        _find_pixel_nodes(pixels, graphs),
    )
    regional, spectral = (
        make_trial_solver(nodes, model).score_out_of_fold(node_folds)
        for nodes, model, node_folds in (
            (graphs, KERNEL_MODEL, folds),
            (data.build_spectral_graphs(), SPECTRAL_MODEL, folds[pixel_nodes]),
        )
    )
    rows = np.full(len(folds), -1)
    rows[regional.nodes] = range(len(regional.nodes))
    rows = rows[pixel_nodes[spectral.nodes]]
    if not len(shared := np.flatnonzero(rows >= 0)):
        return None
    y = spectral.targets[shared].argmax(axis=1)
    components = label_components(graphs)[pixel_nodes[spectral.nodes[shared]]]
    units, members = np.unique(np.c_[components, y], axis=0, return_inverse=True)
    averaging = csr_array((1 / np.bincount(members)[members], (members, range(len(y)))))
    region_scores = np.tensordot(regional.fit_weights(), regional.scores, 1)[rows[shared]]
    by_region, by_pixel = (
        OutOfFoldPredictions.from_logits(
            np.arange(len(units)), LOGIT_SCALE * averaging @ scores, units[:, 1]
        )
        for scores in (region_scores, spectral.scores[0, shared])
    )
    return SpectralTrial(
        not is_significantly_better(by_region, by_pixel),
        f"Held-out annotations had {by_pixel.error:.1%} errors by their band values alone, and "
        f"{by_region.error:.1%} by their regions.",
    )


def make_trial_solver(graphs: GraphSet, model: str) -> KernelRidgeSolver:
    plan = Plan(
        task=SEGMENTATION,
        model=model,
        settings=graphs.settings,
        recipe=Recipe(),
        uses_position=False,
    )
    return KernelRidgeSolver(graphs, plan, 0, is_trial=True)
