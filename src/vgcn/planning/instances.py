"""The plan of an instance model: the scale, contrast and size of its objects."""

import math
from dataclasses import replace

import numpy as np

from vgcn._threads import map_in_order
from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.augmentation.symmetry import FLIP_BITS, describe_symmetries, list_symmetries
from vgcn.datasets.samples import TRAIN
from vgcn.graphs.fingerprint import compute_fingerprint
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.object_image import measure_value_range
from vgcn.planning.backbone_selection import BackboneSelection
from vgcn.planning.hyperparameters import (
    PROJECTION_WIDTH,
    REQUESTED,
    describe_validation,
    make_plan,
)
from vgcn.planning.region_size import USUAL_REGION_SIDE
from vgcn.settings.graphs import UNSEEDED_METHODS, GraphSettings
from vgcn.settings.models import DEFAULT_MODEL, INSTANCE_MODEL
from vgcn.settings.option_format import format_flag, format_option
from vgcn.settings.plan import ObjectSettings, Plan
from vgcn.training.annotated_images import list_annotated_windows, open_tiled_image
from vgcn.training.instance_images import InstanceImages
from vgcn.training.request import TrainingRequest

# Regions this small follow outlines worse if they grow on a downsampled image.
GRAPH_OPTIONS = {"compactness": 25, "coarse": False}
MEASURED_IMAGE_COUNT = 200
MAX_MEASURED_WINDOWS = 16  # Per image.
SMALL_OBJECT_QUANTILE = 0.25
REGIONS_PER_OBJECT_SIDE = {"fast": 2.0, "balanced": 2.4, "best": 2.8}  # For a small object.
MIN_REGIONS_PER_IMAGE_SIDE = 32
REGION_SIDE_RANGE = (2.0, 6.0)  # In pixels. For larger regions, the image is downscaled instead.
MIN_AREA_QUANTILE = 0.01
MIN_AREA_FACTOR = 0.7
MAX_RELATIVE_MIN_AREA = 0.25  # Of a small object, since a few examples miss the smallest ones.
CONTRAST_QUANTILE = 0.05
FEW_IMAGES_CONTRAST_FACTOR = 0.5
MIN_CONTRAST = 1e-4
MAX_PARTIAL_FRACTION = 0.6  # Of the objects. If fewer seem to be drawn, the labels are partial.
MIN_CONFIDENCE = 0.7
MAX_MULTICLASS_WARP = 0.35  # Classes can differ by size alone.
REGIONS_PER_PATCH_SIDE = 2.5
MAX_OUTLINE_SAMPLE_GRAPHS = 200


def make_instance_data(
    dataset: AnnotatedDataset, settings: GraphSettings, request: TrainingRequest
) -> InstanceImages:
    """Return the training data, with the object settings that its training split suggests."""
    _check_options(request)
    train = dataset.select(dataset.in_split(TRAIN))
    indices = np.unique(np.linspace(0, len(train) - 1, MEASURED_IMAGE_COUNT).astype(int)).tolist()

    def measure_image(index: int) -> tuple[np.ndarray, np.ndarray]:
        tiled = open_tiled_image(train.images[index], settings, None, 1)
        low, high = measure_value_range(tiled)
        return high - low, _measure_object_areas(train, index)

    contrasts, image_areas = zip(
        *map_in_order(measure_image, indices, request.threads), strict=True
    )
    if not len(areas := np.concatenate(image_areas)):
        raise ValueError("The training images have no object. Check the annotations.")
    image_area = float(np.median([image.geometry.area for image in train.images]))
    small_area = float(np.quantile(areas, SMALL_OBJECT_QUANTILE))
    side = min(
        math.sqrt(small_area) / REGIONS_PER_OBJECT_SIDE[request.preset],
        math.sqrt(image_area) / MIN_REGIONS_PER_IMAGE_SIDE,
    )
    if settings.region_size or settings.n_segments:
        side = settings.compute_region_side(round(image_area))
    scale = round(min(REGION_SIDE_RANGE[1] / side, 1), 4)
    side = round(float(np.clip(side, *REGION_SIDE_RANGE)), 1)
    min_area = min(
        MIN_AREA_FACTOR * float(np.quantile(areas, MIN_AREA_QUANTILE)),
        MAX_RELATIVE_MIN_AREA * small_area,
    )
    # Classes can differ by brightness alone, so their images are not amplified.
    quantile = CONTRAST_QUANTILE if len(dataset.legend.classes) == 2 else 1 - CONTRAST_QUANTILE
    has_objects = [len(each) > 0 for each in image_areas]
    contrast = np.quantile(np.array(contrasts)[has_objects], quantile, axis=0)
    if quantile == CONTRAST_QUANTILE:  # A few images do not show how dim others can be.
        contrast *= 1 if len(contrasts) * quantile >= 1 else FEW_IMAGES_CONTRAST_FACTOR
    objects = ObjectSettings(
        scale, contrast.clip(MIN_CONTRAST).tolist(), max(round(min_area * scale**2, 1), 1), False
    )
    options = {name: request.graph_options.get(name, GRAPH_OPTIONS[name]) for name in GRAPH_OPTIONS}
    settings = settings.changed(region_size=side, **options)
    return InstanceImages(dataset, settings, objects, request)


