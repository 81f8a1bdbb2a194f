"""scikit-learn's estimator checks. They pass 2-D arrays, so each row is converted to an image."""

import numpy as np
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import validate_data

import vgcn

# The checks that do not apply, and why.
EXPECTED_FAILURES = {
    "check_methods_subset_invariance": "Its tolerance is below float32 rounding error.",
    "check_sample_weight_equivalence_on_dense_data": "Weights change the random sampling order.",
}


class TabularClassifier(vgcn.VGCNClassifier):
    """A classifier that treats each row as a 1 x 1 image with one band per column."""

    def _to_images(self, X, reset):
        return validate_data(self, X, reset=reset, dtype=np.float64)[:, None, None]

    def fit(self, X, y=None, sample_weight=None):
        self._max_magnitude = np.abs(images := self._to_images(X, True)).max() + 1
        return super().fit(images / (2 * self._max_magnitude) + 0.5, y, sample_weight=sample_weight)

    def prepare_inputs(self, X, **read_options):
        self._check_fitted()
        if not isinstance(X, vgcn.GraphSet):
            X = (self._to_images(X, False) / (2 * self._max_magnitude) + 0.5).clip(0, 1)
        return super().prepare_inputs(X, **read_options)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags


FAST_OPTIONS = {"preset": "fast", "epochs": 4, "precision": "fp32", "augment": False, "n_jobs": 1}


@parametrize_with_checks(
    [TabularClassifier(channel_axis=-1, value_range=(0, 1), **FAST_OPTIONS)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_sklearn_estimator_check(estimator, check):
    check(estimator)
