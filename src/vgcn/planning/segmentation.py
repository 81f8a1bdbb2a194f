"""The plan of a segmenter: its region size, model, backbone and augmentation."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.augmentation.symmetry import FLIP_BITS, describe_symmetries, list_symmetries
from vgcn.datasets.samples import TRAIN, VAL, Dataset
from vgcn.features.blocks import MIRROR_X, MIRROR_Y, POSITION
from vgcn.graphs.backbone_features import convert_backbone_columns
from vgcn.graphs.crops import compute_label_areas
from vgcn.graphs.fingerprint import DatasetFingerprint, compute_fingerprint
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import FORMAT_SAMPLE_SIZE, choose_channel_count
from vgcn.io.value_ranges import choose_pixel_format
from vgcn.nn.models.multi_hop import LOGIT_SCALE
from vgcn.planning.backbone_selection import TOO_LITTLE_DATA, BackboneSelection
from vgcn.planning.evaluation import OutOfFoldPredictions
from vgcn.planning.hyperparameters import (
    PROJECTION_WIDTH,
    REQUESTED,
    describe_validation,
    make_plan,
)
from vgcn.planning.instances import make_instance_data
from vgcn.planning.region_size import (
    compare_spectral_model,
    make_trial_solver,
    refine_regions,
    select_region_size,
)
from vgcn.settings.backbones import AUTO, NONE
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.models import (
    DEFAULT_MODEL,
    INSTANCE_MODEL,
    KERNEL_MODEL,
    SPECTRAL_MODEL,
    UNET_MODEL,
)
from vgcn.settings.option_format import format_option
from vgcn.settings.plan import Plan
from vgcn.training.annotated_images import AnnotatedImages
from vgcn.training.annotation_splits import MIN_VALIDATED_IMAGES
from vgcn.training.data import TrainingData
from vgcn.training.request import TrainingRequest


class Preset(NamedTuple):
    max_node_count: int  # Of the graphs at all zooms together.
    max_upscaled_pixels: int  # Of all the images together, if the backbone sees them upscaled.


PRESETS = {
    "fast": Preset(2**20, 0),
    "balanced": Preset(2**22, 2**24),
    "best": Preset(2**23, 2**28),
}
COMPACTNESS = 15
ZOOMS = [1.0, 1.25, 0.85, 1.5, 1.12, 0.92, 1.37, 0.78]
# Labels are sparse below both of these: labelled regions, and their fraction of the windows.
MIN_DENSE_NODE_COUNT = 10_000
MIN_DENSE_FRACTION = 0.25
TWO_BLOCK_PROJECTION_WIDTH = 128
MAX_BACKBONE_SCALE = 1.6
MAX_UPSCALED_AREA = 2**20  # In pixels. Only `best` upscales larger images, which map slowly.
POSITION_GRID_SIZE = 4
MIN_POSITION_IMAGE_COUNT = 4
MIN_POSITION_INFORMATION_GAIN = 0.08
MIN_FLIPPED_GAIN_FRACTION = 0.7


def make_segmentation_data(
    dataset: AnnotatedDataset | GraphSet, request: TrainingRequest
) -> TrainingData:
    """Return the training data, with initial settings from its training split.

    Args:
        dataset: Graphs with node labels, or the result of `load_images`. Either has splits.
    """
    if isinstance(dataset, AnnotatedDataset) and dataset.has_instances:
        return make_instance_data(dataset, select_initial_settings(dataset, request), request)
    if request.model == INSTANCE_MODEL:
        raise ValueError(
            f"{INSTANCE_MODEL} needs annotations that separate objects. "
            f"Use {format_option('task', 'instance')}."
        )
    data = (
        TrainingData(dataset, request)
        if isinstance(dataset, GraphSet)
        else AnnotatedImages(dataset, select_initial_settings(dataset, request), request)
    )
    if isinstance(data, AnnotatedImages) and not data.has_given_size:
        data = refine_regions(data)
    graphs = data.graphs
    is_training = graphs.in_split(TRAIN).repeat(graphs.arrays.sizes[:, 0])
    if np.count_nonzero(is_training @ graphs.arrays.class_fractions) < 2:
        raise ValueError(
            "Training needs two classes or more, but only one is drawn. Add another, or name the "
            f"rest with {format_option('background')}."
        )
    return data


def select_initial_settings(dataset: Dataset, request: TrainingRequest) -> GraphSettings:
    """Return settings for the result of `load_images`. Without a size, annotations decide it."""
    train = dataset.select(dataset.in_split(TRAIN))
    settings = train.images[0].settings
    settings = settings.changed(
        **{"features": "rich", "compactness": COMPACTNESS} | request.graph_options
    )
    # Each dtype needs a range, even if the sample lacks it.
    families = {image.stats.dtype_family: image for image in train.images}.values()
    sample = dict.fromkeys(
        [*train.images[:: math.ceil(len(train) / FORMAT_SAMPLE_SIZE)], *families]
    )
    pixel_format = choose_pixel_format(
        choose_channel_count(
            {image.channel_count: image.geometry.info.name for image in dataset.images}
        ),
        [(image.stats, image.geometry.info) for image in sample],
        settings.value_range,
    )
    if not (settings.n_segments or settings.region_size):
        assert isinstance(train, AnnotatedDataset)
        if not train.has_instances:
            settings = settings.changed(
                region_size=select_region_size(train, request.preset, request.threads)
            )
    return settings.with_pixel_format(pixel_format)


def select_segmentation_plan(data: TrainingData) -> Plan:
    request, graphs = data.request, data.graphs
    fingerprint = compute_fingerprint(graphs)
    model, model_reason = _select_model(fingerprint, request)
    may_use_pixels = (
        request.model == DEFAULT_MODEL
        and request.backbone in (AUTO, NONE)
        and not data.has_given_size
    )
    if model == KERNEL_MODEL and may_use_pixels and (trial := compare_spectral_model(data)):
        model = SPECTRAL_MODEL if trial.is_preferred else model
        model_reason += f" {trial.reason}"
    if model == SPECTRAL_MODEL:
        return _make_spectral_plan(data, model_reason)
    settings, projection_width, backbone_reason = _select_backbone(data, model, fingerprint)

    zooms = ZOOMS[:1]
    if data.can_rebuild and request.augment and model != KERNEL_MODEL:
        budget = PRESETS[request.preset].max_node_count / (2 if settings.backbone else 1)
        zooms = ZOOMS[
            : max(1, int(budget / (fingerprint.graph_count * fingerprint.mean_node_count)))
        ]
    reasons = {
        "settings": REQUESTED
        if data.has_given_size
        else f"Regions of {settings.region_size} pixels suit the smallest class and the memory.",
        "model": model_reason,
        "backbone": backbone_reason,
        "zooms": f"{len(zooms)} region size(s) suit the model and the preset's memory budget.",
        "validation": describe_validation(graphs)
        if graphs.in_split(VAL).any() or request.validation_fraction is not None
        else f"By default none is held out of fewer than {MIN_VALIDATED_IMAGES} images.",
    }
    fingerprint = fingerprint._replace(
        backbone_width=projection_width, zoom_node_factor=sum(zoom**-2 for zoom in zooms)
    )
    plan = make_plan(model, settings, fingerprint, request, reasons)

    gain, allowed_flips = _measure_position_gain(graphs)
    symmetries = list_symmetries(FLIP_BITS.get(plan.recipe.flips, allowed_flips))
    plan.reasons["position"] = (
        f"A region's position removes {max(gain, 0):.0%} of the uncertainty about its class in "
        f"other images, and counts from {MIN_POSITION_INFORMATION_GAIN:.0%}."
    )
    plan.reasons["symmetries"] = (
        f"With flips={plan.recipe.flips!r}, and the classes' positions, the flips are: "
        f"{describe_symmetries(symmetries)}."
    )
    uses_position = gain > MIN_POSITION_INFORMATION_GAIN or settings.has_custom_features
    return replace(
        plan,
        symmetries=symmetries,
        zooms=zooms,
        uses_position=uses_position,
        uses_cells=data.can_rebuild,
    )


def _make_spectral_plan(data: TrainingData, model_reason: str) -> Plan:
    if data.request.backbone not in (AUTO, NONE):
        raise ValueError(f"{SPECTRAL_MODEL} classifies single pixels, so it takes no backbone.")
    graphs = data.pixel_graphs
    reasons = {
        "settings": "Each pixel is classified by its own band values.",
        "model": model_reason,
        "backbone": "A model of single pixels takes none.",
    }
    plan = make_plan(
        SPECTRAL_MODEL, graphs.settings, compute_fingerprint(graphs), data.request, reasons
    )
    return replace(plan, uses_position=False, uses_cells=True)


def _select_model(fingerprint: DatasetFingerprint, request: TrainingRequest) -> tuple[str, str]:
    if request.model == KERNEL_MODEL and not fingerprint.layout.blocks:
        raise ValueError(
            f"{KERNEL_MODEL} compares colours, which custom features lack. Use {UNET_MODEL}."
        )
    if request.model != DEFAULT_MODEL:
        return request.model_name, REQUESTED
    if request.needs_gradient_descent or request.fine_tune or not fingerprint.layout.blocks:
        return (
            UNET_MODEL,
            "Options of the training steps, fine-tuning and custom features need a deep network.",
        )
    count, fraction = fingerprint.labelled_node_count, fingerprint.labelled_fraction
    is_sparse = count < MIN_DENSE_NODE_COUNT and fraction < MIN_DENSE_FRACTION
    reason = f"{count:,} regions have labels, which cover {fraction:.1%} of their surroundings."
    return KERNEL_MODEL if is_sparse else UNET_MODEL, reason


def _select_backbone(
    data: TrainingData, model: str, fingerprint: DatasetFingerprint
) -> tuple[GraphSettings, int, str]:
    """Return the settings with any backbone, the width of its projection, and the reason."""
    base, area, backbone = data.graphs.settings, data.median_image_area, BackboneSelection(data)
    settings = backbone.add_to_settings(base) or base
    if not (config := settings.pretrained) or not (extractor := data.make_extractor(settings, 0)):
        return base, 0, backbone.reason
    network, width = extractor.backbone, PROJECTION_WIDTH
    if data.can_rebuild and model != KERNEL_MODEL:  # Scribbles do better with the last block alone.
        width = TWO_BLOCK_PROJECTION_WIDTH if network.depths > 1 else width
        config = replace(config, feature_width=network.width * network.depths)
        if config.scale and (area <= MAX_UPSCALED_AREA or data.request.preset == "best"):
            # A patch for each region finds thin objects, but is slower.
            total_area = fingerprint.graph_count * fingerprint.mean_image_area
            affordable = math.sqrt(PRESETS[data.request.preset].max_upscaled_pixels / total_area)
            scale = min(
                network.stride / base.compute_region_side(area), affordable, MAX_BACKBONE_SCALE
            )
            config = replace(config, scale=round(max(scale, config.scale), 3))
    settings = replace(settings, pretrained=config.with_columns(config.feature_width))
    width = min(width, config.feature_width)
    if backbone.is_optional:
        _test_backbone(data, settings, width, backbone)
    is_used = backbone.name or not data.can_rebuild
    return (settings, width, backbone.reason) if is_used else (base, 0, backbone.reason)


def _test_backbone(
    data: TrainingData, settings: GraphSettings, projection_width: int, backbone: BackboneSelection
) -> None:
    """Compare kernel ridge regression on the backbone's features and on the regions' own."""
    extractor = data.make_extractor(settings, projection_width)
    graphs = convert_backbone_columns(data.sample_raw_graphs(settings), extractor)
    _, scores, targets = make_trial_solver(graphs, KERNEL_MODEL).score_out_of_fold()
    if not len(targets):
        backbone.decline(TOO_LITTLE_DATA)
        return
    indices, y = np.arange(len(targets)), targets.argmax(axis=1)
    with_backbone, without = (
        OutOfFoldPredictions.from_logits(indices, LOGIT_SCALE * part, y)
        for part in (scores[-1], scores[:-1].mean(axis=0))
    )
    backbone.decide(with_backbone, without)


def _measure_position_gain(graphs: GraphSet) -> tuple[float, int]:
    """Return how well positions predict the classes, and the bits of the flips that keep that.

    The classes' positions in half of the images predict those in the other half, as for the sky
    and the road in street scenes. Sets with over two windows per image are not tested.
    """
    is_training, node_counts = graphs.in_split(TRAIN), graphs.arrays.sizes[:, 0]
    image_count, size = len(np.unique(graphs.identities[is_training])), POSITION_GRID_SIZE
    if (
        POSITION not in graphs.layout.blocks
        or not MIN_POSITION_IMAGE_COUNT <= image_count >= is_training.sum() / 2
    ):
        return 0.0, FLIP_BITS["all"]
    image_indices = np.unique(graphs.identities, return_inverse=True)[1]
    x, y = (
        (graphs.arrays.x[:, graphs.layout.get_columns(POSITION)] * size)
        .astype(int)
        .clip(0, size - 1)
        .T
    )
    halves = np.unique(image_indices[is_training]).searchsorted(image_indices) % 2
    cells = (halves.repeat(node_counts) * size + y) * size + x
    areas = compute_label_areas(graphs) * is_training.repeat(node_counts)[:, None]
    tables = np.stack([np.bincount(cells, a, 2 * size**2) for a in areas.T], axis=1).reshape(
        2, size, size, -1
    )
    if (gain := _compute_information_gain(tables, tables[::-1])) <= MIN_POSITION_INFORMATION_GAIN:
        return gain, FLIP_BITS["all"]
    mirrored = {MIRROR_X: tables[::-1, :, ::-1], MIRROR_Y: tables[::-1, ::-1]}
    min_gain = MIN_FLIPPED_GAIN_FRACTION * gain
    return gain, sum(
        bit for bit in mirrored if _compute_information_gain(tables, mirrored[bit]) > min_gain
    )


def _compute_information_gain(fitted: np.ndarray, tested: np.ndarray) -> float:
    """Return the fraction of ``tested``'s cross-entropy that the cells of ``fitted`` remove."""
    prior = fitted.sum(axis=(0, 1, 2)) / fitted.sum() + 1e-9
    by_cell = 0.9 * fitted / (fitted.sum(axis=3, keepdims=True) + 1e-9) + 0.1 * prior
    before, after = ((tested * np.log(probabilities)).sum() for probabilities in (prior, by_cell))
    return float(1 - after / min(before, -1e-9))