def _check_options(request: TrainingRequest) -> None:
    if request.model not in (DEFAULT_MODEL, INSTANCE_MODEL):
        raise ValueError(
            f"Only {INSTANCE_MODEL} separates objects. Omit {format_flag('model')}, or use "
            f"{format_option('task', 'semantic')}."
        )
    if (method := request.graph_options.get("method")) in UNSEEDED_METHODS:
        raise ValueError(
            f"{INSTANCE_MODEL} needs regions of one size, which {method} does not give. "
            f"Omit {format_flag('method')}."
        )


def _measure_object_areas(dataset: AnnotatedDataset, index: int) -> np.ndarray:
    """Return the areas in pixels of a sample of the objects of image ``index``."""
    annotation, geometry, ids = dataset.annotations[index], dataset.images[index].geometry, []
    windows = list_annotated_windows(dataset, index, USUAL_REGION_SIDE)
    for tile, box in windows[:: len(windows) // MAX_MEASURED_WINDOWS + 1]:
        raster = annotation.rasterize_window(geometry, *box.intersect(tile).ranges)
        ids.append(np.unique(np.asarray(raster.object_ids)[raster.labels > 0], return_counts=True))
    values, counts = np.hstack([np.empty((2, 0), int), *ids])
    return np.bincount(np.unique(values, return_inverse=True)[1], counts)


def select_instance_plan(data: InstanceImages) -> Plan:
    request, graphs = data.request, data.graphs
    objects = data.object_settings._replace(
        is_partial=data.undrawn_detector.drawn_fraction <= MAX_PARTIAL_FRACTION,
        min_confidence=MIN_CONFIDENCE,
        channel_weights=_fit_channel_weights(graphs),
    )
    settings, projection_width, backbone_reason = _select_backbone(data)
    reasons = {
        "model": "The annotations separate objects.",
        "settings": REQUESTED
        if data.has_given_size
        else f"Regions of {data.settings.region_size} pixels, on images that are scaled by "
        f"{objects.scale}, suit the smaller objects.",
        "backbone": backbone_reason,
        "objects": "Much of the background looks like the drawn objects, so it is not learned."
        if objects.is_partial
        else "The labelled areas seem to have all their objects drawn.",
        "validation": describe_validation(graphs),
    }
    is_training = graphs.in_split(TRAIN).repeat(graphs.arrays.sizes[:, 0])
    count = np.count_nonzero(graphs.arrays.class_fractions[:, 1:].any(axis=1) & is_training)
    fingerprint = compute_fingerprint(graphs)._replace(
        labelled_node_count=int(count), backbone_width=projection_width
    )
    plan = make_plan(INSTANCE_MODEL, settings, fingerprint, request, reasons)
    if len(data.legend.classes) > 2 and "warp" not in request.recipe_options:
        warp = min(plan.recipe.warp, MAX_MULTICLASS_WARP)
        plan = replace(plan, recipe=replace(plan.recipe, warp=warp))
    symmetries = list_symmetries(FLIP_BITS.get(plan.recipe.flips, FLIP_BITS["all"]))
    plan.reasons["symmetries"] = f"The flips are: {describe_symmetries(symmetries)}."
    return replace(plan, symmetries=symmetries, uses_position=False, objects=objects)


def _select_backbone(data: InstanceImages) -> tuple[GraphSettings, int, str]:
    """Return the settings with any backbone, the width of its projection, and the reason."""
    backbone = BackboneSelection(data)
    if backbone.is_optional:
        backbone.decline(
            "A backbone slows an instance model tenfold, so it takes one only on request."
        )
    settings = backbone.add_to_settings(data.settings)
    if not settings or not (config := settings.pretrained):
        return data.settings, 0, backbone.reason
    stride = data.open_extractor(settings).backbone.stride
    scale = round(stride / (REGIONS_PER_PATCH_SIDE * (settings.region_size or 1)), 3)
    settings = replace(settings, pretrained=replace(config, scale=scale))
    return settings, min(PROJECTION_WIDTH, config.feature_width), backbone.reason


def _fit_channel_weights(graphs: GraphSet) -> list[float]:
    """Return the principal axis of the colour differences across outlines, with an L1 norm of 1."""
    channel_count, indices = graphs.layout.channels, np.flatnonzero(graphs.in_split(TRAIN))
    moments = np.full((channel_count, channel_count), 1e-9)  # Without outlines, weights are equal.
    for index in indices[:: len(indices) // MAX_OUTLINE_SAMPLE_GRAPHS + 1]:
        nodes, pairs = (slice(*offsets) for offsets in graphs.offsets[:2, index : index + 2])
        first, second = graphs.arrays.pairs[pairs].T
        is_object = graphs.arrays.class_fractions[nodes, 1:].sum(axis=1) > 0.5
        is_outline, colours = (
            is_object[first] != is_object[second],
            graphs.arrays.x[nodes, :channel_count],
        )
        deltas = colours[first[is_outline]] - colours[second[is_outline]]
        moments += deltas.T @ deltas
    axis = np.linalg.eigh(moments)[1][:, -1]
    return (axis / np.copysign(np.abs(axis).sum(), axis.sum())).round(4).tolist()
