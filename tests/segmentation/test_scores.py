"""The accuracy assessment of maps, and the labels that `evaluate` excludes from it."""

import numpy as np
import pytest
import shapely
from PIL import Image
from scipy.stats import beta
from sklearn.metrics import confusion_matrix, jaccard_score, precision_score, recall_score

import vgcn
from tests.synthetic_images import (
    PATCH_COLOURS,
    make_patch_dataset,
    make_patch_image,
    write_geojson,
    write_scene,
)
from vgcn.annotations.load import as_annotated_dataset
from vgcn.graphs.windows import TiledImage
from vgcn.reports.area_estimates import estimate_areas
from vgcn.reports.segmentation_scores import compute_bootstrap_intervals
from vgcn.runs.evaluate import evaluate_classifier, evaluate_maps
from vgcn.runs.segmentation import run_segmentation

OPTIONS = {"model": "vgcn-hops", "backbone": "none", "region_size": 8, "random_state": 0}
HALVES = np.indices((96, 128))[1] // 64  # Crop on the left, and water on the right.


def make_halves_image(seed=0):
    noise = np.random.default_rng(seed).normal(0, 9, (*HALVES.shape, 3))
    return (PATCH_COLOURS[HALVES] + noise).astype(np.uint8)


def write_scene_shapes(path, named_shapes):
    """Write shapes that are given in the pixels of `write_scene`."""
    projected = [
        (name, shapely.transform(shape, lambda xy: xy * (10, -10) + (500_000, 4_600_000)))
        for name, shape in named_shapes
    ]
    return write_geojson(path, projected, "EPSG:32632")


def make_boxes(top):
    lefts = 4, 24, 44, 72, 92, 112
    return [("crop" if x < 64 else "water", shapely.box(x, top, x + 10, top + 10)) for x in lefts]


@pytest.fixture(scope="module")
def scene_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private")
    scene = write_scene(directory / "scene.tif", make_halves_image())
    shapes = write_scene_shapes(directory / "train.geojson", make_boxes(4))
    vgcn.VGCNSegmenter(**OPTIONS).fit(scene, shapes).save(directory)
    assert b"private" not in (directory / "model.safetensors").read_bytes()
    return vgcn.load_model(directory)


def evaluate_shapes(model, image, named_shapes, directory):
    scene = write_scene(directory / "scene.tif", image)
    shapes = write_scene_shapes(directory / "test.geojson", named_shapes)
    return evaluate_maps(model, as_annotated_dataset(scene, shapes, legend=model.legend_))


def test_area_estimates_match_the_example_of_olofsson_2014():
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    hectares = 0.09 * np.array([200_000, 150_000, 3_200_000, 6_450_000])
    estimates = estimate_areas(counts.T, hectares)
    expected = [(21_158, 6_158), (11_686, 3_756), (285_770, 15_510), (581_386, 16_282)]
    np.testing.assert_allclose(estimates["area"], expected, atol=1)
    precision = [[0.88, 0.07], [0.73, 0.10], [0.93, 0.04], [0.96, 0.02]]
    assert estimates["precision"].round(2).tolist() == precision
    assert estimates["recall"][:, 0].round(2).tolist() == [0.75, 0.85, 0.93, 0.96]
    assert estimates["recall"][[0, 2], 1].round(2).tolist() == [0.21, 0.03]
    assert estimates["accuracy"].round(2).tolist() == [0.95, 0.02]


def test_interval_of_single_pixel_groups_is_the_jeffreys_interval():
    correct = (np.arange(200) < 170).astype(float)[:, None]
    interval = compute_bootstrap_intervals(correct, np.ones((200, 1)), correct)["accuracy"]
    np.testing.assert_allclose(interval, beta.ppf([0.025, 0.975], 170.5, 30.5), atol=0.005)


def test_interval_covers_the_true_iou_of_few_unequal_groups():
    """Each polygon is wholly wrong with a probability of 0.1, so each IoU is 0.9 / 1.1."""
    rng, hit_count = np.random.default_rng(0), 0
    for _ in range(200):
        labelled = np.eye(2)[np.arange(12) % 2] * rng.integers(20, 200, (12, 1))
        predicted = np.where(rng.random((12, 1)) < 0.1, labelled[:, ::-1], labelled)
        intervals = compute_bootstrap_intervals(
            np.minimum(labelled, predicted), labelled, predicted
        )
        hit_count += intervals["miou"][0] <= 0.9 / 1.1 <= intervals["miou"][1]
    assert hit_count >= 186


