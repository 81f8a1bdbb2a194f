import csv
import io
import json
import shutil
import subprocess
import sys
import time
from xml.etree import ElementTree

import networkx
import numpy as np
import pytest
import shapely
from PIL import Image

import vgcn
from tests.synthetic_images import make_bar_dataset, make_blob_image
from vgcn.cli import main

CLASSES = ["=flat", "upright é"]
FAST_TRAINING_FLAGS = ["--epochs", 12, "--n-segments", 16, "--batch-size", 16]


def write_class_directories(directory, count, seed=0):
    for i, (image, label) in enumerate(zip(*make_bar_dataset(count, seed=seed), strict=True)):
        (directory / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / CLASSES[label] / f"p{i // 10}_{i}.png")
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("data"), 200)


@pytest.fixture(scope="module")
def run_directory(data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, ["train", data_directory, "-o", directory, *FAST_TRAINING_FLAGS])))
    return directory


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_demo_trains_and_plots(vgcn_cli, tmp_path):
    status, [result] = vgcn_cli("demo", "-o", tmp_path, "--json")
    assert status == 0
    assert result["test_accuracy"] >= 0.95
    assert {"val_accuracy", "epochs", "parameters", "seconds"} < result.keys()
    assert Image.open(result["picture"]).width > 1000


def test_train_records_split(run_directory):
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["images"] == {"train": 144, "val": 16, "test": 40}
    assert metrics["test_accuracy"] > 0.9
    assert metrics["split"] == "random, stratified by class"
    assert [row["split"] for row in read_csv_rows(run_directory / "split.csv")].count("test") == 40


def test_run_is_not_replaced_without_overwrite(vgcn_cli, data_directory, run_directory):
    original_bytes = (run_directory / "model.safetensors").read_bytes()
    assert "--overwrite" in vgcn_cli("train", data_directory, "-o", run_directory)[0]
    assert "already holds a finished run" in vgcn_cli("demo", "-o", run_directory)[0]
    assert (run_directory / "model.safetensors").read_bytes() == original_bytes


def test_groups_do_not_span_splits(vgcn_cli, data_directory, tmp_path):
    _, [result] = vgcn_cli(
        "train", data_directory, "-o", tmp_path, "--group", r"p(\d+)", "--epochs", 1, "--json"
    )
    assert result["split"] == r"groups (pattern p(\d+))"
    assert (
        len({(row["group"], row["split"]) for row in read_csv_rows(tmp_path / "split.csv")}) == 20
    )


def test_predefined_test_split_is_used_except_with_paper_split(vgcn_cli, tmp_path):
    for name, count in [("train", 40), ("test", 60)]:
        images, labels = make_bar_dataset(count, seed=count)
        np.savez(tmp_path / f"{name}.npz", images=images, labels=labels)
    for split, expected_count in [("auto", 60), ("paper", 20)]:
        arguments = "-o", tmp_path / split, "--split", split, "--epochs", 1, "--json"
        assert vgcn_cli("train", tmp_path, *arguments)[1][0]["images"]["test"] == expected_count


def test_evaluate_excludes_training_images(vgcn_cli, data_directory, run_directory, tmp_path):
    _, [result] = vgcn_cli("evaluate", run_directory, data_directory, "--json")
    assert (result["images"], result["left_out"]) == (40, 160)
    assert (
        result["accuracy"]
        == json.loads((run_directory / "metrics.json").read_text())["test_accuracy"]
    )
    _, [noisy_result] = vgcn_cli(
        "evaluate", run_directory, data_directory, "--noise", "salt-pepper:1", "--json"
    )
    assert noisy_result["images"] == 40
    assert noisy_result["accuracy"] < 0.75

    write_class_directories(tmp_path, 30, seed=5)
    shutil.rmtree(tmp_path / CLASSES[0])
    _, [result] = vgcn_cli("evaluate", run_directory, tmp_path, "--json")
    assert result["images"] == 15
    assert result["accuracy"] > 0.85
    (tmp_path / CLASSES[1]).rename(tmp_path / "round")
    assert (
        "'round', which the model does not know" in vgcn_cli("evaluate", run_directory, tmp_path)[0]
    )


