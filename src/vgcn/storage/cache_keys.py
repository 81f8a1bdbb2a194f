"""Cache keys that change whenever a job's images or parameters change."""

import json
import os
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import numpy as np

from vgcn.storage.files import PathLike
from vgcn.storage.input_files import iter_input_files


def compute_job_key(images: Iterable[Any], parameters: object) -> str:
    """Hash ``images`` (arrays, bytes or paths) and the JSON-serializable ``parameters``.

    A file is identified by its metadata, and by that of its sidecars and linked files. Its ctime
    changes on every write, even one that preserves its size and mtime.
    """
    digest = blake2b(json.dumps(parameters).encode(), digest_size=16)
    paths = []
    for image in [images] if isinstance(images, np.ndarray) else images:
        if isinstance(image, np.ndarray):
            digest.update(ascii((image.shape, image.dtype.str)).encode())
            digest.update(np.ascontiguousarray(image).data)
            digest.update(np.ma.getmask(image).tobytes())
        elif isinstance(image, bytes):
            digest.update(blake2b(image).digest())
        else:
            paths.append(os.fspath(image))
            digest.update(ascii(paths[-1]).encode())
    for path in iter_input_files(paths):
        digest.update(ascii((path, _get_file_signature(path))).encode())
    return digest.hexdigest()


def _get_file_signature(path: PathLike) -> tuple[int, ...] | None:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:  # The error is reported when the file is read.
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
