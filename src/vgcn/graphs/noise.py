"""The image noise of the paper's robustness experiment."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from vgcn.io.quantization import UINT16_MAX, get_uint16_gain

NOISE_KINDS = ("gaussian", "salt-pepper")


@dataclass(frozen=True)
class Noise:
    """Clipped Gaussian noise, or salt-and-pepper noise."""

    kind: str
    amount: float  # The standard deviation on a [0, 1] scale, or the fraction of affected pixels.

    @classmethod
    def from_spec(cls, spec: str) -> Noise:
        """Parse ``kind:amount``, such as ``gaussian:0.1``."""
        kind, _, amount = str(spec).lower().partition(":")
        with suppress(ValueError):
            if kind in NOISE_KINDS and 0 <= float(amount) <= 1:
                return cls(kind, float(amount))
        raise ValueError(
            f"noise must be like gaussian:0.1 or salt-pepper:0.02, from 0 to 1, not {spec!r}."
        )

    def __call__(self, pixels: np.ndarray, first_index: int) -> np.ndarray:
        """Return a noisy uint16 copy of a batch. Image i uses the seed ``first_index + i``."""
        noisy = pixels * np.float32(get_uint16_gain(pixels))
        for index, image in enumerate(noisy, first_index):
            rng = np.random.default_rng(index)
            if self.kind == "gaussian":
                image += self.amount * UINT16_MAX * rng.standard_normal(image.shape, np.float32)
            else:
                samples = rng.random(image.shape[:2], np.float32)
                image[samples < self.amount] = UINT16_MAX
                image[samples < self.amount / 2] = 0
        return noisy.clip(0, UINT16_MAX).round().astype(np.uint16)
