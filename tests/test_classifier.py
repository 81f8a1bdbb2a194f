import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import vgcn
from tests.synthetic_images import make_bar_dataset, make_blob_image
from tests.training.helpers import CLASSIFIER_NETWORKS
from vgcn.datasets.samples import TEST, TRAIN
from vgcn.nn.batch import collate
from vgcn.settings.models import MIL_MODEL

CLASS_NAMES = np.array(["horizontal", "vertical"])
# A bar's orientation is not a property of single regions, so multiple-instance learning is omitted.
POOLING_NETWORKS = [name for name in CLASSIFIER_NETWORKS if name != MIL_MODEL]


def make_classifier(model="vgcn-gat", **options):
    defaults = {"n_segments": 16, "epochs": 12, "batch_size": 16, "random_state": 0}
    defaults |= {"epochs": 30} if model == "hgnn" else {}  # HGNN has no batch norm.
    return vgcn.VGCNClassifier(model, **defaults | options)


@pytest.fixture(scope="module", params=POOLING_NETWORKS)
def classifier(request):
    images, y = make_bar_dataset(192)
    return make_classifier(request.param, precision="fp32").fit(images, CLASS_NAMES[y])


def test_accuracy_on_bars_exceeds_90_percent(classifier):
    images, y = make_bar_dataset(60, seed=1)
    assert classifier.score(images, CLASS_NAMES[y]) > 0.9
    probabilities = classifier.predict_proba(images)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(classifier.predict(images), CLASS_NAMES[probabilities.argmax(1)])


def test_prediction_is_independent_of_batch_and_dtype(classifier):
    images = make_bar_dataset(20, seed=1)[0]
    batch_probabilities = classifier.predict_proba(images)
    for equivalent_image in (images[3], images[3] / 255, np.dstack([images[3]] * 3)):
        np.testing.assert_allclose(
            classifier.predict_proba([equivalent_image])[0], batch_probabilities[3], atol=1e-5
        )


def test_save_and_pickle_round_trip(classifier, tmp_path):
    images = make_bar_dataset(9, seed=1)[0]
    classifier.save(tmp_path / "run")
    for restored in (
        vgcn.load_model(tmp_path / "run", precision="fp32"),
        pickle.loads(pickle.dumps(classifier)),
    ):
        np.testing.assert_array_equal(
            restored.predict_proba(images), classifier.predict_proba(images)
        )
        assert restored.get_params() == classifier.get_params()
        assert (restored.settings_, restored.recipe_) == (classifier.settings_, classifier.recipe_)
        assert restored.classes_.tolist() == ["horizontal", "vertical"]


def test_mismatched_graphs_and_images_are_rejected(classifier):
    images = make_bar_dataset(4)[0]
    graphs = vgcn.images_to_graphs(images, settings=classifier.settings_)
    np.testing.assert_array_equal(
        classifier.predict_proba(graphs), classifier.predict_proba(images)
    )
    with pytest.raises(ValueError, match="n_segments=9 instead of 16"):
        classifier.predict(vgcn.images_to_graphs(images, n_segments=9))
    with pytest.raises(ValueError, match="Image 0 is in colour"):
        classifier.predict([make_blob_image()])
    with pytest.raises(ValueError, match="Image 0 has 5 channel"):
        classifier.predict([make_blob_image(channels=5)])


@pytest.mark.parametrize("model", CLASSIFIER_NETWORKS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1), {}),
        ((1, 9), {}),
        ((6, 6), {}),
        ((6, 6), {"n_segments": 1}),
        ((6, 6), {"batch_size": 1}),
    ],
)
def test_constant_and_tiny_images_give_finite_probabilities(model, shape, options):
    y = np.arange(12) % 2
    images = np.ones((12, *shape)) * y[:, None, None]
    probabilities = make_classifier(model, epochs=2, **options).fit(images, y).predict_proba(images)
    assert np.isfinite(probabilities).all()
    assert (probabilities[0] != probabilities[1]).all()


def test_batch_norm_matches_training_on_tiny_dataset():
    y = np.arange(12) % 2
    images = np.ones((12, 1, 1)) * y[:, None, None]
    assert (
        make_classifier("vgcn-geo", epochs=5, precision="fp32").fit(images, y).score(images, y) == 1
    )


@pytest.mark.parametrize("model", CLASSIFIER_NETWORKS)
def test_graphs_without_edges_give_finite_probabilities(model):
    images, y = make_bar_dataset(12)
    graphs = vgcn.images_to_graphs(images, y, mask=np.indices((16, 16)).sum(0) % 2, edges="rag")
    assert graphs[0].num_edges == 0
    classifier = make_classifier(model, n_segments=None, epochs=2).fit(graphs)
    assert np.isfinite(classifier.predict_proba(graphs)).all()


@pytest.mark.parametrize("model", CLASSIFIER_NETWORKS)
def test_seed_determines_weights_and_preserves_global_rng(model):
    images, y = make_bar_dataset(80)
    initial_rng_state = torch.get_rng_state()
    first, repeated, other = (
        make_classifier(model, epochs=2, random_state=seed).fit(images, y) for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), initial_rng_state)
    torch.testing.assert_close(
        first.network_.state_dict(), repeated.network_.state_dict(), rtol=0, atol=0
    )
    assert first.history_ != other.history_


