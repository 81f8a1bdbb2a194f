import heapq

import numpy as np
import pytest
from hypothesis import given, settings
from scipy import ndimage
from skimage.color import rgb2lab
from skimage.metrics import adapted_rand_error
from skimage.segmentation import slic

import vgcn
from tests.synthetic_images import (
    count_connected_components,
    generate_segmentation_cases,
    make_blob_image,
)
from vgcn.settings.graphs import METRICS
from vgcn.superpixels.methods import METHODS

VARIANTS = [{"method": name} for name in METHODS] + [{"metric": name} for name in METRICS[1:]]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@settings(max_examples=40)
@given(generate_segmentation_cases().filter(lambda case: case[0].shape[2] == 3))
def test_regions_are_connected_and_fill_the_mask(options, case):
    image, mask, region_count = case
    labels = vgcn.segment(image, region_count, mask=mask, **options)
    np.testing.assert_array_equal(labels >= 0, True if mask is None else mask)
    assert (
        count_connected_components(labels)
        == len(np.unique(labels[labels >= 0]))
        == labels.max() + 1
    )
    if options != {"method": "wavemesh"}:
        assert labels.max() + 1 == max(region_count, 0 if mask is None else ndimage.label(mask)[1])
    elif mask is None:
        assert labels.max() < region_count


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_graph_is_invariant_to_batching_dtype_and_masked_pixels(options):
    images = np.stack([make_blob_image(30, 41, seed=seed) for seed in range(3)])
    graphs = vgcn.images_to_graphs(images, None, 30, keep_labels=True, **options)
    unbatched = vgcn.image_to_graph(images[2] / 255, 30, **options)
    np.testing.assert_array_equal(graphs[2].labels, unbatched.labels)
    np.testing.assert_array_equal(graphs[2].edge_index, unbatched.edge_index)
    assert sum(polygon.area for polygon in unbatched.voronoi.polygons()) == pytest.approx(30 * 41)

    mask = np.hypot(*np.mgrid[-15:15, -20:21]) < 14
    modified = np.where(mask[..., None], images[0], images[1])
    label_maps = [vgcn.segment(image, 9, mask=mask, **options) for image in (images[0], modified)]
    np.testing.assert_array_equal(*label_maps)


@pytest.mark.parametrize("options", [v for v in VARIANTS if v != {"method": "grid"}], ids=str)
def test_regions_follow_an_edge(options):
    disc = np.hypot(*np.mgrid[-31:33, -35:29]) < 21
    image = np.where(disc[..., None], (230, 200, 150), (20, 40, 110)).astype(np.uint8)
    labels = vgcn.segment(image, None if "wavemesh" in options.values() else 36, **options)
    overlaps = np.bincount((2 * labels + disc).ravel(), minlength=2 * labels.max() + 2)
    assert overlaps.reshape(-1, 2).min(axis=1).sum() < 60  # A grid mislabels about 300 pixels.


def test_slic_agrees_with_scikit_image():
    image = make_blob_image(96, 96)
    actual, reference = vgcn.segment(image, 36, method="slic", compactness=30), slic(image, 36, 30)
    assert adapted_rand_error(reference, actual + 1)[0] < 0.15


def test_manifold_slic_has_smaller_regions_in_textured_areas():
    image = np.full((64, 128, 3), 128, np.uint8)
    image[:, 64:] = np.random.default_rng(0).integers(110, 146, (64, 64, 1))
    x = vgcn.image_to_graph(image, 60, method="manifold-slic").pos[:, 0]
    assert (x > 64).sum() > 2 * (x < 64).sum()


def test_grid_returns_equal_rectangles():
    labels = vgcn.segment(make_blob_image(8, 12), 6, method="grid")
    np.testing.assert_array_equal(labels, np.arange(6).reshape(2, 3).repeat(4, 0).repeat(4, 1))


def test_wavemesh_splits_only_cells_with_detail():
    image = np.zeros((16, 16), np.uint8)
    assert vgcn.segment(image, method="wavemesh").max() == 0
    image[4:6, 8:10] = 255
    areas = np.bincount(vgcn.segment(image, method="wavemesh").ravel())
    assert sorted(areas) == [4] * 4 + [16] * 3 + [64] * 3
    assert (
        sorted(np.bincount(vgcn.segment(image, 9, method="wavemesh").ravel()))
        == [16] * 4 + [64] * 3
    )


def grow_reference_regions(image, seeds, metric):
    """Run SNIC with an exact heap on (colour / compactness, position / spacing) vectors."""
    height, width, _ = image.shape
    spacing = np.sqrt(height * width / len(seeds))
    points = np.dstack([rgb2lab(image) / 12.5, *np.indices((height, width)) / spacing])
    labels, members = np.full((height, width), -1), [[] for _ in seeds]
    heap = [(0.0, region, y, x) for region, (x, y) in enumerate(seeds)]
    while heap:
        key, region, y, x = heapq.heappop(heap)
        if labels[y, x] >= 0:
            continue
        labels[y, x] = region
        members[region].append(points[y, x])
        for v, u in (y, x - 1), (y, x + 1), (y - 1, x), (y + 1, x):
            if 0 <= v < height and 0 <= u < width and labels[v, u] < 0:
                if metric == "geodesic":
                    neighbour_key = key + np.linalg.norm(points[v, u] - points[y, x])
                else:
                    order = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}[metric]
                    neighbour_key = np.linalg.norm(
                        points[v, u] - np.mean(members[region], axis=0), order
                    )
                heapq.heappush(heap, (neighbour_key, region, v, u))
    return labels


def test_each_metric_agrees_best_with_its_reference():
    image, seeds = make_blob_image(36, 36), [(x, y) for x in (5, 17, 29) for y in (4, 18, 31)]
    references = np.array([grow_reference_regions(image, seeds, metric) for metric in METRICS])
    for index, metric in enumerate(METRICS):
        agreement = (references == vgcn.segment(image, seeds=seeds, metric=metric)).mean(
            axis=(1, 2)
        )
        assert agreement.argmax() == index
        assert agreement.max() > 0.97


def test_geodesic_region_does_not_cross_a_high_contrast_line():
    image = np.zeros((9, 40, 3), np.uint8)
    image[:, 10] = 255
    labels = vgcn.segment(image, seeds=[(8, 4), (38, 4)], metric="geodesic")
    assert (labels[:, 11:] == 1).all()


def test_incompatible_options_are_rejected():
    with pytest.raises(ValueError, match="method must be snic"):
        vgcn.segment(make_blob_image(), method="slic", metric="manhattan")
    with pytest.raises(ValueError, match="either seeds or method='wavemesh'"):
        vgcn.segment(make_blob_image(), method="wavemesh", seeds=[(1, 1)])
