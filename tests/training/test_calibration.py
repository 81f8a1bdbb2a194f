import numpy as np
import pytest
from scipy.special import softmax

from vgcn.training.calibration import compute_calibration_error, fit_temperature


def test_fit_temperature_recovers_true_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (20_000, 5))
    y = (logits / 2.5 + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits, y) == pytest.approx(2.5, rel=0.03)


def test_fit_temperature_applies_laplace_smoothing():
    logits = np.tile([2.0, 0], (8, 1))
    temperature = fit_temperature(logits, np.zeros(8, int))
    assert softmax(logits[0] / temperature)[0] == pytest.approx(0.9, abs=1e-3)


def test_calibration_error_matches_known_value():
    confidences, is_correct = np.array([1, 1, 0.5, 0.5]), np.array([True, False, True, False])
    assert compute_calibration_error(confidences, is_correct) == 0.25
