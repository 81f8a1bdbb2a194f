"""The disk cache of the graphs of image files."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vgcn.datasets.downloads import get_cache_directory
from vgcn.datasets.samples import Dataset
from vgcn.graphs.graphset import GraphSet, load_graphs
from vgcn.graphs.storage import read_shard_metadata, write_graph_set
from vgcn.settings.graphs import GraphSettings
from vgcn.storage.cache_keys import compute_job_key
from vgcn.storage.files import evict_cache_files, is_path

MAX_CACHE_BYTES = 2**33  # Beyond this, the least recently used sets are deleted.


def load_or_build_graphs(
    dataset: Dataset, settings: GraphSettings, build: Callable[[], GraphSet], mask: object = None
) -> GraphSet:
    """Return what ``build`` gave before for the same files, labels and settings, or call it.

    Images that are already in memory are faster to build than to store. A cache that cannot be
    read or written only costs time.
    """
    if dataset.paths is None or not (mask is None or is_path(mask)):
        return build()
    path = None
    with suppress(OSError, ValueError):
        columns = [
            c if c is None else c.tolist() for c in (dataset.y, dataset.splits, dataset.groups)
        ]
        request = [settings.to_json(), dataset.classes, dataset.grouped_by, columns]
        key = compute_job_key([*dataset.images, mask] if mask else dataset.images, request)
        graphs = load_graphs(path := get_cache_directory() / "graphs" / f"{key}.safetensors")
        path.touch()
        return graphs
    graphs = build()
    if path and len(graphs) == len(dataset):  # Skipped files are reported on every run.
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            free_bytes = MAX_CACHE_BYTES - sum(array.nbytes for array in graphs.arrays)
            evict_cache_files(filter(_is_cache_entry, path.parent.iterdir()), free_bytes)
            write_graph_set(path, vars(graphs), {"cached_as": path.name})
    return graphs


def _is_cache_entry(path: Path) -> bool:
    """Return False for a set that the user saved here, and for a renamed copy of an entry."""
    with suppress(OSError, ValueError):
        return read_shard_metadata(path).get("cached_as") == path.name
    return False
