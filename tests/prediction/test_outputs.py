"""The per-image and per-frame outputs of `predict` and `stream`."""

import copy
import csv

import numpy as np
import pytest
from PIL import Image

from tests.synthetic_images import make_striped_image, write_video

IMAGES = [make_striped_image(24, 24, 6, seed=500), np.full((24, 24, 3), (0, 255, 0), np.uint8)]


@pytest.fixture
def paths(tmp_path):
    for i, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{i}.png")
    return [tmp_path / "0.png", tmp_path / "1.png"]


def read_csv_rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_all_output_formats_have_probabilities_and_ood_flag(
    model, run_directory, paths, tmp_path, vgcn_cli
):
    _, results = vgcn_cli("predict", run_directory, *paths, "-o", tmp_path / "a.csv", "--json")
    header, *rows = read_csv_rows(tmp_path / "a.csv")
    assert header == ["path", "label", "confidence", "unfamiliar", "p_fine", "p_wide"]
    assert [row["unfamiliar"] for row in results] == [False, True]
    assert [row[3] for row in rows] == ["false", "true"]
    for result, row, (fine, wide) in zip(results, rows, model.predict_proba(IMAGES), strict=True):
        assert result["probabilities"] == pytest.approx({"fine": fine, "wide": wide}, abs=1e-6)
        assert list(map(float, row[4:])) == [*result["probabilities"].values()]
        assert result["confidence"] == result["probabilities"][result["label"]]
    _, lines = vgcn_cli("predict", run_directory, *paths)
    assert [line.split("\t")[3:] for line in lines] == [[], ["unfamiliar"]]


def test_special_class_names_and_model_without_detector(model, paths, tmp_path, vgcn_cli):
    modified_model = copy.deepcopy(model)
    modified_model.trained_.classes, modified_model.trained_.ood_detector = (
        np.array(["=1+1", "label"]),
        None,
    )
    modified_model.save(tmp_path)
    _, results = vgcn_cli("predict", tmp_path, *paths, "-o", tmp_path / "a.csv", "--json")
    header, first, _ = read_csv_rows(tmp_path / "a.csv")
    assert header[4:] == ["p_=1+1", "p_label"]
    assert (first[1], first[3], results[0]["unfamiliar"]) == ("'=1+1", "", None)


def test_frames_and_images_share_one_csv(run_directory, paths, tmp_path, vgcn_cli):
    clip = write_video(tmp_path / "a.mp4", IMAGES[1:] * 2)
    assert vgcn_cli("predict", run_directory, paths[0], clip, "-o", tmp_path / "a.csv")[0] == 0
    header, *rows = read_csv_rows(tmp_path / "a.csv")
    assert header[3:] == ["frame", "seconds", "unfamiliar", "p_fine", "p_wide"]
    assert [row[3:6] for row in rows] == [
        ["", "", "false"],
        ["0", "0.0", "true"],
        ["1", "0.1", "true"],
    ]


def test_streamed_frame_matches_single_image_prediction(model):
    frames = [make_striped_image(24, 24, 9)] * 20 + IMAGES
    predictions = list(model.stream(frames))
    for frame, streamed in zip(frames, predictions, strict=True):
        (expected,), (unfamiliar,) = model.assess([frame])
        label, probabilities = streamed.label, streamed.probabilities
        np.testing.assert_allclose(probabilities, expected, atol=1e-6)
        assert (label, streamed.unfamiliar) == (model.classes_[expected.argmax()], unfamiliar)
    assert [prediction.cut for prediction in predictions[:20] + predictions[-1:]] == [True] + [
        False
    ] * 19 + [True]


def test_streamed_regions_keep_their_indices(model):
    scene = make_striped_image(24, 40, 12)
    graphs = [frame.graph for frame in model.stream(scene[:, i : i + 24] for i in range(16))]
    assert {graph.num_nodes for graph in graphs} == {16}
    displacements = [np.linalg.norm(graph.pos - graphs[0].pos, axis=1).mean() for graph in graphs]
    assert max(displacements) < 6 * 0.75  # The seeds are 6 pixels apart.
