"""The default graph settings and hyperparameters of vgcn's models, as functions of the data."""

import math
from typing import Any, NamedTuple

from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.training import Recipe

PRESETS = ("fast", "balanced", "best")
SMALL_IMAGE_AREA = 64 * 64  # In pixels.
LARGE_IMAGE_SIDE = 640  # A larger picture is downscaled, or else treated as a bag of regions.

MIN_REGION_AREA = 4  # In pixels, on average.
TEXTURELESS_REGION_AREA = 16  # Up to this many pixels, noise would swamp a region's texture.
RESEGMENTED_REGION_AREA = 64  # Up to this many pixels, segmenting costs less than a training step.
LARGE_DATASET_SIZE = 10_000  # In images.
MAX_STAGE_COUNT = 4

MIL_REGION_SIDE = 64  # In pixels.
MAX_BAG_SIZE = 16_000  # In regions.
MIL_STEP_COUNTS = {"fast": 600, "balanced": 1200, "best": 3000}
MAX_MIL_EPOCHS = 150  # With more, a small set overfits.
MIL_BATCH_NODES = 2**15
MAX_MIL_BATCH_NODES = 2**18

CROP_SIDE = 32  # In regions.
EPOCH_STEP_RANGE = (25, 250)
FULL_SCHEDULE_NODE_COUNT = 400_000  # The labelled regions that get all of a preset's steps.
MIN_UNET_STEP_COUNT = 100
BACKBONE_STEP_FRACTION = 0.8  # Of the steps, which suffices with backbone features.
FINE_REGION_FACTOR = 0.6  # On the region side, for the second map of a model with a backbone.
MIN_FINE_REGION_SIDE = 4  # In pixels.

INSTANCE_CROP_SIDE = 24  # In regions.
MASK_RADIUS_FACTOR = 1.2  # The radius of a local mask, over the region side.
INSTANCE_EPOCH_STEP_COUNT = 100
MIN_INSTANCE_STEP_COUNT = 500
FULL_SCHEDULE_OBJECT_NODE_COUNT = 60_000


class Hyperparameters(NamedTuple):
    architecture: dict[str, Any]  # The network's keyword arguments, in JSON types.
    recipe: Recipe


class GeoPreset(NamedTuple):
    region_counts: tuple[int, int]  # For images under `SMALL_IMAGE_AREA`, and for larger ones.
    widths: tuple[int, int, int]  # Of the first stage: for small, large grey and large colour sets.
    epoch_budget: int  # Epochs times the square root of the image count.
    max_epochs: int  # Unless that gives too few steps.


class UNetPreset(NamedTuple):
    widths: tuple[int, ...]
    step_count: int  # For a large set.


GEO_PRESETS = {
    "fast": GeoPreset((64, 64), (32, 32, 48), 700, 10),
    "balanced": GeoPreset((144, 256), (48, 64, 96), 2800, 25),
    "best": GeoPreset((256, 576), (64, 80, 96), 5200, 50),
}
UNET_PRESETS = {
    "fast": UNetPreset((32, 48, 64, 96), 600),
    "balanced": UNetPreset((48, 64, 96, 128), 3600),
    "best": UNetPreset((64, 96, 128, 160, 192), 11_000),
}
INSTANCE_PRESETS = {
    "fast": UNetPreset((32, 48, 64, 96), 1200),
    "balanced": UNetPreset((32, 48, 64, 96), 3800),
    "best": UNetPreset((48, 64, 96, 128), 14_000),
}


def make_paper_settings(image_area: int, preset: str) -> GraphSettings:
    """Follow Table 4: 64 regions for 28x28 pixels, and 150 for CIFAR-10's 32x32."""
    return GraphSettings(n_segments=64 if image_area < 32 * 32 else 150)


def make_paper_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    return Hyperparameters({}, Recipe())


