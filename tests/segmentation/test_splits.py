"""The groups, test split and folds of annotated images."""

from itertools import pairwise

import numpy as np
import pytest
import rasterio.features
import shapely
from rasterio.warp import transform
from sklearn.neighbors import KNeighborsClassifier

import vgcn
from tests.synthetic_images import make_blob_image, make_patch_dataset, write_geojson, write_scene
from vgcn.annotations.load import as_annotated_dataset
from vgcn.datasets.samples import EXCLUDED, TEST, TRAIN, VAL
from vgcn.io.footprints import find_overlapping_pairs
from vgcn.runs.segmentation import run_segmentation
from vgcn.training import loaded_images
from vgcn.training.annotation_splits import divide_dataset

CELL_SIDE = 12  # In pixels.
CELL_COUNT = 10  # Along each side of a scene.


def divide_images(dataset, fold_count=None, seed=0):
    loaded = loaded_images.load_images(dataset, vgcn.VGCNSegmenter()._make_request())
    return divide_dataset(loaded, None, fold_count, seed, 1)


def write_tile(path, pixels, top=0, left=0):
    corner = rasterio.Affine(10, 0, 500_000 + 10 * left, 0, -10, 4_600_000 - 10 * top)
    return write_scene(path, pixels, transform=corner)


def write_scene_boxes(path, boxes):
    """Write (class, left, top, right, bottom) in the pixels of `write_tile`."""
    shapes = [
        (
            name,
            shapely.box(500_000 + 10 * a, 4_600_000 - 10 * d, 500_000 + 10 * c, 4_600_000 - 10 * b),
        )
        for name, a, b, c, d in boxes
    ]
    return write_geojson(path, shapes, "EPSG:32632")


def read_labelled_pixels(dataset, image_mask):
    """Return the colours and the classes of the labelled pixels."""
    colours, classes = [], []
    for index in np.flatnonzero(image_mask):
        image = dataset.images[index]
        ranges = map(range, image.geometry.shape[:2])
        labels = dataset.annotations[index].rasterize_window(image.geometry, *ranges).labels
        colours.append(image.open().read().pixels[labels >= 0])
        classes.append(labels[labels >= 0])
    return np.concatenate(colours), np.concatenate(classes)


def make_memorisable_dataset(directory, seed):
    """Return randomly coloured cells with random labels, in a random mix of leaking forms."""
    rng, side = np.random.default_rng(seed), CELL_SIDE * CELL_COUNT
    image = rng.integers(256, size=(CELL_COUNT, CELL_COUNT, 3), dtype=np.uint8)
    image = image.repeat(CELL_SIDE, 0).repeat(CELL_SIDE, 1)
    tile_side, stride = [(120, 120), (30, 30), (60, 30), (28, 30)][seed % 4]
    mask, boxes = np.full((side, side), -1), []
    for top, left in CELL_SIDE * np.array([*np.ndindex(CELL_COUNT, CELL_COUNT)]) + 2:
        mask[top : top + 8, left : left + 8] = label = rng.integers(2)
        cut = [(0, 8), (0, 6, 8)][rng.integers(2)]  # One polygon, or two that touch on a tile.
        boxes += [(str(label), left + a, top, left + b, top + 8) for a, b in pairwise(cut)]
    shapes = write_scene_boxes(directory / "shapes.geojson", boxes)
    images, annotations = [], []
    # Only a shared file of shapes shows that one polygon continues across a gap.
    uses_shapes = stride > tile_side or rng.random() < 0.5
    for top in range(0, side - tile_side + 1, stride):
        for left in range(0, side - tile_side + 1, stride):
            window = np.s_[top : top + tile_side, left : left + tile_side]
            images.append(write_tile(directory / f"{top}_{left}.tif", image[window], top, left))
            annotations.append(shapes if uses_shapes else mask[window])
            for _ in range(rng.integers(4 if tile_side == side else 2)):
                turns, step, scale = rng.integers(4), rng.choice([-1, 1]), rng.integers(1, 3)
                for output, array in ((images, image), (annotations, mask)):
                    copy = np.rot90(array[window], turns)[::step]
                    output.append(copy.repeat(scale, 0).repeat(scale, 1))
    if uses_shapes:  # Give the copies shapes too, so that all name their classes alike.
        for index, copy in enumerate(annotations):
            if isinstance(copy, np.ndarray):
                outlines = rasterio.features.shapes(copy.astype(np.int16), copy >= 0)
                named = [(f"{k:.0f}", shapely.geometry.shape(item)) for item, k in outlines]
                annotations[index] = write_geojson(directory / f"{index}.geojson", named)
    return as_annotated_dataset(images, annotations)


