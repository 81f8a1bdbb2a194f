"""Apply an `InputContract` to an image: select bands, calibrate, resize and mask."""

import numpy as np

from vgcn.io.band_order import choose_bands
from vgcn.io.calibration import CalibratedSource
from vgcn.io.errors import PixelError
from vgcn.io.images import open_source
from vgcn.io.masks import apply_mask
from vgcn.io.nodata import apply_nodata
from vgcn.io.resample import resample_source
from vgcn.io.sizes import choose_size
from vgcn.io.source import ImageSource
from vgcn.io.stats import PixelStats, is_greyscale
from vgcn.settings.inputs import DEFAULT_READ_OPTIONS, InputContract, ReadOptions
from vgcn.settings.option_format import format_option


class PixelFormatMismatchError(PixelError):
    """The channels of an image differ from those of its graph set or model."""


def open_preprocessed_image(
    image: object,
    contract: InputContract,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    threads: int = 1,
    channel_axis: int | None = None,
) -> ImageSource:
    """Open ``image`` as ``contract`` specifies. An `ImageSource` counts as already preprocessed."""
    if isinstance(image, ImageSource):
        return image
    pixel_format = contract.pixel_format
    if pixel_format and pixel_format.needs_mask and read_options.mask is None:
        raise PixelError(
            f"needs a mask, because the model was trained with one. Set {format_option('mask')}."
        )
    if bands := read_options.bands or contract.bands:
        min_bands = max(bands)
    else:  # Three channels mean RGB, which a greyscale image with alpha can be converted to.
        min_bands = pixel_format.channels if pixel_format and pixel_format.channels != 3 else 0
    is_legacy = contract.uses_legacy_readers
    source = open_source(image, channel_axis, threads, min_bands, is_legacy)
    if source.info.is_file and not (is_legacy or read_options.bands):
        bands = choose_bands(source.info, source.shape[2], contract, read_options)
    if bands and max(bands) > source.shape[2]:
        raise PixelError(
            f"has {source.shape[2]} band(s), so no band {max(bands)}. "
            f"Select existing bands with {format_option('bands')}."
        )
    shape = source.shape[0], source.shape[1]
    if (
        pixel_format
        or read_options is not DEFAULT_READ_OPTIONS
        or contract.mpp
        or contract.level
        or contract.working_size
    ):
        source, shape = choose_size(source, contract, read_options)
    if bands:
        source = source.with_bands(bands)
    nodata = contract.nodata if read_options.nodata is None else read_options.nodata
    if nodata is not None or (source.info.place and not is_legacy):
        source = apply_nodata(source, nodata)
    if source.info.calibrations and not is_legacy:
        source = CalibratedSource(source)
    source = resample_source(source, shape, threads)
    return source if read_options.mask is None else apply_mask(source, read_options.mask)


def convert_channels(batch: np.ndarray, channels: int, valid: np.ndarray | None) -> np.ndarray:
    """Return an NxHxWxC ``batch`` with ``channels`` channels. Only greyscale is converted."""
    input_channels = batch.shape[3]
    if input_channels == channels:
        return batch
    if (input_channels, channels) == (1, 3):
        return batch.repeat(3, axis=3)
    if (input_channels, channels) != (3, 1):
        raise PixelFormatMismatchError(
            f"has {input_channels} channel(s), but the training images had {channels}. "
            f"Select the same bands with {format_option('bands')}, or retrain on these images."
        )
    if is_greyscale(batch, valid):
        return batch[..., :1]
    PixelStats.from_batch(batch, valid)  # Raises for NaN, which also makes the channels unequal.
    raise PixelFormatMismatchError(
        "is in colour, but the training images were greyscale. "
        "Convert it to greyscale, or retrain on colour images."
    )
