import numpy as np
import pytest
from scipy import ndimage

import vgcn

Y, X = np.mgrid[:800, :1200]
SECTION = np.hypot(Y - 400, X - 350) < 260


def make_slide(stain, background, noise_std=2):
    noise = np.random.default_rng(0).normal(0, noise_std, (*SECTION.shape, 3))
    return (np.where(SECTION[..., None], stain, background) + noise).clip(0, 255).astype(np.uint8)


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


@pytest.mark.parametrize(
    ("stain", "background"),
    [
        ((225, 215, 222), (243, 243, 243)),
        ((238, 228, 236), (255, 255, 255)),
        ((180, 120, 170), (200, 200, 196)),
        ((215, 190, 200), (236, 228, 212)),
    ],
)
@pytest.mark.parametrize("coarse", [True, False])
def test_threshold_adapts_to_background_colour(stain, background, coarse):
    image = make_slide(stain, background)
    image[:, 1100:] = 255  # Scanners pad slides with pure white.
    assert compute_iou(vgcn.segment(image, 200, mask="tissue", coarse=coarse) >= 0, SECTION) > 0.93


def test_mask_includes_fat_and_excludes_gaps_between_sections():
    sites = np.random.default_rng(0).uniform(0, (800, 1200), (70, 2)).astype(int)
    is_not_site = np.ones(SECTION.shape, bool)
    is_not_site[*sites.T] = False
    cells = np.ravel_multi_index(
        ndimage.distance_transform_edt(is_not_site, return_distances=False, return_indices=True),
        is_not_site.shape,
    )
    walls = ndimage.maximum_filter(cells, 5) != ndimage.minimum_filter(cells, 5)
    image = make_slide((243, 243, 243), (243, 243, 243))
    second_section = (X > 780) & (X < 1000) & (Y > 200)
    outline = SECTION & ~ndimage.binary_erosion(SECTION, iterations=4)
    image[(walls & SECTION) | outline] = (200, 170, 205)
    image[second_section] = (205, 130, 185)
    actual = vgcn.segment(image, 200, mask="tissue") >= 0
    assert actual[SECTION].mean() > 0.9
    assert compute_iou(actual, SECTION | second_section) > 0.9


def test_algorithm_version_3_keeps_fixed_thresholds():
    settings = vgcn.GraphSettings(mask="tissue", algorithm_version=3)
    assert (
        compute_iou(
            vgcn.segment(make_slide((205, 130, 185), [243] * 3), settings=settings) >= 0, SECTION
        )
        > 0.9
    )
    with pytest.raises(ValueError, match="shows no tissue"):
        vgcn.segment(make_slide((225, 215, 222), [243] * 3), settings=settings)


@pytest.mark.parametrize("glass", [(205, 205, 205), (222, 220, 214), (236, 236, 238)])
@pytest.mark.parametrize("radius", [275, 330])
def test_grey_glass_among_white_unscanned_tiles_is_excluded(glass, radius):
    image = make_slide((170, 100, 160), glass)
    image[np.maximum(abs(Y - 400), abs(X - 350)) > radius] = 255
    assert compute_iou(vgcn.segment(image, 200, mask="tissue") >= 0, SECTION) > 0.93
