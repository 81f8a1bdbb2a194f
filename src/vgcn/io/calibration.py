"""Convert stored values to physical values with each band's scale and offset."""

import numpy as np

from vgcn.io.source import ImageSource, Window, mask_non_finite


class CalibratedSource(ImageSource):
    """The float32 values ``stored * scale + offset`` of a source that has ``info.calibrations``."""

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self._scales, self._offsets = np.array(source.info.calibrations, np.float32).T
        info = source.info._replace(calibrations=None)
        super().__init__(info, source.shape, np.dtype(np.float32), source.shape[0])

    def _read(self, rows: range, columns: range) -> Window:
        pixels, valid = self._source.read_ranges(rows, columns)
        with np.errstate(over="ignore", invalid="ignore"):  # No-data can be near the float limit.
            values = np.multiply(pixels, self._scales, dtype=np.float32)
            values += self._offsets
        return mask_non_finite(values, valid)
