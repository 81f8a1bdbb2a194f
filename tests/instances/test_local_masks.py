"""The kernels on the discs around regions, against dense NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from vgcn.instances import local_masks
from vgcn.instances.local_masks import blend_masks, compute_contrasts, make_disc, reassign_pixels

CASES = given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 12), st.floats(1, 4))


def sample_positions(rng, height, width):
    return (rng.uniform(0, 0.999, (6, 2)) * (width, height)).astype(np.float32)


def paint_discs(values, pos, disc, shape):
    """Return a dense image of each row of ``values``."""
    planes = np.zeros((len(pos), shape[0] + 10, shape[1] + 10))
    for plane, row, (x, y) in zip(planes, values, pos.astype(int), strict=True):
        plane[*(disc.offsets + np.array([y + 5, x + 5])).T] = row
    return planes[:, 5:-5, 5:-5]


@pytest.mark.parametrize(("radius", "area"), [(1, 5), (2, 13), (5, 81)])
def test_disc_area_solves_gauss_circle_problem(radius, area):
    assert len(make_disc(radius).offsets) == area


@CASES
def test_contrasts_equal_centred_samples(seed, height, width, radius):
    rng, disc = np.random.default_rng(seed), make_disc(radius)
    pixels = rng.integers(0, 2**16, (height, width, 2), np.uint16)
    pos, weights = sample_positions(rng, height, width), np.float32([0.75, -0.25])
    points = pos.astype(int)[:, None, ::-1] + disc.offsets
    samples = ndimage.map_coordinates(pixels @ weights, points.T, order=0, mode="nearest").T
    expected = (samples - samples.mean(1, keepdims=True)) * local_masks.CONTRAST_GAIN / 65535
    actual = compute_contrasts(pixels, weights, pos, disc.offsets)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@CASES
def test_blend_is_weighted_mean_or_else_the_prior(seed, height, width, radius):
    rng, disc = np.random.default_rng(seed), make_disc(radius)
    pos, masks = sample_positions(rng, height, width), rng.random((6, len(disc.weights)), "f4")
    regions, priors = rng.integers(-1, 3, (height, width), np.int32), np.float32([0.2, 0, 0.9])
    sums, weights = (
        paint_discs(values * disc.weights, pos, disc, regions.shape).sum(0)
        for values in (masks, np.ones_like(masks))
    )
    expected = np.divide(sums, weights, out=priors[regions].astype(float), where=weights > 0)
    actual = blend_masks(masks, pos, *disc, regions, priors)
    np.testing.assert_allclose(actual, expected * np.isin(regions, [0, 2]), atol=1e-3)


@CASES
def test_pixels_go_to_the_object_with_more_votes(seed, height, width, radius):
    rng, disc, objects = np.random.default_rng(seed), make_disc(radius), np.int32([0, 1] * 3)
    pos, votes = sample_positions(rng, height, width), rng.random((6, len(disc.weights)), "f4")
    regions = rng.integers(-1, 6, (height, width), np.int32)
    leads = np.tensordot(2 * objects - 1, paint_discs(votes, pos, disc, regions.shape), 1)
    expected = np.where(regions < 0, -1, np.where(leads == 0, objects[regions], leads > 0))
    reassign_pixels(regions, objects, np.arange(6), votes, pos, disc.offsets)
    np.testing.assert_array_equal(np.append(objects, -1)[regions], expected)
