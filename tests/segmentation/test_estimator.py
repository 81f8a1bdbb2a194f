"""`VGCNSegmenter` on images and on node-labelled graphs."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import jaccard_score
from torch_geometric.nn import SAGEConv

import vgcn
from tests.synthetic_images import make_patch_dataset, make_patch_image
from vgcn.training.checkpoint import Checkpoint

FAST_OPTIONS = {"preset": "fast", "epochs": 2, "precision": "fp32", "random_state": 0}


@pytest.fixture(scope="module")
def fitted():
    images, masks = make_patch_dataset(3)
    return vgcn.VGCNSegmenter(**FAST_OPTIONS).fit(images, [10 * mask + 5 for mask in masks])


@pytest.fixture(scope="module")
def labelled_graphs():
    images, masks = make_patch_dataset(4)
    return vgcn.images_to_graphs(images, annotations=masks, region_size=4, features="rich")


class NodeClassifier(torch.nn.Module):
    def __init__(self, feature_count, class_count):
        super().__init__()
        self.conv = SAGEConv(feature_count, 32)
        self.head = torch.nn.Linear(32, class_count)

    def forward(self, data):
        return self.head(self.conv(data.x, data.edge_index).relu())


def test_predictions_use_the_mask_values(fitted):
    image, mask = make_patch_image(10, 90, 70)
    predicted, probabilities = fitted.predict(image), fitted.predict_proba(image)
    assert fitted.classes_.tolist() == [5, 15, 25]
    assert np.mean(predicted == 10 * mask + 5) > 0.95
    np.testing.assert_array_equal(fitted.classes_[probabilities.argmax(2)], predicted)
    np.testing.assert_allclose(probabilities.sum(2), 1, atol=1e-5)


def test_score_matches_scikit_learn_on_labelled_pixels(fitted):
    images, masks = make_patch_dataset(2, 20)
    labels = [10 * np.roll(mask, 5, axis=1) + 5 for mask in masks]
    labels[0][:20] = -1
    predicted, truth = np.ravel([fitted.predict(image) for image in images]), np.ravel(labels)
    expected = jaccard_score(truth[truth >= 0], predicted[truth >= 0], average="macro")
    assert fitted.score(images, labels) == pytest.approx(expected)


def test_labelled_pixels_outside_the_mask_count_as_errors(fitted):
    image, mask = make_patch_image(3)
    truth, is_mapped = 10 * mask + 5, np.indices(mask.shape)[1] < 32
    predicted = fitted.predict(image, mask=is_mapped).filled(0)
    expected = jaccard_score(truth.ravel(), predicted.ravel(), labels=[5, 15, 25], average="macro")
    assert expected < 0.7
    assert fitted.score(image, truth, mask=is_mapped) == pytest.approx(expected)


def test_invalid_pixels_get_no_class(fitted):
    image = np.ma.masked_array(make_patch_image(0)[0])
    image[:10] = np.ma.masked
    assert fitted.predict(image).mask.sum(axis=1).tolist() == [64] * 10 + [0] * 38
    assert not fitted.predict_proba(image)[:10].any()


def test_map_flags_the_part_of_an_image_that_is_out_of_distribution(fitted, tmp_path):
    image, _ = make_patch_image(7, 96, 192)
    assert fitted.map(image).unfamiliar_share() == 0
    image[:, 96:] = np.random.default_rng(0).integers(0, 256, (96, 96, 3))
    fitted.save(tmp_path)
    class_map = vgcn.load_model(tmp_path).map(image)
    flags = class_map.unfamiliar[class_map.regions()]
    assert flags[:, :60].mean() == 0
    assert flags[:, 130:].mean() == 1


def test_saved_model_has_the_same_plan_and_predictions(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded, image = vgcn.load_model(tmp_path, precision="fp32"), make_patch_image(5)[0]
    assert (type(loaded), loaded.legend_) == (vgcn.VGCNSegmenter, fitted.legend_)
    assert loaded.plan_ == fitted.plan_
    np.testing.assert_array_equal(loaded.predict_proba(image), fitted.predict_proba(image))


def test_scribbles_select_kernel_ridge_regression(tmp_path):
    image, mask = make_patch_image(0, 96, 96)
    scribbles = np.full_like(mask, -1)
    scribbles[10::30, 8:88] = mask[10::30, 8:88]
    model = vgcn.VGCNSegmenter(random_state=0).fit(image, scribbles)
    assert (model.plan_.model, model.history_) == ("vgcn-hops", [])
    assert np.mean(model.predict(image) == mask) > 0.95
    model.save(tmp_path)
    np.testing.assert_array_equal(
        vgcn.load_model(tmp_path).predict_proba(image), model.predict_proba(image)
    )
    deep_model = vgcn.VGCNSegmenter(**FAST_OPTIONS).fit(image, scribbles)
    assert deep_model.plan_.model == "vgcn-unet"
    assert np.mean(deep_model.predict(image) == mask) > 0.9


def test_resumed_training_ends_with_the_same_weights(fitted, tmp_path, monkeypatch):
    images, masks = make_patch_dataset(3)
    masks, save = [10 * mask + 5 for mask in masks], Checkpoint.save

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            clone(fitted).fit(images, masks, checkpoint=tmp_path / "c.safetensors")
    resumed = clone(fitted).fit(images, masks, checkpoint=tmp_path / "c.safetensors")
    torch.testing.assert_close(resumed.network_.state_dict(), fitted.network_.state_dict())


@pytest.mark.parametrize("options", [FAST_OPTIONS, {"model": "vgcn-hops"}])
def test_model_of_a_graph_set_predicts_nodes_and_images(labelled_graphs, options):
    model = vgcn.VGCNSegmenter(**options).fit(labelled_graphs)
    image, mask = make_patch_image(10)
    graph = vgcn.image_to_graph(image, settings=model.settings_)
    assert np.mean(model.predict(graph) == graph.targets(mask).argmax(axis=1)) > 0.95
    assert np.mean(model.predict(image) == mask) > 0.93
    assert model.score(labelled_graphs) > 0.85


@pytest.mark.parametrize("uses_graphs", [False, True])
def test_custom_network_is_trained_and_saved(labelled_graphs, uses_graphs, tmp_path):
    data = (labelled_graphs,) if uses_graphs else make_patch_dataset(3)
    options = FAST_OPTIONS | {"epochs": 4, "learning_rate": 0.03}
    model = vgcn.VGCNSegmenter(model=NodeClassifier, **options).fit(*data)
    image, mask = make_patch_image(10)
    assert np.mean(model.predict(image) == mask) > 0.9
    model.save(tmp_path)
    loaded = vgcn.load_model(tmp_path, model=NodeClassifier, precision="fp32")
    np.testing.assert_array_equal(loaded.predict_proba(image), model.predict_proba(image))


def test_graph_set_without_node_labels_is_rejected():
    graphs = vgcn.images_to_graphs(make_patch_dataset(2)[0])
    with pytest.raises(ValueError, match="must bring its node labels"):
        vgcn.VGCNSegmenter().fit(graphs)
