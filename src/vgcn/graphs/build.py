"""Conversion of many images to a `GraphSet`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vgcn._threads import count_threads
from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.annotations.class_tables import ClassMapLike
from vgcn.datasets.samples import TEST, Dataset, as_dataset
from vgcn.graphs.builder import check_seeds
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.noise import Noise
from vgcn.graphs.set_builder import (
    ImageSequence,
    ProgressCallback,
    SetBuilder,
    UnsampledFormatError,
)
from vgcn.io.preprocessing import open_preprocessed_image
from vgcn.settings.graphs import GraphSettings, resolve_settings
from vgcn.settings.inputs import ReadOptions, get_user_mask
from vgcn.storage.files import is_path

ErrorCallback = Callable[[int, str], None] | None
MAX_LISTED_ARRAY_ERRORS = 10  # Errors for files are always listed in full.


class UnusableImagesError(ValueError):
    """Some images are invalid or, if ``on_error`` was passed, all of them are."""


def images_to_graphs(
    images: Any,
    y: ArrayLike | None = None,
    n_segments: int | None = None,
    *,
    annotations: Any = None,
    class_field: str | None = None,
    class_map: ClassMapLike | None = None,
    background: str | int | None = None,
    ignore: Iterable[str | int] = (),
    mask: Any = None,
    seeds: np.ndarray | Sequence[ArrayLike] | None = None,
    labels: np.ndarray | Sequence[ArrayLike] | None = None,
    keep_labels: bool = False,
    noise: str | None = None,
    channel_axis: int | None = None,
    n_jobs: int | None = -1,
    progress: ProgressCallback | None = None,
    on_error: ErrorCallback = None,
    settings: GraphSettings | None = None,
    **options: object,
) -> GraphSet:
    """Convert images to a set of graphs.

    The set is greyscale if every image is, and all images of a dtype share one value range. The
    result does not depend on the number of threads.

    Args:
        images: A batch as one array or tensor; a list of arrays, PIL images, tensors or paths, of
            any sizes; or a dataset from `load_dataset`, whose labels and splits are preserved.
        y: One label per image, either all strings or all numbers.
        n_segments: Number of regions per image, capped at one per pixel. The default is 64.
        annotations: For each image, an array of class indices in which negative values are
            unlabelled, a mask file or a vector file. They determine `Graph.shares`.
        class_field: The attribute of the vector features that holds their class.
        class_map: A CSV file or a dict that gives the class of each value, colour or name.
        background: The class of what is not drawn, or a mask value that is a real class.
        ignore: Annotation classes to treat as unlabelled.
        mask: One mask for all images, as for `segment`, or a sequence of one mask per image.
        seeds: An Nx2 array of (x, y) for all images, or a sequence of one such array per image.
        labels: One precomputed HxW label map per image, as for `image_to_graph`.
        keep_labels: Whether to store the label maps, which `Graph.voronoi` and `Graph.plot` need.
        noise: Deterministic noise to add before segmentation, such as ``"gaussian:0.1"`` or
            ``"salt-pepper:0.02"``.
        channel_axis: The channel axis of the batch. By default it is inferred.
        n_jobs: Number of threads; -1 is one per core.
        progress: Called with the number of processed images and the total.
        on_error: Called with the index and error message of each invalid image, which is then
            skipped. By default, one `ValueError` lists the invalid images.
        settings: Base settings. Pass a model's ``settings_`` to build graphs for that model.
        **options: Fields of `GraphSettings` to override, such as ``features`` and ``edges``.

    Returns:
        A set with one graph per valid image, in the order of ``images``.

    Raises:
        ValueError: If an argument is invalid, if an image is invalid and ``on_error`` is None, or
            if every image is invalid.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> images = np.zeros((3, 8, 8), np.uint8)
        >>> vgcn.images_to_graphs(images, ["a", "b", "a"], n_segments=4)
        GraphSet(graphs=3, nodes=12, features=3, classes=2)
    """
    settings = resolve_settings(settings, n_segments, options, mask)
    check_seeds(settings, seeds, labels)
    if annotations is not None:
        from vgcn.annotations.load import as_annotated_dataset

        images = as_annotated_dataset(
            images,
            annotations,
            class_field=class_field,
            class_map=class_map,
            background=background,
            ignore=ignore,
            task="semantic",
            channel_axis=channel_axis,
        )
    elif class_field or class_map or ignore or background is not None:
        raise ValueError(
            "class_field, class_map, background and ignore are for annotations. Pass annotations, "
            "or omit them."
        )
    dataset = as_dataset(images, y, channel_axis)
    masks, read_options = _resolve_masks(mask, len(dataset))
    if seeds is not None and len(seeds) and np.ndim(seeds[0]) == 1:
        seeds = [np.asarray(seeds)] * len(dataset)
    for name, entries in (("seeds", seeds), ("labels", labels)):
        if entries is not None and len(entries) != len(dataset):
            raise ValueError(
                f"{name} has {len(entries)} entries for {len(dataset)} images. Pass one per image."
            )
    builder = SetBuilder(
        dataset.images,
        settings.with_custom_regions(labels is not None or seeds is not None),
        masks=masks,
        read_options=read_options,
        keep_labels=keep_labels,
        pixel_transform=None if noise is None else Noise.from_spec(noise),
        annotated_dataset=dataset if isinstance(dataset, AnnotatedDataset) else None,
        labels=labels,
        seeds=seeds,
    )
    return build_graph_set(builder, dataset, count_threads(n_jobs), progress, on_error)


def build_graph_set(
    builder: SetBuilder,
    dataset: Dataset,
    threads: int,
    progress: ProgressCallback | None,
    on_error: ErrorCallback,
) -> GraphSet:
    """Run ``builder``, report invalid images, and attach the columns of ``dataset``."""
    arrays = run_with_format_inference(
        builder, dataset, threads, [], lambda: builder.build_arrays(threads, progress)
    )
    report_image_errors(builder, dataset, on_error)
    assert arrays is not None
    valid_rows = np.delete(np.arange(len(dataset)), [*builder.errors]) if builder.errors else None
    classes = list(builder.annotated_dataset.legend.classes) if builder.annotated_dataset else None
    return GraphSet(
        arrays, builder.settings, node_classes=classes, **dataset.get_columns(valid_rows)
    )


def report_image_errors(builder: SetBuilder, dataset: Dataset, on_error: ErrorCallback) -> None:
    """Pass the errors of ``builder`` to ``on_error``. Raise them without it, or if all failed."""
    if on_error:
        for index, message in sorted(builder.errors.items()):
            on_error(index, message)
    else:
        raise_image_errors(builder.errors, has_paths=dataset.paths is not None)
    if len(builder.errors) == len(dataset):
        raise UnusableImagesError("None of the images can be used.")


def run_with_format_inference[T](
    builder: SetBuilder,
    dataset: Dataset,
    threads: int,
    outlier_indices: list[int],
    task: Callable[[], T],
) -> T:
    """Run ``task``, first inferring the pixel format of ``builder`` if it has none.

    If an image does not match the inferred format, append it to ``outlier_indices`` and retry.
    """
    if builder.settings.pixel_format:
        builder.open_backbone(threads)
        return task()
    while True:
        train_indices = np.flatnonzero(~dataset.in_split(TEST))
        builder.infer_pixel_format(train_indices, outlier_indices, threads)
        builder.open_backbone(threads)
        try:
            return task()
        except UnsampledFormatError as error:
            outlier_indices.append(error.args[0])


def estimate_median_area(images: ImageSequence, settings: GraphSettings) -> int:
    """Return the median area, in pixels, of up to five evenly spaced ``images``."""
    areas = []
    for index in np.unique(np.linspace(0, len(images) - 1, 5).astype(int)):
        with suppress(ValueError):  # An invalid file is reported when the graphs are built.
            areas.append(open_preprocessed_image(images[index], settings, channel_axis=-1).area)
    return int(np.median(areas or [1]))


def raise_image_errors(errors: dict[int, str], has_paths: bool) -> None:
    """Raise one `UnusableImagesError` that lists ``errors`` by image index, if there are any."""
    messages = [message for _, message in sorted(errors.items())]
    if len(messages) > 1:
        limit = None if has_paths else MAX_LISTED_ARRAY_ERRORS
        messages = [f"{len(messages)} images cannot be used:", *messages[:limit]]
    if messages:
        raise UnusableImagesError("\n  ".join(messages))


def _resolve_masks(mask: Any, image_count: int) -> tuple[Sequence[object] | None, ReadOptions]:
    """Return the per-image masks, or None and read options that hold the shared mask."""
    if (
        get_user_mask(mask) is None
        or is_path(mask)
        or hasattr(mask, "geom_type")
        or (np.ndim(mask) < 3 if hasattr(mask, "__array_interface__") else np.ndim(mask[0]) == 1)
    ):
        return None, ReadOptions(mask=get_user_mask(mask))
    if len(mask) != image_count:
        raise ValueError(
            f"There are {len(mask)} masks for {image_count} images. Pass one mask, or one per "
            "image."
        )
    return mask, ReadOptions()
