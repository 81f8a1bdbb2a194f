"""Conversion of one image to a label map or a graph."""

import numpy as np
from numpy.typing import ArrayLike

from vgcn._threads import MIN_PIXELS_PER_THREAD, count_threads
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.graphs.backbone_features import resolve_backbone
from vgcn.graphs.builder import BuildResult, GraphBuilder, ImageBatch, check_seeds
from vgcn.graphs.graph import Graph
from vgcn.io.errors import add_image_name_to_errors
from vgcn.io.images import ImageLike
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.io.scaling import choose_scaling
from vgcn.io.source import ImageSource
from vgcn.io.stats import count_channels
from vgcn.io.value_ranges import choose_pixel_format
from vgcn.settings.declaration import READING_TOPIC, REGIONS_TOPIC
from vgcn.settings.graphs import GraphSettings, resolve_settings
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS, ReadOptions, get_user_mask
from vgcn.settings.option_format import format_option
from vgcn.superpixels.regions import count_pixels


def segment(
    image: ImageLike,
    n_segments: int | None = None,
    *,
    mask: object = None,
    seeds: ArrayLike | None = None,
    channel_axis: int | None = None,
    n_jobs: int | None = -1,
    settings: GraphSettings | None = None,
    **options: object,
) -> np.ndarray:
    """Segment an image into exactly ``n_segments`` 4-connected regions, numbered from 0.

    Args:
        image: An array (HxW or HxWxC), a PIL image, a tensor (CxHxW), or a file as a path, bytes
            or a file object. No-data pixels and the masked values of a masked array are excluded.
        n_segments: Number of regions, from 1 to the number of pixels. The default is 64.
        mask: An HxW array that is true for the pixels to segment; a mask file; a vector file; a
            Shapely polygon; or ``"tissue"``, which excludes the background of a stained slide.
            Each connected component of the mask gets at least one region.
        seeds: An Nx2 array of (x, y) in pixels. Region i grows from seed i, and ``n_segments`` is
            ignored.
        channel_axis: The channel axis of the image. By default it is inferred.
        n_jobs: Number of threads for a large image; -1 is one per core. It does not affect the
            result.
        settings: Base settings, such as a model's ``settings_``.
        **options: Fields of `GraphSettings` for reading and segmentation, such as ``compactness``.

    Returns:
        The HxW int32 label map, -1 outside the mask. For a slide too large for memory, a sliceable
        array on disk.

    Raises:
        ValueError: If the image cannot be read, or an argument is invalid.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> image = np.array([[0, 0, 255, 255]], np.uint8)
        >>> vgcn.segment(image, 2).tolist()
        [[0, 0, 1, 1]]
    """
    settings = resolve_settings(settings, n_segments, options, mask, (READING_TOPIC, REGIONS_TOPIC))
    builder = GraphBuilder(settings, _choose_thread_count(image, n_jobs), labels_only=True)
    _, result = _run_builder(builder, image, channel_axis, seeds, n_segments=n_segments, mask=mask)
    return result.labels[0]


def image_to_graph(
    image: ImageLike,
    n_segments: int | None = None,
    *,
    mask: object = None,
    seeds: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    channel_axis: int | None = None,
    n_jobs: int | None = -1,
    settings: GraphSettings | None = None,
    **options: object,
) -> Graph:
    """Convert an image to its Voronoi/Delaunay graph, by Algorithm 1 of the paper.

    Args:
        image: An array, a PIL image, a tensor or a file, as for `segment`.
        n_segments: Number of regions, from 1 to the number of pixels. The default is 64.
        mask: The pixels to segment, as for `segment`.
        seeds: An Nx2 array of (x, y) in pixels, as for `segment`.
        labels: A precomputed HxW label map, which replaces segmentation. The labels become nodes
            in ascending order, and negative labels are excluded.
        channel_axis: The channel axis of the image. By default it is inferred.
        n_jobs: Number of threads for a large image; -1 is one per core.
        settings: Base settings, such as a model's ``settings_``.
        **options: Fields of `GraphSettings`, such as ``features``, ``edges`` and ``alpha``.

    Returns:
        The graph, with its label map and its image.

    Raises:
        ValueError: If the image cannot be read, or an argument is invalid.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> vgcn.image_to_graph(np.array([[0, 0, 255, 255]], np.uint8), 2)
        Graph(nodes=2, edges=2, features=3, image=1x4)
    """
    settings = resolve_settings(settings, n_segments, options, mask)
    builder = GraphBuilder(
        settings.with_custom_regions(labels is not None or seeds is not None),
        _choose_thread_count(image, n_jobs),
    )
    source, result = _run_builder(
        builder, image, channel_axis, seeds, n_segments=n_segments, mask=mask, labels=labels
    )
    return _make_graph(builder.settings, source, result)


