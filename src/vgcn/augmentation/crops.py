"""Random affine crops of an image and its objects, with random changes of tone and texture."""

import math

import numpy as np
from scipy import ndimage

from vgcn._jit import kernel
from vgcn.features.blocks import MIRROR_X, MIRROR_Y, SWAP_AXES
from vgcn.io.quantization import UINT16_MAX
from vgcn.settings.training import Recipe

MAX_LOG_ASPECT = 0.12
TONE_LEVEL_COUNT = 64  # The tone curve is linear between this many levels.
ALL_SYMMETRY_COUNT = 8
BLUR_SIGMA_RANGE = (0.3, 1.5)  # In pixels.
MAX_NOISE_STD = 0.04  # Of the value range.


def sample_affine_matrix(
    recipe: Recipe, symmetries: list[int], rng: np.random.Generator
) -> np.ndarray:
    """Return a 2x2 map from a crop's (x, y) to the image's. It rotates if all flips are allowed."""
    symmetry = symmetries[rng.integers(len(symmetries))]
    matrix = np.diag([-1.0 if symmetry & bit else 1.0 for bit in (MIRROR_X, MIRROR_Y)])
    matrix = matrix[::-1] if symmetry & SWAP_AXES else matrix
    if rng.random() >= recipe.resegment:  # Interpolation blurs, so some crops have none.
        return matrix
    angle = rng.uniform(-math.pi, math.pi) * (len(symmetries) == ALL_SYMMETRY_COUNT)
    cos, sin = math.cos(angle), math.sin(angle)
    log_zooms = rng.uniform(-1, 1) * recipe.warp + rng.uniform(-1, 1, 2) * MAX_LOG_ASPECT
    return np.array([[cos, -sin], [sin, cos]]) * np.exp(log_zooms) @ matrix


def sample_tone_curves(
    channel_count: int, strength: float, has_tint: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return a random gamma, gain and offset of each channel, as a table of uint16 levels."""
    levels = np.linspace(0, 1, TONE_LEVEL_COUNT + 1) ** math.exp(2 * strength * rng.uniform(-1, 1))
    black, white = strength * (
        rng.uniform(-1, 1, (2, 1, 1)) * [[[0.5]], [[1.2]]]
        + has_tint * rng.uniform(-0.4, 0.4, (2, channel_count, 1))
    )
    return (UINT16_MAX * (black + (1 + white - black) * levels).clip(0, 1)).astype(np.float32)


def perturb_texture(pixels: np.ndarray, recipe: Recipe, rng: np.random.Generator) -> None:
    """Randomly blur HxWxC uint16 ``pixels`` and add noise, in place.

    A network would otherwise recognize a few training images by their sharpness and noise.
    """
    if rng.random() < recipe.blur:
        pixels[:] = ndimage.gaussian_filter(pixels, rng.uniform(*BLUR_SIGMA_RANGE), axes=(0, 1))
    if rng.random() < recipe.noise * recipe.resegment:
        noise = rng.standard_normal((*pixels.shape[:2], 1), np.float32)
        pixels[:] = (pixels + noise * rng.uniform(0, MAX_NOISE_STD * UINT16_MAX)).clip(
            0, UINT16_MAX
        )


@kernel
def warp_crop(
    pixels: np.ndarray,
    objects: np.ndarray,
    matrix: np.ndarray,
    centre: np.ndarray,
    tone_curves: np.ndarray,
    crop_pixels: np.ndarray,
    crop_objects: np.ndarray,
) -> None:
    """Fill a square crop around the (x, y) ``centre``. Outside the image, its objects are -1."""
    height, width, channel_count = pixels.shape
    middle = (len(crop_pixels) - 1) / 2
    level_scale = np.float32(TONE_LEVEL_COUNT / (UINT16_MAX + 1))
    for row in range(len(crop_pixels)):
        for column in range(len(crop_pixels)):
            x = matrix[0, 0] * (column - middle) + matrix[0, 1] * (row - middle) + centre[0]
            y = matrix[1, 0] * (column - middle) + matrix[1, 1] * (row - middle) + centre[1]
            is_inside = -0.5 < x < width - 0.5 and -0.5 < y < height - 0.5
            x, y = min(max(x, 0.0), width - 1.0), min(max(y, 0.0), height - 1.0)
            crop_objects[row, column] = objects[int(y + 0.5), int(x + 0.5)] if is_inside else -1
            left, top = np.uintp(x), np.uintp(y)
            right, bottom = np.uintp(min(x + 1, width - 1)), np.uintp(min(y + 1, height - 1))
            dx, dy, one = np.float32(x - left), np.float32(y - top), np.float32(1)
            for c in range(np.uintp(channel_count)):
                upper = (one - dx) * pixels[top, left, c] + dx * pixels[top, right, c]
                lower = (one - dx) * pixels[bottom, left, c] + dx * pixels[bottom, right, c]
                level = ((one - dy) * upper + dy * lower) * level_scale
                index = np.uintp(level)
                start, stop = tone_curves[c, index], tone_curves[c, index + np.uintp(1)]
                crop_pixels[row, column, c] = start + (level - np.float32(index)) * (stop - start)
