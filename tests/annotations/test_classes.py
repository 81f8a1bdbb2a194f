"""Class maps, class tables, backgrounds, and masks that could mean two things."""

import json

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from shapely import box

from tests.annotations.files import (
    get_skipped_counts,
    make_stripes,
    paint_names,
    rasterize_labels,
    rasterize_names,
    write_geojson,
    write_geotiff,
    write_image,
    write_photo,
    write_text,
)
from vgcn.annotations.class_tables import read_class_map
from vgcn.annotations.load import as_annotated_dataset, load_annotated_dataset

RED, BLUE = (200, 0, 0), (10, 20, 250)


@pytest.fixture
def load_masks(tmp_path):
    def write_and_load(*masks, **options):
        for index, mask in enumerate(masks):
            write_photo(tmp_path / f"images/{index}.png", *mask.shape[:2])
            write_image(tmp_path / f"masks/{index}.png", mask)
        return load_annotated_dataset(tmp_path, **options)

    return write_and_load


def make_objects(count):
    """Return a mask of ``count`` numbered squares on a background."""
    numbers = np.zeros((12, 12), int)
    numbers[::2, ::2].flat[:count] = np.arange(1, count + 1)
    return numbers.repeat(5, 0).repeat(5, 1)


@pytest.mark.parametrize(
    "text",
    [
        "value,class\n1,tree\n2,tree\n3,\n",
        "1,tree\r\n2.0,tree\r\n03,\r\n",
        "\ufeffMy classes;\n\nClass;Value\ntree;1\n tree ;2\n;3\n",
        "id\tname\tcomment\n1\ttree\toak, mostly\n2\ttree\n3\t\n",
    ],
)
def test_class_map_spellings(tmp_path, text):
    file = write_text(tmp_path / "map.csv", text)
    assert read_class_map(file) == {"1": "tree", "2": "tree", "3": ""}