def build_graph_with_settings(
    settings: GraphSettings,
    image: ImageLike,
    read_options: ReadOptions,
    threads: int,
    channel_axis: int | None = None,
    seeds: ArrayLike | None = None,
) -> Graph:
    """Build the graph that a model with ``settings`` receives for ``image``."""
    builder = GraphBuilder(resolve_settings(settings, None, {}).with_custom_regions(False), threads)
    source, result = _run_builder(builder, image, channel_axis, seeds, read_options=read_options)
    return _make_graph(builder.settings, source, result)


def _choose_thread_count(image: ImageLike, n_jobs: int | None) -> int:
    """Skip counting the cores for a small array, where it costs 5% of the segmentation time."""
    is_small = n_jobs == -1 and type(image) is np.ndarray and image.size < MIN_PIXELS_PER_THREAD
    return 1 if is_small else count_threads(n_jobs)


def _make_graph(settings: GraphSettings, source: ImageSource, result: BuildResult) -> Graph:
    arrays = result.arrays
    assert arrays is not None
    return Graph(
        arrays.x,
        arrays.pos,
        arrays.pairs,
        arrays.pair_attr,
        (source.shape[0], source.shape[1]),
        settings,
        labels=result.labels[0],
        image=result.pixels[0],
        info=source.info,
        embedding=arrays.embeddings[0].astype(np.float32) if settings.pretrained else None,
    )


def _run_builder(
    builder: GraphBuilder,
    image: ImageLike,
    channel_axis: int | None,
    seeds: ArrayLike | None,
    *,
    n_segments: int | None = None,
    mask: object = None,
    labels: ArrayLike | None = None,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> tuple[ImageSource, BuildResult]:
    """Open ``image`` and build it. If ``builder.settings`` has no pixel format, infer one."""
    settings = builder.settings
    check_seeds(settings, seeds, labels)
    if (mask := get_user_mask(mask)) is not None:
        read_options = read_options._replace(mask=mask)
    with add_image_name_to_errors(image):
        source = open_preprocessed_image(
            image, settings, read_options, builder.threads, channel_axis
        )
        if source.is_large and seeds is None and labels is None:
            batch = ImageBatch.from_sources([source])
        else:
            pixels, valid = (source := source.load_into_memory()).read()
            batch = ImageBatch(pixels[None], valid, source.pixel_size)
        if labels is not None:
            batch, labels = batch.apply_label_map(labels)
        elif (
            seeds is None
            and (mask is not None or batch.valid is None)
            and (n_segments or 0) > (pixel_count := count_pixels(source.shape, batch.valid))
        ):
            raise ValueError(
                f"{format_option('n_segments', n_segments)} is more regions than the "
                f"{'image' if batch.valid is None else 'mask'} has pixels. Use at most "
                f"{pixel_count}."
            )
        stats = batch.compute_stats()
        if not settings.pixel_format:
            # Some file formats store a greyscale image as RGB, so compare the channels of a file.
            channels = count_channels(source) if source.info.is_file else source.shape[2]
            builder.settings = settings.with_pixel_format(
                choose_pixel_format(channels, [(stats, source.info)], settings.value_range)
            )
        if settings.backbone and not builder.labels_only:
            builder.settings = resolve_backbone(builder.settings, source)
            builder.extractor = FeatureExtractor.from_settings(builder.settings)
        return source, builder.build_graphs(
            batch, choose_scaling(stats, builder.settings, read_options.value_range), seeds, labels
        )
