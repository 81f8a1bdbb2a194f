"""Tests of working size, pixel size, band selection and user-supplied masks."""

import io
import json

import numpy as np
import pyogrio
import pytest
import shapely
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio import Affine, warp

import vgcn
from tests.synthetic_images import make_blob_image, make_striped_image, write_scene, write_slide
from vgcn.io import source
from vgcn.io.images import open_source
from vgcn.settings.units import format_length

LABELS = np.arange(60) % 2
OPTIONS = {"n_segments": 16, "epochs": 12, "precision": "fp32", "random_state": 0}


def make_tiles(zoom=1.0, side=32):
    images = (
        Image.fromarray(make_striped_image(side, side, 8 + 8 * k, i)) for i, k in enumerate(LABELS)
    )
    return [np.array(image.resize([round(side * zoom)] * 2)) for image in images]


@pytest.fixture(scope="module")
def model():
    return vgcn.VGCNClassifier(**OPTIONS).fit(make_tiles(), LABELS)


@pytest.mark.parametrize("zoom", [0.5, 2, 8])
def test_images_are_resized_to_working_size(model, zoom):
    assert model.score(make_tiles(zoom), LABELS) >= 0.95
    assert model.graphs([np.zeros((50, 200, 3), "u1")])[0].shape == (16, 64)


def test_training_images_are_resized():
    mixed = [
        pair[i % 4 == 0] for i, pair in enumerate(zip(make_tiles(), make_tiles(3), strict=True))
    ]
    graphs = vgcn.VGCNClassifier().training_graphs(mixed[1:])
    assert {graph.shape for graph in graphs} == {(32, 32)}
    assert vgcn.VGCNClassifier(working_size=0).training_graphs(mixed)[0].shape == (96, 96)


