"""Resumable construction of a graph set as a directory of shards, locally or with Dask."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vgcn._cluster import run_tasks
from vgcn._threads import count_threads
from vgcn.annotations.annotation import AnnotatedDataset
from vgcn.backbones.extractor import FeatureExtractor
from vgcn.datasets.samples import as_dataset
from vgcn.graphs.arrays import GraphArrays
from vgcn.graphs.build import estimate_median_area, raise_image_errors, run_with_format_inference
from vgcn.graphs.graphset import GraphSet
from vgcn.graphs.set_builder import ProgressCallback, SetBuilder
from vgcn.graphs.shard_directory import check_output_directory, find_managed_shards
from vgcn.graphs.storage import INDEX_FILE, get_shard_path, read_graph_sizes, write_graph_set
from vgcn.settings.graphs import GraphSettings, resolve_settings
from vgcn.settings.inputs import ReadOptions, get_user_mask
from vgcn.storage.cache_keys import compute_job_key
from vgcn.storage.files import PathLike, is_path, write_json
from vgcn.storage.temporary_files import remove_stale_temporary_files

# Either limit amounts to about half a second of work per shard.
MAX_SHARD_PIXELS = 2**23
MAX_SHARD_IMAGES = 2**12
type ShardResult = tuple[GraphArrays | None, dict[int, str]]  # The graphs, and errors by index.


def build_shards(
    images: Any,
    folder: PathLike,
    y: ArrayLike | None = None,
    n_segments: int | None = None,
    *,
    scheduler: str | None = None,
    mask: PathLike | None = None,
    keep_labels: bool = False,
    overwrite: bool = True,
    n_jobs: int | None = -1,
    progress: ProgressCallback | None = None,
    settings: GraphSettings | None = None,
    **options: object,
) -> np.ndarray:
    """Write the graphs of `images_to_graphs` as a directory of shards, which `load_graphs` reads.

    Shards from an earlier call with the same images and settings are reused. A file that is not
    one of vgcn's shards is never replaced or deleted.

    Args:
        images: The images, as for `images_to_graphs`, without annotations.
        folder: The output directory, which is created if necessary.
        y: One label per image, either all strings or all numbers.
        n_segments: Number of regions per image, capped at one per pixel. The default is 64.
        scheduler: The address of a Dask scheduler. Its workers need vgcn, and the image files
            under the same absolute paths. The calling process writes the shards.
        mask: ``"tissue"``, or the path of one mask file for all images.
        keep_labels: Whether to store the label maps.
        overwrite: Whether to replace the complete shards of other images or settings.
        n_jobs: Number of local threads; -1 is one per core.
        progress: Called with the number of processed images and the total.
        settings: Base settings, such as a model's ``settings_``.
        **options: Fields of `GraphSettings` to override.

    Returns:
        An Nx2 int64 array with the node count and the undirected edge count of each graph.

    Raises:
        ValueError: If an argument or an image is invalid, or if ``folder`` holds other files, or
            holds the shards of another job and ``overwrite`` is false.

    Examples:
        >>> import numpy as np
        >>> import vgcn
        >>> sizes = vgcn.build_shards(np.zeros((3, 8, 8), np.uint8), "shards", n_segments=4)
        >>> vgcn.load_graphs("shards")
        GraphSet(graphs=3, nodes=12, features=3)
    """
    if not (mask is None or is_path(mask)):
        raise ValueError(
            f"For shards, mask must be 'tissue' or the path of a file, not {type(mask).__name__}."
        )
    if isinstance(images, AnnotatedDataset) or "annotations" in options:
        raise ValueError(
            "Shards and clusters take no annotations. Build the set on this machine, as one "
            ".safetensors file."
        )
    settings = resolve_settings(settings, n_segments, options, mask).with_custom_regions(False)
    dataset = as_dataset(images, y)
    directory = Path(folder)
    threads = count_threads(n_jobs)
    shard_size = compute_images_per_task(estimate_median_area(dataset.images, settings))
    paths = [get_shard_path(directory, i) for i in range(math.ceil(len(dataset) / shard_size))]
    mask_path = Path(mask).absolute() if mask and get_user_mask(mask) else None
    builder = SetBuilder(
        dataset.images, settings, read_options=ReadOptions(mask=mask_path), keep_labels=keep_labels
    )

    def compute_key(start: int, count: int = shard_size) -> str:
        columns = dataset.get_columns(np.arange(start, min(start + count, len(dataset))))
        return compute_job_key(
            dataset.images[start : start + count],
            [
                builder.settings.to_json(),
                keep_labels,
                [np.asarray(column).tolist() for column in columns.values()],
                compute_job_key([mask_path] if mask_path else [], None),
            ],
        )

    job_key = compute_key(0, len(dataset))
    existing_shards = find_managed_shards(directory)
    check_output_directory(directory, paths, set(existing_shards), job_key, overwrite=overwrite)
    directory.mkdir(parents=True, exist_ok=True)
    remove_stale_temporary_files(directory)
    metadata = [existing_shards.get(path, {}) for path in paths]
    # Reuse the outliers of an earlier call, so that the same pixel format is inferred directly.
    stored_outliers = max((entry.get("unusual", []) for entry in metadata), key=len)
    outlier_indices = [index for index in stored_outliers if index < len(dataset)]

    def make_task(start: int) -> Callable[..., ShardResult]:
        inputs = dataset.images[start : start + shard_size]
        if isinstance(inputs, list):  # A worker's working directory can differ.
            inputs = [Path(image).absolute() if is_path(image) else image for image in inputs]
        # The extractor holds the backbone's weights, so `run_tasks` uploads it separately, once.
        shard = replace(builder, images=inputs, index_offset=start, errors={}, extractor=None)
        return partial(_build_shard, shard)

    def build_missing_shards() -> None:
        keys = [compute_key(start) for start in range(0, len(dataset), shard_size)]
        missing = [i for i, key in enumerate(keys) if metadata[i].get("key") != key]
        tasks = ((i, make_task(i * shard_size)) for i in missing)
        errors: dict[int, str] = {}
        results = run_tasks(tasks, scheduler, threads, builder.extractor) if missing else ()
        for completed_count, (i, (arrays, shard_errors)) in enumerate(
            results, len(paths) - len(missing) + 1
        ):
            errors |= shard_errors
            if arrays and not shard_errors:
                metadata[i] = {"key": keys[i], "unusual": outlier_indices}
                rows = np.arange(len(arrays.sizes)) + i * shard_size
                graphs = GraphSet(arrays, builder.settings, **dataset.get_columns(rows))
                (directory / INDEX_FILE).unlink(missing_ok=True)  # Mark the set as incomplete.
                write_graph_set(paths[i], vars(graphs), metadata[i])
            if progress:
                progress(min(completed_count * shard_size, len(dataset)), len(dataset))
        raise_image_errors(errors, has_paths=dataset.paths is not None)

    run_with_format_inference(builder, dataset, threads, outlier_indices, build_missing_shards)
    index = {"shards": len(paths), "settings": builder.settings.to_json(), "job": job_key}
    write_json(directory / INDEX_FILE, index)
    for path in existing_shards.keys() - set(paths):
        path.unlink()
    return np.concatenate([read_graph_sizes(path) for path in paths])


def compute_images_per_task(image_area: int) -> int:
    return min(max(MAX_SHARD_PIXELS // image_area, 1), MAX_SHARD_IMAGES)


def _build_shard(
    builder: SetBuilder, threads: int, extractor: FeatureExtractor | None
) -> ShardResult:
    builder.extractor = extractor
    return builder.build_arrays(threads), builder.errors
