"""The commands on annotated data."""

import threading

import numpy as np
import pytest
import rasterio
import shapely
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import vgcn
from tests.synthetic_images import PATCH_COLOURS, make_patch_image, write_geojson, write_scene
from vgcn.annotations.load import has_annotations
from vgcn.prediction.region_predictor import RegionPredictor

FAST_ARGUMENTS = "--preset", "fast", "--epochs", 2, "--json"


@pytest.fixture
def data_directory(tmp_path):
    for index, split in enumerate(["train"] * 3 + ["test"] * 2):
        for kind, pixels in zip(("images", "masks"), make_patch_image(index), strict=True):
            (directory := tmp_path / "data" / kind / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("u1")).save(directory / f"{index}.png")
    return tmp_path / "data"


@pytest.mark.parametrize(("header", "expected"), [("label", False), ("note", True)])
def test_table_with_a_label_column_is_for_classification(tmp_path, header, expected):
    (tmp_path / "a.csv").write_text(f"path,mask,{header}\na.png,m.png,cat\n")
    assert has_annotations(tmp_path / "a.csv") == expected


def test_train_and_evaluate_on_masks_beside_images(data_directory, tmp_path, vgcn_cli):
    run, images, masks = tmp_path / "run", data_directory / "images", data_directory / "masks"
    status, (summary,) = vgcn_cli("train", data_directory, "-o", run, *FAST_ARGUMENTS)
    assert (status, summary["classes"], summary["learned_from_all"]) == (0, ["0", "1", "2"], False)
    assert 0.85 < summary["test_miou"] <= summary["possible_miou"]
    report = (run / "report.html").read_text()
    assert report.count("<img") == 2 * 3 + 1
    assert summary["plan"]["reasons"]["model"] in report
    _, (scores,) = vgcn_cli("evaluate", run, images, "--annotations", masks, "--json")
    assert scores["iou"] == pytest.approx(summary["iou"])
    _, lines = vgcn_cli("evaluate", run, images / "train", "--annotations", masks / "train")
    assert "trained on all of them" in lines[-1]
    error, _ = vgcn_cli("explain", run, images / "test/4.png", "-o", run / "a.png")
    assert "predict --map" in error


def test_small_images_are_mapped_concurrently_and_reported_in_order(
    data_directory, tmp_path, vgcn_cli, monkeypatch
):
    run, images = tmp_path / "run", data_directory / "images/train"
    vgcn_cli("train", data_directory, "-o", run, *FAST_ARGUMENTS)
    (images / "1-damaged.png").write_bytes(b"not an image")
    arguments = "predict", run, images, "--json", "--n-jobs"
    status, expected = vgcn_cli(*arguments, 1)
    assert (status, len(expected)) == (1, 3)

    barrier, map_image = threading.Barrier(2, timeout=60), RegionPredictor.map

    def map_in_pairs(model, path):
        barrier.wait()
        return map_image(model, path)

    monkeypatch.setattr(RegionPredictor, "map", map_in_pairs)
    thread_count = torch.get_num_threads()
    assert vgcn_cli(*arguments, 2) == (1, expected)
    assert "1-damaged.png" in vgcn_cli.errors
    assert torch.get_num_threads() == thread_count


def test_train_and_evaluate_on_a_graph_file(data_directory, tmp_path, vgcn_cli):
    run, graphs = tmp_path / "run", tmp_path / "graphs.safetensors"
    assert vgcn_cli("graph", data_directory, "-o", graphs, "--region-size", 4)[0] == 0
    status, (summary,) = vgcn_cli("train", graphs, "-o", run, "--folds", 2, *FAST_ARGUMENTS)
    assert (status, summary["images"]["test"], summary["cv_group_count"]) == (0, 2, 3)
    assert 0.8 < summary["test_miou"] <= summary["possible_miou"]
    assert vgcn_cli("evaluate", run, graphs, "--json")[1][0]["iou"] == pytest.approx(summary["iou"])
    image, mask = make_patch_image(9)
    assert np.mean(vgcn.load_model(run).predict(image).astype(int) == mask) > 0.9


def test_too_few_shapes_give_a_map_without_a_score(tmp_path, vgcn_cli):
    mask = np.indices((48, 64))[1] // 32
    path = write_scene(tmp_path / "scene.tif", PATCH_COLOURS[mask].astype(np.uint8))
    boxes = [
        (name, shapely.box(500_050 + left, 4_599_700, 500_200 + left, 4_599_900))
        for name, left in (("<crop>", 0), ("water", 350))
    ]
    shapes, run = write_geojson(tmp_path / "a.geojson", boxes, "EPSG:32632"), tmp_path / "run"
    status, lines = vgcn_cli("train", path, "-o", run, "--annotations", shapes)
    assert (status, lines[5][:20]) == (0, "Nothing was measured")
    assert "<crop>" not in (run / "report.html").read_text()
    assert vgcn_cli("predict", run, path, "--map", tmp_path / "map.tif")[0] == 0
    with rasterio.open(tmp_path / "map.tif") as mapped, rasterio.open(path) as original:
        assert (mapped.transform, mapped.crs) == (original.transform, original.crs)
        assert np.mean(mapped.read(1) == mask) > 0.95


def test_scribble_demo_maps_the_photo(tmp_path, vgcn_cli):
    status, (summary,) = vgcn_cli("demo", "strokes", "-o", tmp_path, "--json")
    assert (status, summary["classes"]) == (0, ["lake", "sky", "tower", "trees"])
    assert Image.open(summary["picture"]).width == 1000
    classes = vgcn.load_model(tmp_path).predict(load_sample_image("china.jpg"))
    sampled = classes[[20, 150, 290, 415], [500, 230, 500, 450]]
    assert sampled.tolist() == ["sky", "tower", "lake", "trees"]


def test_map_of_a_classifier_is_scored_against_annotations(tmp_path, vgcn_cli):
    y, rng = np.arange(40) % 2, np.random.default_rng(0)
    tiles = (PATCH_COLOURS[y][:, None, None] + rng.normal(0, 9, (40, 12, 12, 3))).astype(np.uint8)
    names = np.array(["crop", "water"])
    vgcn.VGCNClassifier(epochs=15, random_state=0).fit(tiles, names[y]).save(tmp_path)
    Image.fromarray(np.hstack(tiles[[0, 2, 4, 1, 3, 5]])).save(tmp_path / "a.png")
    boxes = [("crop", shapely.box(0, 0, 20, 12)), ("water", shapely.box(52, 0, 72, 12))]
    options = "--annotations", write_geojson(tmp_path / "a.geojson", boxes), "--level", 0, "--json"
    _, (scores,) = vgcn_cli("evaluate", tmp_path, tmp_path / "a.png", *options)
    assert (scores["miou"], scores["pixels"]) == (1, {"crop": 240, "water": 240})