@pytest.mark.parametrize(
    "text",
    [
        "colour,class\n#C80000,a\n",
        "name,r,g,b\na,2e+02,0.0,0\n",
        "hex,name\nC80000,a",
        '"(200, 0, 0)",a\n',
    ],
)
def test_class_map_colour_spellings(tmp_path, text):
    assert read_class_map(write_text(tmp_path / "map.csv", text)) == {"#c80000": "a"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("value,class\n1,a\n1,b\n", "line 3 maps 1 to a second class"),
        ('value,class\n1,"a\n2,b\n', "quote is still open"),
        ("value,class\n1,a,b\n", "line 2 has more than 2 cells"),
        ("x,y,z\n1,2,3\n", "line 1 does not name the columns"),
        ("value,class\nn/a,a\n", "line 2 has 'n/a', which is not an integer"),
        ("name,r,g,b\na,1,,3\n", "line 2 has '1,,3', which is not a colour"),
        ("", "no row"),
    ],
)
def test_invalid_class_map_is_rejected(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_class_map(write_text(tmp_path / "map.csv", text))


def test_class_map_merges_renames_and_applies_again_with_the_legend(load_masks):
    mask = make_stripes(0, 1, 2, 3, 255)
    dataset = load_masks(mask, class_map={2: "tree", 1: "tree", 3: None, 255: "sky", 9: "sea"})
    expected = make_stripes("0", "tree", "tree", "", "sky")
    assert_array_equal(rasterize_names(dataset), expected)
    assert dataset.legend.values == (0, 1, 255)
    assert "lists 9, which no annotation has" in dataset.summary["notes"][0]
    assert_array_equal(rasterize_names(load_masks(mask, legend=dataset.legend)), expected)


def test_class_map_renames_shapes(tmp_path):
    shapes = (box(0, 0, 4, 4), "Oak"), (box(8, 0, 12, 4), "elm"), (box(16, 0, 20, 4), "void")
    file = write_geojson(tmp_path / "a.geojson", *shapes)
    dataset = as_annotated_dataset(np.zeros((24, 32)), file, class_map={"oak": "a", "*": "b"})
    expected = paint_names("", ("a", 0, 0, 4, 4), ("b", 8, 0, 12, 4))
    assert_array_equal(rasterize_names(dataset), expected)


@pytest.mark.parametrize(
    ("name", "text", "codes"),
    [
        ("classes.txt", "__ignore__\nsea\nland\n", (0, 1)),
        ("_classes.csv", "Pixel Value, Class\n7, land\n3, sea\n", (3, 7)),
        ("class_dict.csv", "name,r,g,b\nsea,200,0,0\nland,10,20,250\n", (RED, BLUE)),
        ("class_dict.csv", "name,r,g,b\nsea,200,0,0\nland,10,20,250\n", (0, 1)),
        ("class_dict.csv", "name,r,g,b\nland,255,255,255\nsea,0,0,0\n", (0, 255)),
        ("labelmap.txt", "# comment\nland:10,20,250::\nsea:200,0,0::\n", (RED, BLUE)),
    ],
)
def test_class_table_names_the_masks(tmp_path, load_masks, name, text, codes):
    write_text(tmp_path / name, text)
    assert_array_equal(
        rasterize_names(load_masks(make_stripes(*codes))), make_stripes("sea", "land")
    )


def test_background_value_is_a_real_class(tmp_path, load_masks):
    assert load_masks(make_stripes(0, 1, 255), background=255).legend.classes == (0, 1, 255)
    assert load_masks(make_stripes(0, 1), background="soil").legend.classes == ("soil", "1")
    image = write_geotiff(tmp_path / "a.tif", np.ones((24, 32, 3), np.uint8))
    mask = write_geotiff(tmp_path / "b.tif", make_stripes(0, 4).astype(np.uint8), nodata=0)
    dataset = load_annotated_dataset(image, mask, background="0")
    assert_array_equal(rasterize_names(dataset), make_stripes("0", "4"))
    assert dataset.summary["classes"][0]["square_microns"] == pytest.approx(384 * 1e14)


def test_each_mask_pixel_is_counted_once(load_masks):
    dataset = load_masks(make_stripes(0, 1, 2, 255), make_stripes(1, 255), ignore=[2])
    summary = json.loads(json.dumps(dataset.summary))
    assert [(row["images"], row["pixels"]) for row in summary["classes"]] == [(1, 192), (2, 576)]
    assert get_skipped_counts(dataset) == {
        "pixel of the ignored class 2": 192,
        "pixel of the unlabelled value 255": 576,
    }


def test_255_is_a_class_among_spread_greys_and_16_bit_values(tmp_path, load_masks):
    assert load_masks(make_stripes(0, 60, 200, 255)).legend.classes == (0, 60, 200, 255)
    mask = np.arange(300, dtype=np.uint16).reshape(15, 20)
    for scale in (1, 4):
        tifffile.imwrite(tmp_path / "m.tif", values := mask.repeat(scale, 0).repeat(scale, 1))
        dataset = as_annotated_dataset(np.zeros(values.shape), tmp_path / "m.tif")
        assert_array_equal(rasterize_labels(dataset), values)


def test_mixed_foreground_values_need_an_option(load_masks):
    masks = make_stripes(0, 1), make_stripes(0, 255)
    with pytest.raises(ValueError, match=r"class_map with the row 255,1.*ignore=255"):
        load_masks(*masks)
    assert_array_equal(rasterize_labels(load_masks(*masks, class_map={255: 1}), 1), masks[0])
    assert_array_equal(rasterize_labels(load_masks(*masks, ignore=[255]), 1), make_stripes(0, -1))


def test_numbered_objects_are_one_class(load_masks):
    masks = list(map(make_objects, (3, 6, 9)))
    arrays = as_annotated_dataset([np.zeros((60, 60))] * 3, masks)
    for dataset in (arrays, load_masks(*masks)):
        assert dataset.legend.classes == ("background", "object")
        assert dataset.has_instances
        assert_array_equal(rasterize_labels(dataset, 2), masks[2] > 0)
    assert len(load_masks(*masks, background=0).legend.classes) == 10
    scored = load_masks(make_objects(30), legend=arrays.legend)
    assert_array_equal(rasterize_labels(scored), make_objects(30) > 0)


def test_same_few_classes_in_each_mask_are_not_objects(load_masks):
    assert len(load_masks(*[make_objects(13)] * 3).legend.classes) == 14


def test_one_mask_of_many_areas_has_objects(load_masks):
    assert load_masks(make_objects(30)).has_instances
    merged = load_masks(make_objects(30), task="semantic")
    assert (merged.legend.classes, merged.has_instances) == (("background", "object"), False)
    dataset = load_masks(make_objects(30), class_map={0: "background", "*": "cell"})
    assert dataset.legend.classes == ("background", "cell")


@pytest.mark.parametrize("codes", [np.array([0, 1, 2]), np.array([(0, 0, 0), RED, BLUE])])
def test_scribbles_on_zeros_need_an_option(load_masks, codes):
    scribbles = np.zeros((100, 100), int)
    scribbles[10:12, 10:70], scribbles[50:52, 10:70] = 1, 2
    with pytest.raises(ValueError, match=r"ignore=0.*background=0"):
        load_masks(codes[scribbles])
    assert_array_equal(
        rasterize_labels(load_masks(codes[scribbles], ignore=[0])) < 0, scribbles == 0
    )
    assert rasterize_labels(load_masks(codes[scribbles], background=0)).min() == 0


@pytest.mark.parametrize("count", [2, 3, 4, 6])
@pytest.mark.parametrize("foreground", [1, 255])
def test_mask_with_a_channel_per_class(tmp_path, count, foreground):
    write_photo(tmp_path / "images/a.png")
    names = list("uvwxyz"[:count])
    write_text(tmp_path / "masks/classes.txt", "\n".join(names))
    expected = make_stripes("background", *names)
    channels = np.array([expected == name for name in names], np.uint8) * np.uint8(foreground)
    tifffile.imwrite(tmp_path / "masks/a.tif", channels, imagej=True, metadata={"axes": "CYX"})
    assert_array_equal(rasterize_names(load_annotated_dataset(tmp_path)), expected)


def test_masks_in_a_directory_or_a_table_row_per_class(tmp_path):
    boxes = ("disc", 4, 4, 20, 20), ("cup", 8, 8, 12, 12)
    write_photo(tmp_path / "images/a.png")
    for entry in boxes:
        write_image(tmp_path / f"masks/{entry[0]}/a.png", (paint_names("", entry) != "") * 255)
    expected = paint_names("background", *boxes)
    assert_array_equal(rasterize_names(load_annotated_dataset(tmp_path)), expected)
    rows = "".join(f"images/a.png,masks/{name}/a.png,{name}\n" for name in ("cup", "disc"))
    table = write_text(tmp_path / "pairs.csv", f"path,mask,class\n{rows}")
    assert_array_equal(rasterize_names(load_annotated_dataset(table)), expected)
    with pytest.raises(ValueError, match=r"line 2: .* more than once"):
        load_annotated_dataset(write_text(table, f"path,mask,comment\n{rows}"))


def test_few_unnamed_planes_of_class_numbers_are_slices(tmp_path):
    masks = np.array([make_stripes(0, 1, 2)] * 2, np.uint8)
    for name in ("a.tif", "a_mask.tif"):
        tifffile.imwrite(tmp_path / name, masks)
    assert_array_equal(rasterize_labels(load_annotated_dataset(tmp_path), 1), masks[1])


def test_numbered_mask_directories_are_not_classes(tmp_path):
    for index in (1, 2):
        write_photo(tmp_path / f"images/a{index}.png")
        write_image(tmp_path / f"masks/patient{index}/a{index}.png", make_stripes(0, 255))
    assert load_annotated_dataset(tmp_path).legend.classes == (0, 255)


@pytest.mark.parametrize("options", [{}, {"imagej": True, "metadata": {"axes": "ZYX"}}])
def test_stack_of_masks_labels_the_slices_as_one_group(tmp_path, options):
    masks = np.array([make_stripes(0, 1 + index % 3) for index in range(6)], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", masks * np.uint16(500), **options)
    tifffile.imwrite(tmp_path / "a_mask.tif", masks, **options)
    dataset = load_annotated_dataset(tmp_path)
    assert_array_equal(np.array(dataset.images)[..., 0], masks * np.uint16(500))
    assert_array_equal([rasterize_labels(dataset, index) for index in range(6)], masks)
    assert len(set(dataset.groups)) == 1
