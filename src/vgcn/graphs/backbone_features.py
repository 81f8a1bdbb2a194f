"""Choosing how a backbone sees images, and converting the backbone columns of built graphs."""

from dataclasses import replace

import numpy as np

from vgcn.backbones.extractor import FeatureExtractor, apply_affine
from vgcn.backbones.fetch import UnavailableError, open_backbone
from vgcn.graphs.arrays import NO_EMBEDDINGS
from vgcn.graphs.graphset import GraphSet
from vgcn.io.source import ImageSource
from vgcn.settings.backbones import BackboneConfig
from vgcn.settings.graphs import GraphSettings
from vgcn.settings.option_format import format_option
from vgcn.storage import mapped

WHOLE_IMAGE_SIDE = 224  # In backbone pixels.
WINDOW_SIDE = 364  # In backbone pixels.
MAX_REGION_SIDE = 10  # In backbone pixels. Windows are downscaled to this.
MAX_WHOLE_IMAGE_REGIONS = 500  # One resized image has too few patches for more regions.


def resolve_backbone(settings: GraphSettings, source: ImageSource) -> GraphSettings:
    """Return ``settings`` with ``pretrained`` filled in for images like ``source``.

    Raises:
        UnavailableError: The backbone cannot be fetched, or the image has no RGB bands.
    """
    if (config := settings.pretrained) and not config.has_raw_columns:
        return replace(settings, pretrained=config.with_columns(config.feature_width))
    if config or not settings.backbone or not settings.pixel_format:
        return settings
    channel_count = settings.pixel_format.channels
    if channel_count not in (1, 3) and not source.info.colours:
        raise UnavailableError(
            f"The images have {channel_count} bands and do not say which are red, green and blue, "
            f"as a backbone needs. Choose three with {format_option('bands')}."
        )
    channels = (0, 0, 0) if channel_count == 1 else source.info.colours or (0, 1, 2)
    backbone = open_backbone(settings.backbone)
    config = BackboneConfig(
        backbone.revision, backbone.width, channels, WHOLE_IMAGE_SIDE, None, backbone.width
    )
    if settings.region_size or settings.count_regions(source.area) > MAX_WHOLE_IMAGE_REGIONS:
        scale = min(MAX_REGION_SIDE / settings.compute_region_side(source.area), 1.0)
        config = replace(config, input_side=WINDOW_SIDE, scale=scale)
    return replace(settings, pretrained=config)


def convert_backbone_columns(graphs: GraphSet, extractor: FeatureExtractor | None) -> GraphSet:
    """Return ``graphs`` with the node columns that ``extractor`` would have given them.

    Without an extractor, all backbone features are dropped. Graphs whose columns cannot be
    converted are returned unchanged, so that a comparison of the settings reports them.
    """
    config, arrays = graphs.settings.pretrained, graphs.arrays
    target = extractor.output_config if extractor else None
    if config is None or config == target:
        return graphs
    base_count = graphs.layout.base_feature_count
    column_count = target.column_count if target else 0
    projection = None
    if (
        extractor
        and target
        and column_count
        and config.projection_digest != target.projection_digest
    ):
        if not config.has_raw_columns or config.feature_width != target.feature_width:
            return graphs
        projection = extractor.projection

    def convert_rows(rows: np.ndarray) -> np.ndarray:
        if projection is None:
            return rows[:, : base_count + column_count]
        patches = rows[:, base_count : base_count + len(projection) - 1]
        return np.hstack([rows[:, :base_count], apply_affine(patches, projection)])

    chunks = map(convert_rows, mapped.iter_chunks(arrays.x))
    x = mapped.concatenate_chunks(chunks, convert_rows(arrays.x[:1]), len(arrays.x))
    if target is None:
        arrays = arrays._replace(x=x, embeddings=NO_EMBEDDINGS)
        return replace(graphs, arrays=arrays, settings=graphs.settings.changed(backbone=None))
    config = config.with_columns(column_count, target.projection_digest)
    settings = replace(graphs.settings, pretrained=config)
    return replace(graphs, arrays=arrays._replace(x=x), settings=settings)
