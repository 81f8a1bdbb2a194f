import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from sklearn.datasets import load_sample_image

import vgcn
from tests.synthetic_images import make_blob_image
from tests.training.helpers import make_sampler
from vgcn import nn
from vgcn.augmentation.distort import Distortion
from vgcn.augmentation.symmetry import (
    apply_blur,
    apply_colour_jitter,
    apply_dihedral_transform,
    apply_translation,
)
from vgcn.features.blocks import MIRROR_X, MIRROR_Y, SWAP_AXES
from vgcn.graphs.fingerprint import DatasetFingerprint
from vgcn.nn.hardware import Hardware
from vgcn.nn.registry import MODELS
from vgcn.settings.training import Recipe
from vgcn.training.trainer import Trainer


@pytest.mark.parametrize("symmetry", range(8))
@pytest.mark.parametrize("features", ["plain", "rich"])
def test_dihedral_transform_matches_transformed_image(symmetry, features):
    def transform_array(array):
        array = array.swapaxes(0, 1) if symmetry & SWAP_AXES else array
        return array[:: -1 if symmetry & MIRROR_Y else 1, :: -1 if symmetry & MIRROR_X else 1]

    image = make_blob_image(18, 27)
    graphs = vgcn.images_to_graphs([image], None, 20, features=features, keep_labels=True)
    batch = nn.collate(graphs, np.array([0]))
    apply_dihedral_transform(batch, graphs.layout, np.array([symmetry]))
    expected = vgcn.image_to_graph(
        transform_array(image), labels=transform_array(graphs[0].labels), features=features
    )
    np.testing.assert_allclose(batch.x, expected.x, atol=1e-5)
    np.testing.assert_allclose(batch.pos, expected.pos, atol=1e-5)
    assert batch.extents.tolist() == [list(expected.shape[::-1])]


def test_translation_matches_translated_image():
    image = make_blob_image(20, 30)
    labels = np.pad(vgcn.segment(make_blob_image(10, 10), 9), [(2, 8), (9, 11)], constant_values=-1)
    graph = vgcn.image_to_graph(image, labels=labels, features="rich")
    batch = nn.collate(vgcn.GraphSet.of(graph), np.array([0]))
    apply_translation(batch, graph.layout, np.array([[-0.1, 0.2]], np.float32))
    image, labels = (np.roll(array, (4, -3), (0, 1)) for array in (image, labels))
    expected = vgcn.image_to_graph(image, labels=labels, features="rich")
    np.testing.assert_allclose(batch.x, expected.x, atol=1e-5)
    np.testing.assert_allclose(batch.pos, expected.pos, atol=1e-5)


@pytest.mark.parametrize("features", ["plain", "rich"])
def test_colour_jitter_matches_jittered_image(features):
    image = make_blob_image(18, 27) / 400
    gains = np.array([[1.2, 0.8, 1]])
    offsets = np.array([[0, 0.1, 0.2]])
    graphs = vgcn.images_to_graphs([image], None, 20, features=features, keep_labels=True)
    batch = nn.collate(graphs, np.array([0]))
    apply_colour_jitter(batch, graphs.layout, gains, offsets)
    expected = vgcn.image_to_graph(
        gains * image + offsets, labels=graphs[0].labels, features=features
    )
    np.testing.assert_allclose(batch.x, expected.x, atol=1e-4)


def test_blur_approximates_resampled_image():
    image = Image.fromarray(load_sample_image("china.jpg")[100:300, 100:300])
    graphs = vgcn.images_to_graphs([image], None, 100, features="rich", keep_labels=True)
    blurred = image.reduce(2).resize(image.size)
    expected = vgcn.image_to_graph(blurred, labels=graphs[0].labels, features="rich").x
    batch = nn.collate(graphs, np.array([0]))
    apply_blur(batch, graphs.layout, np.ones(1))
    assert abs(batch.x.numpy() - expected).mean() < 0.7 * abs(graphs[0].x - expected).mean()


def test_dihedral_fallback_matches_kernel():
    graphs = vgcn.images_to_graphs([make_blob_image(18, 27)] * 8, None, 20, features="rich")
    fused = nn.collate(graphs, np.arange(8))
    fallback = nn.collate(graphs, np.arange(8), torch.tensor(graphs.arrays.x, dtype=torch.float64))
    for batch in fused, fallback:
        apply_dihedral_transform(batch, graphs.layout, np.arange(8))
    np.testing.assert_allclose(fused.x, fallback.x, atol=1e-6)


