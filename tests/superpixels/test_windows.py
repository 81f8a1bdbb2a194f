from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.datasets import load_sample_image

import vgcn
from tests.synthetic_images import (
    count_connected_components,
    generate_segmentation_cases,
    make_blob_image,
)
from vgcn.superpixels import snic, windows


def use_small_windows(step=1):
    return patch.multiple(windows, MAX_UNWINDOWED_PIXELS=0, MIN_STEP_PIXELS=step, STEP_SPACINGS=0)


def disable_windows():
    return patch.object(windows, "MAX_UNWINDOWED_PIXELS", 2**30)


@given(generate_segmentation_cases(), st.sampled_from([1e-12, 12.5, 1e12]), st.integers(1, 9))
def test_regions_are_connected_with_exact_count(case, compactness, step):
    image, mask, count = case
    with use_small_windows(step):
        labels = vgcn.segment(image, count, mask=mask, compactness=compactness)
    valid = np.ones(image.shape[:2], bool) if mask is None else mask
    expected = max(count, ndimage.label(valid)[1])
    assert (labels[~valid] == -1).all()
    assert np.unique(labels[valid]).tolist() == list(range(expected))
    assert count_connected_components(labels) == expected


@pytest.mark.parametrize("metric", snic.METRICS)
@pytest.mark.parametrize("masked", [False, True])
def test_windowed_labels_agree_with_single_queue(metric, masked):
    photo = load_sample_image("china.jpg")
    assert photo[..., 0].size > windows.MAX_UNWINDOWED_PIXELS
    y, x = np.indices(photo.shape[:2])
    options = {"mask": np.sin(x / 30) < np.cos(y / 40) + 0.5 if masked else None, "metric": metric}
    labels = vgcn.segment(photo, 4000, **options)
    with disable_windows():
        assert (labels == vgcn.segment(photo, 4000, **options)).mean() > 0.999
    assert count_connected_components(labels) == labels.max() + 1 == 4000


def test_unseeded_mask_branch_is_reached_from_a_later_window():
    mask = np.zeros((60, 9), bool)
    mask[:, 0] = mask[-1] = mask[:, -1] = True
    with use_small_windows(5), patch.object(windows, "MARGIN_SPACINGS", 0.1):
        labels = vgcn.segment(np.zeros(mask.shape), 1, mask=mask)
    np.testing.assert_array_equal(labels, np.where(mask, 0, -1))


def test_regrowing_unfinalized_regions_has_bounded_cost():
    with (
        use_small_windows(4),
        patch.object(
            snic, "to_perceptual_colours", wraps=snic.to_perceptual_colours
        ) as convert_colours,
    ):
        vgcn.segment(make_blob_image(200, 200), 1, coarse=False)
    assert (
        1 < sum(call.args[0].size for call in convert_colours.call_args_list) / (200 * 200 * 3) < 9
    )


def test_custom_seeds_disable_windows():
    dense_seeds = [(x, y) for y in range(8) for x in range(40)]
    options = {"image": np.zeros((130, 40)), "seeds": [*dense_seeds, (20, 30), (0, 75), (39, 100)]}
    expected = vgcn.segment(**options)
    with use_small_windows(8):
        np.testing.assert_array_equal(vgcn.segment(**options), expected)


def test_stacked_images_are_segmented_independently():
    images = np.stack([make_blob_image(30, 30, seed=seed) for seed in range(2)])
    with use_small_windows(10):
        graphs = vgcn.images_to_graphs(images, n_segments=50, keep_labels=True)
        for graph, image in zip(graphs, images, strict=True):
            np.testing.assert_array_equal(graph.labels, vgcn.segment(image, 50))
