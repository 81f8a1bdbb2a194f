"""Tests of value range inference for single images, graph sets and prediction."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import vgcn
from tests.synthetic_images import make_blob_image, make_striped_image, write_scene

LABELS = np.arange(60) % 2
TILES = np.stack(
    [make_striped_image(24, 24, 6 + 6 * label, seed) for seed, label in enumerate(LABELS)]
)


def fit_classifier(images, **options):
    options = {"n_segments": 16, "epochs": 12, "precision": "fp32", "random_state": 0} | options
    return vgcn.VGCNClassifier(**options).fit(images, LABELS)


@pytest.fixture(scope="module")
def models():
    return {
        "uint8": fit_classifier(TILES),
        "12 bits": fit_classifier(TILES * np.uint16(16)),
        "16 bits": fit_classifier(TILES * np.uint16(256)),
        "floats to 255": fit_classifier(TILES + np.float32(0.25)),
        "reflectance": fit_classifier(TILES * np.int16(4) + np.int16(6000)),
    }


def compute_region_means(image, graph):
    planes = np.moveaxis(np.atleast_3d(image).astype(float), 2, 0)
    return np.transpose([ndimage.mean(p, graph.labels, range(graph.num_nodes)) for p in planes])


@pytest.mark.parametrize("side", [28, 200])
@pytest.mark.parametrize(
    ("gain", "hot_value"),
    [(np.uint16(16), 10_000), (np.uint16(16), 65535), (1 / 255, 40), (1 / 255, -9999)],
)
def test_hot_pixel_affects_only_its_region(side, gain, hot_value):
    image = make_blob_image(side, side) * gain
    expected = vgcn.image_to_graph(image, 20)
    image[5, 7] = hot_value
    graph = vgcn.image_to_graph(image, 20)
    assert graph.settings.pixel_format == expected.settings.pixel_format
    assert (graph.labels == expected.labels).mean() > 0.95
    other_regions = np.arange(20) != graph.labels[5, 7]
    assert_allclose(graph.x[other_regions, :3], expected.x[other_regions, :3], atol=0.03)


def test_overshoot_preserves_value_range_and_means():
    image = (make_blob_image() / 255 - 0.1) * 1.2
    image += 0.06 * (image > 0.5)
    assert image.min() < -0.02 < 1.02 < image.max()
    graph = vgcn.image_to_graph(image, 20)
    assert graph.settings.pixel_format.value_ranges == (("float", 0, 1),)
    assert_allclose(graph.x[:, :3], compute_region_means(image, graph), atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "gains", "offsets"),
    [
        ("i2", [2], [5000]),
        ("f4", [1e-4] * 3, [0.02] * 3),
        ("f8", [0.05], [-60]),
        ("u2", [1, 3, 2, 40, 1], [300, 9000, 700, 500, 20_000]),
    ],
)
def test_measurements_are_stretched_with_linear_features(dtype, gains, offsets):
    uint8_image = make_blob_image(60, 60, len(gains))
    image = (uint8_image * np.array(gains) + offsets).astype(dtype)
    graph = vgcn.image_to_graph(image, 30, features="rich")
    assert np.ptp(graph.image, axis=(0, 1)).min() > 65535 / 3
    grid = vgcn.image_to_graph(uint8_image, 30, method="grid")
    errors = [
        (uint8_image - compute_region_means(uint8_image, g)[g.labels]).std() for g in (graph, grid)
    ]
    assert errors[0] < 0.6 * errors[1]
    ((_, black, white),) = graph.settings.pixel_format.value_ranges
    assert_allclose(
        graph.x[:, : len(gains)] * (white - black) + black,
        compute_region_means(image, graph),
        rtol=1e-4,
    )
    deviations = graph.x[:, graph.feature_names.index("deviation_1")] ** 2 * (white - black)
    expected_deviations = ndimage.standard_deviation(
        image[..., 0].astype(float), graph.labels, range(30)
    )
    assert_allclose(deviations, expected_deviations, rtol=5e-3)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_sparse_bright_signal_is_preserved(dtype):
    images = np.random.default_rng(0).normal(400, 30, (60, 64, 64)).astype(dtype)
    images[:, 30, 20:22] = np.where(LABELS, 30_000, 12_000)[:, None]
    graph = vgcn.image_to_graph(images[1], 16)
    ((_, _, white),) = graph.settings.pixel_format.value_ranges
    assert_allclose(graph.x[:, :1] * white, compute_region_means(images[1], graph), rtol=1e-3)
    assert graph.image[30, 20] == 65535 > np.quantile(graph.image, 0.999)
    assert fit_classifier(images).score(images, LABELS) == 1


def test_dark_image_graph_is_independent_of_dtype():
    dark = make_blob_image() // 6
    for converted in (dark / 255, dark.astype("f4"), dark.astype("i8"), dark * np.uint16(257)):
        assert_array_equal(vgcn.image_to_graph(converted).x, vgcn.image_to_graph(dark).x)


@pytest.mark.parametrize(
    "scale", [lambda t: (t - 0.45) / 0.225, lambda t: t * 255, lambda t: t / 30]
)
def test_transform_returns_unscaled_tensor_means(scale):
    tensor = scale(torch.from_numpy(make_blob_image()).permute(2, 0, 1) / 255)
    data = vgcn.ToVoronoiGraph(12, add_seg=True, add_img=True, add_edge_attr=True)(tensor)
    expected = torch.stack([tensor[:, data.seg[0] == i].mean(1) for i in range(12)])
    assert_allclose(data.x, expected, atol=1e-4 * float(tensor.max()))
    assert_allclose(
        data.edge_attr[:, 1],
        (expected[data.edge_index].diff(dim=0)[0]).norm(dim=1),
        atol=1e-3 * float(tensor.max()),
    )
    assert_array_equal(data.img[0], tensor)


@pytest.mark.parametrize(
    ("model_name", "gain"),
    [("uint8", np.uint16(gain)) for gain in (1, 4, 16, 64, 256, 257)]
    + [
        ("uint8", 1.0),
        ("floats to 255", 1 / 255),
        ("12 bits", np.uint16(256)),
        ("16 bits", 1 / 255),
    ],
)
def test_different_bit_depth_is_converted(models, model_name, gain):
    assert models[model_name].score(TILES * gain, LABELS) == 1
    assert_allclose(
        models[model_name].predict_proba(TILES * gain),
        models[model_name].predict_proba(TILES),
        atol=0.1,
    )


@pytest.mark.parametrize(
    ("model_name", "images", "value_range"),
    [
        ("16 bits", TILES * np.uint16(16), (0, 4095)),  # It might be a dark frame.
        ("uint8", TILES / 64 - 2, (-2, 2)),
        ("reflectance", (TILES * 4.0 + 6000) / 1e4, (0, 6.5535)),
        ("reflectance", TILES, (-1500, 14883.75)),
    ],
)
def test_range_mismatch_error_suggests_value_range(models, model_name, images, value_range):
    with pytest.raises(ValueError, match=r"Image 0 has .* values from .*value_range="):
        models[model_name].predict(images)
    assert_array_equal(models[model_name].predict(images, value_range=value_range), LABELS)


def test_ambiguous_bit_depth_raises():
    model = fit_classifier(
        (TILES * np.linspace(0.1, 1, 60)[:, None, None, None]).astype("u1"), epochs=1
    )
    with pytest.raises(ValueError, match="value_range="):
        model.predict(TILES[:1] * np.uint16(4))


def test_measurements_in_different_dtype_are_not_rescaled(models):
    assert models["reflectance"].score(TILES * 4.0 + 6000, LABELS) == 1


def test_cli_accepts_value_range(models, tmp_path, vgcn_cli):
    models["16 bits"].save(tmp_path / "run")
    for i in range(4):
        (tmp_path / "data" / str(LABELS[i])).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(tmp_path / "data" / str(LABELS[i]) / f"{i}.tif", TILES[i] * np.uint16(16))
    arguments = tmp_path / "run", tmp_path / "data"
    assert vgcn_cli("predict", *arguments)[0] == 1
    assert "--value-range" in vgcn_cli.errors
    _, rows = vgcn_cli("predict", *arguments, "--value-range", 0, 4095, "--json")
    assert [row["label"] for row in rows] == [0, 0, 1, 1]
    assert (
        vgcn_cli("evaluate", *arguments, "--value-range", 0, 4095, "--json")[1][0]["accuracy"] == 1
    )


def test_no_data_in_one_tile_does_not_affect_training(tmp_path):
    images = (TILES / 255).astype("f4")
    images[0, 3, 3] = -9999
    paths = [
        write_scene(tmp_path / f"{i}.tif", tile, nodata=-9999) for i, tile in enumerate(images)
    ]
    assert fit_classifier(paths).score(paths, LABELS) == 1


FILE_SPECS = st.tuples(
    st.sampled_from(
        [("u1", 1), ("u2", 1), ("u2", 16), ("u2", 257), ("i2", 16), ("f4", 1 / 250), ("f8", 1.1)]
    ),
    st.sampled_from([(24, 24), (24, 24), (23, 25), (9, 14), (40, 31)]),
    st.sampled_from([0, 0, 0.005, 0.3]),
    st.integers(0, 99),
)


@settings(max_examples=25)
@given(
    st.sampled_from(["uint8", "12 bits", "floats to 255"]),
    st.lists(FILE_SPECS, min_size=2, max_size=6),
)
def test_prediction_is_independent_of_batch_composition(
    models, tmp_path_factory, model_name, file_specs
):
    directory, paths = tmp_path_factory.mktemp("batch"), []
    for i, ((dtype, gain), shape, no_data_fraction, seed) in enumerate(file_specs):
        image = (make_striped_image(*shape, 6, seed) * float(gain)).astype(dtype)
        image[np.random.default_rng(seed).random(shape) < no_data_fraction] = 0
        paths.append(write_scene(directory / f"{i}.tif", image, nodata=0, crs=None))

    def predict_files(batch_paths):
        probabilities, errors = {}, {}
        try:
            graphs = models[model_name].graphs(batch_paths, on_error=errors.__setitem__)
            probabilities = dict(
                zip(graphs.paths, models[model_name].predict_proba(graphs).tolist(), strict=True)
            )
        except ValueError:
            assert len(errors) == len(batch_paths)
        return probabilities | {str(batch_paths[i]): message for i, message in errors.items()}

    batch_results = predict_files(paths)
    for path in paths:
        assert predict_files([path]) == {
            str(path): pytest.approx(batch_results[str(path)], abs=1e-5)
        }


def test_undeclared_no_data_border_is_excluded_from_stretch():
    image = np.pad(
        make_blob_image(60, 60, 1) * np.uint16(8) + np.uint16(22_000), [(0, 20), (0, 0), (0, 0)]
    )
    assert np.ptp(vgcn.image_to_graph(image).image[:60]) > 65535 / 3
