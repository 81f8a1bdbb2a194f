"""Convert stored TIFF samples to greyscale, RGB or multispectral bands."""

from typing import TYPE_CHECKING, cast

import numpy as np

from vgcn.io.errors import UnsupportedImageError
from vgcn.io.files import ImageFile
from vgcn.io.pixels import composite_on_white, convert_cmyk_to_rgb, flatten_alpha

if TYPE_CHECKING:
    from tifffile import TiffPage


def convert_samples(
    samples: np.ndarray, page: TiffPage, file: ImageFile, *, is_full_image: bool
) -> np.ndarray:
    """Convert HxWxS ``samples`` to colour and extra bands, and composite the declared alpha."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    is_channel_stack = page.samplesperpixel == 1 < samples.shape[2]
    if is_channel_stack and page.photometric == PHOTOMETRIC.PALETTE and not file.is_legacy:
        return samples  # The palette is a lookup table for displaying the first channel.
    colour, extra = _split_colour(samples, page)
    bands = np.concatenate([colour, extra], axis=2) if extra.size else colour
    for index, sample_type in enumerate(page.extrasamples, colour.shape[2]):
        if sample_type != EXTRASAMPLE.UNSPECIFIED and bands.shape[2] > file.min_bands:
            # `flatten_alpha` chooses the background by content, which would differ between windows.
            composite = flatten_alpha if is_full_image else composite_on_white
            return composite(
                np.delete(bands, index, axis=2),
                bands[..., index : index + 1],
                premultiplied=sample_type == EXTRASAMPLE.ASSOCALPHA,
            )
    return bands


def _split_colour(samples: np.ndarray, page: TiffPage) -> tuple[np.ndarray, np.ndarray]:
    """Return the greyscale or RGB image, and the extra samples that follow it."""
    from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = (cast(np.ndarray, page.colormap).T >> 8).astype(np.uint8)
        return palette.take(samples[..., 0], axis=0), samples[..., 1:]

    bit_depth = page.bitspersample
    if bit_depth in range(1, 8):
        samples = np.linspace(0, 255, 2**bit_depth).round().astype(np.uint8).take(samples)
        bit_depth = 8

    match page.photometric:
        case PHOTOMETRIC.MINISBLACK:
            return samples[..., :1], samples[..., 1:]
        case PHOTOMETRIC.MINISWHITE:
            black = {"u": 2**bit_depth - 1, "i": -1, "f": 1}[samples.dtype.kind]
            return black - samples[..., :1], samples[..., 1:]
        case PHOTOMETRIC.RGB:
            return samples[..., :3], samples[..., 3:]
        case PHOTOMETRIC.YCBCR if (
            page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
            and page.planarconfig == PLANARCONFIG.CONTIG
            and not page.extrasamples
        ):
            # The JPEG codec has already converted the samples to RGB.
            return samples, samples[..., 3:]
        case PHOTOMETRIC.SEPARATED if samples.shape[2] - len(page.extrasamples) == 4:
            return convert_cmyk_to_rgb(samples[..., :4]), samples[..., 4:]
    raise UnsupportedImageError(
        f"its TIFF colour space, {PHOTOMETRIC(page.photometric).name}, is not supported. "
        "Save it as RGB or greyscale."
    )
