"""Tissue detection in stained slides."""

import numpy as np

from vgcn.io.errors import PixelError
from vgcn.io.quantization import UINT16_MAX

# Brightness, chroma and darkening are fractions of the full value range.
MIN_SCANNED_BRIGHTNESS = 0.06  # Darker pixels are outside the scanned area.
MIN_BACKGROUND_BRIGHTNESS = 0.6
MAX_BACKGROUND_CHROMA = 0.12
MIN_DARKENING = 0.09  # Tissue is darker than the background by this much in some channel.
MIN_STAINED_DARKENING = 0.018  # This suffices if the chroma also differs from the background's.
MAX_GLASS_BLUENESS = 0.05  # Blue minus red. A bluer colour may be a pale haematoxylin stain.
MIN_GLASS_FRACTION = 0.1  # Of the pixels that are not padding.
MIN_STAINED_FRACTION = 0.005  # Of the pixels that are not padding.
SMOOTHING_PIXELS = 5
MIN_AREA_FRACTION = 0.25  # Of the mean region area. Smaller components and holes are artefacts.
# Adipose tissue appears as empty cells between thin walls.
FAT_CELL_RADIUS_MICRONS = 80
MAX_WALL_WIDTH_MICRONS = 30
MAX_DEBRIS_SIZE_MICRONS = 14  # A component with at most the area of this square is not a wall.
DEFAULT_PIXEL_SIZE_MICRONS = 0.5  # For an image without a pixel size.


class NoTissueError(PixelError):
    def __init__(self) -> None:
        super().__init__("shows no tissue. Omit the tissue mask, or supply a custom mask.")


def find_tissue(
    pixels: np.ndarray, valid: np.ndarray | None, max_components: int, microns: float, version: int
) -> np.ndarray:
    """Return the tissue mask of the uint16 overview `pixels`, with at most `max_components`.

    `microns` is the overview's pixel size. Raise `NoTissueError` if the mask would be empty.
    """
    from scipy import ndimage

    colours = pixels[..., :3] / np.float32(UINT16_MAX)
    min_channel, max_channel = colours.min(axis=2), colours.max(axis=2)
    scanned = (max_channel > MIN_SCANNED_BRIGHTNESS) & (True if valid is None else valid)
    stained = scanned & (
        _threshold_against_background(colours, _sample_background(colours[scanned], version))
        if version >= 4
        # Models saved in formats 1 and 2 were trained with these fixed thresholds.
        else (max_channel - min_channel > 0.06) | (min_channel < 0.75)
    )
    mask = ndimage.uniform_filter(stained.astype(np.float32), SMOOTHING_PIXELS) > 0.5
    if version >= 4:
        mask |= scanned & _find_fat(stained, microns)
    if not mask.any():
        raise NoTissueError
    min_area = MIN_AREA_FRACTION * np.count_nonzero(mask) / max_components

    holes, _ = ndimage.label(~mask)
    mask |= (np.bincount(holes.ravel()) < min_area)[holes] & (True if valid is None else valid)
    components, _ = ndimage.label(mask)
    areas = np.bincount(components.ravel(), minlength=2)[1:]
    if not areas.any():
        raise NoTissueError
    largest = np.argsort(-areas, kind="stable")[:max_components]
    return np.isin(components, 1 + largest[areas[largest] >= min(min_area, areas.max())])


