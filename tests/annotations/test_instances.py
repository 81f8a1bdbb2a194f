"""Instance labels: the objects in masks and in shapes, and partly annotated images."""

import zipfile

import numpy as np
import pytest
import shapely
import tifffile
from numpy.testing import assert_array_equal
from rasterio import features
from roifile import ROI_TYPE, ImagejRoi
from scipy import ndimage
from shapely import box

from tests.annotations.files import (
    get_skipped_counts,
    rasterize_annotation,
    rasterize_names,
    write_geojson,
    write_geotiff,
    write_image,
    write_json,
    write_photo,
    write_text,
)
from vgcn.annotations import mask_objects
from vgcn.annotations.load import as_annotated_dataset, has_annotations, load_annotated_dataset
from vgcn.io.images import open_source
from vgcn.io.source import ImageSource

SHAPE = 48, 64
IMAGE = np.zeros(SHAPE, np.uint8)


def assert_same_objects(object_ids, expected):
    """Assert that ``object_ids`` number the objects of ``expected``, in which 0 is none."""
    assert_array_equal(object_ids >= 0, expected > 0)
    pairs = set(zip(object_ids.ravel().tolist(), expected.clip(0).ravel().tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({number for _, number in pairs})


def paint_objects(*boxes):
    """Return a mask with each (number, left, top, right, bottom) painted in order."""
    mask = np.zeros(SHAPE, np.int32)
    for number, left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = number
    return mask


def load_objects(annotation, **options):
    return as_annotated_dataset(IMAGE, annotation, task="instance", **options)


def read_object_ids(annotation, **options):
    return rasterize_annotation(load_objects(annotation, **options)).object_ids


def make_random_objects(seed):
    """Return a mask of touching, connected objects without holes: clipped Voronoi cells."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, SHAPE, (12, 2))
    distances = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, 2)[:, :, None] - centres, axis=3)
    mask = np.where(distances.min(axis=2) < 8, distances.argmin(axis=2) + 1, 0)
    for number in range(1, 13):
        parts = ndimage.label(mask == number)[0]
        mask[(parts > 0) & (parts != np.bincount(parts[parts > 0], minlength=1).argmax())] = 0
    return mask.astype(np.int32)


def list_outlines(mask):
    return [np.array(outline["coordinates"][0]) for outline, _ in features.shapes(mask, mask > 0)]


def list_run_edges(mask):
    """Return the positions at which ``mask`` changes, down the columns."""
    return np.flatnonzero(np.diff(mask.T.ravel(), prepend=False, append=False))


def list_planes(mask):
    return [mask == number for number in np.unique(mask[mask > 0])]


def write_tiff(directory, mask):
    tifffile.imwrite(directory / "m.tif", mask.astype(np.uint32) * 70_001)
    return directory / "m.tif"


def write_colours(directory, mask):
    colours = np.random.default_rng(0).integers(1, 255, (13, 3)) * (np.arange(13) > 0)[:, None]
    return write_image(directory / "m.png", colours[mask])


def write_object_files(directory, mask):
    for index, plane in enumerate(list_planes(mask)):
        write_image(directory / f"drawn/a/{index}.png", plane * 255)
    return directory / "drawn"


def write_run_table(directory, mask):
    rows = ["ImageId,EncodedPixels"]
    for plane in list_planes(mask):
        runs = list_run_edges(plane).reshape(-1, 2)
        rows.append("a.png," + " ".join(f"{start + 1} {stop - start}" for start, stop in runs))
    return write_text(directory / "runs.csv", "\n".join(rows))


def write_coco(directory, *records):
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 48, "width": 64}],
        "categories": [{"id": 1, "name": "object"}],
        "annotations": [{"image_id": 1, "category_id": 1} | record for record in records],
    }
    return write_json(directory / "coco.json", document)


def write_coco_polygons(directory, mask):
    records = ({"segmentation": [ring.ravel().tolist()]} for ring in list_outlines(mask))
    return write_coco(directory, *records)


def write_coco_runs(directory, mask):
    counts = (np.diff(list_run_edges(plane), prepend=0).tolist() for plane in list_planes(mask))
    return write_coco(directory, *({"segmentation": {"size": SHAPE, "counts": c}} for c in counts))


def write_labelme(directory, mask):
    shapes = [{"label": "object", "points": ring.tolist()} for ring in list_outlines(mask)]
    return write_json(directory / "a.json", {"shapes": shapes})


def write_yolo(directory, mask):
    write_text(directory / "classes.txt", "object")
    rings = ((ring / SHAPE[::-1]).ravel() for ring in list_outlines(mask))
    return write_text(directory / "a.txt", "\n".join(f"0 {' '.join(map(str, r))}" for r in rings))


def write_qupath(directory, mask):
    shapes = [(shapely.Polygon(ring), {"objectType": "cell"}) for ring in list_outlines(mask)]
    return write_geojson(directory / "a.geojson", *shapes)


def write_gis(directory, mask):
    rings = enumerate(list_outlines(mask))
    shapes = [(shapely.Polygon(ring), {"owner": f"farm {i % 3}"}) for i, ring in rings]
    return write_geojson(directory / "a.geojson", *shapes)


def write_imagej(directory, mask):
    with zipfile.ZipFile(directory / "a.zip", "w") as archive:
        for index, ring in enumerate(list_outlines(mask)):
            roi = ImagejRoi.frompoints(ring.astype(np.int32), name=f"roi_{index}")
            roi.roitype = ROI_TYPE.POLYGON
            archive.writestr(f"{roi.name}.roi", roi.tobytes())
    return directory / "a.zip"


WRITERS = (
    write_tiff,
    write_colours,
    write_object_files,
    write_run_table,
    write_coco_polygons,
    write_coco_runs,
    write_labelme,
    write_yolo,
    write_qupath,
    write_gis,
    write_imagej,
)


@pytest.mark.parametrize(("seed", "write"), list(enumerate(WRITERS)))
def test_same_objects_in_every_format_and_window(tmp_path, seed, write):
    mask, image = make_random_objects(seed), write_photo(tmp_path / "images/a.png", *SHAPE)
    dataset = load_annotated_dataset(image, write(tmp_path, mask), task="instance")
    assert dataset.legend.classes == ("background", "object")
    whole = rasterize_annotation(dataset)
    assert whole.object_ids.dtype == np.int32
    assert_array_equal(whole.labels, mask > 0)
    assert_same_objects(whole.object_ids, mask)
    areas, row = np.bincount(mask.ravel())[1:], dataset.summary["classes"][1]
    assert (row["objects"], row["median_object_pixels"]) == (12, np.median(areas))

    source, rng = open_source(image), np.random.default_rng(seed)
    for scale in (1, 3):
        scaled = ImageSource(source.info, (48 * scale, 64 * scale, 1), source.dtype)
        expected = whole.object_ids.repeat(scale, 0).repeat(scale, 1)
        for _ in range(5):
            rows, columns = (range(*sorted(rng.choice(n + 1, 2, False))) for n in expected.shape)
            window = dataset.annotations[0].rasterize_window(scaled, rows, columns)
            assert_array_equal(window.object_ids, expected[np.ix_(rows, columns)])


@pytest.mark.parametrize("seed", range(3))
def test_binary_mask_has_its_connected_components(seed, monkeypatch):
    monkeypatch.setattr(mask_objects, "MAX_STRIP_PIXELS", 500)
    mask = np.random.default_rng(seed).random(SHAPE) < 0.35
    assert_same_objects(read_object_ids(mask), ndimage.label(mask, np.ones((3, 3)))[0])


def test_one_number_joins_near_parts_and_not_distant_ones():
    others = (2, 8, 0, 10, 10), (3, 0, 20, 6, 26), (4, 20, 20, 26, 26), (1, 0, 0, 16, 8)
    boxes = others[3], *others[:3]
    ids = read_object_ids(paint_objects(*boxes, (3, 50, 40, 56, 46)))
    assert_same_objects(ids, paint_objects(*boxes, (5, 50, 40, 56, 46)))


def test_negative_and_masked_pixels_are_unlabelled():
    mask = paint_objects((255, 0, 0, 8, 8), (7, 8, 0, 16, 8), (-1, 30, 0, 64, 48))
    for annotation in (mask, np.ma.masked_less(mask, 0)):
        raster = rasterize_annotation(load_objects(annotation))
        assert_array_equal(raster.labels, np.sign(mask))
        assert_same_objects(raster.object_ids, mask)


def test_void_outlines_of_a_numbered_file_are_unlabelled(tmp_path):
    mask = paint_objects((255, 0, 0, 20, 10), (1, 1, 1, 9, 9), (2, 11, 1, 19, 9))
    labels = rasterize_annotation(load_objects(write_image(tmp_path / "m.png", mask))).labels
    assert_array_equal(labels, np.where(mask == 255, -1, mask > 0))


def test_mask_may_number_more_objects_than_there_can_be_classes():
    mask = np.kron(np.arange(1, 130**2 + 1).reshape(130, 130), np.pad(np.ones((3, 3), int), (0, 1)))
    dataset = as_annotated_dataset(np.zeros(mask.shape, np.uint8), mask)
    assert dataset.summary["classes"][1]["objects"] == 130**2


def test_named_values_are_classes_of_connected_objects():
    mask = paint_objects((1, 0, 0, 8, 8), (1, 9, 0, 17, 8), (2, 0, 8, 8, 16), (3, 30, 30, 40, 40))
    dataset = load_objects(mask, class_map={0: "soil", 1: "oak", 2: "ash", 3: None})
    assert_array_equal(rasterize_names(dataset), np.array(["background", "oak", "ash", ""])[mask])
    assert [row["objects"] for row in dataset.summary["classes"]] == [0, 1, 2]


def test_channel_per_class_numbers_its_objects(tmp_path):
    planes = paint_objects((1, 0, 0, 8, 8), (2, 8, 0, 16, 8)), paint_objects((1, 0, 8, 8, 16))
    tifffile.imwrite(tmp_path / "m.tif", np.uint16(planes), photometric="minisblack")
    dataset = load_objects(tmp_path / "m.tif")
    assert dataset.legend.classes == ("background", "0", "1")
    assert_same_objects(rasterize_annotation(dataset).object_ids, planes[0] + 3 * planes[1])


def test_data_science_bowl_layout_needs_no_option(tmp_path):
    masks = {"f3": make_random_objects(0), "f9": paint_objects((1, 4, 4, 9, 9))}
    for name, mask in masks.items():
        write_photo(tmp_path / f"{name}/images/{name}.png", *SHAPE)
        for index, plane in enumerate(list_planes(mask)):
            write_image(tmp_path / f"{name}/masks/e{index}.png", plane * 255)
    assert has_annotations(tmp_path)
    dataset = load_annotated_dataset(tmp_path)
    assert dataset.summary["formats"] == {"mask with a file per object": 13}
    for index, mask in enumerate(masks.values()):
        assert_same_objects(rasterize_annotation(dataset, index).object_ids, mask)
    merged = rasterize_annotation(load_annotated_dataset(tmp_path, task="semantic"))
    assert merged.object_ids is None
    assert_array_equal(merged.labels, masks["f3"] > 0)


def make_ring(*bounds):
    return shapely.get_coordinates(box(*bounds)).ravel().tolist()


def test_coco_joins_parts_and_leaves_crowds_and_boxes_unlabelled(tmp_path):
    file = write_coco(
        tmp_path,
        {"segmentation": [make_ring(0, 0, 9, 9), make_ring(50, 0, 59, 9)]},
        {"segmentation": [make_ring(5, 5, 12, 12)], "iscrowd": 1},
        {"bbox": [30, 30, 5, 5]},
    )
    dataset = load_annotated_dataset(write_photo(tmp_path / "a.png", *SHAPE), file, task="instance")
    boxes = (-1, 5, 5, 12, 12), (-1, 30, 30, 35, 35), (1, 0, 0, 9, 9), (1, 50, 0, 59, 9)
    raster = rasterize_annotation(dataset)
    assert_array_equal(raster.labels, paint_objects(*boxes))
    assert_same_objects(raster.object_ids, paint_objects(*boxes))
    assert sum(get_skipped_counts(dataset).values()) == 2


def test_labelme_groups_are_objects_within_a_class(tmp_path):
    rows = ("cat", 0), ("cat", 0), ("dog", 0), ("cat", None), ("cat", None)
    shapes = [
        {"label": name, "group_id": group, "points": make_ring(10 * i, 0, 10 * i + 8, 8)}
        for i, (name, group) in enumerate(rows)
    ]
    boxes = [(number, 10 * i, 0, 10 * i + 8, 8) for i, number in enumerate((1, 1, 2, 3, 4))]
    file = write_json(tmp_path / "a.json", {"shapes": shapes})
    assert_same_objects(read_object_ids(file), paint_objects(*boxes))


def test_merged_class_is_split_and_a_feature_of_two_parts_is_not(tmp_path):
    def make_pair(top):
        return box(0, top, 8, top + 8) | box(10, top, 18, top + 8)

    shapes = (make_pair(0), "tree"), (make_pair(10), "house"), (box(0, 20, 8, 28), "house")
    shapes += ((box(0, 30, 8, 38), "house"),)
    dataset = load_objects(write_geojson(tmp_path / "a.geojson", *shapes))
    counts = {row["name"]: row["objects"] for row in dataset.summary["classes"]}
    assert counts == {"background": 0, "house": 3, "tree": 2}


@pytest.mark.parametrize("text", ["0 0.5 0.5 0.2 0.2", None])
def test_boxes_and_points_alone_are_an_error(tmp_path, text):
    if text:
        file = write_text(tmp_path / "a.txt", text)
    else:
        file = write_geojson(tmp_path / "a.geojson", (shapely.Point(5, 5), "cell"))
    with pytest.raises(ValueError, match=r"only boxes, points or lines.*task='semantic'"):
        load_objects(file)


def assert_ring(labels):
    """Check row 20, which crosses a square object of radius 8 in the columns 12 to 27."""
    assert labels[20, :36].tolist() == [-1] * 8 + [0] * 4 + [1] * 16 + [0] * 4 + [-1] * 4


@pytest.mark.parametrize(
    ("name", "options"),
    [("background", {}), ("Region*", {}), ("ROI", {}), ("plot", {"background": "plot"})],
)
def test_background_shape_makes_the_rest_unlabelled(tmp_path, name, options):
    shapes = (
        (box(12, 12, 28, 28), "cell"),
        (box(40, 0, 64, 48), name),
        (box(50, 9, 56, 15), "cell"),
        (box(50, 30, 56, 36), "ignore"),
    )
    file = write_geojson(tmp_path / "a.geojson", *shapes)
    dataset = load_objects(file, **options)
    assert dataset.legend.classes == ("background", "cell")
    labels = rasterize_annotation(dataset).labels
    assert_ring(labels)
    expected = paint_objects((1, 50, 9, 56, 15), (-1, 50, 30, 56, 36))
    assert_array_equal(labels[:, 40:], expected[:, 40:])
    scored = as_annotated_dataset(IMAGE, file, legend=dataset.legend)
    assert_array_equal(rasterize_annotation(scored).labels, labels)


def test_objects_without_any_background_get_rings(tmp_path):
    mask = paint_objects((1, 12, 12, 28, 28))
    file = write_geojson(tmp_path / "a.geojson", (box(12, 12, 28, 28), "cell"))
    for dataset in (
        load_objects(np.where(mask, mask, -1)),
        load_objects(mask, ignore=[0]),
        load_objects(file, ignore=["background"]),
    ):
        assert_ring(rasterize_annotation(dataset).labels)
        assert "partly annotated" in dataset.summary["notes"][-1]


@pytest.mark.parametrize("kind", ["cell", "annotation"])
def test_qupath_parent_is_a_region_of_interest(tmp_path, kind):
    child = {"objectType": kind, "classification": {"name": "Tumor"}}
    shapes = [(box(x, 12, x + 4, 16), child) for x in (10, 14)]
    file = write_geojson(tmp_path / "a.geojson", (box(0, 0, 30, 30), {"isLocked": True}), *shapes)
    raster = rasterize_annotation(load_objects(file))
    boxes = (-1, 0, 0, 64, 48), (0, 0, 0, 30, 30), (1, 10, 12, 14, 16), (2, 14, 12, 18, 16)
    assert_array_equal(raster.labels, np.sign(paint_objects(*boxes)))
    assert_same_objects(raster.object_ids, paint_objects(*boxes))


def test_georeferenced_mask_is_reprojected(tmp_path):
    import rasterio

    mask = make_random_objects(1)
    shifted = rasterio.Affine(10, 0, 500_100, 0, -10, 4_000_000)
    image = write_geotiff(tmp_path / "a.tif", IMAGE)
    file = write_geotiff(tmp_path / "m.tif", mask.astype(np.uint16), shifted)
    raster = rasterize_annotation(load_annotated_dataset(image, file, task="instance"))
    assert (raster.labels[:, :10] == -1).all()
    assert_same_objects(raster.object_ids[:, 10:], mask[:, :-10])


def test_shapes_are_semantic_by_default(tmp_path):
    file = write_labelme(tmp_path, make_random_objects(0))
    assert not as_annotated_dataset(IMAGE, file).has_instances
    with pytest.raises(ValueError, match="task"):
        as_annotated_dataset(IMAGE, file, task="objects")
    with pytest.raises(ValueError, match="no object"):
        load_objects(IMAGE)
