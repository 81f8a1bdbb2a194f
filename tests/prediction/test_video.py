import csv
import sys

import numpy as np
import pytest

import vgcn
from tests.synthetic_images import (
    count_connected_components,
    make_blob_image,
    make_striped_image,
    write_video,
)
from vgcn.io.video import read_frames

# Resized to the model's tile size, these frames have the stripe periods of its two classes.
FRAMES = [make_striped_image(96, 96, 24 if i < 12 else 48, seed=i // 12) for i in range(30)]


@pytest.mark.parametrize("size", [40, 300])
def test_tracker_follows_motion_and_resets_after_a_cut(size):
    scene, tracker = make_blob_image(size, size + 30), vgcn.RegionTracker(25)
    previous_graph = tracker(scene[:, :size])
    for shift in range(1, 30):
        graph = tracker(scene[:, shift : shift + size])
        assert not tracker.cut
        assert count_connected_components(graph.labels) == graph.num_nodes == 25
        assert (graph.labels == previous_graph.labels).mean() > 0.6
        previous_graph = graph
    untracked_labels = vgcn.segment(scene[:, 29 : 29 + size], 25)
    assert (graph.labels != untracked_labels).mean() > 0.05

    for frame in make_blob_image(size, size, seed=5), make_blob_image(size, 2 * size, seed=5):
        np.testing.assert_array_equal(tracker(frame).labels, vgcn.segment(frame, 25))
        assert tracker.cut


def test_tracker_supports_one_region_per_pixel():
    tracker = vgcn.RegionTracker()
    assert [tracker(make_blob_image(5, 7)).num_nodes for _ in range(3)] == [35] * 3


def test_stream_consumes_frames_lazily(model):
    frames = iter(FRAMES)
    first = next(model.stream(frames))
    assert (first.label, first.cut, len(list(frames))) == ("fine", True, 29)


def test_predict_command_classifies_each_frame(run_directory, tmp_path, vgcn_cli):
    clip, table, overlay = tmp_path / "Clip.MP4", tmp_path / "a.csv", tmp_path / "overlay.mp4"
    write_video(tmp_path / "a.mp4", FRAMES).rename(clip)
    assert vgcn_cli("predict", run_directory, clip, "-o", table, "--overlay", overlay)[0] == 0
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["label"] for row in rows] == ["fine"] * 12 + ["wide"] * 18
    assert (rows[-1]["frame"], rows[-1]["seconds"]) == ("29", "2.9")
    overlay_frames = list(read_frames(overlay))
    assert [frame.seconds for frame in overlay_frames] == pytest.approx(np.arange(30) / 10)
    assert 3 < abs(overlay_frames[0].pixels - FRAMES[0].astype(int)).mean() < 30
    assert (
        "would be overwritten"
        in vgcn_cli("predict", run_directory, overlay, "--overlay", overlay)[0]
    )


@pytest.mark.parametrize("size_fraction", [0, 0.5, 0.7])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})],
)
def test_truncated_video_leaves_no_output(
    run_directory, tmp_path, vgcn_cli, suffix, options, size_fraction
):
    clip = write_video(tmp_path / f"cut.{suffix}", FRAMES, **options)
    assert len(list(read_frames(clip))) == 30
    clip.write_bytes(clip.read_bytes()[: int(size_fraction * clip.stat().st_size)])
    outputs = "-o", tmp_path / "a.csv", "--overlay", tmp_path / "overlay.mp4"
    assert vgcn_cli("predict", run_directory, clip, *outputs, "--json") == (1, [])
    assert f"cut.{suffix} is damaged or truncated" in vgcn_cli.errors
    assert list(tmp_path.iterdir()) == [clip]


def test_video_rotation_metadata_is_applied(tmp_path):
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:16, :16] = 255
    data = write_video(tmp_path / "a.mp4", [frame]).read_bytes()
    # The track's matrix takes (x, y) to (-y, x): a quarter turn clockwise, as y points down.
    start = data.index(b"tkhd") + 44
    matrix = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    (tmp_path / "a.mp4").write_bytes(data[:start] + matrix + data[start + 36 :])
    ((pixels, _),) = read_frames(tmp_path / "a.mp4")
    assert pixels.shape == (64, 32, 3)
    assert pixels[:14, 18:].min() > 240


def test_missing_video_extra_error_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match=r'pip install "vgcn\[video\]"'):
        next(read_frames("a.mp4"))
