"""Classify files on a Dask cluster, and store partial results so that a job can resume."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import batched
from pathlib import Path
from typing import Any

from vgcn._cluster import run_tasks
from vgcn.graphs.build import estimate_median_area
from vgcn.graphs.shards import compute_images_per_task
from vgcn.jobs.files import FilePrediction, predict_files
from vgcn.loading import load_predictor
from vgcn.prediction.image_predictor import ImagePredictor
from vgcn.prediction.model_file import MODEL_FILE, get_model_path
from vgcn.settings.inputs import get_user_mask
from vgcn.storage.cache_keys import compute_job_key
from vgcn.storage.files import write_atomically

type TaskResult = list[list | str]  # Per file: a `FilePrediction` without its path, or an error.

PART_FILE_TEMPLATE = "vgcn-predictions-{}.json"


def predict_on_cluster(
    model: ImagePredictor,
    run_directory: Path,
    paths: list[Path],
    on_error: Callable[[int, str], None],
    read_options: dict[str, Any],
    scheduler: str,
    parts_directory: Path | None,
) -> Iterator[FilePrediction]:
    """Run `predict_files` on a cluster. Reuse the task results in ``parts_directory``."""
    model_bytes = get_model_path(run_directory).read_bytes()
    chunk_size = compute_images_per_task(estimate_median_area(paths, model.settings_))
    chunks = [list(chunk) for chunk in batched(paths, chunk_size, strict=False)]
    mask = get_user_mask(read_options.get("mask"))
    mask_paths = [Path(mask).absolute()] if mask else []
    read_options = read_options | {"mask": str(mask_paths[0])} if mask else read_options
    job_parameters = [
        blake2b(model_bytes).hexdigest(),
        model.precision,
        read_options,
        compute_job_key(mask_paths, None),
    ]
    part_paths = [
        parts_directory / PART_FILE_TEMPLATE.format(compute_job_key(chunk, job_parameters))
        for chunk in chunks
        if parts_directory
    ]
    completed: dict[int, TaskResult] = {}
    for task_index, part_path in enumerate(part_paths):
        with suppress(OSError, ValueError):
            completed[task_index] = json.loads(part_path.read_bytes())

    predict_chunk = partial(_predict_chunk, model.device, model.precision, read_options)
    tasks = [
        (task_index, partial(predict_chunk, [path.absolute() for path in chunk]))
        for task_index, chunk in enumerate(chunks)
        if task_index not in completed
    ]
    results = run_tasks(tasks, scheduler, 1, model_bytes)
    for task_index, chunk in enumerate(chunks):
        while task_index not in completed:  # Results arrive in any order.
            result_index, rows = next(results)
            completed[result_index] = rows
            if part_paths and all(isinstance(row, list) for row in rows):
                with write_atomically(part_paths[result_index]) as temporary_path:
                    temporary_path.write_text(json.dumps(rows))
        for offset, (path, row) in enumerate(zip(chunk, completed.pop(task_index), strict=True)):
            if isinstance(row, str):
                on_error(task_index * chunk_size + offset, row)
            else:
                yield FilePrediction(str(path), *row)
    if tasks:
        next(results, None)  # Exhaust the generator so that it closes the Dask client.


def list_part_files(parts_directory: Path) -> Iterator[Path]:
    """Return the files that any call of `predict_on_cluster` wrote to ``parts_directory``."""
    return parts_directory.glob(PART_FILE_TEMPLATE.format("[0-9a-f]" * 32))


def _predict_chunk(
    device: str,
    precision: str,
    read_options: dict[str, Any],
    paths: list[Path],
    thread_count: int,
    model_bytes: bytes,
) -> TaskResult:
    errors: dict[int, str] = {}
    model = _load_model(model_bytes, device, precision, thread_count)
    # Consume the generator first, so that `errors` is complete.
    rows = iter(list(predict_files(model, paths, errors.__setitem__, read_options)))
    return [errors.get(index) or list(next(rows)[1:]) for index in range(len(paths))]


@lru_cache(maxsize=1)
def _load_model(
    model_bytes: bytes, device: str, precision: str, thread_count: int
) -> ImagePredictor:
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / MODEL_FILE).write_bytes(model_bytes)
        model = load_predictor(directory, device=device, precision=precision, n_jobs=thread_count)
    assert isinstance(model, ImagePredictor)  # Segmenters are refused before any task is sent.
    return model
