"""An image file on disk or in memory, with the options for its decoder."""

import io
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vgcn.io.errors import reject_as_unsupported
from vgcn.storage.sidecars import has_gdal_sidecar

LEGACY_SIDECARS = (".tfw", ".TFW", ".wld", ".msk")


class ImageFile(NamedTuple):
    name: str  # The path, or a display name if `data` is set.
    data: bytes | None = None  # The contents of an in-memory file.
    threads: int = 1
    min_bands: int = 0  # An alpha band is read as data if fewer bands would remain without it.
    is_legacy: bool = False  # Whether to decode it as algorithm versions before 7 did.

    def open(self) -> BinaryIO:
        return Path(self.name).open("rb") if self.data is None else io.BytesIO(self.data)

    def has_sidecar(self) -> bool:
        """Return whether the file has a sidecar that only GDAL reads."""
        if self.data is not None:
            return False
        if self.is_legacy:
            stems = self.name, self.name.rpartition(".")[0]
            return any(Path(stem + end).exists() for stem in stems for end in LEGACY_SIDECARS)
        with reject_as_unsupported():
            return has_gdal_sidecar(self.name)
