"""The cascade of a linear probe, and the passes over the files that training makes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vgcn
from tests.backbones.helpers import make_square_dataset
from vgcn.graphs import source_cache
from vgcn.graphs.embeddings import _halve_windows
from vgcn.io.photos import JpegSource
from vgcn.planning import first_pass

OPTIONS = {"n_segments": 16, "device": "cpu", "random_state": 0, "n_jobs": 1}
HALF_SHAPE, FULL_SHAPE = (112, 112, 3), (224, 224, 3)


def make_colour_dataset(count, seed):
    """Return noisy red (class 0) and blue images, which even a random backbone tells apart."""
    y = np.arange(count) % 2
    noise = np.random.default_rng(seed).integers(0, 60, (count, 64, 64, 3))
    return np.uint8(noise + np.array([(190, 0, 0), (0, 0, 190)])[y, None, None]), y


def fit_probe(backbone, images, y, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_pass, "MIN_HELD_OUT_COUNT", 40)
        estimator = vgcn.VGCNClassifier("vgcn-probe", backbone=backbone, **OPTIONS, **options)
        return estimator.fit(images, y)


@pytest.fixture(scope="module")
def model(tiny_backbone):
    return fit_probe(tiny_backbone, *make_colour_dataset(60, 0))


def test_only_uncertain_or_unfamiliar_images_get_full_pass(model, backbone_calls, tmp_path):
    model.save(tmp_path)
    loaded, (images, y) = vgcn.load_model(tmp_path, n_jobs=1), make_colour_dataset(4, 1)
    images = np.concatenate([images, make_square_dataset(1)[0]])
    actual = loaded.assess(images)
    assert backbone_calls == [HALF_SHAPE] * 5 + [FULL_SHAPE]
    assert actual.probabilities[:4].argmax(1).tolist() == y.tolist()
    assert actual.unfamiliar.tolist() == [False] * 4 + [True]
    np.testing.assert_array_equal(actual.probabilities, model.predict_proba(images))

    full = model.predict_proba(model.graphs(images))
    np.testing.assert_allclose(actual.probabilities[4], full[4], atol=1e-6)
    loaded.trained_.first_pass = loaded.trained_.first_pass._replace(min_confidence=1.0)
    np.testing.assert_allclose(loaded.predict_proba(images), full, atol=1e-6)


def test_first_pass_is_declined_if_halving_hides_the_class(tiny_backbone):
    y, rng = np.arange(60) % 2, np.random.default_rng(0)
    stripes = 100 * (np.arange(224) % 2 * 2 - 1)[:, None, None]  # Their 2x2 means are zero.
    images = np.uint8(rng.integers(110, 140, (60, 224, 224, 3)) + y[:, None, None, None] * stripes)
    plan = fit_probe(tiny_backbone, images, y).plan_
    assert plan.first_pass is None
    assert plan.reasons["first_pass"].endswith("That is too few.")


def test_best_preset_has_no_first_pass(tiny_backbone):
    model = fit_probe(tiny_backbone, *make_colour_dataset(60, 0), preset="best")
    assert model.trained_.first_pass is None


def test_first_pass_of_wrong_shape_is_rejected(model, tmp_path, monkeypatch):
    stored = model.trained_.first_pass
    damaged = replace(model.trained_, first_pass=stored._replace(matrix=stored.matrix[1:]))
    monkeypatch.setattr(model, "trained_", damaged)
    model.save(tmp_path)
    with pytest.raises(ValueError, match="its first pass does not fit"):
        vgcn.load_model(tmp_path)


@given(st.integers(1, 3000), st.floats(0, 0.02))
def test_threshold_is_lowest_with_few_disagreements(count, rate):
    rng = np.random.default_rng(count)
    confidences, differs = rng.uniform(0.9, 1, count), rng.random(count) < rate
    threshold = first_pass.select_min_confidence(confidences, differs)
    limit = first_pass.MAX_DISAGREEMENT * count
    assert np.sum(differs & (confidences >= threshold)) <= limit
    lower_count = np.sum(differs & (confidences >= threshold - 1e-12))
    assert threshold == first_pass.MIN_CONFIDENCE or lower_count > limit


def test_halving_matches_pillow():
    windows = make_square_dataset(2)[0]
    expected = [np.asarray(Image.fromarray(window).reduce(2)) for window in windows]
    np.testing.assert_array_equal(_halve_windows(windows), expected)


@pytest.mark.parametrize(("max_bytes", "decode_count"), [(2**29, 1), (0, 2)])
def test_fit_decodes_each_file_once_within_budget(
    tiny_backbone, tmp_path, monkeypatch, max_bytes, decode_count
):
    images, y = make_square_dataset(8)
    paths = [str(tmp_path / f"{index}.jpg") for index in range(len(y))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    counts, load = Counter(), JpegSource.load_into_memory
    monkeypatch.setattr(source_cache, "MAX_CACHED_BYTES", max_bytes)
    monkeypatch.setattr(
        JpegSource, "load_into_memory", lambda self: counts.update([self.info.name]) or load(self)
    )
    model = fit_probe(tiny_backbone, paths, y)
    assert {counts[path] for path in paths[1:]} == {decode_count}  # The first sets the format.
    model.predict(paths)
    assert counts[paths[1]] == decode_count + 1
