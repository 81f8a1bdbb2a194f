import numpy as np
import pytest
import rasterio.warp
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from rasterio.vrt import WarpedVRT
from scipy.ndimage import gaussian_filter

from tests.annotations.files import (
    UTM_CRS,
    UTM_TRANSFORM,
    make_stripes,
    rasterize_labels,
    write_geotiff,
    write_image,
    write_photo,
)
from vgcn.annotations import mask_statistics, masks
from vgcn.annotations.annotation import Legend
from vgcn.annotations.load import as_annotated_dataset, load_annotated_dataset
from vgcn.io.images import open_source
from vgcn.io.resample import ResampledSource

RED, GREEN, BLUE = (200, 0, 0), (0, 150, 0), (10, 20, 250)
DISC = np.hypot(*np.ogrid[-12:12, -16:16]) < 9


@pytest.fixture
def load_masks(tmp_path):
    """Return a function that writes and loads masks, each an array or (array, palette)."""

    def write_and_load(*mask_arrays, names=None, suffix="png", **options):
        for i, mask in enumerate(mask_arrays):
            write_photo(tmp_path / f"images/{i}.png")
            write_image(
                tmp_path / f"masks/{i}.{suffix}", *(mask if isinstance(mask, tuple) else [mask])
            )
        if names:
            (tmp_path / "masks/classes.txt").write_text("\n".join(names))
        return load_annotated_dataset(tmp_path, **options)

    return write_and_load


def test_encoding_is_inferred_over_all_masks_and_255_is_unlabelled(load_masks):
    dataset = load_masks(make_stripes(0, 255), make_stripes(7, 2))
    assert dataset.legend == Legend((0, 2, 7), (0, 2, 7))
    assert_array_equal(rasterize_labels(dataset, 0), make_stripes(0, -1))
    assert_array_equal(rasterize_labels(dataset, 1), make_stripes(2, 1))


def test_class_names_file_and_ignored_classes(load_masks):
    dataset = load_masks(
        make_stripes(0, 1, 2, 3), names=["sky", "Void", "road", "car"], ignore=["car"]
    )
    assert dataset.legend == Legend(("sky", "road"), (0, 2), None, ("car",))
    assert_array_equal(rasterize_labels(dataset), make_stripes(0, -1, 1, -1))
    with pytest.raises(ValueError, match=r"0\.png has the value 4.*ignore=4"):
        load_masks(make_stripes(0, 4))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("blur", [0, 1])
def test_binary_mask_is_thresholded_at_128(load_masks, tmp_path, suffix, blur):
    dataset = load_masks(gaussian_filter(DISC * 255.0, blur), np.zeros((24, 32)), suffix=suffix)
    assert dataset.legend == Legend((0, 255), (0, 255))
    assert_array_equal(
        rasterize_labels(dataset), np.asarray(Image.open(tmp_path / f"masks/0.{suffix}")) >= 128
    )


def test_evenly_spaced_grey_levels_include_white(load_masks):
    dataset = load_masks(make_stripes(0, 128, 255), names=["a", "b", "c"])
    assert dataset.legend == Legend(("a", "b", "c"), (0, 128, 255))
    assert_array_equal(
        rasterize_labels(load_masks(make_stripes(255, 128), legend=dataset.legend)),
        make_stripes(2, 1),
    )


def test_grey_rgb_mask_gives_integer_classes(load_masks):
    assert load_masks(make_stripes((1, 1, 1), (3, 3, 3))).legend == Legend((1, 3), (1, 3))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_shared_palette_gives_values_and_colours(load_masks, suffix):
    palette = [RED, GREEN, BLUE] + [(9, 9, 0)] * 253
    dataset = load_masks(
        (make_stripes(0, 2), palette), (make_stripes(1, 255), palette), suffix=suffix
    )
    assert dataset.legend == Legend((0, 1, 2), (0, 1, 2), (RED, GREEN, BLUE))
    assert_array_equal(rasterize_labels(dataset, 1), make_stripes(1, -1))


@pytest.mark.parametrize(
    "second_mask", [make_stripes(GREEN, BLUE), (make_stripes(0, 1), [GREEN, BLUE])]
)
def test_classes_are_colours_without_a_shared_palette(load_masks, second_mask):
    dataset = load_masks((make_stripes(0, 1), [RED, GREEN]), second_mask, ignore=["#0A14FA"])
    assert dataset.legend[:3] == (("#009600", "#c80000"), None, (GREEN, RED))
    assert_array_equal(rasterize_labels(dataset, 0), make_stripes(1, 0))
    assert_array_equal(rasterize_labels(dataset, 1), make_stripes(0, -1))


def test_transparent_pixels_are_unlabelled(load_masks):
    dataset = load_masks(make_stripes((*RED, 255), (*BLUE, 0), (*GREEN, 255)))
    assert_array_equal(rasterize_labels(dataset), make_stripes(1, -1, 0))


@pytest.mark.parametrize("values", [(RED, GREEN, BLUE), (0, 120, 255)])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_lossy_multiclass_mask_is_rejected(load_masks, tmp_path, values, suffix):
    with Image.open(
        write_image(tmp_path / ".a.jpg", make_stripes(*values)), formats=["JPEG"]
    ) as decoded:
        interpolated = np.asarray(decoded.rotate(20, Image.Resampling.BILINEAR))
    with pytest.raises(ValueError, match=rf"0\.{suffix} has .* lossy compression.*again as PNG"):
        load_masks(interpolated, suffix=suffix)


