"""Pixel-level augmentation: translation, rotation, zoom, brightness and noise."""

from dataclasses import dataclass

import numpy as np
from numpy import uintp as at

from vgcn._jit import StaticInt, as_channel_count, inline, kernel
from vgcn.io.quantization import UINT16_MAX, get_uint16_gain
from vgcn.settings.training import Recipe

MAX_LOG_GAIN = 0.08  # Brightness is multiplied by exp(uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN)).
WARP_PROBABILITY = 0.7  # Less than 1 because interpolation blurs, and some images must stay sharp.
MAX_NOISE_STD = 0.14  # Of Gaussian noise, as a fraction of the value range.
MAX_IMPULSE_RATE = 0.03  # The fraction of pixels that salt-and-pepper noise replaces.
GAUSSIAN_FRACTION = 0.7  # The fraction of noisy images that get Gaussian noise, the harder kind.
NOISE_TABLE_SIZE = 2**16

FLOAT_FIELDS = ("shift_x", "shift_y", "angle", "zoom", "gain", "noise_std", "impulse_rate")
PARAMETER_DTYPE = np.dtype([(name, "f4") for name in FLOAT_FIELDS] + [("seed", "u4")])


@dataclass
class Distortion:
    """Per-image parameters, sampled up front so that results do not depend on threads or chunks."""

    parameters: np.ndarray  # One PARAMETER_DTYPE record per image.
    noise_table: np.ndarray  # NOISE_TABLE_SIZE standard normal samples.

    @classmethod
    def sample_parameters(cls, count: int, recipe: Recipe, rng: np.random.Generator) -> Distortion:
        """Return a random distortion for ``count`` images, within the limits of ``recipe``."""
        params = np.empty(count, PARAMETER_DTYPE)
        params["shift_x"], params["shift_y"] = rng.uniform(-recipe.shift, recipe.shift, (2, count))
        angle, zoom = rng.uniform(-recipe.warp, recipe.warp, (2, count)) * (
            rng.random(count) < WARP_PROBABILITY
        )
        params["angle"], params["zoom"] = angle, np.exp(0.6 * zoom)
        params["gain"] = np.exp(rng.uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN, count))
        noise_selector, strength = rng.random((2, count))
        is_gaussian = noise_selector < recipe.noise * GAUSSIAN_FRACTION
        is_impulse = noise_selector > 1 - recipe.noise * (1 - GAUSSIAN_FRACTION)
        params["noise_std"] = is_gaussian * np.sqrt(strength) * MAX_NOISE_STD
        params["impulse_rate"] = is_impulse * strength * MAX_IMPULSE_RATE
        params["seed"] = rng.integers(2**32, size=count)
        return cls(params, rng.standard_normal(NOISE_TABLE_SIZE, np.float32))

    def split_images(self, count: int) -> tuple[Distortion, Distortion]:
        """Return the distortion of the first ``count`` images, and that of the others."""
        first, others = self.parameters[:count], self.parameters[count:]
        return Distortion(first, self.noise_table), Distortion(others, self.noise_table)

    def __call__(self, pixels: np.ndarray, start: int) -> np.ndarray:
        """Return the N x H x W x C ``pixels`` as uint16, distorted by ``parameters[start:]``."""
        out = np.empty(pixels.shape, np.uint16)
        _distort_images(
            pixels,
            as_channel_count(pixels.shape[3]),
            get_uint16_gain(pixels),
            self.parameters[start : start + len(pixels)],
            self.noise_table,
            out,
        )
        return out


@inline
def _find_interpolation_interval(position: np.float32, size: int) -> tuple:
    """Return the two pixel indices around the clamped ``position``, and the second's weight."""
    position = min(max(position, np.float32(0)), np.float32(size - 1))
    lower_index = min(int(position), size - 1)
    return at(lower_index), at(min(lower_index + 1, size - 1)), position - np.float32(lower_index)


@inline
def _interpolate_linear(a: int, b: int, weight: np.float32) -> np.float32:
    return np.float32(a) + (np.float32(b) - np.float32(a)) * weight


@kernel
def _distort_images(
    pixels: np.ndarray,
    channels: StaticInt,
    gain: int,
    parameters: np.ndarray,
    noise_table: np.ndarray,
    out: np.ndarray,
) -> None:
    count, height, width, _ = pixels.shape
    centre_x, centre_y = (width - 1) / 2, (height - 1) / 2
    for n in range(count):
        params, image = parameters[n], pixels[n]
        cos, sin = np.cos(params.angle) * params.zoom, np.sin(params.angle) * params.zoom
        # Shifts are rounded to integers, so that an image without a warp stays sharp.
        origin_x, origin_y = (
            centre_x + round(params.shift_x * width),
            centre_y + round(params.shift_y * height),
        )
        scale, noise_std = np.float32(gain * params.gain), np.float32(params.noise_std * UINT16_MAX)
        state = np.int64(params.seed)
        for y in range(height):
            for x in range(width):
                u, v = x - centre_x, y - centre_y
                left, right, weight_x = _find_interpolation_interval(
                    np.float32(origin_x + cos * u - sin * v), width
                )
                top, bottom, weight_y = _find_interpolation_interval(
                    np.float32(origin_y + sin * u + cos * v), height
                )
                for c in range(len(channels)):
                    upper = _interpolate_linear(image[top, left, c], image[top, right, c], weight_x)
                    lower = _interpolate_linear(
                        image[bottom, left, c], image[bottom, right, c], weight_x
                    )
                    state += 1
                    value = (
                        _interpolate_linear(upper, lower, weight_y) * scale
                        + noise_std * noise_table[at(state & (NOISE_TABLE_SIZE - 1))]
                    )
                    out[n, y, x, c] = min(max(int(value + np.float32(0.5)), 0), UINT16_MAX)
        for impulse in range(int(params.impulse_rate * height * width)):
            state = (state * 48271) % (2**31 - 1)  # The Park-Miller generator.
            out[n, state // width % height, state % width] = UINT16_MAX * (impulse & 1)
