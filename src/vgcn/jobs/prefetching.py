"""Map several small images at a time, since one of them cannot keep several cores busy."""

from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from vgcn._threads import count_threads, map_in_order
from vgcn.io.decoders import PHOTO_SUFFIXES
from vgcn.prediction.classmap import ClassMap
from vgcn.prediction.region_predictor import RegionPredictor

MAX_SMALL_FILE_BYTES = 2**20
SMALL_FILE_SUFFIXES = (*PHOTO_SUFFIXES.split(), ".tif", ".tiff")  # These refer to no other files.
MAX_WORKER_COUNT = 4  # More would wait for the GIL.


def prefetch_maps(
    model: RegionPredictor, paths: list[Path], reading: dict[str, Any]
) -> Callable[[Path], ClassMap]:
    """Return a replacement for ``model.map``, which must be called on ``paths`` in their order."""

    def try_map(path: Path) -> ClassMap | ValueError:
        try:
            return model.map(path, **reading)
        except ValueError as error:
            return error

    results = enumerate(_map_files(try_map, paths, model))

    def get_next_map(path: Path) -> ClassMap:
        index, result = next(results)
        assert path == paths[index]
        if index == len(paths) - 1:
            next(results, None)  # Let the generator restore the settings that it changed.
        if isinstance(result, ValueError):
            raise result
        return result

    return get_next_map


def _map_files[R](
    process: Callable[[Path], R], paths: list[Path], model: RegionPredictor
) -> Iterator[R]:
    # A backbone already uses every core.
    worker_count = 1 if model.backbone_ else min(count_threads(model.n_jobs), MAX_WORKER_COUNT)
    for is_small, group in groupby(paths, _is_small_file):
        group_paths = list(group)
        if not is_small or not 1 < worker_count <= len(group_paths):
            yield from map(process, group_paths)
            continue
        model._prepare_hardware()  # Move the model before the workers share it.
        torch_threads, verbose = torch.get_num_threads(), model.verbose
        torch.set_num_threads(1)
        model.verbose = False  # Concurrent progress bars would overwrite each other.
        try:
            yield from map_in_order(process, group_paths, worker_count)
        finally:
            torch.set_num_threads(torch_threads)
            model.verbose = verbose


def _is_small_file(path: Path) -> bool:
    try:
        return (
            path.suffix.lower() in SMALL_FILE_SUFFIXES
            and path.stat().st_size <= MAX_SMALL_FILE_BYTES
        )
    except OSError:  # Mapping the file reports it.
        return False
