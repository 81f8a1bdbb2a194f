import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import regionprops

import vgcn
from tests.synthetic_images import make_blob_image


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_rich_features_match_scipy_and_scikit_image(channels):
    image = make_blob_image(20, 31, channels)
    graph = vgcn.image_to_graph(image, 17, features="rich")
    plain, shape, texture = np.split(graph.x, [channels + 2, channels + 6], axis=1)
    np.testing.assert_array_equal(plain, vgcn.image_to_graph(image, 17).x)

    mean_area = 20 * 31 / 17
    for row, region in zip(shape, regionprops(graph.labels + 1), strict=True):
        moments = region.moments_central / region.area
        spreads = np.sqrt((np.array([moments[0, 2], moments[2, 0]]) + 1 / 12) / mean_area)
        expected = [np.sqrt(region.area / mean_area), *spreads, moments[1, 1] / mean_area]
        np.testing.assert_allclose(row, expected, atol=1e-5)

    def compute_means(values):
        return ndimage.mean(values, graph.labels, range(17))

    for actual, plane in zip(
        np.split(texture, channels, 1), np.moveaxis(image / 255, 2, 0), strict=True
    ):
        padded = np.pad(plane, 1, mode="edge")
        differences = {
            (dx, dy): padded[1 + dy : 21 + dy, 1 + dx : 32 + dx] - plane
            for dx in (-1, 0, 1)
            for dy in (-1, 0, 1)
        }
        slopes = [
            compute_means(differences[offset] - differences[-offset[0], -offset[1]]) / 2
            for offset in [(1, 0), (0, 1)]
        ]
        roughness = [
            compute_means(abs(differences[offset]) + abs(differences[-offset[0], -offset[1]])) / 2
            for offset in [(1, 0), (0, 1), (1, 1), (1, -1)]
        ]
        deviation = ndimage.standard_deviation(plane, graph.labels, range(17))
        magnitudes = np.array(
            [deviation, *roughness, compute_means(abs(ndimage.laplace(plane, mode="nearest"))) / 2]
        )
        np.testing.assert_allclose(actual.T, [*slopes, *np.sqrt(magnitudes)], atol=1e-4)


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
def test_extreme_texture_does_not_overflow_in_tall_regions(channels):
    checkerboard = np.indices((300, 6, channels)).sum(axis=0) % 2
    labels = np.indices((300, 6))[1] // 2
    narrow, wide = (
        vgcn.image_to_graph(
            checkerboard.astype(dtype) * np.iinfo(dtype).max, labels=labels, features="rich"
        ).x
        for dtype in (np.uint8, np.uint16)
    )
    np.testing.assert_array_equal(narrow, wide)
    # The middle region's standard deviation, and its differences along both axes and diagonals.
    expected = np.sqrt([0.5, 1, 1, 0, 0])
    np.testing.assert_allclose(narrow[1, -6:-1], expected, atol=0.06)