def test_predict_continues_after_bad_files(vgcn_cli, run_directory, tmp_path):
    write_class_directories(tmp_path / "new", 6, seed=3)
    (tmp_path / "new" / "broken.png").write_text("not an image")
    Image.fromarray(make_blob_image()).save(tmp_path / "new" / "colour.png")
    status, rows = vgcn_cli(
        "predict", run_directory, tmp_path / "new", "-o", tmp_path / "out.csv", "--json"
    )
    assert status == 1
    assert "broken.png" in vgcn_cli.errors
    assert "colour.png is in colour" in vgcn_cli.errors
    assert [row["label"] for row in rows] == np.repeat(CLASSES, 3).tolist()
    assert all(row["label"] in row["path"] and 0.5 < row["confidence"] <= 1 for row in rows)
    assert [row["label"] for row in read_csv_rows(tmp_path / "out.csv")][2:4] == [
        "'=flat",
        "upright é",
    ]

    overwrite_flags = "-o", tmp_path / "out.csv", "--overwrite"
    assert vgcn_cli("predict", run_directory, tmp_path / "absent.png", *overwrite_flags)[0] == 1
    assert len(read_csv_rows(tmp_path / "out.csv")) == 6


def test_graph_writes_each_format(vgcn_cli, tmp_path):
    source = tmp_path / "in.png"
    Image.fromarray(make_blob_image(channels=1)[..., 0]).save(source)
    expected = vgcn.image_to_graph(source, 20)
    for suffix in ("PNG", "svg", "geojson", "graphml", "safetensors"):
        _, [result] = vgcn_cli(
            "graph", source, "-o", tmp_path / f"out.{suffix}", "--n-segments", 20, "--json"
        )
        assert (result["nodes"], result["edges"]) == (20, len(expected.pairs))

    red, green, blue = np.asarray(Image.open(tmp_path / "out.PNG").convert("RGB"), int).T
    assert len(red) > 800
    assert (green > np.maximum(red, blue) + 60).mean() > 0.005
    assert (blue > np.maximum(red, green) + 60).mean() > 0.005
    assert ElementTree.parse(tmp_path / "out.svg").getroot().tag.endswith("svg")
    cells = shapely.from_geojson((tmp_path / "out.geojson").read_text())
    assert (len(cells.geoms), cells.area) == (20, 28 * 28)
    loaded_graph = networkx.read_graphml(tmp_path / "out.graphml", node_type=int)
    assert sorted(map(sorted, loaded_graph.edges)) == sorted(expected.pairs.tolist())
    np.testing.assert_array_equal(vgcn.load_graphs(tmp_path / "out.safetensors")[0].x, expected.x)


def test_graph_rejects_input_as_output_and_colliding_outputs(vgcn_cli, tmp_path):
    a, b = tmp_path / "a.png", tmp_path / "b.png"
    for path in (a, b):
        Image.fromarray(make_blob_image()).save(path)
    assert "is an input" in vgcn_cli("graph", a, "-o", a)[0]
    assert "{name}" in vgcn_cli("graph", a, b, "-o", tmp_path / "out.svg")[0]
    assert vgcn_cli("graph", a, b, "-o", tmp_path / "out" / "{name}.geojson")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.geojson", "b.geojson"]


def test_train_on_saved_graphs_then_predict_files(vgcn_cli, data_directory, tmp_path):
    graphs_path = tmp_path / "graphs.safetensors"
    assert vgcn_cli("graph", data_directory, "-o", graphs_path, "--n-segments", 16)[0] == 0
    assert vgcn_cli("train", graphs_path, "-o", tmp_path, *FAST_TRAINING_FLAGS)[0] == 0
    _, rows = vgcn_cli("predict", tmp_path, data_directory / CLASSES[1], "--json")
    assert np.mean([row["label"] == CLASSES[1] for row in rows]) > 0.9


def test_errors_exit_with_single_message(vgcn_cli, run_directory, tmp_path):
    output = tmp_path / "out"
    assert "does not exist" in vgcn_cli("train", tmp_path / "absent", "-o", output)[0]
    assert (
        "too few to split"
        in vgcn_cli("train", write_class_directories(tmp_path / "few", 5), "-o", output)[0]
    )
    assert "no saved model" in vgcn_cli("predict", tmp_path, tmp_path / "few")[0]
    assert "must end in" in vgcn_cli("graph", tmp_path / "few", "-o", "out.pdf")[0]
    assert (
        "noise must be like"
        in vgcn_cli("evaluate", run_directory, tmp_path / "few", "--noise", "pink")[0]
    )
    output.mkdir(exist_ok=True)
    (output / "model.safetensors").write_bytes(
        (run_directory / "model.safetensors").read_bytes()[:999]
    )
    assert "model.safetensors is damaged" in vgcn_cli("predict", output, tmp_path / "few")[0]


