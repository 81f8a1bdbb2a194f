import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio import Affine

from tests.synthetic_images import make_blob_image, write_scene
from vgcn import InteractiveSegmenter, read_image
from vgcn.annotations.load import load_annotated_dataset
from vgcn.interactive import project_files
from vgcn.io.images import open_source

RELEASED_PROJECT = Path(__file__).parents[1] / "released" / "project-1"


def write_image(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_blob_image(40, 60, seed=seed)).save(path)
    return path


def make_box_points(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def list_areas(editor, image_index=0):
    return [
        (
            item["properties"]["classification"]["name"],
            shapely.geometry.shape(item["geometry"]).area,
        )
        for item in json.loads(editor.export_geojson(image_index))["features"]
    ]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.*") if path.is_file()}


@pytest.fixture
def editor(tmp_path):
    editor = InteractiveSegmenter([write_image(tmp_path / "data" / "a.png")], tmp_path / "project")
    editor.add_polygon(make_box_points(0, 0, 20, 10), "water")
    editor.add_polygon(make_box_points(10, 0, 40, 10), "land")
    return editor


def test_removing_a_stroke_uncovers_earlier_strokes(editor):
    assert list_areas(editor) == [("water", 100), ("land", 300)]
    stroke_id = editor.add_eraser_stroke([(5, -10), (5, 30)], width=4)
    assert list_areas(editor) == [("water", 60), ("land", 300)]
    editor.remove_stroke(stroke_id)
    editor.remove_stroke(json.loads(editor.export_geojson())["features"][1]["id"])
    assert list_areas(editor) == [("water", 200)]


def test_undo_and_redo_are_saved(editor, tmp_path):
    assert editor.undo() == 0
    assert list_areas(InteractiveSegmenter([], tmp_path / "project")) == [("water", 200)]
    assert (editor.redo(), editor.redo()) == (0, None)
    assert list_areas(InteractiveSegmenter([], tmp_path / "project")) == list_areas(editor)
    editor.undo()
    editor.add_stroke([(30, 30)], "water")
    assert (editor.can_undo, editor.can_redo) == (True, False)


BOXES = st.tuples(st.integers(0, 11), st.integers(0, 11), st.integers(1, 8), st.integers(1, 8))


@settings(max_examples=20)
@given(st.lists(st.tuples(BOXES, st.integers(0, 2), st.booleans()), max_size=8))
def test_overlaps_match_painting_in_order(edits):
    editor, expected = InteractiveSegmenter(np.zeros((12, 12), np.uint8)), np.full((12, 12), -1)
    removed_ids = []
    for (x, y, width, height), label, is_removed in edits:
        stroke_id = editor.add_polygon(make_box_points(x, y, x + width, y + height), str(label))
        if is_removed:
            removed_ids.append(stroke_id)
        else:
            expected[y : y + height, x : x + width] = label
    for stroke_id in removed_ids:
        editor.remove_stroke(stroke_id)
    actual, (y, x) = np.full((12, 12), -1), np.indices((12, 12)) + 0.5
    for item in json.loads(editor.export_geojson())["features"][::-1]:
        mask = shapely.contains_xy(shapely.geometry.shape(item["geometry"]), x, y)
        actual[mask] = int(item["properties"]["classification"]["name"])
    np.testing.assert_array_equal(actual, expected)


def test_repeated_stroke_id_adds_one_stroke(editor):
    for _ in range(2):
        assert editor.add_polygon(make_box_points(0, 20, 5, 25), "land", stroke_id="s1") == "s1"
    assert list_areas(editor)[2:] == [("land", 25)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], "a"), "points must be"),
        (([(1, np.nan)], "a"), "points must be"),
        (([(1, 2, 3)], "a"), "points must be"),
        (([(500, 500)], "a"), "covers none"),
        (([(1, 1)], " "), "class name"),
        (([(1, 1)], "a", 0), "width"),
        (([(1, 1)], "a", 3, -1), "image_index"),
    ],
)
def test_invalid_stroke_changes_nothing(editor, tmp_path, arguments, message):
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        editor.add_stroke(*arguments)
    assert (read_files(tmp_path), editor.class_names) == (files, ["water", "land"])


def test_classes_are_renamed_recoloured_and_removed(editor, tmp_path):
    editor.add_class("empty", "#010203")
    editor.add_class("unused")
    editor.rename_class("water", '<b>"mer" é')
    editor.set_class_colour("land", (9, 8, 7))
    editor.remove_class("unused")
    with pytest.raises(ValueError, match="already a class"):
        editor.rename_class("land", "empty")
    with pytest.raises(ValueError, match="has strokes"):
        editor.remove_class("land")
    editor.undo()
    reopened = InteractiveSegmenter([], tmp_path / "project")
    assert reopened.class_names == ['<b>"mer" é', "land", "empty"]
    assert reopened.class_colours[1:] == [(9, 8, 7), (1, 2, 3)]
    assert list_areas(reopened) == [('<b>"mer" é', 200)]


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_full_disk_keeps_the_previous_strokes(editor, tmp_path, monkeypatch):
    files = read_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        for edit in (lambda: editor.add_stroke([(30, 30)], "water"), editor.undo):
            with pytest.raises(OSError, match=r"No space left.*a\.geojson"):
                edit()
    assert read_files(tmp_path) == files
    assert list_areas(editor) == [("water", 100), ("land", 300)]
    editor.undo()
    assert list_areas(editor) == [("water", 200)]