def make_geo_settings(image_area: int, preset: str) -> GraphSettings:
    # An even number of regions per side pools evenly.
    max_per_side = max(2, 2 * math.isqrt(image_area // MIN_REGION_AREA // 4))
    count = min(GEO_PRESETS[preset].region_counts[image_area >= SMALL_IMAGE_AREA], max_per_side**2)
    # Small regions score better when round, and large ones when they follow outlines.
    has_texture = image_area > TEXTURELESS_REGION_AREA * count
    compactness = 15 if has_texture else 80 if preset == "best" else 40
    return GraphSettings(n_segments=count, features="rich", compactness=compactness)


def make_geo_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    _, widths, epoch_budget, max_epochs = GEO_PRESETS[preset]
    image_count, layout, is_best = fingerprint.graph_count, fingerprint.layout, preset == "best"
    is_small = layout.is_plain or image_count < LARGE_DATASET_SIZE
    width = widths[0 if is_small else 1 if layout.channels == 1 else 2]
    # Below 400 images an epoch is only a few steps, so there are up to four times as many.
    epoch_limit = max_epochs * min(max(400 / image_count, 1), 4)
    # Each stage leaves a quarter of the nodes, and the last about a dozen at most.
    stage_count = max(2, math.ceil(math.log(fingerprint.mean_node_count / 12.5, 4)))
    region_area = fingerprint.mean_image_area / fingerprint.mean_node_count
    is_resegmented = region_area <= RESEGMENTED_REGION_AREA
    noise = 0.7 if layout.channels == 1 and not is_best else 0.1
    recipe = Recipe(
        epochs=max(1, round(min(epoch_budget / math.sqrt(image_count), epoch_limit))),
        batch_size=128
        if image_count >= 2 * LARGE_DATASET_SIZE
        else 64
        if image_count >= 1000
        else 32,
        learning_rate=0.002 if is_best else 0.003,
        patience=None,
        decay=True,
        muon=True,
        label_smoothing=0.1,
        balance=True,
        calibrate=True,
        flips="auto",
        average_flips=is_best,
        shift=0.06,
        colour=0.0 if is_resegmented else 0.06,
        blur=0.0 if is_resegmented else 0.4,
        resegment=0.7 if is_resegmented else 0.0,
        warp=0.1,
        noise=0.0 if region_area > TEXTURELESS_REGION_AREA else noise,
    )
    stages = [[(i + 1) * width, max(3 - i, 1)] for i in range(min(stage_count, MAX_STAGE_COUNT))]
    # Plain features say nothing of a region's shape, but its edges do.
    shape_options = {"shape_width": 32, "dropout": 0.12} if layout.is_plain else {}
    return Hyperparameters({"stages": stages, **shape_options}, recipe)


def compute_mil_region_side(image_area: float) -> float:
    """Return the side in pixels of the regions of a large image with one label."""
    side = math.sqrt(image_area)
    return float(round(max(min(MIL_REGION_SIDE, side / 32), side / math.sqrt(MAX_BAG_SIZE), 1)))


def make_mil_settings(image_area: int, preset: str) -> GraphSettings:
    region_size = compute_mil_region_side(image_area)
    return GraphSettings(region_size=region_size, features="rich", compactness=15)


def make_mil_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    node_count, layout = fingerprint.mean_node_count, fingerprint.layout
    # The loss ranks the images of a batch, so it needs several.
    min_batch_size = min(max(int(MAX_MIL_BATCH_NODES / node_count), 2), 8)
    batch_size = min(max(round(MIL_BATCH_NODES / node_count), min_batch_size), 32)
    epochs = math.ceil(MIL_STEP_COUNTS[preset] / math.ceil(fingerprint.graph_count / batch_size))
    recipe = Recipe(
        epochs=min(max(epochs, 5), MAX_MIL_EPOCHS),
        batch_size=batch_size,
        learning_rate=0.02,
        patience=None,
        decay=True,
        balance=True,
        calibrate=True,
        flips="all",
    )
    sizes = {"channel_count": layout.channels, "backbone_width": fingerprint.backbone_width}
    return Hyperparameters(sizes | {"width": 48, "top_k": 16}, recipe)


def count_crop_steps(labelled_node_count: int, batch_size: int) -> int:
    """Return the steps of an epoch that samples about as many nodes as are labelled."""
    step_count = math.ceil(labelled_node_count / (batch_size * CROP_SIDE**2))
    return min(max(step_count, EPOCH_STEP_RANGE[0]), EPOCH_STEP_RANGE[1])


def make_unet_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    widths, step_count = UNET_PRESETS[preset]
    node_count, backbone_width = fingerprint.labelled_node_count, fingerprint.backbone_width
    steps = max(
        step_count * min(node_count / FULL_SCHEDULE_NODE_COUNT, 1) ** 0.4, MIN_UNET_STEP_COUNT
    )
    steps *= BACKBONE_STEP_FRACTION if backbone_width else 1
    has_large_regions = FINE_REGION_FACTOR * (fingerprint.region_size or 0) >= MIN_FINE_REGION_SIDE
    batch_size = 12
    epoch_steps = count_crop_steps(round(node_count * fingerprint.zoom_node_factor), batch_size)
    recipe = Recipe(
        epochs=math.ceil(steps / epoch_steps),
        batch_size=batch_size,
        learning_rate=0.003,
        patience=None,
        decay=True,
        muon=True,
        balance=True,
        flips="auto",
        average_flips=preset == "best",
        smooth=True,
        finer=FINE_REGION_FACTOR
        if backbone_width and preset != "fast" and has_large_regions
        else 0.0,
        colour=0.1,
        blur=0.3,
    )
    return Hyperparameters({"widths": list(widths), "backbone_width": backbone_width}, recipe)


def make_instance_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    """``fingerprint`` counts only the nodes of objects as labelled."""
    widths, step_count = INSTANCE_PRESETS[preset]
    fraction = min(fingerprint.labelled_node_count / FULL_SCHEDULE_OBJECT_NODE_COUNT, 1)
    # Longer training overfits a few images, and then splits objects of other sizes.
    step_count = max(round(step_count * fraction**0.85), MIN_INSTANCE_STEP_COUNT)
    recipe = Recipe(
        epochs=math.ceil(step_count / INSTANCE_EPOCH_STEP_COUNT),
        batch_size=8,
        learning_rate=0.004,
        patience=None,
        decay=True,
        muon=True,
        balance=True,
        flips="all",
        average_flips=preset == "best",
        colour=0.15,
        resegment=0.7,
        warp=round(0.85 - 0.4 * fraction, 2),  # A few images show few of the objects' sizes.
        blur=0.4,
        noise=0.7,
    )
    architecture = {
        "widths": list(widths),
        "mask_radius": round(MASK_RADIUS_FACTOR * (fingerprint.region_size or 1), 2),
        "backbone_width": fingerprint.backbone_width,
    }
    return Hyperparameters(architecture, recipe)


def make_kernel_hyperparameters(fingerprint: DatasetFingerprint, preset: str) -> Hyperparameters:
    """Return the recipe of kernel ridge regression, whose solver sizes the network."""
    return Hyperparameters({}, Recipe(flips="auto", colour=0.03, smooth=True))
