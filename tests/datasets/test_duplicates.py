"""Duplicate detection, and the exclusion of leakage between splits."""

import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import vgcn
from tests.synthetic_images import make_blob_image, make_striped_image
from vgcn.datasets import duplicates
from vgcn.datasets.leakage import describe_leaks
from vgcn.datasets.samples import EXCLUDED, TEST, TRAIN, VAL
from vgcn.datasets.splits import assign_folds, complete_splits
from vgcn.graphs.records import make_records
from vgcn.runs.data import split_graphs

IMAGE_SIZE = 48


def reencode_as_jpeg(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=60)
    return np.asarray(Image.open(file))


def simulate_next_frame(image):
    shifted = np.pad(image, [(0, 0), (1, 0), (0, 0)], "edge")[:, :-1]
    noise = np.random.default_rng(0).normal(0, 3, image.shape)
    return (1.03 * shifted + noise).clip(0, 255).astype(np.uint8)


TRANSFORMS = {
    "identical": np.copy,
    "reencoded": reencode_as_jpeg,
    "downscaled": lambda image: np.asarray(
        Image.fromarray(image).resize((IMAGE_SIZE // 2, IMAGE_SIZE // 2))
    ),
    "stretched": lambda image: np.asarray(Image.fromarray(image).resize((70, 61))),
    "mirrored": lambda image: reencode_as_jpeg(image[:, ::-1].copy()),
    "rotated": np.rot90,
    "next frame": simulate_next_frame,
}


def make_images(count):
    return [make_blob_image(IMAGE_SIZE, IMAGE_SIZE, seed=seed) for seed in range(count)]


def make_graphs(images, y, splits=None, **columns):
    graphs = vgcn.images_to_graphs(images, y, 4)
    return replace(graphs, splits=None if splits is None else np.array(splits, "i1"), **columns)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3, 4]), st.sampled_from("BH"))
@settings(max_examples=30)
def test_thumbnail_equals_cell_means(height, width, channels, dtype):
    shape, max_value = (height, width, channels), np.iinfo(dtype).max
    image = np.random.default_rng(width).integers(max_value + 1, size=shape).astype(dtype)
    upsampled = image.mean(axis=2).repeat(16, axis=0).repeat(16, axis=1)
    means = upsampled.reshape(16, height, 16, width).mean(axis=(1, 3))
    span = np.ptp(means)
    expected = (means - means.min()) * 255 / span if span >= max_value / 255 else np.zeros((16, 16))
    (thumbnail,) = make_records(image[None], None, [0], None)["thumbnail"]
    np.testing.assert_allclose(thumbnail, expected, atol=0.51)


def test_sketches_are_dihedral_invariant_lower_bounds():
    a, b = np.random.default_rng(0).integers(256, size=(2, 50, 16, 16), dtype=np.uint8)
    for transformed in (a[:, ::-1], a[:, :, ::-1], a.transpose(0, 2, 1)):
        np.testing.assert_allclose(
            duplicates._compute_sketches(transformed), duplicates._compute_sketches(a), atol=1e-5
        )
        np.testing.assert_allclose(duplicates._compute_pair_distances(a, transformed), 0, atol=2e-3)
    sketch_distances = np.linalg.norm(
        duplicates._compute_sketches(a) - duplicates._compute_sketches(b), axis=1
    )
    assert (sketch_distances <= duplicates._compute_pair_distances(a, b)).all()


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_duplicates_are_detected_without_false_positives(transform_name):
    images = make_images(150)
    graphs = make_graphs(
        images + [TRANSFORMS[transform_name](image) for image in images[:40]], np.arange(190) % 2
    )
    np.testing.assert_array_equal(graphs.split_group_ids[150:], graphs.split_group_ids[:40])
    assert len(set(graphs.split_group_ids)) == 150


def test_duplicate_cluster_is_one_unit():
    images, rng = make_images(200), np.random.default_rng(0)
    noisy = (
        (images[0] + rng.normal(0, 7, (60, IMAGE_SIZE, IMAGE_SIZE, 3)))
        .clip(0, 255)
        .astype(np.uint8)
    )
    units = make_graphs(
        [*images, *noisy], np.arange(260) % 2 * (np.arange(260) < 200)
    ).split_group_ids
    assert set(units[200:]) == {units[0]}


def test_digits_and_uniform_tiles_are_not_duplicates():
    digits = load_digits()
    splits = np.where(np.arange(len(digits.target)) % 5, TRAIN, TEST)
    graphs = make_graphs((digits.images * 15).astype(np.uint8), digits.target, splits)
    assert np.mean(complete_splits(graphs, {}, 0) == EXCLUDED) < 0.01

    gradient = np.arange(100)[:, None, None, None] * np.linspace(0, 1, IMAGE_SIZE)[:, None]
    sea = np.random.default_rng(0).normal(
        np.array([20, 60, 120]) + gradient, 3, (100, IMAGE_SIZE, IMAGE_SIZE, 3)
    )
    sea = sea.astype(np.uint8)
    flat = np.arange(100, dtype=np.uint8)[:, None, None, None] + np.zeros_like(sea)
    assert len(set(make_graphs([*sea, *flat], np.arange(200) % 2).split_group_ids)) == 200


def test_homogeneous_class_can_be_split():
    similar_images = [
        make_striped_image(IMAGE_SIZE, IMAGE_SIZE, 24) + np.uint8(i) for i in range(20)
    ]
    graphs = make_graphs(similar_images + make_images(20), np.repeat([0, 1], 20))
    graphs = replace(graphs, splits=complete_splits(graphs, {TEST: 0.2}, 0))
    assert np.bincount(graphs.y[graphs.in_split(TEST)]).tolist() == [4, 4]
    assert describe_leaks(graphs).alike == 20