def test_interrupted_rename_is_finished_on_opening(editor, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(project_files.ProjectFiles, "write_strokes", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            editor.rename_class("water", "sea")
    assert InteractiveSegmenter([], tmp_path / "project").class_names == ["sea", "land"]
    assert "water" not in (tmp_path / "project" / "annotations" / "a.geojson").read_text()


def test_killed_process_keeps_acknowledged_strokes(tmp_path):
    script = (
        "import sys, vgcn\n"
        "editor = vgcn.InteractiveSegmenter(sys.argv[1], sys.argv[2])\n"
        "assert 'torch' not in sys.modules\n"
        "while True: print(editor.add_stroke([(5, 5), (9, 9)], 'a'), flush=True)"
    )
    command = [sys.executable, "-c", script, write_image(tmp_path / "a.png"), tmp_path / "project"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(10)]
        process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
        lines += process.stdout.readlines()
    features = json.loads(InteractiveSegmenter([], tmp_path / "project").export_geojson())
    assert [item["id"] for item in features["features"]][: len(lines)] == [*map(str.strip, lines)]


def test_stale_editor_cannot_overwrite_newer_strokes(editor, tmp_path):
    InteractiveSegmenter([], tmp_path / "project").add_polygon(
        make_box_points(0, 20, 5, 25), "land"
    )
    with pytest.raises(OSError, match="Another program has changed"):
        editor.add_stroke([(30, 30)], "water")
    assert list_areas(InteractiveSegmenter([], tmp_path / "project"))[2:] == [("land", 25)]


@pytest.mark.usefixtures("editor")
def test_project_opens_after_a_move(tmp_path):
    (moved := tmp_path / "moved").mkdir()
    for name in ("data", "project"):
        shutil.move(tmp_path / name, moved)
    assert len(list_areas(InteractiveSegmenter([], moved / "project"))) == 2
    shutil.move(moved / "project", tmp_path)
    with pytest.raises(ValueError, match=r"a\.png is missing"):
        InteractiveSegmenter([], tmp_path / "project")
    InteractiveSegmenter([moved / "data" / "a.png"], tmp_path / "project")
    assert len(list_areas(InteractiveSegmenter([], tmp_path / "project"))) == 2


def test_strokes_follow_their_image_in_any_order(tmp_path):
    paths = [write_image(tmp_path / name / "a.png") for name in "xy"]
    images = [*paths, make_blob_image(20, 30)]
    editor = InteractiveSegmenter(images, tmp_path / "project")
    for index in range(3):
        editor.add_polygon(make_box_points(0, 0, 1, index + 1), "a", index)
    reopened = InteractiveSegmenter(images[:0:-1], tmp_path / "project")
    assert [list_areas(reopened, index) for index in range(3)] == [[("a", n)] for n in (3, 2, 1)]
    (saved,) = (tmp_path / "project" / "images").iterdir()
    np.testing.assert_array_equal(read_image(saved), images[2])


@pytest.mark.usefixtures("editor")
@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("project.json", '"version": 1', '"version": 2', "Upgrade vgcn"),
        ("project.json", '"a.geojson"', '"../a.geojson"', "not the name of a GeoJSON file"),
        ("project.json", '"width": 60', '"width": 61', "drawn on 61x40"),
        ("annotations/a.geojson", "]}\n", "", r"Cannot read the project file .*a\.geojson"),
    ],
)
def test_invalid_project_is_refused_unchanged(tmp_path, name, old, new, message):
    path = tmp_path / "project" / name
    path.write_text(path.read_text().replace(old, new))
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        InteractiveSegmenter([], tmp_path / "project")
    assert read_files(tmp_path) == files


def test_training_reads_the_project(tmp_path, vgcn_cli):
    # As degrees, the strokes' coordinates would also lie inside this scene.
    scene = tmp_path / "data" / "world.tif"
    paths = [scene, write_image(tmp_path / "data" / "blank.png")]
    write_scene(
        scene, make_blob_image(40, 60), crs="EPSG:4326", transform=Affine(2, 0, -40, 0, -2, 60)
    )
    editor = InteractiveSegmenter(paths, tmp_path / "project")
    editor.add_polygon(make_box_points(0, 0, 20, 30), "water")
    editor.add_polygon(make_box_points(10, 0, 50, 40), "land")
    editor.add_eraser_stroke([(30, -5), (30, 45)], width=4)
    expected = np.full((40, 60), "")
    expected[:30, :10], expected[:, 10:28], expected[:, 32:50] = "w", "l", "l"
    for arguments in ([tmp_path / "project"], [scene, tmp_path / "project" / "annotations"]):
        dataset = load_annotated_dataset(*arguments)
        raster = dataset.annotations[0].rasterize_window(open_source(scene), range(40), range(60))
        initials = np.array([name[0] for name in dataset.legend.classes] + [""])
        np.testing.assert_array_equal(initials[raster.labels], expected)
    assert (
        vgcn_cli("train", tmp_path / "project", "-o", tmp_path / "run", "--model", "vgcn-hops")[0]
        == 0
    )


def test_released_project_keeps_its_strokes_and_format(tmp_path):
    directory = shutil.copytree(RELEASED_PROJECT, tmp_path / "copy")
    editor = InteractiveSegmenter([], directory / "project")
    assert editor.class_names == ["water", "forêt", "unused"]
    assert editor.class_colours == [(0, 0, 255), (0, 128, 0), (1, 2, 3)]
    assert list_areas(editor) == [("water", 100), ("forêt", 300)]
    editor.set_class_colour("water", "#0000ff")  # This rewrites the files.
    for name in ("project.json", "images.csv", "annotations/a.geojson"):
        actual, expected = ((root / "project" / name) for root in (directory, RELEASED_PROJECT))
        parse = str if name.endswith(".csv") else json.loads
        assert parse(actual.read_text()) == parse(expected.read_text())
