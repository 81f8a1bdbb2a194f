"""An instance model with a tiny random backbone."""

import numpy as np
import pytest
import torch

import vgcn
from tests.backbones.helpers import open_extractor
from tests.backbones.test_fine_tuning import run_mean_colours
from tests.synthetic_images import make_disc_image
from vgcn.nn import device_backbone
from vgcn.nn.models.graph_unet import GraphUNet
from vgcn.nn.tunable_backbone import TunableBackbone
from vgcn.training import data, fitting
from vgcn.training.fine_tuning import JointSegmenter
from vgcn.training.instance_sampler import InstanceSampler

OPTIONS = {"task": "instance", "epochs": 1, "batch_size": 2, "random_state": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(InstanceSampler, "step_count", 3)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_backbone_model_save_load_round_trip(tiny_backbone, fine_tune, tmp_path, backbone_calls):
    image, mask = make_disc_image(0)
    options = {"backbone": tiny_backbone, "fine_tune": fine_tune, "precision": "fp32"}
    model = vgcn.VGCNSegmenter(**options, **OPTIONS).fit(image, mask)
    is_changed = model.trained_.extractor.backbone != open_extractor(tiny_backbone).backbone
    assert is_changed == fine_tune
    model.save(tmp_path)
    loaded = vgcn.load_model(tmp_path, device="cpu", precision="fp32")
    backbone_calls.clear()
    np.testing.assert_array_equal(loaded.predict_proba(image), model.predict_proba(image))
    assert len(backbone_calls) == 2


def test_prediction_runs_the_backbone_on_the_device(tiny_backbone, monkeypatch, backbone_calls):
    image, mask = make_disc_image(0)
    monkeypatch.setattr(device_backbone, "BACKBONE_DEVICE_TYPES", ("cpu",))
    model = vgcn.VGCNSegmenter(backbone=tiny_backbone, **OPTIONS).fit(image, mask)
    backbone_calls.clear()
    model.predict_instances(image)
    device_backbone._attach_runner.cache_clear()
    device_backbone._open_runner.cache_clear()
    assert not backbone_calls


def test_nodes_get_patches_of_their_own_pixels(tiny_backbone, monkeypatch):
    """This holds in warped crops, in each of several windows, and in the flips of prediction."""
    correlations = []

    def record_correlation(x):
        correlations.append(np.corrcoef(x[:, 0].detach(), x[:, -1].detach())[0, 1])

    def check_features(network, sampler, *arguments, **keywords):
        x = next(sampler.iter_batches(0))[0].x
        if isinstance(network, JointSegmenter):
            assert len(network.windows) > 1
            x = network.compute_features(x)
        record_correlation(x)
        return []

    def check_input(network, batch):
        record_correlation(batch.x)
        return torch.zeros(len(batch.x), network.head.out_features)

    monkeypatch.setattr(fitting, "_train_network", check_features)
    monkeypatch.setattr(
        TunableBackbone, "forward", lambda *a: [x[:, :32] for x in run_mean_colours(*a)]
    )
    monkeypatch.setattr(
        "vgcn.backbones.extractor._run_backbone",
        lambda _, pixels, threads: run_mean_colours(None, [pixels])[0][:, :32].numpy(),
    )
    monkeypatch.setattr(data, "fit_pca_projection", lambda _, width: np.ones((33, width), "f4"))
    monkeypatch.setattr("vgcn.graphs.backbone_features.WINDOW_SIDE", 196)
    y, x = np.mgrid[:200, :170]
    image = (128 + 60 * np.sin(y / 11) + 60 * np.sin(x / 14 + 1)).astype(np.uint8)
    options = {"backbone": tiny_backbone, "fine_tune": True, "region_size": 4, "batch_size": 1}
    model = vgcn.VGCNSegmenter(**OPTIONS | options).fit(image, make_disc_image(0, image.shape)[1])
    monkeypatch.setattr(GraphUNet, "forward", check_input)
    model.plan_.recipe.__dict__["average_flips"] = True
    model.predict_instances(image)
    assert len(correlations) == 3 + 8
    assert min(correlations) > 0.85
