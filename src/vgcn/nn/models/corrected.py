"""A trained segmenter with a kernel classifier that corrects it."""

from torch import Tensor, nn

from vgcn.nn.batch import GraphBatch
from vgcn.nn.models.multi_hop import LOGIT_SCALE, MultiHopKernelClassifier
from vgcn.nn.models.network import Network


def compute_prior_logits(logits: Tensor) -> Tensor:
    """Return bounded logits with the same order, so that a stroke can outweigh any of them."""
    return LOGIT_SCALE * logits.float().softmax(1)


class CorrectedNetwork(Network):
    """Adds ``correction`` to the logits of ``prior``, which may lack the last classes."""

    def __init__(self, prior: Network, correction: MultiHopKernelClassifier) -> None:
        super().__init__()
        self.prior, self.correction = prior, correction

    def forward(self, data: GraphBatch) -> Tensor:
        logits, prior = self.correction(data), compute_prior_logits(self.prior(data))
        return logits + nn.functional.pad(prior, (0, logits.shape[1] - prior.shape[1]))