@pytest.mark.parametrize("model", POOLING_NETWORKS)
def test_bf16_accuracy_exceeds_90_percent(model):
    images, y = make_bar_dataset(160)
    assert (
        make_classifier(model, precision="bf16").fit(images, y).score(*make_bar_dataset(60, seed=1))
        > 0.9
    )


def test_early_stopping_restores_best_epoch():
    images, y = make_bar_dataset(60)[0], np.random.default_rng(0).integers(2, size=60)
    graphs = vgcn.images_to_graphs(images, y, 16)
    graphs.splits = (np.arange(60) >= 40).astype(np.int8)
    model = make_classifier(epochs=200, patience=3).fit(graphs)
    accuracies, losses = np.transpose([(e["val_accuracy"], e["val_loss"]) for e in model.history_])
    best_index = np.lexsort((losses, -accuracies))[0]
    assert len(losses) == max(best_index, losses.argmin()) + 1 + 3 < 200
    assert model.score(graphs[40:]) == accuracies[best_index]


def test_training_ignores_test_split():
    images, y = make_bar_dataset(60)
    graphs = vgcn.images_to_graphs(images, y, 16)
    splits = np.where(np.arange(60) < 40, TRAIN, TEST).astype(np.int8)
    expected = make_classifier(epochs=2).fit(replace(graphs, splits=splits))
    graphs.arrays.x[graphs.offsets[0, 40] :] = np.nan
    assert (
        make_classifier(epochs=2).fit(replace(graphs, splits=splits)).history_ == expected.history_
    )


def test_scikit_learn_cross_validation_and_fitted_check():
    images, y = make_bar_dataset(160)
    assert cross_val_score(clone(make_classifier()), images, y, cv=2).min() > 0.8
    with pytest.raises(NotFittedError):
        make_classifier().predict(images)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, None, "requires y"),
        ({}, [0, 1], "one label for each of 4"),
        ({}, ["a"] * 4, "only one class, 'a'"),
        ({}, [0, 1, np.nan, 1], "none missing"),
        ({}, ["a", "b", None, "a"], "none missing"),
        ({}, [0, 1, 0.5, 1], "fractions"),
        ({"model": "resnet"}, [0, 1, 0, 1], "model must be one of"),
        ({"epochs": 0}, [0, 1, 0, 1], "epochs"),
        ({"device": "abacus"}, [0, 1, 0, 1], "device 'abacus'"),
        ({"precision": "fp8"}, [0, 1, 0, 1], "precision"),
    ],
)
def test_invalid_arguments_are_rejected(options, y, message):
    with pytest.raises(ValueError, match=message):
        make_classifier(**options).fit(make_bar_dataset(4)[0], y)


def test_contributions_sum_to_log_odds_change_and_rank_regions(classifier):
    images, y = make_bar_dataset(10, seed=1)
    graphs, trained = classifier.graphs(images), classifier.trained_

    def compute_log_odds(index, masked_indices):
        graph_set = graphs[[index]]
        graph_set.arrays.x[masked_indices] = trained.feature_mean
        with torch.no_grad():
            logits = trained.compute_logits(collate(graph_set, np.arange(1)))[0]
        return float(logits[y[index]] - logits[1 - y[index]])

    for i, image in enumerate(images):
        explanation = classifier.explain(image, CLASS_NAMES[y[i]])
        full_log_odds, order = compute_log_odds(i, []), np.argsort(-explanation.contributions)
        assert explanation.probability == pytest.approx(classifier.predict_proba([image])[0, y[i]])
        if classifier.model != "togl":  # TOGL's persistence pairs change discontinuously.
            change = full_log_odds - compute_log_odds(i, order)
            assert explanation.contributions.sum() == pytest.approx(change, rel=0.15, abs=0.3)
        assert compute_log_odds(i, order[:4]) < compute_log_odds(i, order[-4:])
    with pytest.raises(ValueError, match="one of horizontal, vertical"):
        classifier.explain(images[0], "round")


def test_transform_returns_input_of_classification_head(classifier):
    images = make_bar_dataset(5)[0]
    logits = classifier.network_.head(torch.tensor(classifier.transform(images))).detach()
    expected = (logits / classifier.trained_.temperature).softmax(1)
    np.testing.assert_allclose(classifier.predict_proba(images), expected, atol=1e-5)


def test_custom_feature_model_rejects_images():
    images, y = make_bar_dataset(12)
    graphs = vgcn.images_to_graphs(images, y, 16)
    model = make_classifier("vgcn-geo", epochs=1).fit(
        graphs.with_features(graphs.arrays.x[:, ::-1])
    )
    with pytest.raises(ValueError, match="with_features"):
        model.predict(images)
    with pytest.raises(ValueError, match="features='plain' instead of 'custom'"):
        model.predict(graphs)
