"""The schedule and loss of a `TopKMILNetwork`."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from vgcn.nn.batch import GraphBatch
from vgcn.training.graph_sampler import GraphSampler

SOFT_PHASE_FRACTION = 0.5  # Of the epochs.
RANKING_SCALE = 1.5  # Converts standardised soft maxima to logits.
LATE_RANKING_WEIGHT = 0.3
ABSENCE_WEIGHT = 10.0


class MILSampler(GraphSampler):
    """Train in two phases, since an untrained network's top scores are on arbitrary regions.

    In the soft phase the network only ranks the images of a batch by a soft maximum, to which
    every region contributes. Afterwards each top score must also predict the image's class, and no
    region may score for another class, which gives thousands of labels per image.
    """

    _is_soft_phase = False

    def iter_batches(
        self, epoch: int, limit: int | None = None
    ) -> Iterator[tuple[GraphBatch, np.ndarray]]:
        self._is_soft_phase = epoch + 0.5 < SOFT_PHASE_FRACTION * self.recipe.epochs
        for batch, y in super().iter_batches(epoch, limit):
            if (
                self._is_soft_phase
                and not self.plan.uses_exemplars
                and self.graphs.settings.pretrained
            ):
                # Zero the backbone features, on which the network would overfit first.
                batch.x[:, self.graphs.layout.base_feature_count :] = 0
            yield batch, y

    def compute_loss(
        self, logits: Tensor, targets: Tensor, training: bool
    ) -> tuple[Tensor, Tensor, Tensor | int]:
        if not training:
            return super().compute_loss(logits, targets, training)
        top_scores, soft_maxima, activations = logits[..., :-2], logits[..., -2], logits[..., -1]
        is_present = one_hot(targets, logits.shape[2]).float()[:, None].expand_as(soft_maxima)
        ranks = (soft_maxima - soft_maxima.mean(0)) * (
            soft_maxima.var(0, correction=0) + 1e-3
        ).rsqrt()
        loss = binary_cross_entropy_with_logits(RANKING_SCALE * ranks, is_present)
        if not self._is_soft_phase:
            top_loss = binary_cross_entropy_with_logits(
                top_scores, is_present[..., None].expand_as(top_scores)
            )
            absence_loss = (activations * (1 - is_present)).mean()
            loss = LATE_RANKING_WEIGHT * loss + top_loss + ABSENCE_WEIGHT * absence_loss
        return loss, (top_scores.mean(dim=(1, 3)).argmax(1) == targets).sum(), len(targets)