def test_labels_match_legend_by_name_colour_or_value(load_masks):
    legend = Legend(("sea", "land"), (4, 9), (RED, BLUE), ("#009600", "5"))
    assert_array_equal(
        rasterize_labels(load_masks(make_stripes(BLUE, GREEN, RED), legend=legend)),
        make_stripes(1, -1, 0),
    )
    assert_array_equal(
        rasterize_labels(load_masks(make_stripes(9, 5, 4), legend=legend)), make_stripes(1, -1, 0)
    )
    with pytest.raises(
        ValueError, match=r"0\.png has the class 6.*classes are sea, land.*ignore=\[6\]"
    ):
        load_masks(make_stripes(9, 6), legend=legend)
    dataset = load_masks(make_stripes(0, 1), names=["land", "sea"], legend=legend)
    assert dataset.legend is legend
    assert_array_equal(rasterize_labels(dataset), make_stripes(1, 0))


def test_binary_mask_uses_legend_values(load_masks):
    mask = make_stripes(0, 255)
    assert_array_equal(
        rasterize_labels(load_masks(mask, legend=Legend((0, 1), (0, 1)))), make_stripes(0, 1)
    )
    assert_array_equal(
        rasterize_labels(load_masks(mask, legend=Legend((0, 1, 2), (0, 1, 2)))), make_stripes(0, -1)
    )


def test_unknown_ignore_value_logs_a_warning(load_masks, caplog):
    assert load_masks(make_stripes(0, 1), ignore=["raod"]).legend.classes == (0, 1)
    assert "no class raod to ignore" in caplog.text


def test_mask_is_resized_but_other_aspect_ratio_is_rejected(load_masks):
    assert_array_equal(
        rasterize_labels(load_masks(make_stripes(0, 1, height=6, width=8))), make_stripes(0, 1)
    )
    with pytest.raises(ValueError, match=r"is 32x24, but its mask .*0\.png is 24x32"):
        rasterize_labels(load_masks(make_stripes(0, 1, height=32, width=24)))


def test_downsampled_window_of_tiled_mask(tmp_path, monkeypatch):
    for module in (mask_statistics, masks):
        monkeypatch.setattr(module, "MAX_STRIP_PIXELS", 500)
    mask = np.random.default_rng(0).integers(0, 4, (96, 144)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "mask.tif", mask * 300, tile=(32, 32))
    image = np.zeros((96, 144), np.uint8)
    dataset = as_annotated_dataset(image, tmp_path / "mask.tif")
    assert dataset.legend.classes == (0, 300, 600, 900)
    downsampled = ResampledSource(open_source(image), 32, 48)
    window = dataset.annotations[0].rasterize_window(downsampled, range(5, 30), range(7, 40))
    assert_array_equal(window.labels, mask[1::3, 1::3][5:30, 7:40])


@pytest.mark.parametrize("colours", [None, {1: RED, 2: GREEN, 3: BLUE}])
def test_georeferenced_mask_is_reprojected(tmp_path, colours):
    image = write_geotiff(tmp_path / "scene.tif", np.ones((60, 80, 3), np.uint8))
    (west,), (north,) = rasterio.warp.transform(UTM_CRS, "EPSG:4326", [500_200], [3_999_900])
    wgs84_transform = rasterio.Affine(1.3e-4, 0, west, 0, -1.1e-4, north)
    values = make_stripes(1, 0, 2, 3).astype(np.uint8)
    mask = write_geotiff(
        tmp_path / "truth.tif", values, wgs84_transform, "EPSG:4326", colours, nodata=0
    )
    with rasterio.open(mask) as file:
        expected = WarpedVRT(file, crs=UTM_CRS, transform=UTM_TRANSFORM, width=80, height=60).read(
            1
        )
    dataset = load_annotated_dataset(image, mask)
    assert dataset.legend.values == (1, 2, 3)
    assert_array_equal(rasterize_labels(dataset) + 1, expected)
    ((top, left, bottom, right),) = dataset.annotations[0].compute_bounding_boxes(
        open_source(image)
    )
    assert expected[top:bottom, left:right].sum() == expected.sum()
    assert (bottom - top) * (right - left) < expected.size / 3

    distant_mask = write_geotiff(
        tmp_path / "far.tif", values, UTM_TRANSFORM @ rasterio.Affine.translation(900, 0)
    )
    with pytest.raises(ValueError, match=r"far\.tif does not overlap .*scene\.tif"):
        load_annotated_dataset(image, distant_mask)


def test_array_values_are_class_numbers():
    image = np.zeros((24, 32, 3), np.uint8)
    dataset = as_annotated_dataset(image, make_stripes(255, -3, 4))
    assert dataset.legend.classes == (4, 255)
    assert {type(number) for number in dataset.legend.classes} == {int}
    assert_array_equal(rasterize_labels(dataset), make_stripes(1, -1, 0))
    assert as_annotated_dataset(dataset, None) is dataset

    batch = as_annotated_dataset(np.stack([image, image]), np.stack([DISC, ~DISC]))
    assert batch.legend.classes == (0, 1)
    assert_array_equal(rasterize_labels(batch.select(np.array([False, True]))), ~DISC)
    assert_array_equal(
        rasterize_labels(as_annotated_dataset(image.transpose(2, 0, 1), DISC, channel_axis=0)), DISC
    )
    assert_array_equal(
        rasterize_labels(as_annotated_dataset([Image.fromarray(image)], [DISC])), DISC
    )


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([DISC, DISC], r"1 image\(s\) and 2 annotation"),
        ([DISC * 0.5], "integers or booleans"),
        ([DISC.T], "Image 0 is 32x24, but its mask array is 24x32"),
        ([np.full((24, 32), -1)], "Nothing is labelled"),
        (["absent.png"], "no file absent.png"),
    ],
)
def test_invalid_arrays_are_rejected(annotations, message):
    with pytest.raises(ValueError, match=message):
        as_annotated_dataset([np.zeros((24, 32))], annotations)
