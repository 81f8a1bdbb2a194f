import gc
import json
import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from scipy.ndimage import gaussian_filter

import vgcn
from tests.synthetic_images import write_geojson, write_scene
from vgcn import InteractiveSegmenter
from vgcn.interactive import engine, tile_source, tile_store
from vgcn.interactive.results import PENDING

COLOURS = np.array([(40, 60, 200), (60, 180, 60), (210, 190, 60)])
NAMES = ["water", "forest", "sand"]


def make_case(height=90, width=120, seed=0):
    """Return a noisy image with three wavy bands, and their classes."""
    y, x = np.indices((height, width))
    truth = (3 * (x + 5 * np.sin(y / 9)) // width).clip(0, 2).astype(int)
    noise = np.random.default_rng(seed).normal(0, 12, (height, width, 3))
    return (COLOURS[truth] + noise).clip(0, 255).astype(np.uint8), truth


def draw_bands(editor, count=3, image_index=0):
    height, width = editor.image_infos[image_index].full_shape
    return [
        editor.add_stroke(
            [((2 * i + 1) * width / 6, y) for y in (5, height / 3)], NAMES[i], 3, image_index
        )
        for i in range(count)
    ]


def test_map_follows_the_strokes():
    image, truth = make_case()
    editor = InteractiveSegmenter([image])
    assert (editor.predict_window() == -1).all()
    stroke_ids = draw_bands(editor)
    expected, version = editor.predict_window(), editor.get_status().version
    assert np.mean(expected == truth) > 0.99
    assert editor.compute_score() > 0.9
    assert editor.get_status().version == version
    editor.remove_stroke(stroke_ids[2])
    assert set(np.unique(editor.predict_window())) == {0, 1}
    assert editor.get_status().version > version
    editor.undo()
    np.testing.assert_array_equal(editor.predict_window(), expected)


def test_score_is_low_for_contradictory_strokes():
    editor = InteractiveSegmenter([make_case()[0]])
    for index in range(8):
        editor.add_stroke([(5, 6 + 11 * index), (30, 6 + 11 * index)], "ab"[index % 2])
    assert editor.compute_score(wait=True) < 0.5


def test_drawn_pixels_keep_their_class_within_one_region(tmp_path):
    editor = InteractiveSegmenter([make_case()[0]], region_size=12)
    draw_bands(editor)
    editor.add_stroke([(10, 60), (30, 60)], "sand", 2)
    editor.add_stroke([(10, 62), (30, 62)], "forest", 2)
    assert editor.predict_window((10, 59, 30, 63)).tolist() == [[n] * 20 for n in (2, 2, 1, 1)]
    editor.export_map(tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as raster:
        np.testing.assert_array_equal(raster.read(1), editor.predict_window())


@pytest.mark.parametrize("options", [{"region_size": 3}, {"working_size": 300}])
def test_saved_model_and_windows_give_the_same_map(tmp_path, options):
    # Blurred noise leaves many regions near the decision boundary.
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(120, 800, 3)), (4, 4, 0))
    image = (128 + 600 * noise).clip(0, 255).astype(np.uint8)
    editor = InteractiveSegmenter([image], **options)
    draw_bands(editor)
    window = editor.predict_window((250, 30, 290, 100))
    whole = editor.predict_window()
    np.testing.assert_array_equal(window, whole[30:100, 250:290])
    editor.export_segmenter().save(tmp_path)
    model = vgcn.load_model(tmp_path)
    assert model.classes_.tolist() == NAMES
    is_equal = model.predict(image) == model.classes_[whole]
    assert is_equal[70:].mean() > 0.9995
    assert is_equal.mean() > 0.98
    assert np.bincount(whole.ravel()).min() > 0.05 * whole.size


def test_evaluate_excludes_the_strokes_of_a_model_and_of_its_prior(tmp_path, vgcn_cli):
    (image, truth), other = make_case(), make_case(100, 110, seed=1)[0][::-1]
    Image.fromarray(image).save(tmp_path / "a.png")
    Image.fromarray(truth.astype(np.uint8)).save(tmp_path / "mask.png")
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    editor = InteractiveSegmenter([tmp_path / "a.png"], backbone="none")
    draw_bands(editor)
    editor.export_segmenter().save(tmp_path / "first")
    corrector = InteractiveSegmenter([other], model=tmp_path / "first")
    draw_bands(corrector)
    corrector.export_segmenter().save(tmp_path / "second")
    for run in ("first", "second"):
        arguments = tmp_path / run, tmp_path / "a.png", "--annotations", tmp_path / "mask.png"
        (result,) = vgcn_cli("evaluate", *arguments, "--json")[1]
        assert result["on_training_ground"] == 1
        assert 240 < truth.size - sum(result["pixels"].values()) < 400  # Three strokes of 3x27.
        assert 0 <= result["unfamiliar_share"] < 0.5


def test_one_model_learns_from_all_images():
    cases = [make_case(seed=seed) for seed in range(3)]
    editor = InteractiveSegmenter([image for image, _ in cases])
    draw_bands(editor, 2)
    location = editor.suggest_location(wait=True)
    assert cases[location.image_index][1][int(location.y), int(location.x)] == 2
    editor.add_stroke([(100, 5), (100, 30)], "sand", image_index=1)
    assert np.mean(editor.predict_window(image_index=2) == cases[2][1]) > 0.99