def test_scores_match_scikit_learn():
    model = vgcn.VGCNSegmenter(**OPTIONS).fit(*make_patch_image(0))
    images, masks = make_patch_dataset(6, 1)
    scores = evaluate_maps(model, as_annotated_dataset(images, masks))
    pair = np.ravel(masks), np.ravel([model.predict(image) for image in images])
    assert scores["confusion"] == confusion_matrix(*pair).tolist()
    for key, score in (
        ("iou", jaccard_score),
        ("precision", precision_score),
        ("recall", recall_score),
    ):
        assert [*scores[key].values()] == pytest.approx(score(*pair, average=None))
    assert (scores["group_count"], scores["left_out"]) == (6, 0)


def test_folds_share_graphs_and_find_the_mislabelled_polygon(tmp_path, monkeypatch):
    boxes, zooms, build_window = make_boxes(4) + make_boxes(40), [], TiledImage.build_window
    boxes[7] = "water", boxes[7][1]
    monkeypatch.setattr(
        TiledImage,
        "build_window",
        lambda self, *arguments: zooms.append(arguments[1]) or build_window(self, *arguments),
    )
    monkeypatch.setattr("vgcn.runs.segmentation.draw_worst_images", lambda *_: [])
    dataset = as_annotated_dataset(
        make_halves_image(), write_geojson(tmp_path / "a.geojson", boxes)
    )
    summary = run_segmentation(vgcn.VGCNSegmenter(**OPTIONS), dataset, tmp_path)
    assert len(zooms) == len(set(zooms))
    assert (summary["folds"], summary["test_group_count"]) == (5, 12)
    assert np.sum(summary["confusion"], axis=1).tolist() == [500, 700]
    assert summary["test_interval"][0] < summary["test_miou"] < summary["test_interval"][1]
    (row,) = (row for row in summary["contradicted"] if row["label"] == "water")
    assert (row["shape"], row["prediction"], row["held_out"]) == (7, "crop", True)
    assert boxes[7][1].intersects(shapely.Point(row["position"]))
    report = (tmp_path / "report.html").read_text()
    assert all(text in report for text in ("Confusion matrix", "Producer's accuracy", "<td>7</td>"))


def test_class_of_the_given_test_split_alone_is_learned(tmp_path):
    images, masks = make_patch_dataset(3)
    images[2][:24, :24], masks[2][:24, :24] = (250, 250, 0), 3
    dataset, model = as_annotated_dataset(images, masks), vgcn.VGCNSegmenter(**OPTIONS)
    dataset.splits = np.int8([0, 0, 2])
    summary = run_segmentation(model, dataset, tmp_path, folds=2)
    assert (summary["iou"]["3"], summary["learned_from_all"]) == (0, True)
    assert summary["cv_miou"] > summary["test_miou"]
    assert model.predict(images[2])[8, 8] == 3


def test_cross_validation_counts_labels_under_a_mask_as_errors(tmp_path):
    shapes = write_geojson(tmp_path / "a.geojson", make_boxes(4) + make_boxes(40))
    model = vgcn.VGCNSegmenter(mask=np.indices(HALVES.shape)[0] >= 9, **OPTIONS)
    dataset = as_annotated_dataset(make_halves_image(), shapes)
    assert run_segmentation(model, dataset, tmp_path, folds=2)["test_accuracy"] == 0.75


def test_class_on_invalid_pixels_is_reported(tmp_path, caplog):
    image = make_halves_image()
    image[64:] = 0
    scene = write_scene(tmp_path / "a.tif", image, nodata=0)
    boxes = [*make_boxes(4)[2:4], ("cloud", shapely.box(10, 80, 20, 90))]
    dataset = as_annotated_dataset(scene, write_scene_shapes(tmp_path / "a.geojson", boxes))
    summary = run_segmentation(vgcn.VGCNSegmenter(**OPTIONS), dataset, tmp_path)
    assert summary["untrained_classes"] == ["cloud"]
    assert "not learned: cloud" in caplog.text


