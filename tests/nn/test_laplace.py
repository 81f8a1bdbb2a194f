import numpy as np
import torch
from scipy.spatial.distance import cdist

from vgcn.nn.kernels.laplace import add_laplace_kernel


def test_fused_kernel_matches_scipy_at_all_distances():
    rng = np.random.default_rng(0)
    points = np.float32(rng.normal(size=(70, 5)) * np.geomspace(0.1, 30, 70)[:, None])
    landmarks = np.float32(rng.normal(size=(37, 5)))
    arguments = torch.ones(70, 37), torch.tensor(points), torch.tensor(landmarks), torch.tensor(0.5)
    expected = 1 + 0.5 * np.exp(-cdist(points, landmarks))
    np.testing.assert_allclose(add_laplace_kernel(*arguments), expected, atol=2e-6)