@pytest.mark.parametrize("features", ["plain", "rich"])
def test_epoch_has_no_device_to_host_transfer(features):
    """The meta device has no data, so any tensor left on the host, or read back, is an error."""
    graphs = vgcn.images_to_graphs([make_blob_image(40, 40)] * 40, None, 16, features=features)
    y = np.arange(40)
    architecture, recipe = MODELS["vgcn-geo"].make_hyperparameters(
        DatasetFingerprint(40, graphs.layout, 16, 1600), "balanced"
    )
    hardware = Hardware(torch.device("meta"), torch.bfloat16)
    network = nn.Geo(graphs.num_features, 2, **architecture).to(hardware.device)
    sampler = make_sampler(graphs, y % 2, recipe, range(8), device=hardware.device)
    assert Trainer(network, sampler, hardware).run_steps(0).is_meta
    assert all(batch.x.is_meta for batch, _ in sampler.iter_batches(0))


def test_warp_matches_scipy():
    image = make_blob_image(20, 30, 1)
    distortion = Distortion.sample_parameters(1, Recipe(), np.random.default_rng(0))
    distortion.parameters[0] = (0.1, -0.05, 0.3, 1.1, 0.5, 0, 0, 0)
    cos, sin = 1.1 * np.cos(0.3), 1.1 * np.sin(0.3)
    matrix, centre = np.array([[cos, sin], [-sin, cos]]), np.array([9.5, 14.5])
    offset = centre + (-1, 3) - matrix @ centre  # noqa: RUF005
    expected = ndimage.affine_transform(
        image[..., 0] * 128.5, matrix, offset, order=1, mode="nearest"
    )
    np.testing.assert_allclose(distortion(image[None], 0)[0, ..., 0], expected, atol=1)


def test_rare_classes_are_oversampled():
    y = np.repeat([0, 1], [192, 8])
    graphs = vgcn.images_to_graphs(np.zeros((200, 1, 1)))
    sampler = make_sampler(graphs, y, Recipe(balance=True, batch_size=50))
    sampled_indices = np.concatenate(sampler.list_batch_indices(0))
    assert np.bincount(y[sampled_indices]).tolist() == [192, 28]  # The geometric mean of 8 and 100.
    assert set(sampled_indices) == set(range(200))


def make_textures(rng, y):
    return np.stack([ndimage.gaussian_filter(rng.normal(0.5, 0.3, (24, 24)), 1 + k) for k in y])


def make_letters(rng, y):
    """Return randomly placed letters b and d. Mirroring keeps the distribution but swaps labels."""
    images = rng.uniform(0, 0.1, (len(y), 24, 24))
    for image, mirrored, (top, left) in zip(
        images, y, rng.integers(1, 9, (len(y), 2)), strict=True
    ):
        letter = np.zeros((14, 14))
        letter[:, :3] = letter[7:, :11] = 0.9
        image[top : top + 14, left : left + 14] += letter[:, ::-1] if mirrored else letter
    return images


def make_landscapes(rng, y):
    """Return textures that are brighter at the top (class 0) or at the bottom (class 1)."""
    slopes = np.linspace([1, 0.3], [0.3, 1], 24).T[y]
    return make_textures(rng, 0 * y) * slopes[:, :, None]


@pytest.mark.parametrize("count", [60, 400])
@pytest.mark.parametrize(
    ("make_images", "expected"),
    [(make_textures, list(range(8))), (make_landscapes, [0, MIRROR_X]), (make_letters, [0])],
)
def test_auto_flips_preserve_labels(make_images, expected, count):
    y = np.arange(count) % 2
    images = make_images(np.random.default_rng(0), y).clip(0, 1)
    model = vgcn.VGCNClassifier(epochs=1, random_state=0).fit(images, y)
    assert model.plan_.symmetries == expected


def test_digits_are_not_flipped():
    digits = vgcn.load_dataset("digits")
    model = vgcn.VGCNClassifier(epochs=1, random_state=0).fit(digits.images[:100], digits.y[:100])
    assert model.plan_.symmetries == [0]


def test_muon_update_is_nearly_orthogonal_and_preserves_norm():
    from vgcn.training.muon import Muon

    weight = torch.nn.Parameter(torch.randn(8, 40, generator=torch.manual_seed(0)))
    initial_weight = weight.detach().clone()
    weight.grad = torch.randn(8, 40) * torch.logspace(0, -1, 8)[:, None]
    Muon([weight], 0.01).step()
    singular_values = torch.linalg.svdvals(weight.detach() - initial_weight)
    assert singular_values[0] / singular_values[-1] < 2
    assert weight.norm().item() == pytest.approx(initial_weight.norm().item())
    assert (singular_values.norm() / initial_weight.norm()).item() == pytest.approx(0.01, rel=0.02)
    assert ((weight - initial_weight) * weight.grad).sum() < 0