@pytest.mark.parametrize("seed", range(12))
def test_nearest_neighbour_scores_at_chance_on_memorisable_labels(tmp_path, seed):
    division = divide_images(make_memorisable_dataset(tmp_path, seed), seed=seed)
    results, tested_colours = [], set()
    for fold in range(division.fold_count):
        train = division.select_training_data(fold)
        train_colours, y = read_labelled_pixels(train, train.in_split(TRAIN))
        colours, expected = read_labelled_pixels(*division.select_test_data(fold))
        assert not {*map(bytes, colours)} & {*map(bytes, train_colours)}
        tested_colours |= {*map(bytes, colours)}
        results.append(KNeighborsClassifier(1).fit(train_colours, y).predict(colours) == expected)
    assert len(tested_colours) == CELL_COUNT**2
    assert np.concatenate(results).mean() < 0.7


def test_run_scores_at_chance_on_memorisable_labels(tmp_path):
    model = vgcn.VGCNSegmenter(backbone="none", model="vgcn-hops", region_size=5)
    dataset = make_memorisable_dataset(tmp_path, 2)
    summary = run_segmentation(model, dataset, tmp_path, folds=2)
    assert summary["test_miou"] < 0.5 < 0.6 < model.score(dataset)


def test_shape_is_held_out_on_every_date_without_georeference(tmp_path):
    boxes = [("ab"[i % 2], shapely.box(10 * i, 0, 10 * i + 8, 8)) for i in range(10)]
    images = [make_blob_image(10, 100, seed=i) for i in range(6)]
    path = write_geojson(tmp_path / "a.geojson", boxes)
    division = divide_images(as_annotated_dataset(images, [path] * 6))
    assert division.method == "5-fold cross-validation by whole annotations"
    for fold in range(5):
        test = division.select_test_data(fold)[0]
        labels = [
            annotation.rasterize_window(image.geometry, range(10), range(100)).labels
            for image, annotation in zip(test.images, test.annotations, strict=True)
        ]
        assert len({array.tobytes() for array in labels}) == 1
        assert np.bincount(labels[0].ravel() + 1).tolist() == [872, 64, 64]


def test_wall_to_wall_polygons_are_grouped_by_class(tmp_path):
    boxes = [("aabb"[i % 4], shapely.box(10 * i, 0, 10 * i + 10, 10)) for i in range(12)]
    path = write_geojson(tmp_path / "a.geojson", boxes)
    division = divide_images(as_annotated_dataset(make_blob_image(10, 120), path))
    assert np.bincount(division.pieces.group_ids).tolist() == [2] * 6
    assert division.fold_count > 1


def test_blocks_of_a_dense_mask_follow_its_rotated_copy():
    (image,), (mask,) = make_patch_dataset(1)
    division = divide_images(as_annotated_dataset([image, np.rot90(image)], [mask, np.rot90(mask)]))
    assert division.method == "3-fold cross-validation by blocks of the images"
    test = division.select_test_data(0)[0]
    first, second = (
        annotation.rasterize_window(item.geometry, *map(range, item.geometry.shape[:2])).labels
        for item, annotation in zip(test.images, test.annotations, strict=True)
    )
    np.testing.assert_array_equal(np.rot90(first), second)
    assert 0.2 < np.mean(first >= 0) < 0.5


def test_other_date_of_a_given_test_scene_is_excluded(tmp_path):
    images, masks = make_patch_dataset(4)
    lefts = 0, 64, 128, 150  # The second only touches its neighbours.
    paths = [write_tile(tmp_path / f"{i}.tif", images[i], 0, left) for i, left in enumerate(lefts)]
    dataset = as_annotated_dataset(paths, masks)
    dataset.splits = np.int8([0, 0, 0, TEST])
    assert divide_images(dataset).data.splits.tolist() == [0, 0, EXCLUDED, TEST]


