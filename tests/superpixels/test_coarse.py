import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import block_reduce

import vgcn
from tests.synthetic_images import count_connected_components, make_blob_image
from vgcn.superpixels import refine
from vgcn.superpixels.coarse import choose_halvings
from vgcn.superpixels.downsample import downsample_image


@pytest.mark.parametrize("halvings", [0, 1, 3])
def test_downsample_image_returns_block_means(halvings):
    image, block_size = make_blob_image(37, 50), 2**halvings
    expected = block_reduce(image * 257.0, (block_size, block_size, 1), np.nanmean, np.nan)
    np.testing.assert_array_equal(downsample_image(image, halvings), np.floor(expected + 0.5))


def test_default_settings_grow_small_regions_on_a_downsampled_image():
    assert choose_halvings(480 * 360, 2500, vgcn.GraphSettings().algorithm_version) == 2


def test_choose_halvings_for_each_algorithm_version():
    expected = {(28 * 28, 4): 0, (127**2, 64): 0, (128**2, 64): 1, (128**2, 129): 0}
    expected |= {(7000**2, 1024): 4, (40_000**2, 100_000): 4, (40_000**2, 1000): 5}
    assert {case: choose_halvings(*case, 4) for case in expected} == expected
    expected |= {(128**2, 129): 1, (512**2, 4096): 2, (512**2, 4097): 1, (512**2, 16_385): 0}
    assert {case: choose_halvings(*case, 5) for case in expected} == expected
    expected |= {(512**2, 4097): 2, (512**2, 7490): 1, (224**2, 784): 2, (150**2, 256): 1}
    assert {case: choose_halvings(*case, 6) for case in expected} == expected


@settings(max_examples=40)
@given(
    st.sampled_from([(130, 131), (301, 263), (1, 70_001), (9000, 3), (517, 515)]),
    st.sampled_from([1, 3]),
    st.integers(1, 250) | st.integers(250, 4000),
    st.sampled_from([0.5, 12.5]),
    st.sampled_from([None, "blobs", "fragments"]),
    st.integers(0, 99),
)
def test_regions_are_connected_with_exact_count(
    shape, channels, region_count, compactness, mask_kind, seed
):
    rng = np.random.default_rng(seed)
    image, mask = rng.integers(0, 256, (*shape, channels), np.uint8), None
    if mask_kind:
        field = ndimage.gaussian_filter(rng.normal(size=shape), 12)
        mask = field > np.quantile(field, 0.3)
        if mask_kind == "fragments":
            mask.flat[rng.integers(mask.size, size=12)] ^= True
        region_count = max(region_count, ndimage.label(mask)[1])
    labels = vgcn.segment(image, region_count, mask=mask, compactness=compactness)
    assert np.unique(labels[labels >= 0]).tolist() == list(range(region_count))
    assert count_connected_components(labels) == region_count
    np.testing.assert_array_equal(labels >= 0, True if mask is None else mask)


def test_boundaries_are_at_full_resolution():
    y, x = np.mgrid[:601, :803]
    disc = np.hypot(y - 290.3, x - 411.7) < 187.4
    image = np.where(disc[..., None], (200, 40, 90), (30, 160, 220)).astype(np.uint8)
    assert choose_halvings(disc.size, 100, 5) == 3
    labels = vgcn.segment(image, 100)
    overlaps = np.bincount((2 * labels + disc).ravel(), minlength=200).reshape(-1, 2)
    disc_pixels_per_block = block_reduce(disc, 8)
    assert (
        overlaps.min(axis=1).sum()
        < np.minimum(disc_pixels_per_block, 64 - disc_pixels_per_block).sum() / 10
    )


def test_graph_is_invariant_to_threads_band_size_and_dtype(monkeypatch):
    image = make_blob_image(700, 420)
    monkeypatch.setattr(refine, "BAND_ROWS", 10**6)
    expected = vgcn.image_to_graph(image, 90, features="rich", n_jobs=1)
    monkeypatch.setattr(refine, "BAND_ROWS", 1)
    monkeypatch.setattr(refine, "BAND_PIXELS", 1)
    for pixels, n_jobs in [(image, 1), (image, 3), (image / 255, 2), (image * np.uint16(257), 4)]:
        graph = vgcn.image_to_graph(pixels, 90, features="rich", n_jobs=n_jobs)
        for name in ("labels", "x", "pairs", "pair_attr"):
            np.testing.assert_array_equal(getattr(graph, name), getattr(expected, name))
    batch = vgcn.images_to_graphs([image[::-1], image], None, 90, keep_labels=True)
    np.testing.assert_array_equal(batch[1].labels, expected.labels)


def test_grey_rgb_matches_single_channel():
    grey = make_blob_image(300, 280, 1)
    np.testing.assert_array_equal(vgcn.segment(grey, 30), vgcn.segment(grey.repeat(3, 2), 30))


@pytest.mark.parametrize("seed_offset", [1, 40])
def test_custom_seeds_stay_in_their_regions(seed_offset):
    seeds = np.random.default_rng(0).integers(0, 350, (40, 2))
    seeds[1] = seeds[0] + seed_offset
    labels = vgcn.segment(make_blob_image(400, 400), seeds=seeds)
    assert labels[seeds[:, 1], seeds[:, 0]].tolist() == list(range(40))
    assert count_connected_components(labels) == 40


def test_region_size_determines_region_count():
    image = make_blob_image(200, 300)
    assert vgcn.image_to_graph(image, region_size=20).num_nodes == 150
    graphs = vgcn.images_to_graphs([image, image[:100]], region_size=20)
    assert [graph.num_nodes for graph in graphs] == [150, 75]
    assert vgcn.image_to_graph(image, 7, settings=graphs.settings).num_nodes == 7
    with pytest.raises(ValueError, match="either n_segments or region_size"):
        vgcn.segment(image, 7, region_size=20)


def test_coarse_setting_differs_only_for_downsampled_images():
    coarse_settings, full_resolution_settings = (
        vgcn.GraphSettings(),
        vgcn.GraphSettings(coarse=False),
    )
    assert coarse_settings.list_differences(full_resolution_settings, reduced=False) == []
    assert coarse_settings.list_differences(full_resolution_settings) == [
        "coarse=False instead of True"
    ]


def test_tissue_mask_excludes_background_debris_and_unscanned_pixels():
    y, x = np.mgrid[:400, :600]
    tissue = np.hypot(y - 200, x - 220) < 120
    image = np.where(tissue[..., None], (205, 130, 185), (241, 240, 243)).astype(np.uint8)
    image[:, 540:], image[20:32, 400:412], image[195:203, 215:223] = 0, 60, 241
    labels = vgcn.segment(image, 50, mask="tissue")
    assert count_connected_components(labels) == labels.max() + 1 == 50
    assert (labels[ndimage.binary_erosion(tissue, iterations=9)] >= 0).all()
    assert (labels[~ndimage.binary_dilation(tissue, iterations=9)] == -1).all()
    graphs = vgcn.images_to_graphs(np.stack([image] * 2), None, 50, mask="tissue", keep_labels=True)
    np.testing.assert_array_equal(graphs[1].labels, labels)
    with pytest.raises(ValueError, match="shows no tissue"):
        vgcn.segment(image[:, 430:], mask="tissue")