@pytest.mark.parametrize("date_seed", [0, 1])
def test_only_polygons_on_training_labels_are_excluded(scene_model, tmp_path, date_seed):
    image = make_halves_image(date_seed)
    image[60:, : 60 * date_seed] = 20  # The second date is no near-duplicate.
    result = evaluate_shapes(scene_model, image, make_boxes(16), tmp_path)
    assert (result["seen_in_training"], result["on_training_ground"]) == (0, 0)
    assert (result["pixels"], result["group_count"]) == ({"crop": 300, "water": 300}, 6)
    result = evaluate_shapes(scene_model, image, make_boxes(12)[:2] + make_boxes(40), tmp_path)
    assert (result["pixels"], result["on_training_ground"]) == ({"crop": 300, "water": 300}, 1)
    assert evaluate_shapes(scene_model, image, make_boxes(4), tmp_path)["seen_in_training"] == 1


def test_points_are_single_pixels_and_adjust_the_areas(scene_model, tmp_path, vgcn_cli):
    rows = [(10, "crop")] * 3 + [(10, "water")] + [(100, "water")] * 4
    points = [(name, shapely.Point(x + 0.2, 30 + 8 * i)) for i, (x, name) in enumerate(rows)]
    result = evaluate_shapes(scene_model, make_halves_image(), points, tmp_path)
    assert (result["confusion"], result["group_count"]) == ([[3, 0], [1, 4]], 8)
    estimates = result["area_estimates"]
    assert estimates["mapped_area"]["crop"] == pytest.approx(61.44, rel=0.02)
    assert estimates["area"]["crop"] == pytest.approx([0.75 * 61.44, 1.96 * 61.44 / 4], rel=0.02)
    scene_model.save(tmp_path)
    arguments = tmp_path, tmp_path / "scene.tif", "--annotations", tmp_path / "test.geojson"
    assert "Mapped (ha)" in vgcn_cli("evaluate", *arguments)[1][-3]
    result = evaluate_shapes(scene_model, make_halves_image(), points[:5], tmp_path)
    assert result["area_estimates"]["undersampled_classes"] == ["water"]


def make_near_duplicate(image):
    resized = Image.fromarray(np.rot90(image)).resize([2 * side for side in image.shape[:2]])
    return (0.9 * np.asarray(resized) + 5).astype(np.uint8)


@pytest.mark.parametrize("uses_graphs", [False, True])
def test_segmenter_excludes_near_duplicates_of_its_images(uses_graphs):
    (images, masks), model = make_patch_dataset(6), vgcn.VGCNSegmenter(**OPTIONS)
    if uses_graphs:
        model.fit(vgcn.images_to_graphs(images[:3], annotations=masks[:3], region_size=8))
    else:
        model.fit(images[:3], masks[:3])
    images[1], masks[1] = (
        make_near_duplicate(images[1]),
        np.rot90(masks[1]).repeat(2, 0).repeat(2, 1),
    )
    result = evaluate_maps(model, as_annotated_dataset(images[1:], masks[1:]))
    assert (result["left_out"], result["images"]) == (2, 3)


def test_scribbles_of_a_rotated_training_image_are_excluded_from_its_mask():
    image, mask = make_patch_image(0)
    scribbles = np.where((np.arange(48) % 16 < 2)[:, None], mask, -1)
    model = vgcn.VGCNSegmenter(**OPTIONS).fit(image, scribbles)
    result = evaluate_maps(model, as_annotated_dataset(np.rot90(image), np.rot90(mask)))
    assert [*result["pixels"].values()] == np.bincount(mask[scribbles < 0]).tolist()


def test_classifier_excludes_near_duplicates_of_its_images():
    images, y = (
        np.stack([make_patch_image(seed, 64, 64)[0] for seed in range(30)]),
        np.arange(30) % 2,
    )
    model = vgcn.VGCNClassifier(epochs=1, backbone="none", random_state=0).fit(images[:20], y[:20])
    copies = (0.9 * images[:4, ::-1] + 5).astype(np.uint8)
    data = vgcn.Dataset(np.concatenate([copies, images[20:]])).labelled(y[:14])
    result = evaluate_classifier(model, data)
    assert (result["left_out"], result["images"]) == (4, 10)
