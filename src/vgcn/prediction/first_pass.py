"""A cascade: a linear probe at half the resolution answers for the images that it is sure of."""

from typing import NamedTuple

import numpy as np

from vgcn.graphs.embeddings import ImageEmbeddings
from vgcn.prediction.blas import multiply_matrices
from vgcn.prediction.ood_detection import EmbeddingOODDetector


class FirstPassDetector(EmbeddingOODDetector):
    """A stricter detector, so that the full pass judges every image that it might flag."""

    threshold_quantile = 0.95


class FirstPass(NamedTuple):
    """A linear probe and a detector for the embeddings of halved windows."""

    matrix: np.ndarray
    min_confidence: float
    detector: EmbeddingOODDetector

    def accept_images(self, images: ImageEmbeddings) -> np.ndarray:
        """Return whether each image can do without the full pass."""
        confidences = apply_probe(images.embeddings, self.matrix).max(axis=1)
        return (confidences >= self.min_confidence) & ~self.detector.detect_images(images)


def apply_probe(embeddings: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the float64 probabilities of a linear probe, whose last row is the bias."""
    logits = multiply_matrices(embeddings.astype(np.float32), matrix[:-1]) + matrix[-1]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=1, keepdims=True)
