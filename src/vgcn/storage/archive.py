"""The file format of graph sets and models: safetensors with a versioned JSON header.

The safetensors library validates each file. This module reads and writes the arrays itself, because
the library can neither stream nor memory-map NumPy arrays, and a graph set may be larger than
memory.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64

from vgcn.storage import mapped
from vgcn.storage.files import PathLike, write_atomically

DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iuf" for size in (2, 4, 8)
} | {"I8": np.dtype("i1"), "U8": np.dtype("u1"), "BOOL": np.dtype(bool)}
FIRST_CHECKSUM_VERSION = 3
CHECKSUM_PLACEHOLDER = "0" * 16


def write_archive(
    path: PathLike, kind: str, version: int, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Write ``header`` and ``arrays`` to ``path`` atomically, with a checksum of both."""
    dtype_codes = {dtype: code for code, dtype in DTYPES.items()}
    header = {"kind": kind, "format_version": version, **header}
    layout: dict[str, Any] = {
        "__metadata__": {"checksum": CHECKSUM_PLACEHOLDER, "vgcn": json.dumps(header)}
    }
    end = 0
    for name in _sort_array_names(arrays):
        array, start = arrays[name], end
        end += array.nbytes
        layout[name] = {
            "dtype": dtype_codes[array.dtype],
            "shape": array.shape,
            "data_offsets": (start, end),
        }
    layout_json = json.dumps(layout).encode()
    layout_json += b" " * (-len(layout_json) % 8)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(len(layout_json).to_bytes(8, "little") + layout_json)
        checksum = _compute_checksum(layout["__metadata__"]["vgcn"], arrays, file.write)
        file.seek(8 + layout_json.index(CHECKSUM_PLACEHOLDER.encode()))
        file.write(checksum.encode())


def _sort_array_names(arrays: dict[str, np.ndarray]) -> list[str]:
    """Return the names by decreasing item size, which keeps every array aligned in the file."""
    return sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))


def _compute_checksum(
    header: str, arrays: dict[str, np.ndarray], write: Callable[[memoryview], object] = len
) -> str:
    """Return the XXH3 hash of ``header`` and of the arrays' names, dtypes, shapes and bytes.

    Each chunk of bytes is also passed to ``write``, so that saving reads the arrays only once.
    """
    descriptors = [
        (name, arrays[name].dtype.str, arrays[name].shape) for name in _sort_array_names(arrays)
    ]
    digest = xxh3_64((header + json.dumps(descriptors)).encode())
    for name in _sort_array_names(arrays):
        array = np.atleast_1d(arrays[name])
        for chunk in mapped.iter_chunks(array) if array.nbytes > mapped.CHUNK_BYTES else [array]:
            data = np.ascontiguousarray(chunk).data
            digest.update(data)
            write(data)
    return digest.hexdigest()


def read_header(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Return the JSON header of an archive of this ``kind``, with a format up to ``version``."""
    if not Path(path).is_file():
        raise ValueError(f"There is no saved {kind} at {path}. Check the path.")
    # Report a permission error as such, rather than as corruption.
    Path(path).open("rb").close()
    with translate_corruption_errors(path, kind), safe_open(path, "numpy") as archive:
        header = json.loads((archive.metadata() or {})["vgcn"])
        stored_kind, is_newer = header["kind"], header["format_version"] > version
    if stored_kind != kind:
        raise ValueError(f"{path} holds a {stored_kind}, not a {kind}.")
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['format_version']}, newer than the {version} that "
            "this vgcn supports. Upgrade vgcn."
        )
    return header


@contextmanager
def read_archive(
    path: PathLike, kind: str, version: int
) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """Yield the header and the arrays, which are memory-mapped if the file is large.

    An error that the caller raises while deserializing them is reported as file corruption.
    """
    header = read_header(path, kind, version)
    with Path(path).open("rb") as file:
        layout = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = (
            mapped.map_file(file, writeable=False)[file.tell() :]
            if Path(path).stat().st_size > mapped.MAX_IN_MEMORY_BYTES
            else np.fromfile(file, "u1")
        )
    metadata = layout.pop("__metadata__")
    with translate_corruption_errors(path, kind):
        arrays = {name: _view_array(data, **entry) for name, entry in layout.items()}
        has_checksum = "checksum" in metadata or header["format_version"] >= FIRST_CHECKSUM_VERSION
        if has_checksum and metadata["checksum"] != _compute_checksum(metadata["vgcn"], arrays):
            raise ValueError("its checksum does not match")
        yield header, arrays


def _view_array(
    data: np.ndarray, dtype: str, shape: list[int], data_offsets: list[int]
) -> np.ndarray:
    return data[slice(*data_offsets)].view(DTYPES[dtype]).reshape(shape)


@contextmanager
def translate_corruption_errors(path: PathLike, kind: str) -> Iterator[None]:
    """Convert deserialization errors to a `ValueError` that reports ``path`` as damaged."""
    try:
        yield
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        reason = f"no entry {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        raise ValueError(
            f"{path} is damaged, or is not a {kind} saved by vgcn ({reason.rstrip('.:')}). Copy "
            "the file again, or regenerate it."
        ) from error