def test_footprints_overlap_across_projections_and_the_antimeridian():
    def make_info(epsg, longitude):
        (x,), (y,) = transform("EPSG:4326", f"EPSG:{epsg}", [longitude], [50])
        place = vgcn.Place(rasterio.Affine(10, 0, x, 0, -10, y), rasterio.CRS.from_epsg(epsg))
        return vgcn.ImageInfo("", (500, 500), place=place)

    infos = [make_info(32660, 179.98), make_info(32601, -179.99), make_info(32601, -179)]
    assert sorted(find_overlapping_pairs(infos, -0.5).tolist()) == [[0, 1], [1, 0]]


@pytest.mark.parametrize("max_source_area", [2**28, 1])
def test_copies_and_groups_of_test_slides_are_excluded(monkeypatch, max_source_area):
    monkeypatch.setattr(loaded_images, "MAX_DECODED_AREA", 32**2)
    monkeypatch.setattr(loaded_images, "MAX_OVERVIEW_SOURCE_AREA", max_source_area)
    images, masks = (
        [item.repeat(8, 0).repeat(8, 1) for item in part] for part in make_patch_dataset(4)
    )
    dataset = as_annotated_dataset([np.rot90(images[3]), *images], [np.rot90(masks[3]), *masks])
    dataset.splits, dataset.groups = np.int8([0, 0, 0, 0, TEST]), np.array([*"abcdc"])
    assert divide_images(dataset).data.splits.tolist() == [EXCLUDED, 0, EXCLUDED, 0, TEST]


def test_many_groups_give_a_test_split_that_keeps_every_class_in_training():
    images, masks = make_patch_dataset(30)
    for index in range(6):
        masks[index][:4, :4] = 3 + index
    dataset = as_annotated_dataset(images + [image[:, ::-1] for image in images], masks * 2)
    for seed in range(3):
        division = divide_images(dataset, seed=seed)
        splits = division.data.splits
        assert (division.method, splits[:30].tolist()) == ("whole images", splits[30:].tolist())
        assert 8 <= np.count_nonzero(splits == TEST) <= 16
        assert not splits[:6].any()
    assert divide_images(dataset, 4).method == "4-fold cross-validation by whole images"


def test_validation_image_with_the_only_labels_of_a_class_is_trained_on():
    images, masks = make_patch_dataset(4)
    masks[2][:4, :4] = 3
    dataset = as_annotated_dataset(images, masks)
    dataset.splits = np.int8([TRAIN, VAL, VAL, TEST])
    assert divide_images(dataset).data.splits.tolist() == [TRAIN, VAL, TRAIN, TEST]


@pytest.mark.parametrize("amplitude", [1, 12])
def test_images_with_a_common_appearance_are_separate_groups(amplitude):
    (image,), (mask,) = make_patch_dataset(1)
    noise = np.random.default_rng(0).integers(-amplitude, amplitude + 1, (12, *image.shape))
    images = list((image + noise).clip(0, 255).astype(np.uint8))
    division = divide_images(as_annotated_dataset([*images, images[0][::-1]], [mask] * 13))
    assert division.grouping.image_group_ids.tolist() == [*range(12), 0]


@pytest.mark.parametrize("is_partial", [False, True])
def test_folds_hold_out_each_object_whole_and_once(is_partial):
    # Touching objects of 7x7 pixels, which the borders of the blocks cross.
    cells = np.pad(np.arange(1, 65).reshape(8, 8).repeat(7, 0).repeat(7, 1), (30, 14))
    mask = np.where(cells, cells, -is_partial)
    dataset = as_annotated_dataset(make_blob_image(100, 100), mask, task="instance")
    division = divide_images(dataset)
    source, held_out = division.data.images[0].geometry, []
    for fold in range(division.fold_count):
        train, test = (
            data.annotations[0].rasterize_window(source, range(100), range(100))
            for data in (division.select_training_data(fold), division.select_test_data(fold)[0])
        )
        assert set(train.object_ids.flat) & set(test.object_ids.flat) == {-1}
        assert {0, 1} <= set(train.labels.flat)
        held_out.append(test.labels >= 0)
    labels = dataset.annotations[0].rasterize_window(source, range(100), range(100)).labels
    assert (np.sum(held_out, axis=0) == (labels >= 0)).all()