def test_scene_has_areas_and_no_data(tmp_path):
    image, truth = make_case()
    image = image.clip(1)
    image[60:] = 0
    write_scene(tmp_path / "scene.tif", image, nodata=0)
    editor = InteractiveSegmenter(tmp_path / "scene.tif")
    draw_bands(editor)
    editor.add_stroke([(20, 80)], "water")
    assert (editor.predict_window()[60:] == -1).all()
    areas = editor.compute_class_areas(wait=True)
    assert (areas.unit, areas.coverage) == ("ha", 1)
    np.testing.assert_allclose(areas.areas, np.bincount(truth[:60].ravel()) / 100, rtol=0.02)


def test_overview_fills_in_without_blocking_in_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(engine, "MAX_UNSAMPLED_TILES", 2)
    monkeypatch.setattr(tile_store, "MAX_TILE_BYTES", 2**22)
    image, truth = make_case(64, 2100)
    gate, built, build_tile = threading.Event(), [], tile_source.build_tile

    def build_gated_tile(image, box, *arguments):
        assert gate.wait(60)
        built.append(box)
        return build_tile(image, box, *arguments)

    monkeypatch.setattr(tile_source, "build_tile", build_gated_tile)
    with InteractiveSegmenter([image], region_size=3, backbone="none") as editor:
        draw_bands(editor)
        raster = editor.render_window(step=8)
        assert not raster.is_complete
        assert (raster.classes == PENDING).all()
        editor.render_window((2000, 0, 2100, 64))
        gate.set()
        assert editor.wait_until_idle(60)
        assert 2100 in (built[0].right, built[1].right)
        raster = editor.render_window(step=8)
        assert raster.is_complete
        assert np.mean(raster.classes == truth[4::8, 3::8]) > 0.98
        assert len(built) == len(set(built)) == 8
        assert editor._get_engine().store._tiles.byte_count <= 2**22


def test_tiles_outside_the_view_do_not_evict_those_in_it():
    cache, tile = tile_store.TileCache(100), SimpleNamespace(byte_count=20, has_backbone=False)
    for key in range(9):
        cache.store_tile(key, tile, is_needed=key in (0, 7))
    assert [key for key in range(9) if cache.get_tile(key)] == [0, 1, 7]


def test_threads_stop_when_the_editor_is_collected():
    previous = set(threading.enumerate())
    editor = InteractiveSegmenter([make_case()[0]])
    editor.render_window()
    threads = [t for t in set(threading.enumerate()) - previous if t.name == "vgcn-tiles"]
    del editor
    gc.collect()
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_export_is_cancelled_and_never_overwrites(tmp_path):
    editor = InteractiveSegmenter([make_case()[0]], tmp_path)
    draw_bands(editor, 1)
    with pytest.raises(ValueError, match="two classes"):
        editor.export_segmenter()
    draw_bands(editor)

    def cancel_export(done, total):
        raise CancelledError

    with pytest.raises(CancelledError):
        editor.export_map(tmp_path / "map.png", progress=cancel_export)
    editor.export_map(tmp_path / "map.png")
    with pytest.raises(ValueError, match="already exists"):
        editor.export_map(tmp_path / "map.png")
    with pytest.raises(ValueError, match="is an input"):
        editor.export_map(next((tmp_path / "annotations").iterdir()), overwrite=True)
    editor.export_map(tmp_path / "map.geojson")
    features = json.loads((tmp_path / "map.geojson").read_text())["features"]
    assert [item["properties"]["classification"]["name"] for item in features] == NAMES


def test_annotations_are_imported_once(tmp_path):
    image, truth = make_case()
    mask = np.where(np.indices(truth.shape)[0] < 40, 2 - truth, -1)
    editor = InteractiveSegmenter([image], tmp_path, annotations=[mask])
    np.testing.assert_array_equal(editor.predict_window()[:40], mask[:40])
    editor.add_eraser_stroke([(60, 20)], 30)
    reopened = InteractiveSegmenter([image], tmp_path, annotations=[mask])
    assert reopened.export_geojson().count("Feature") == editor.export_geojson().count("Feature")

    shapes = [("small", shapely.box(10, 10, 20, 20)), ("large", shapely.box(0, 0, 50, 50))]
    write_geojson(tmp_path / "drawn.geojson", shapes)
    editor = InteractiveSegmenter([image], annotations=tmp_path / "drawn.geojson")
    features = json.loads(editor.export_geojson())["features"]
    assert [shapely.geometry.shape(item["geometry"]).area for item in features] == [2400, 100]


def test_strokes_correct_a_trained_run(tmp_path):
    image, truth = make_case()
    run = vgcn.VGCNSegmenter(
        model="vgcn-unet", preset="fast", epochs=2, region_size=5, random_state=0
    )
    run.fit(image, truth.clip(max=1)).save(tmp_path / "run")
    editor = InteractiveSegmenter([image], tmp_path / "project", model=tmp_path / "run")
    assert np.mean(editor.predict_window() == run.predict(image)) > 0.995
    editor.add_stroke([(100, 5), (100, 40)], "sand")
    (tmp_path / "run" / "model.safetensors").unlink()
    editor = InteractiveSegmenter([], tmp_path / "project")
    assert editor.class_names == ["0", "1", "sand"]
    assert np.mean((corrected := editor.predict_window()) == truth) > 0.97
    editor.export_segmenter().save(tmp_path / "corrected")
    model = vgcn.load_model(tmp_path / "corrected")
    assert np.mean(model.predict(image) == model.classes_[corrected]) > 0.995


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 3}, "no option epochs"),
        ({"region_size": 0}, "region_size"),
        ({"mask": "m.png"}, "mask"),
    ],
)
def test_invalid_option_creates_no_project(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        InteractiveSegmenter([make_case()[0]], tmp_path / "project", **options)
    assert not (tmp_path / "project").exists()
