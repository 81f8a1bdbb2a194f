"""Loading a backbone by name: from the conversion cache, a directory or the Hugging Face Hub."""

import json
import logging
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_hexdigest

from vgcn._gc import disable_gc
from vgcn.backbones.processor import PROCESSOR_FILES, has_processor_config
from vgcn.backbones.runtime import Backbone
from vgcn.datasets.downloads import get_cache_directory
from vgcn.settings.backbones import FINE_TUNED_MARKER, PINNED_REVISIONS
from vgcn.storage.archive import read_archive, write_archive
from vgcn.storage.cache_keys import compute_job_key

KIND, FORMAT_VERSION = "backbone", 3
FILE_PATTERNS = ["config.json", *PROCESSOR_FILES, "model*.safetensors", "model.safetensors.*"]


class UnavailableError(ValueError):
    """The backbone cannot be downloaded, or does not accept these images."""


def open_backbone(name: str, revision: str | None = None) -> Backbone:
    """Return the backbone in the directory or Hub repository ``name``, converted to ONNX."""
    if revision and FINE_TUNED_MARKER in revision:
        raise UnavailableError(
            f"These settings name a fine-tuned {name}, which only its model holds. Load that "
            "model, and use its settings_."
        )
    if (directory := Path(name).expanduser()).is_dir():
        files = sorted(path for pattern in FILE_PATTERNS for path in directory.glob(pattern))
        backbone = _load_from_directory(directory, tuple(files), compute_job_key(files, None))
    else:
        backbone = _load_from_hub(name, revision or PINNED_REVISIONS.get(name))
    if revision not in (None, backbone.revision):
        raise UnavailableError(
            f"The backbone {name} has changed since these graphs were built. Build them again."
        )
    return backbone


@lru_cache(maxsize=2)
def _load_from_directory(directory: Path, files: tuple[Path, ...], _stat_key: str) -> Backbone:
    """Use the hash of ``files`` as the revision. ``_stat_key`` invalidates the `lru_cache`."""
    digest, name = xxh3_64(), directory.resolve().name
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(2**24):
                digest.update(chunk)
    return _read_cached(name, digest.hexdigest()) or _convert_and_cache(
        directory, name, digest.hexdigest()
    )


@lru_cache(maxsize=2)
def _load_from_hub(name: str, revision: str | None) -> Backbone:
    if revision and (backbone := _read_cached(name, revision)):
        return backbone
    from vgcn.backbones import hub

    snapshot = hub.find_local_snapshot(name, revision, ["config.json"])
    if snapshot and (backbone := _read_cached(name, snapshot.name)):
        return backbone
    if not snapshot or not _is_complete(snapshot):
        try:
            snapshot = hub.download_snapshot(name, revision, FILE_PATTERNS)
        except hub.DownloadError as error:
            raise UnavailableError(
                f"The backbone {name} is not a directory, and {error}"
            ) from error
    return _read_cached(name, snapshot.name) or _convert_and_cache(snapshot, name, snapshot.name)


def _is_complete(snapshot: Path) -> bool:
    """Return whether all files are present. `AutoModel.from_pretrained` omits the processor."""
    with suppress(OSError, ValueError, KeyError):
        index = snapshot / "model.safetensors.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else []
        has_weights = all((snapshot / name).is_file() for name in shards or ["model.safetensors"])
        return has_weights and has_processor_config(snapshot)
    return False


def _get_cache_path(name: str, revision: str) -> Path:
    key = xxh3_64_hexdigest(ascii((name, revision)).encode())
    return get_cache_directory() / "backbones" / f"{key}.safetensors"


def _read_cached(name: str, revision: str) -> Backbone | None:
    """Return the cached conversion, or None if it is missing, damaged or of another version."""
    with (
        suppress(OSError, ValueError),
        read_archive(_get_cache_path(name, revision), KIND, FORMAT_VERSION) as (header, arrays),
    ):
        if header["format_version"] == FORMAT_VERSION:
            return Backbone.from_json(header["backbone"], arrays["program"])
    return None


def _convert_and_cache(directory: Path, name: str, revision: str) -> Backbone:
    logging.getLogger("vgcn").warning(
        "Converting the backbone %s to ONNX. Later runs reuse it.", name
    )
    with disable_gc():
        from vgcn.backbones.convert import convert_backbone

    backbone = convert_backbone(directory, name, revision)
    with suppress(OSError):
        write_archive(
            _get_cache_path(name, revision),
            KIND,
            FORMAT_VERSION,
            header={"backbone": backbone.to_json()},
            arrays={"program": backbone.program},
        )
    return backbone