def test_graphs_of_different_size_are_rejected(model):
    graphs = vgcn.images_to_graphs(make_tiles(2), None, 16, features="rich", compactness=40)
    with pytest.raises(ValueError, match="images of 64x64, which the model would have resized"):
        model.predict(graphs)


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_jpeg_decoding_matches_resized_image(model, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    large = Image.fromarray(np.rot90(make_striped_image(480, 640, 256), orientation == 6))
    large.save(path := tmp_path / "a.jpg", exif=exif, quality=95)
    assert open_source(path).open_coarsest_level(37).shape == (60, 80, 3)
    small = Image.fromarray(make_striped_image(480, 640, 256)).resize((37, 28))
    assert_allclose(model.predict_proba([path]), model.predict_proba([small]), atol=0.03)
    assert_allclose(model.explain(path).graph.full_pos.mean(axis=0), (320, 240), rtol=0.1)


@pytest.mark.parametrize("has_fine_detail", [False, True])
def test_working_size_increases_only_if_score_improves(monkeypatch, has_fine_detail):
    monkeypatch.setattr("vgcn.nn.defaults.LARGE_IMAGE_SIDE", 20)
    monkeypatch.setattr("vgcn.planning.classification.DOWNSCALED_SIZE", 16)
    rng = np.random.default_rng(0)
    images = rng.integers(100, 140, (60, 64, 64)).astype(np.uint8)
    if has_fine_detail:  # A checkerboard of single pixels, which any reduction averages away.
        images += np.where(LABELS[:, None, None], np.indices((64, 64)).sum(0) % 2 * 20, 10).astype(
            "u1"
        )
    else:
        images += 60 * LABELS.astype("u1")[:, None, None]
    model = vgcn.VGCNClassifier(**OPTIONS).fit(images, LABELS)
    assert model.settings_.working_size == (64 if has_fine_detail else 16)
    assert model.score(images, LABELS) == 1


def test_tiles_are_resampled_to_model_pixel_size(tmp_path, vgcn_cli):
    def write_tiles(name, zoom, **options):
        (tmp_path / name).mkdir()
        return [
            write_slide(tmp_path / name / f"{i:02}.tif", t, **options)
            for i, t in enumerate(make_tiles(zoom, 40))
        ]

    model = vgcn.VGCNClassifier(**OPTIONS).fit(write_tiles("trained", 1, mpp=0.5), LABELS)
    assert (model.settings_.pixel_size, model.settings_.working_size) == (0.5, None)
    assert model.score(write_tiles("finer", 2, mpp=0.25), LABELS) == 1
    # The crops cover a smaller area, so the scale must come from mpp and not from the shape.
    cropped = [tile[:48, :48] for tile in make_tiles(2, 40)]
    assert model.graphs(cropped, mpp="250nm")[0].shape == (24, 24)
    model.save(tmp_path / "run")
    write_tiles("no_mpp", 2)
    _, rows = vgcn_cli(
        "predict", tmp_path / "run", tmp_path / "no_mpp", "--mpp", "0.25um", "--json"
    )
    assert [row["label"] for row in rows] == LABELS.tolist()
    with pytest.raises(ValueError, match=r"is 1x1 at 0\.5 µm per pixel.*Check its pixel size"):
        model.predict(cropped, mpp="1nm")


@pytest.mark.parametrize(
    ("text", "microns", "formatted"),
    [
        ("0.5", 0.5, "0.5 µm"),
        ("0.5 µm", 0.5, "0.5 µm"),
        ("250nm", 0.25, "0.25 µm"),
        ("10m", 1e7, "10 m"),
        ("30cm", 3e5, "0.3 m"),
        ("2KM", 2e9, "2 km"),
    ],
)
def test_length_parsing_and_formatting(text, microns, formatted):
    assert vgcn.GraphSettings(mpp=text).mpp == pytest.approx(microns)
    assert format_length(microns) == formatted


@pytest.mark.parametrize("text", ["10 leagues", "m", "-1m", "0,5"])
def test_invalid_length_raises(text):
    with pytest.raises(ValueError, match=r"mpp must be a length such as 0\.5um"):
        vgcn.GraphSettings(mpp=text)


@pytest.mark.parametrize("shape", [(3, 40, 60), (1, 28, 28), (3, 8, 8), (40, 64, 64), (13, 90, 70)])
def test_channels_first_array_requires_channel_axis(shape):
    array = np.zeros(shape, np.uint8)
    for call in (
        vgcn.segment,
        lambda a: vgcn.images_to_graphs([a]),
        lambda a: vgcn.images_to_graphs(a[None]),
    ):
        with pytest.raises(ValueError, match="channel_axis"):
            call(array)
    assert vgcn.segment(array, channel_axis=0).shape == shape[1:]
    assert vgcn.images_to_graphs([array], channel_axis=-1)[0].shape == shape[:2]
    with pytest.raises(ValueError, match="channel_axis"):
        vgcn.segment(torch.from_numpy(array.T))


def test_estimator_accepts_channel_axis(model):
    planes = np.moveaxis(make_tiles(), 3, 1)
    channels_first_model = vgcn.VGCNClassifier(channel_axis=1, **OPTIONS).fit(planes, LABELS)
    assert_array_equal(
        channels_first_model.predict_proba(planes), model.predict_proba(make_tiles())
    )


def test_segment_rejects_unused_options():
    with pytest.raises(ValueError, match="no option 'features' here"):
        vgcn.segment(make_blob_image(), features="rich")


def test_predict_accepts_bytes_and_file_objects(model, tmp_path):
    Image.fromarray(make_tiles()[0]).save(png := io.BytesIO(), "png")
    png.seek(0)
    scene = write_scene(tmp_path / "a.tif", make_tiles()[0], crs=None)
    with write_slide(tmp_path / "b.tif", make_tiles()[0]).open("rb") as file:
        actual = model.predict_proba([png, png.getvalue(), scene.read_bytes(), file])
    assert_allclose(actual, model.predict_proba(make_tiles()[:1] * 4), atol=1e-6)
    with pytest.raises(ValueError, match=r"Image 1: .*not supported"):
        model.predict([png, b"neither"])


@pytest.mark.parametrize(
    "write_file",
    [
        write_scene,
        lambda path, a: (
            tifffile.imwrite(path, a, planarconfig="contig", photometric="minisblack") or path
        ),
    ],
)
def test_band_selection_is_saved_with_model(tmp_path, write_file):
    noise = make_blob_image(32, 32, 2)
    paths = [
        write_file(tmp_path / f"{i}.tif", np.dstack([noise, t])) for i, t in enumerate(make_tiles())
    ]
    assert_array_equal(
        vgcn.image_to_graph(paths[0], bands=(5, 3)).image, make_tiles()[0][..., [2, 0]]
    )
    vgcn.VGCNClassifier(bands="3,4,5", **OPTIONS).fit(paths, LABELS).save(tmp_path)
    model = vgcn.load_model(tmp_path)
    assert (model.settings_.bands, model.score(paths, LABELS)) == ((3, 4, 5), 1)
    with pytest.raises(ValueError, match=r"has 3 band.*no band 5"):
        model.predict(make_tiles())
    assert_array_equal(model.predict(make_tiles(), bands=(1, 2, 3)), LABELS)


EXPECTED_MASK = np.zeros((40, 60), bool)
EXPECTED_MASK[10:30, 20:50] = True
BOX = shapely.box(20, 10, 50, 30)


def write_shapes(path, shape, crs):
    pyogrio.raw.write(path, shapely.to_wkb([shape]), [], [], crs=crs, geometry_type="Polygon")
    return path


def write_mask_files(directory):
    mask_image = Image.fromarray(EXPECTED_MASK * np.uint8(255))
    mask_image.save(directory / "soft.jpg", quality=80)
    mask_image.resize((30, 20), Image.Resampling.NEAREST).save(directory / "half.png")
    Image.fromarray(EXPECTED_MASK.astype("u1")).save(directory / "ones.png")
    Image.merge("RGBA", [mask_image.point(lambda _: 0)] * 3 + [mask_image]).save(
        directory / "painted.png"
    )
    feature = {"type": "Feature", "geometry": BOX.__geo_interface__, "properties": {}}
    (directory / "list.geojson").write_text(json.dumps([feature]))
    (directory / "all.GeoJSON").write_text(
        json.dumps({"type": "FeatureCollection", "features": [feature]})
    )
    return list(directory.iterdir())


@pytest.mark.parametrize("in_strips", [False, True])
def test_mask_accepts_files_and_polygons(tmp_path, monkeypatch, in_strips):
    masks, image = (
        [*write_mask_files(tmp_path), BOX],
        write_slide(tmp_path / "a.tif", make_blob_image(40, 60)),
    )
    if in_strips:
        monkeypatch.setattr(source, "MAX_IN_MEMORY_PIXELS", 0)
    for mask in masks:
        assert_array_equal(
            np.asarray(vgcn.segment(image, 9, mask=mask)) >= 0, EXPECTED_MASK, str(mask)
        )


def test_scene_mask_is_reprojected(tmp_path):
    scene = write_scene(tmp_path / "a.tif", make_blob_image(40, 60))
    box = shapely.box(500_200, 4_599_700, 500_500, 4_599_900)
    wgs84_box = shapely.geometry.shape(warp.transform_geom("EPSG:32632", "EPSG:4326", box))
    grid = Affine(100, 0, 500_200, 0, -100, 4_599_900)
    for mask in (
        box,
        write_shapes(tmp_path / "a.shp", wgs84_box, "EPSG:4326"),
        write_shapes(tmp_path / "a.geojson", wgs84_box, "EPSG:4326"),
        write_shapes(tmp_path / "a.gpkg", box, "EPSG:32632"),
        write_scene(tmp_path / "coarse.tif", np.ones((2, 3), "u1"), transform=grid),
    ):
        assert_array_equal(vgcn.segment(scene, 9, mask=mask) >= 0, EXPECTED_MASK)
    with pytest.raises(ValueError, match=r"a\.tif intersects no polygon of .*far\.gpkg"):
        vgcn.segment(scene, mask=write_shapes(tmp_path / "far.gpkg", BOX, "EPSG:32632"))


def test_invalid_mask_raises(tmp_path):
    Image.new("L", (9, 40), 255).save(tmp_path / "tall.png")
    Image.new("L", (60, 40)).save(tmp_path / "black.png")
    (tmp_path / "a.geojson").write_text("<OGRVRTDataSource/>")
    for name, message in [
        ("tall.png", "same proportions"),
        ("black.png", "all black"),
        ("a.geojson", "Cannot read the shapes"),
        ("tisue", "no file"),
    ]:
        with pytest.raises(ValueError, match=message):
            vgcn.segment(make_blob_image(40, 60), mask=str(tmp_path / name))


def test_model_trained_with_mask_requires_mask(tmp_path, vgcn_cli):
    Image.fromarray(np.tri(32, dtype=bool)).save(mask := tmp_path / "secret.png")
    Image.fromarray(make_tiles()[1]).save(image := tmp_path / "a.png")
    model = vgcn.VGCNClassifier(mask=mask, **OPTIONS).fit(make_tiles(), LABELS)
    assert model.score(make_tiles(), LABELS) == 1
    model.save(tmp_path)
    assert b"secret" not in (tmp_path / "model.safetensors").read_bytes()
    assert vgcn_cli("predict", tmp_path, image)[0] == 1
    assert "--mask" in vgcn_cli.errors
    assert vgcn_cli("predict", tmp_path, image, "--mask", mask, "--json")[1][0]["label"] == 1
