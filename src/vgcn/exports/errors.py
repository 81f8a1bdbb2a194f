"""Recovery of the cause of a failed write, which GDAL's errors omit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DISK_PROBE_BYTES = 2**20


@contextmanager
def translate_write_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Replace an error of ``error_types`` with the `OSError` of extending ``path``."""
    try:
        yield
    except error_types as error:
        with path.open("ab") as file:
            file.write(os.urandom(DISK_PROBE_BYTES))  # The file system could compress zeros.
        raise OSError(f"GDAL could not write it ({error})") from error