def test_unencodable_names_are_escaped(data_directory, run_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(run_directory), str(data_directory / CLASSES[1])])
    assert rb"upright \xe9" in sys.stdout.buffer.getvalue()
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "predict",
                str(run_directory),
                str(data_directory / CLASSES[1]),
                "-o",
                str(tmp_path / "é.csv"),
            ]
        )
    assert rb"\xe9.csv" in sys.stdout.buffer.getvalue()


def test_explain_writes_overlay_and_contributions(
    vgcn_cli, data_directory, run_directory, tmp_path
):
    image = next((data_directory / CLASSES[1]).iterdir())
    _, [result] = vgcn_cli("explain", run_directory, image, "-o", tmp_path / "why.png", "--json")
    assert result["label"] == CLASSES[1]
    red, _, blue = np.asarray(Image.open(tmp_path / "why.png").convert("RGB"), int).T
    assert (red > blue + 60).mean() > 0.02
    vgcn_cli("explain", run_directory, image, "-o", tmp_path / "why.csv", "--class", CLASSES[0])
    negated_contributions = [
        -float(row["contribution"]) for row in read_csv_rows(tmp_path / "why.csv")
    ]
    assert negated_contributions == pytest.approx(result["contributions"], abs=1e-5)
    assert "is an input" in vgcn_cli("explain", run_directory, image, "-o", image)[0]


def test_bad_files_are_listed_or_skipped(vgcn_cli, tmp_path):
    data_directory = write_class_directories(tmp_path / "data", 20)
    for name in CLASSES:
        (data_directory / name / "empty.JPG").touch()
    arguments = "train", data_directory, "-o", tmp_path / "run", "--epochs", 1
    message = vgcn_cli(*arguments)[0]
    assert message.count("empty.JPG") == 2
    assert "--skip-bad" in message
    _, [result] = vgcn_cli(*arguments, "--skip-bad", "--json")
    assert sum(result["images"].values()) == 20
    assert vgcn_cli.errors.count("Skipped") == 2


def test_folds_keep_groups_and_report_untested_classes(vgcn_cli, tmp_path):
    data_directory = write_class_directories(tmp_path / "data", 60)
    (data_directory / "rare").mkdir()
    for i in range(3):
        Image.fromarray(make_blob_image(16, 16, seed=i)).save(
            data_directory / "rare" / f"p99_{i}.png"
        )
    arguments = "--group", r"p(\d+)", "--folds", 3, "--epochs", 1, "--json"
    _, [result] = vgcn_cli("train", data_directory, "-o", tmp_path, *arguments)
    assert result["not_measured"] == ["rare"]
    assert result["cv_accuracy"] == pytest.approx(np.mean(result["fold_accuracies"]))
    folds = {(row["group"], row["fold"]) for row in read_csv_rows(tmp_path / "split.csv")}
    assert sorted(fold for _, fold in folds) == ["", "1", "1", "2", "2", "3", "3"]


def test_resume_after_kill_gives_identical_model(vgcn_cli, data_directory, run_directory, tmp_path):
    arguments = list(map(str, ["train", data_directory, "-o", tmp_path, *FAST_TRAINING_FLAGS]))
    with subprocess.Popen([sys.executable, "-m", "vgcn", *arguments]) as process:
        while process.poll() is None and not (tmp_path / "checkpoint-model.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert "--resume" in vgcn_cli(*arguments)[0]
    assert "Cannot resume" in vgcn_cli(*arguments, "--resume", "--seed", 1)[0]
    assert vgcn_cli(*arguments, "--resume")[0] == 0
    assert (tmp_path / "model.safetensors").read_bytes() == (
        run_directory / "model.safetensors"
    ).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(
        path.name for path in run_directory.iterdir()
    )


def test_report_shows_actual_region_count(data_directory, tmp_path, vgcn_cli):
    assert (
        vgcn_cli("train", data_directory, "-o", tmp_path, "--epochs", 1, "--region-size", 4)[0] == 0
    )
    assert "<td>16 snic regions" in (tmp_path / "report.html").read_text(encoding="utf-8")
