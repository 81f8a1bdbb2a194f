import heapq

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pysnic.algorithms.snic import snic as pysnic
from scipy import ndimage
from skimage.color import rgb2lab
from skimage.segmentation import find_boundaries

import vgcn
from tests.synthetic_images import (
    count_connected_components,
    generate_segmentation_cases,
    make_blob_image,
)
from vgcn.superpixels.colour import to_perceptual_colours
from vgcn.superpixels.seeds import make_grid_seeds


@given(generate_segmentation_cases(), st.sampled_from([1e-12, 1.0, 12.5, 1e12]))
def test_regions_are_connected_with_exact_count(case, compactness):
    image, mask, count = case
    labels = vgcn.segment(image, count, mask=mask, compactness=compactness)
    valid = np.ones(image.shape[:2], bool) if mask is None else mask
    expected = max(count, ndimage.label(valid)[1])
    assert labels.dtype == np.int32
    assert (labels[~valid] == -1).all()
    assert np.unique(labels[valid]).tolist() == list(range(expected))
    assert count_connected_components(labels) == expected


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 11), (7, 5), (10, 10)])
def test_grid_has_distinct_seeds_for_every_count(shape):
    for count in range(1, shape[0] * shape[1] + 1):
        seeds = make_grid_seeds(*shape, count)
        assert len(set(seeds.tolist()) & set(range(shape[0] * shape[1]))) == len(seeds) == count


@pytest.mark.parametrize(("size", "count", "compactness"), [(28, 75, 12.5), (90, 500, 0.001)])
def test_region_count_is_exact_for_small_regions(size, count, compactness):
    labels = vgcn.segment(make_blob_image(size, size), count, compactness=compactness)
    assert count_connected_components(labels) == labels.max() + 1 == count


def run_reference_snic(lab, seeds, compactness):
    """Run SNIC as published, with an exact heap."""
    labels, sums = np.full(lab.shape[:2], -1), np.zeros((len(seeds), 6))
    weights = np.array([1, 1, 1] + [compactness**2 * len(seeds) / labels.size] * 2)
    heap = [(0.0, k, y, x) for k, (x, y) in enumerate(seeds)]
    while heap:
        _, k, y, x = heapq.heappop(heap)
        if labels[y, x] < 0:
            labels[y, x] = k
            sums[k] += (*lab[y, x], x, y, 1)
            for v, u in [(y, x - 1), (y, x + 1), (y - 1, x), (y + 1, x)]:
                if 0 <= v < len(lab) and 0 <= u < lab.shape[1] and labels[v, u] < 0:
                    key = weights @ ((*lab[v, u], u, v) - sums[k, :5] / sums[k, 5]) ** 2
                    heapq.heappush(heap, (key, k, v, u))
    return labels


def test_quantized_keys_agree_with_reference_snic():
    seeds = [(x, y) for y in range(2, 40, 5) for x in range(2, 40, 5)]
    image = make_blob_image(40, 40)
    labels = vgcn.segment(image, seeds=seeds, compactness=20)
    assert (labels == run_reference_snic(rgb2lab(image), seeds, 20)).mean() > 0.95


def test_boundary_recall_matches_pysnic():
    def compute_boundary_recall(labels, ground_truth):
        return find_boundaries(labels)[find_boundaries(ground_truth)].mean()

    snic_recalls, pysnic_recalls, grid_recalls = [], [], []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        ground_truth = ndimage.gaussian_filter(rng.random((5, 64, 64)), (0, 6, 6)).argmax(0)
        image = rng.uniform(60, 200, (5, 3))[ground_truth] + rng.normal(0, 6, (64, 64, 3))
        image = image.clip(0, 255).astype(np.uint8)
        # pysnic's compactness m equals sqrt(m * spacing) in the paper. It returns 64 regions.
        labels = np.array(pysnic(rgb2lab(image).tolist(), 49, 12.5**2 / 8)[0])
        assert labels.max() == 63
        pysnic_recalls.append(compute_boundary_recall(labels, ground_truth))
        snic_recalls.append(
            compute_boundary_recall(vgcn.segment(image, 64, compactness=12.5), ground_truth)
        )
        grid_recalls.append(
            compute_boundary_recall(vgcn.segment(image, 64, compactness=1e6), ground_truth)
        )
    assert np.mean(snic_recalls) >= np.mean(pysnic_recalls) - 0.005
    assert np.mean(snic_recalls) > np.mean(grid_recalls) + 0.3


def test_perceptual_colours_match_scikit_image_cielab():
    image = np.random.default_rng(0).integers(0, 256, (60, 60, 3), dtype=np.uint8)
    image[0, :2] = [[0], [255]]
    np.testing.assert_allclose(to_perceptual_colours(image), rgb2lab(image), atol=0.02)


def test_single_channel_regions_depend_on_pixel_values():
    a, b = (vgcn.segment(make_blob_image(channels=1, seed=seed)) for seed in (0, 1))
    assert (a != b).mean() > 0.1


def test_grey_rgb_matches_single_channel():
    grey = make_blob_image(channels=1)
    np.testing.assert_array_equal(vgcn.segment(grey), vgcn.segment(grey.repeat(3, axis=2)))


def test_region_i_grows_from_seed_i():
    seeds = [(20.9, 3.2), (0, 0), (5, 17)]
    labels = vgcn.segment(make_blob_image(18, 28), seeds=seeds)
    assert [labels[int(y), int(x)] for x, y in seeds] == [0, 1, 2]
    assert count_connected_components(labels) == 3


def test_mask_seeds_give_similar_region_areas():
    y, x = np.mgrid[-40:40, -40:40]
    ring = (np.hypot(x, y) < 38) & (np.hypot(x, y) > 12)
    areas = np.bincount(vgcn.segment(np.zeros((80, 80)), 40, mask=ring)[ring])
    assert areas.mean() / 3 < areas.min() <= areas.max() < 2 * areas.mean()


@pytest.mark.parametrize(
    ("seeds", "message"),
    [
        ([(1, 1), (1.5, 1.2)], "Seed 1 .* repeated"),
        ([(1, 1), (8, 1)], "Seed 1 .* outside the image"),
        ([(-0.5, 1)], "outside the image"),
        ([(np.nan, 1)], "outside the image"),
        ([(3, 1)], "outside the mask"),
        ([(1, 1)], "1 connected component.* no seed"),
        ([], "rows of two numbers"),
        ([(1, 2, 3)], "rows of two numbers"),
    ],
)
def test_invalid_seeds_are_rejected(seeds, message):
    mask = np.tile(np.arange(8) != 3, (6, 1))
    with pytest.raises(ValueError, match=message):
        vgcn.segment(np.zeros((6, 8)), seeds=seeds, mask=mask)