def _sample_background(colours: np.ndarray, version: int) -> np.ndarray:
    """Return pixels of the brightest frequent, nearly achromatic colour, or one white pixel."""
    colours = colours[:: len(colours) // 2**16 + 1]
    chroma, brightness = np.ptp(colours, axis=1), (255 * colours.mean(axis=1)).round().astype(int)
    is_candidate = (chroma < MAX_BACKGROUND_CHROMA) & (brightness > 255 * MIN_BACKGROUND_BRIGHTNESS)
    # Scanners pad with pure white, which is brighter than the background. Stains absorb green.
    green, is_padding = colours[:, min(1, colours.shape[1] - 1)], brightness >= 254
    is_unstained = (
        is_candidate & ~is_padding & (green > np.minimum(colours[:, 0], colours[:, -1]) - 0.01)
    )
    bright_count = np.count_nonzero(is_unstained & (brightness > 225))
    if bright_count > 0.1 * len(colours) or np.count_nonzero(is_unstained) > np.count_nonzero(
        is_padding
    ):
        is_candidate &= ~is_padding
    elif version >= 7 and len(
        glass := _find_glass(colours[~is_padding], is_unstained[~is_padding])
    ):
        return glass
    histogram = np.convolve(
        np.bincount(brightness[is_candidate], minlength=256), np.ones(5), "same"
    )
    common_levels = np.flatnonzero(histogram > max(0.02 * len(colours), 0.1 * histogram.max()))
    if not len(common_levels):
        return np.ones((1, colours.shape[1]), np.float32)
    peak = common_levels[-1]
    while histogram[peak - 1] >= histogram[peak]:  # Climb to the nearest local maximum.
        peak -= 1
    return colours[is_candidate & (abs(brightness - peak) <= 4)]


def _find_glass(colours: np.ndarray, is_unstained: np.ndarray) -> np.ndarray:
    """Return the pixels of a uniform grey that has stained tissue on it, or no pixels.

    This finds the glass of a slide that is mostly white padding. `colours` excludes the padding.
    """
    levels = (255 * colours.mean(axis=1)).round().astype(int)
    is_grey = is_unstained & (colours[:, -1] - colours[:, 0] < MAX_GLASS_BLUENESS)
    counts = np.convolve(np.bincount(levels[is_grey], minlength=256), np.ones(5), "same")
    glass = colours[is_grey & (abs(levels - counts.argmax()) <= 4)]
    if colours.shape[1] < 3 or len(glass) <= MIN_GLASS_FRACTION * len(colours):
        return glass[:0]
    is_stained = _threshold_against_background(colours, glass) & ~is_grey
    return glass if is_stained.mean() >= MIN_STAINED_FRACTION else glass[:0]


def _threshold_against_background(colours: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the mask of `colours` that are darker than the `background` sample."""
    background_colour = np.median(background, axis=0)
    attenuation = background_colour - colours
    noise = np.quantile(np.ptp(background_colour - background, axis=1), 0.9)
    darkening, chroma = attenuation.max(axis=-1), np.ptp(attenuation, axis=-1)
    threshold = max(MIN_STAINED_DARKENING, 2 * noise)
    return (darkening > MIN_DARKENING) | ((chroma > threshold) & (darkening > threshold))


def _find_fat(stained: np.ndarray, microns: float) -> np.ndarray:
    """Return the areas between thin walls, ignoring solid tissue so that sections never merge."""
    from scipy import ndimage

    components, _ = ndimage.label(stained, np.ones((3, 3)))
    is_large = np.bincount(components.ravel()) > max((MAX_DEBRIS_SIZE_MICRONS / microns) ** 2, 2)
    wall_width = 2 * max(1, round(MAX_WALL_WIDTH_MICRONS / microns / 2)) + 1
    solid = ndimage.maximum_filter(ndimage.minimum_filter(stained, wall_width), 2 * wall_width + 1)
    walls = stained & is_large[components] & ~solid
    radius = min(FAT_CELL_RADIUS_MICRONS / microns, min(stained.shape) / 4)
    if not walls.any() or radius < 1:
        return np.zeros_like(walls)
    fat = ndimage.binary_opening(_close_mask(walls, radius), np.ones((3, 3)))
    # The edge of solid tissue has no walls, so close the gaps between it and nearby fat.
    near_fat = ndimage.maximum_filter(fat, 4 * wall_width + 1)
    return fat | (_close_mask(fat | (solid & stained), min(wall_width, radius)) & near_fat)


def _close_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return the morphological closing of `mask` by a disc, computed on blocks of `radius / 8`."""
    from scipy import ndimage

    step = int(radius // 8) or 1
    margin = int(radius / step) + 2
    blocks = np.pad(ndimage.maximum_filter(mask, step)[::step, ::step], margin)
    dilated = ndimage.distance_transform_edt(~blocks) <= radius / step
    closed = (ndimage.distance_transform_edt(dilated) > radius / step + 1)[margin:, margin:]
    return closed[np.ix_(*((np.arange(side) + step // 2) // step for side in mask.shape))]
