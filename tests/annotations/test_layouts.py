import pytest

from tests.annotations.files import make_stripes, rasterize_labels, write_image, write_photo
from vgcn.annotations.load import has_annotations, load_annotated_dataset
from vgcn.datasets.samples import TEST, TRAIN, VAL

SPLIT_NAMES = ("train", "val", "test")


def write_pairs(root, image, mask, keys=SPLIT_NAMES):
    """Write an image and a mask per key. The mask's first pixel is the index of the key."""
    for i, key in enumerate(keys):
        write_photo(root / image.format(key))
        write_image(root / mask.format(key), make_stripes(i, 9))


def get_first_pixel_classes(dataset):
    pairs = ((path, rasterize_labels(dataset, i)[0, 0]) for i, path in enumerate(dataset.images))
    return {path: dataset.legend.classes[label] for path, label in pairs}


@pytest.mark.parametrize(
    ("image", "mask", "is_split"),
    [
        ("images/{}/a.jpg", "masks/{}/a.png", True),
        ("{}/images/a.jpg", "{}/labels/a_L.png", True),
        ("{}_images/img_1.jpg", "{}_masks/mask_1.png", True),
        ("{}/a.jpg", "{}annot/a.png", True),
        ("{}/a_sat.jpg", "{}/a_mask.png", True),
        ("img_dir/{}/a.jpg", "ann_dir/{}/a.png", True),
        ("Tile x{}/images/a.jpg", "Tile x{}/masks/a.png", False),
        ("JPEGImages/x{}.jpg", "SegmentationClass/x{}.png", False),
        ("ISIC_Input/x{}.jpg", "ISIC_GroundTruth/x{}_segmentation.png", False),
        ("x{}/image.png", "x{}/mask.png", False),
    ],
)
def test_masks_are_paired_with_images_by_layout(tmp_path, image, mask, is_split):
    write_pairs(tmp_path, image, mask)
    assert has_annotations(tmp_path)
    dataset = load_annotated_dataset(tmp_path)
    assert get_first_pixel_classes(dataset) == {
        tmp_path / image.format(key): i for i, key in enumerate(SPLIT_NAMES)
    }
    if is_split:
        assert dataset.splits.tolist() == [
            (TRAIN, VAL, TEST)[i] for i in get_first_pixel_classes(dataset).values()
        ]
    else:
        assert dataset.splits is None


def test_class_directories_have_no_annotations(tmp_path):
    for name in ("mask/1.png", "face/1.png", "face/eye_L.png"):
        write_photo(tmp_path / name)
    (tmp_path / "face/1.json").write_text('{"age": 30}')
    assert not has_annotations(tmp_path)
    (tmp_path / "list.csv").write_text("path,label,mask\nmask/1.png,a,yes\nface/1.png,b,no\n")
    assert not has_annotations(tmp_path / "list.csv")
    assert not has_annotations(tmp_path / "absent")


def test_annotation_directory_with_group_pattern(tmp_path, caplog):
    write_pairs(tmp_path, "images/{}.png", "drawn/{}.png", ["p1-a", "p1-b", "p2-a"])
    write_photo(tmp_path / "images/p3-a.png")
    for path in (tmp_path / "images", tmp_path):
        dataset = load_annotated_dataset(path, tmp_path / "drawn", group=r"p\d")
        assert list(get_first_pixel_classes(dataset).values()) == [0, 1, 2]
        assert dataset.groups.tolist() == ["p1", "p1", "p2"]
    assert "Left out 1 image(s) without labels" in caplog.text
    image = tmp_path / "images/p1-b.png"
    assert get_first_pixel_classes(load_annotated_dataset(image, tmp_path / "drawn")) == {image: 1}


def test_parallel_mask_directory_and_class_names_are_found(tmp_path):
    write_pairs(tmp_path, "images/{}/a.png", "masks/{}/a.png")
    (tmp_path / "masks/classes.txt").write_text("\n".join("abcdefghij"))
    for path in ("images/val", "images/val/a.png"):
        assert load_annotated_dataset(tmp_path / path).legend.classes == ("b", "j")


def test_mask_without_image_is_rejected(tmp_path):
    write_pairs(tmp_path, "{}/images/a.png", "{}/masks/a.png", ["north", "south"])
    (tmp_path / "south/images/a.png").rename(tmp_path / "south/images/b.png")
    with pytest.raises(ValueError, match=r"no image .* for the labels .*south.masks.a\.png.*Add"):
        load_annotated_dataset(tmp_path)


def test_two_masks_for_one_image_are_rejected(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png", ["a"])
    write_image(tmp_path / "masks/a_gt.png", make_stripes(0, 1))
    with pytest.raises(ValueError, match=r"Both .*a\.png and .*a_gt\.png"):
        load_annotated_dataset(tmp_path)


@pytest.mark.parametrize("column", ["mask", "annotations"])
def test_table_lists_annotation_files(tmp_path, column):
    write_pairs(tmp_path, "x/{}.png", "y/of-{}.png", "ab")
    table = tmp_path / "list.csv"
    table.write_text(f"path,{column}\nx/b.png,y/of-b.png\n")
    assert get_first_pixel_classes(load_annotated_dataset(table)) == {tmp_path / "x/b.png": 1}
    table.write_text(
        f"path,{column},split,group\nx/b.png,y/of-b.png,test,g\nx/a.png,y/of-a.png,train,h\n"
    )
    for path in (table, tmp_path):
        assert has_annotations(path)
        dataset = load_annotated_dataset(path)
        assert list(get_first_pixel_classes(dataset).values()) == [1, 0]
        assert (dataset.splits.tolist(), dataset.groups.tolist()) == ([TEST, TRAIN], ["g", "h"])
    (tmp_path / "y/of-a.png").unlink()
    with pytest.raises(ValueError, match=r"line 3: there is no file .*of-a\.png"):
        load_annotated_dataset(table)


def test_table_with_only_a_split_column(tmp_path):
    write_pairs(tmp_path, "images/{}.png", "masks/{}.png", "abc")
    (table := tmp_path / "split.csv").write_text(
        "path,split\nimages/c.png,test\nimages/a.png,train"
    )
    for annotations in (tmp_path / "masks", None):
        dataset = load_annotated_dataset(table, annotations)
        assert (list(get_first_pixel_classes(dataset).values()), dataset.splits.tolist()) == (
            [2, 0],
            [TEST, TRAIN],
        )
