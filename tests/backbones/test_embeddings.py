"""A linear probe's predictions without regions, against those from graphs."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import vgcn
from tests.backbones.helpers import make_square_dataset
from tests.synthetic_images import make_blob_image
from vgcn.backbones.torch_program import TorchProgram
from vgcn.graphs import embeddings
from vgcn.graphs.builder import GraphBuilder
from vgcn.jobs.files import predict_files
from vgcn.nn import device_backbone

OPTIONS = {"n_segments": 16, "device": "cpu", "precision": "fp32", "random_state": 0}


@pytest.fixture(scope="module")
def model(tiny_backbone):
    images, y = make_square_dataset(12)
    estimator = vgcn.VGCNClassifier("vgcn-probe", backbone=tiny_backbone, **OPTIONS)
    return estimator.fit(images.repeat(4, axis=1).repeat(4, axis=2), y)


@pytest.fixture
def paths(tmp_path):
    """Files of several sizes and formats, of which those at 2 and 5 are invalid."""
    names = ["a.jpg", "b.png", "truncated.jpg", "large.jpg", "grey.jpg", "missing.jpg", "c.jpg"]
    for index, name in enumerate(names):
        shape = (400, 600) if name == "large.jpg" else (200 + index, 300)
        image = Image.fromarray(make_blob_image(*shape, seed=index))
        image.convert("L" if name == "grey.jpg" else "RGB").save(tmp_path / name)
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-300])
    (tmp_path / "missing.jpg").unlink()
    return [tmp_path / name for name in names]


def test_probe_builds_no_regions_and_matches_graphs(model, paths, monkeypatch):
    image = make_blob_image(100, 120)
    masked = np.ma.masked_array(image, np.indices(image.shape)[1] < 30)
    inputs = [paths[0], paths[3], paths[4], image / 255, masked]
    graphs = model.graphs(inputs)
    expected = model.assess(graphs)
    monkeypatch.delattr(GraphBuilder, "build_graphs")
    actual = model.assess(inputs)
    np.testing.assert_array_equal(model.transform(inputs), graphs.arrays.embeddings)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)
    np.testing.assert_array_equal(actual.unfamiliar, expected.unfamiliar)


@pytest.mark.parametrize("training_channels", [1, 3])
def test_grey_image_is_flagged_only_by_colour_model(tiny_backbone, training_channels, tmp_path):
    images, y = make_square_dataset(8)
    model = vgcn.VGCNClassifier("vgcn-probe", backbone=tiny_backbone, **OPTIONS)
    model.fit(images[..., :training_channels], y).trained_.embedding_ood_detector.threshold = 1e9
    model.save(tmp_path)
    inputs = [images[0, ..., 0], images[0, ..., :training_channels]]
    expected = [training_channels == 3, False]
    assert vgcn.load_model(tmp_path).assess(inputs).unfamiliar.tolist() == expected
    assert model.assess(model.graphs(inputs)).unfamiliar.tolist() == expected


def test_device_batches_match_cpu(model, paths, monkeypatch, request):
    def predict_rows():
        errors = {}
        return list(predict_files(model, paths, errors.__setitem__, {})), errors

    valid_paths = [paths[index] for index in (0, 1, 3, 4, 6)]
    (_, expected_errors), expected = predict_rows(), model.transform(valid_paths)
    request.getfixturevalue("cpu_as_device")
    monkeypatch.setattr(device_backbone, "MAX_BATCH_PIXELS", 3 * 224**2)
    monkeypatch.setattr(device_backbone.DeviceRunner, "_try_batch", None)  # The fallback.
    shapes, resize_rgb = [], embeddings.resize_rgb
    monkeypatch.setattr(
        embeddings, "resize_rgb", lambda x, out: shapes.append(x.shape[:2]) or resize_rgb(x, out)
    )
    rows, errors = predict_rows()
    assert [row.path for row in rows] == list(map(str, valid_paths))
    assert (errors, list(errors)) == (expected_errors, [2, 5])
    assert sorted(shapes) == [(200, 300), (200, 300), (201, 300), (204, 300), (206, 300)]
    np.testing.assert_allclose(model.transform(valid_paths), expected, atol=0.05)
    with pytest.raises(ValueError, match="None of the images"):
        model.assess_valid_images(paths[2:3], errors.__setitem__, {})


def test_device_keeps_small_working_size(tiny_backbone, cpu_as_device, paths, monkeypatch):
    model = vgcn.VGCNClassifier("vgcn-probe", backbone=tiny_backbone, **OPTIONS)
    model.fit(*make_square_dataset(8))
    shapes = []
    monkeypatch.setattr(embeddings, "resize_rgb", lambda x, out: shapes.append(x.shape[:2]))
    model.predict(paths[:1])
    assert shapes == [(50, 75)]  # About 64x64 pixels.


def test_whole_batch_shrinks_after_out_of_memory(model, cpu_as_device, monkeypatch, caplog):
    images, compute_rows = make_square_dataset(6)[0], TorchProgram.compute_rows
    expected = model.transform(images)

    def compute_small_batch(program, pixels):
        if len(pixels) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute_rows(program, pixels)

    monkeypatch.setattr(TorchProgram, "compute_rows", compute_small_batch)
    np.testing.assert_allclose(model.transform(images), expected, atol=0.01)
    assert caplog.messages[-1].endswith("in batches of 3.")


@pytest.mark.parametrize(
    "code",
    [
        "import vgcn; print(*vgcn.load_model(sys.argv[2]).predict(sys.argv[3:]))",
        "import runpy; runpy.run_module('vgcn', run_name='__main__')",
    ],
    ids=["python", "command"],
)
def test_saved_probe_predicts_without_pytorch(model, paths, tmp_path, code):
    model.save(tmp_path / "run")
    report = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    command = [sys.executable, "-c", f"{report}; {code}", "predict", tmp_path / "run", paths[0]]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert str(model.predict(paths[:1])[0]) in words
    assert words[-1] == "False"


def test_loaded_probe_explains_and_saves_like_fitted_one(model, tmp_path):
    image = make_square_dataset(1)[0][0]
    model.save(tmp_path / "first")
    loaded = vgcn.load_model(tmp_path / "first")
    np.testing.assert_allclose(
        loaded.explain(image).contributions, model.explain(image).contributions, atol=1e-6
    )
    loaded.save(tmp_path / "second")
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