def test_mixed_class_cluster_is_not_leakage():
    prototypes, rng = np.array(make_images(3)), np.random.default_rng(0)
    parts = (
        prototypes[np.arange(90) % 3] + rng.normal(0, 6, (90, IMAGE_SIZE, IMAGE_SIZE, 3))
    ).clip(0, 255)
    graphs = make_graphs(parts.astype(np.uint8), np.arange(90) % 2, [TRAIN] * 70 + [TEST] * 20)
    assert EXCLUDED not in complete_splits(graphs, {}, 0)


def test_duplicates_are_excluded_from_training_only():
    images, transforms = make_images(40), list(TRANSFORMS.values())
    duplicate_images = [
        transform(image) for transform, image in zip(transforms, images, strict=False)
    ]
    y = np.arange(40) % 2
    splits = [TRAIN] * 40 + [TEST] * (len(transforms) - 1) + [VAL]
    graphs = make_graphs(images + duplicate_images, [*y, *y[: len(transforms)]], splits)
    graphs = replace(graphs, splits=complete_splits(graphs, {TEST: 0.2, VAL: 0.1}, 0))
    assert graphs.splits.tolist() == [EXCLUDED] * len(transforms) + splits[len(transforms) :]
    assert describe_leaks(graphs)[:3] == (len(transforms), 0, 2 * len(transforms))
    np.testing.assert_array_equal(complete_splits(graphs, {VAL: 0.1}, 0), graphs.splits)


def test_validation_split_duplicating_test_split_is_recreated():
    images, y = make_images(50), np.arange(60) % 2
    graphs = make_graphs(images + images[40:], y, [TRAIN] * 40 + [VAL] * 10 + [TEST] * 10)
    assert np.bincount(complete_splits(graphs, {VAL: 0.1}, 0)).tolist() == [36, 4, 10, 10]


def test_label_conflict_is_reported_but_not_excluded():
    images = make_images(30)
    scratched = images[0].copy()
    scratched[20, 10:20] = 0
    graphs = make_graphs([*images, scratched], [*np.arange(30) % 2, 1], [TRAIN] * 30 + [TEST])
    graphs = replace(graphs, splits=complete_splits(graphs, {}, 0))
    assert EXCLUDED not in graphs.splits
    assert describe_leaks(graphs).conflicts.tolist() == [[0, 30]]


def test_explicit_group_is_excluded_from_training():
    y, splits = np.arange(40) % 2, [TRAIN] * 38 + [TEST] * 2
    graphs = make_graphs(make_images(40), y, splits, groups=[f"p{i // 4}" for i in range(40)])
    result_graphs, _, folds = split_graphs(graphs, "auto", 0, 3, 0)
    assert np.flatnonzero(result_graphs.in_split(EXCLUDED)).tolist() == [36, 37]
    assert describe_leaks(result_graphs)[:2] == (0, 2)
    assert (folds[36:] < 0).all()
    with_inferred_groups = replace(graphs, grouped_by="subfolder")
    assert EXCLUDED not in complete_splits(with_inferred_groups, {}, 0)
    with pytest.raises(ValueError, match=r"Too few training images.*38 of 38.*shares a group"):
        complete_splits(replace(graphs, groups=y.tolist()), {}, 0)
    resplit_graphs = split_graphs(graphs, "groups", 0, None, 0)[0]
    assert resplit_graphs.splits.reshape(10, 4).sum(axis=1).tolist().count(4 * TEST) == 2
    assert np.bincount(resplit_graphs.splits).tolist() == [32, 0, 8]


@given(st.lists(st.integers(1, 12), min_size=6, max_size=6), st.integers(0, 99))
@settings(max_examples=25)
def test_three_groups_per_class_cover_train_and_test(sizes, seed):
    groups = np.arange(6).repeat(sizes)
    flat = np.arange(len(groups), dtype=np.uint8)[:, None, None] + np.zeros((4, 4), np.uint8)
    graphs = make_graphs(flat, groups // 3, groups=groups.tolist())
    splits = complete_splits(graphs, {TEST: 0.2, VAL: 0.1}, seed)
    assert set(graphs.y[splits == TEST]) == set(graphs.y[splits == TRAIN]) == {0, 1}


@pytest.mark.parametrize("missing", [np.nan, None])
def test_missing_group_error_names_image(missing):
    groups = np.array(["a", "b", missing, "c"], object)
    with pytest.raises(ValueError, match=rf"Image 2 has {missing} for a group"):
        vgcn.VGCNClassifier(epochs=1).fit(make_images(4), [0, 1, 0, 1], groups)


def test_excessive_fold_count_is_rejected_before_allocation():
    with pytest.raises(ValueError, match="enough for 5 fold"):
        assign_folds(np.arange(10) % 2, np.arange(10), 10**9, 0)


def test_random_labels_score_at_chance_despite_duplicates():
    originals, y = make_images(80), np.random.default_rng(0).permutation(80) % 4
    images = [transform(image) for transform in TRANSFORMS.values() for image in originals]
    graphs = vgcn.images_to_graphs(images, np.tile(y, len(TRANSFORMS)), 16, features="rich")

    def compute_accuracy(graphs):
        graphs = split_graphs(graphs, "auto", 0.1, None, 0)[0]
        model = vgcn.VGCNClassifier(epochs=12, random_state=0).fit(graphs)
        return model.score(graphs.select(graphs.in_split(TEST)))

    # Without thumbnails, only exact duplicates are detected.
    without_thumbnails = replace(
        graphs, arrays=graphs.arrays._replace(records=graphs.arrays.records[:0])
    )
    assert compute_accuracy(graphs) < 0.45 < 0.6 < compute_accuracy(without_thumbnails)
