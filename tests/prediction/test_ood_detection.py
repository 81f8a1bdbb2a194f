"""Out-of-distribution detection, and the checks on a model file that is loaded."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy.spatial.distance import cdist

import vgcn
from tests.synthetic_images import make_blob_image, make_striped_image
from tests.test_released import FORMAT_1_DIRECTORY, IMAGES
from vgcn.prediction import ood_detection

TILE_SIZE = 32


def make_tiles(count, first_seed=0):
    periods = np.random.default_rng(first_seed).uniform(0, 2, count) + np.arange(count) % 2 * 8 + 4
    images = [
        make_striped_image(TILE_SIZE, TILE_SIZE, period, first_seed + i)
        for i, period in enumerate(periods)
    ]
    return images, np.array(["fine", "coarse"])[np.arange(count) % 2]


@pytest.fixture(scope="module")
def classifier():
    return vgcn.VGCNClassifier(n_segments=16, epochs=6, random_state=0).fit(*make_tiles(300))


def test_in_distribution_images_are_not_flagged(classifier):
    images, y = make_tiles(400, 1000)
    probabilities, unfamiliar = classifier.assess(images)
    assert unfamiliar.mean() <= 0.04
    assert (classifier.classes_[probabilities.argmax(1)] == y).mean() > 0.9
    assert np.median(probabilities.max(1)) > 0.9


def test_ood_images_are_flagged_with_low_confidence(classifier):
    rng, shape = np.random.default_rng(0), (TILE_SIZE, TILE_SIZE, 3)
    images = [np.full(shape, colour, np.uint8) for colour in (0, 255, (0, 255, 0), (180, 110, 160))]
    images += [rng.integers(256, size=shape, dtype=np.uint8), make_blob_image(TILE_SIZE, TILE_SIZE)]
    images += [np.asarray(Image.fromarray(image).convert("L")) for image in make_tiles(2)[0]]
    probabilities, unfamiliar = classifier.assess(images)
    assert unfamiliar.all()
    assert probabilities.max() <= 0.625
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(classifier.predict_proba(images), probabilities)


def test_grey_is_ood_only_if_absent_from_training():
    images = [make_blob_image(16, 16, seed=seed) for seed in range(120)]
    grey = [image[..., 1] for image in images]
    model = vgcn.VGCNClassifier(n_segments=9, epochs=1, random_state=0)
    assert model.fit(images[:100], np.arange(100) % 2).assess(grey[100:]).unfamiliar.all()
    model.fit(images[:50] + grey[50:100], np.arange(100) % 2)
    assert model.assess(grey[100:]).unfamiliar.mean() < 0.2


def test_class_in_a_single_group_does_not_inflate_threshold():
    images = make_tiles(150)[0] + [image[..., ::-1] // 2 for image in make_tiles(50, 500)[0]]
    graphs = vgcn.images_to_graphs(images, np.arange(200) // 150, 16, features="rich")
    grouped = replace(graphs, groups=(np.arange(200) // 50).tolist())
    grouped_detector, ungrouped_detector = (
        ood_detection.OODDetector.fit(graph_set, np.arange(200), 0)
        for graph_set in (grouped, graphs)
    )
    assert (
        ungrouped_detector.threshold
        < grouped_detector.threshold
        < 1.5 * ungrouped_detector.threshold
    )


def test_distance_matches_scipy_mahalanobis():
    rng = np.random.default_rng(0)
    descriptors = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5)) + 3
    inverse = np.linalg.inv(np.cov(descriptors.T, bias=True))
    expected = cdist(descriptors, descriptors.mean(0)[None], "mahalanobis", VI=inverse)[:, 0]
    np.testing.assert_allclose(
        ood_detection._compute_distances(
            descriptors, *ood_detection._fit_whitening(descriptors, 0)
        ),
        expected,
    )


def test_descriptor_is_feature_mean_and_log_std(classifier):
    graphs = classifier.graphs(
        [make_blob_image(TILE_SIZE, TILE_SIZE, seed=seed) for seed in range(3)]
    )
    descriptors, grey = ood_detection.OODDetector._compute_descriptors(
        graphs, np.array([2]), np.array([0, 7])
    )
    x = graphs[2].x.astype(np.float64)
    chroma_std = (x[:, [0, 2]] - x[:, [1]]).std(0)
    expected = np.r_[
        x[:, [0, 7]].mean(0), np.log(x[:, [0, 7]].std(0) + 1e-4), np.log(chroma_std + 1e-3)
    ]
    np.testing.assert_allclose(descriptors[0], expected, atol=1e-5)
    assert not grey.any()


def test_small_training_set_gives_usable_threshold():
    model = vgcn.VGCNClassifier(n_segments=16, epochs=1, random_state=0).fit(*make_tiles(16))
    assert model.assess(make_tiles(100, 1000)[0]).unfamiliar.mean() < 0.1
    assert model.assess([make_blob_image(TILE_SIZE, TILE_SIZE)]).unfamiliar.all()


def test_old_model_format_has_no_detector(tmp_path):
    vgcn.load_model(FORMAT_1_DIRECTORY / "vgcn-geo.safetensors").save(tmp_path)
    assert vgcn.load_model(tmp_path).assess(IMAGES).unfamiliar is None


def test_evaluate_excludes_training_images_using_only_the_model_file(
    classifier, tmp_path, vgcn_cli
):
    for index, (image, name) in enumerate(zip(*make_tiles(306), strict=True)):
        if index >= 290:
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / "data" / name / f"{index}.png")
    classifier.save(tmp_path / "run")
    # A split file from another run must be ignored.
    (tmp_path / "run" / "split.csv").write_text("fingerprint,split\n0x1,train\n")
    _, (result,) = vgcn_cli("evaluate", tmp_path / "run", tmp_path / "data", "--json")
    assert (result["images"], result["left_out"]) == (6, 10)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda _, header: header.update(symmetries=[0, 8]), "symmetries"),
        (lambda _, header: header.update(symmetries=[]), "symmetries"),
        (lambda _, header: header.update(symmetries=[0.0]), "symmetries"),
        (lambda _, header: header.update(temperature=0), "temperature"),
        (lambda _, header: header.update(temperature=np.nan), "temperature"),
        (lambda _, header: header.update(classes=["a", "a"]), "classes"),
        (lambda _, header: header["architecture"].update(stages=[[10**6, 3]]), "architecture"),
        (lambda _, header: header["settings"].update(features="plain"), "features"),
        (lambda _, header: header["input"]["pixel_format"].update(channels=1), "features"),
        (lambda _, header: header["input"]["pixel_format"].update(tile=[0, 5]), "tile"),
        (lambda arrays, _: arrays["network/head.weight"][:1, :1].fill(np.nan), "finite"),
        (lambda arrays, _: arrays["network/norms.0.running_var"].fill(-1), "negative"),
        (lambda arrays, _: arrays["familiarity/columns"].fill(99), "familiarity"),
        (
            lambda arrays, _: [array.fill(0) for name, array in arrays.items() if "convs" in name],
            "zero",
        ),
        (lambda _, header: header.update(format_version=3), "checksum"),
    ],
)
def test_corrupt_model_is_rejected(classifier, tmp_path, corrupt, cause):
    classifier.save(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        header = json.loads(file.metadata()["vgcn"]) | {"format_version": 2}  # It has no checksum.
        arrays = {name: file.get_tensor(name).copy() for name in file.offset_keys()}
    corrupt(arrays, header)
    save_file(arrays, tmp_path / "model.safetensors", {"vgcn": json.dumps(header)})
    with pytest.raises(ValueError, match=rf"model\.safetensors is damaged.*{cause}"):
        vgcn.load_model(tmp_path)


@pytest.mark.parametrize("name", [None, "vgcn-geo", "vgcn-gat", "vgcn-gcn"])
def test_half_zeroed_model_file_is_rejected(classifier, tmp_path, name):
    classifier.save(tmp_path)
    path = tmp_path / "model.safetensors"
    contents = (FORMAT_1_DIRECTORY / f"{name}.safetensors" if name else path).read_bytes()
    path.write_bytes(contents[: len(contents) // 2].ljust(len(contents), b"\0"))
    with pytest.raises(ValueError, match="is damaged"):
        vgcn.load_model(path)
