"""The object scores of runs, of ``evaluate`` and of ``score``."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import vgcn
from tests.synthetic_images import make_disc_image
from vgcn.annotations.load import as_annotated_dataset
from vgcn.graphs import crops
from vgcn.prediction import region_predictor
from vgcn.prediction.instance_metrics import score_instances
from vgcn.prediction.region_map import WindowPrediction
from vgcn.runs.evaluate import evaluate_maps
from vgcn.runs.segmentation import run_segmentation
from vgcn.training.instance_sampler import InstanceSampler

OPTIONS = {"epochs": 1, "batch_size": 2}


@pytest.fixture(autouse=True)
def threshold_model(monkeypatch):
    """Train for one step, and predict the bright areas. That merges the objects that touch."""

    def predict_objects(trained, image, box, *_):
        labels, count = ndimage.label(image.source.read_ranges(*box.ranges).pixels[..., 0] > 55)
        probabilities = np.eye(2, dtype=np.float32)[np.arange(count + 1).clip(max=1)]
        return WindowPrediction(labels, probabilities, None, [])

    monkeypatch.setattr(InstanceSampler, "step_count", 1)
    monkeypatch.setattr(region_predictor, "predict_objects", predict_objects)


def test_train_evaluate_and_score_agree_with_predict_instances(tmp_path, vgcn_cli):
    for seed, name in enumerate(["train/a", "train/b", "test/c"]):
        image, mask = make_disc_image(seed)
        for directory, pixels in (("images", image), ("masks", mask.astype(np.uint16))):
            (path := tmp_path / f"data/{directory}/{name}.png").parent.mkdir(0o777, True, True)
            Image.fromarray(pixels).save(path)
    data, run = tmp_path / "data", tmp_path / "run"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    summary = vgcn_cli("train", data, "-o", run, *flags, "--json")[1][0]
    model = vgcn.load_model(run)
    expected = score_instances(mask, model.predict_instances(image).label_map)
    assert 0 < expected["object_f1"] < 1
    assert {key: summary[f"test_{key}"] for key in expected} == expected
    assert model.score(image, mask) == expected["object_f1"]
    assert f"Object F1 {expected['object_f1']:.2%}" in vgcn_cli("evaluate", run, data)[1][0]
    report = (run / "report.html").read_text("utf-8")
    assert f"<h3>{expected['object_errors']['merged']} merged</h3>" in report


@pytest.mark.parametrize(("is_partial", "size"), [(False, None), (True, 100)])
def test_folds_count_each_object_once_across_tiles(tmp_path, monkeypatch, is_partial, size):
    monkeypatch.setattr(crops, "NETWORK_TILE_SIDE", 2 * crops.HALO + 20)
    mask = np.kron(np.arange(1, 65).reshape(8, 8), np.pad(np.ones((15, 15), int), 5))
    image = np.where(mask, 200, 30).astype(np.uint8)
    if is_partial:
        mask = np.where(mask % 2, mask, -1)
    model = vgcn.VGCNSegmenter(**OPTIONS, working_size=size)
    summary = run_segmentation(model, as_annotated_dataset(image, mask), tmp_path)
    count, (low, high) = 32 if is_partial else 64, summary["test_object_f1_interval"]
    assert summary["test_true_count"] == summary["test_predicted_count"] == count
    assert 0.5 < low < high == summary["test_object_f1"] == 1


def test_semantic_model_is_scored_by_its_components():
    image, mask = make_disc_image(0)
    model = vgcn.VGCNSegmenter(model="vgcn-hops", region_size=3).fit(image, mask > 0)
    image, mask = make_disc_image(1)
    dataset = as_annotated_dataset(image, mask, task="instance", legend=model.legend_)
    expected = score_instances(mask, model.predict_instances(image).label_map)
    assert evaluate_maps(model, dataset)["object_f1"] == expected["object_f1"]
    with pytest.raises(ValueError, match="first class is sky, not a background"):
        as_annotated_dataset(image, mask, task="instance", legend=vgcn.Legend(("sky", "road")))
