"""Commands never replace or delete files that they did not write, except with --overwrite."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vgcn
from tests.synthetic_images import make_bar_dataset, make_blob_image, write_video
from vgcn.graphs import shards
from vgcn.paper import experiments, report
from vgcn.storage.files import get_parts_directory

USER_CONTENT = b"user content"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    model = vgcn.VGCNClassifier(n_segments=9, epochs=1).fit(*make_bar_dataset(20))
    model.save(directory := tmp_path_factory.mktemp("run"))
    return directory


@pytest.fixture(autouse=True)
def _image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shards, "MAX_SHARD_IMAGES", 1)
    for name, image in zip("abc", make_bar_dataset(3)[0], strict=True):
        Image.fromarray(image).save(f"{name}.png")


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "existing_name"),
    [
        ("predict RUN a.png -o labels.csv", "labels.csv"),
        ("predict RUN a.png b.png --level 0 --map {name}.geojson", "b.geojson"),
        ("predict RUN a.png --level 0 --map a.geojson -o shares.csv", "shares.csv"),
        ("predict RUN clip.mp4 -o new.csv --overlay seen.mp4", "seen.mp4"),
        ("graph a.png -o model.safetensors", "model.safetensors"),
        ("graph a.png -o b.png", "b.png"),
        ("graph a.png b.png -o {name}.graphml", "b.graphml"),
        ("explain RUN a.png -o why.csv", "why.csv"),
    ],
)
def test_existing_output_requires_overwrite(
    vgcn_cli, run_directory, tmp_path, command, existing_name
):
    write_video(tmp_path / "clip.mp4", [np.dstack([image] * 3) for image in make_bar_dataset(2)[0]])
    arguments = [run_directory if argument == "RUN" else argument for argument in command.split()]
    (tmp_path / existing_name).write_bytes(USER_CONTENT)
    before = read_file_contents(tmp_path)
    message, _ = vgcn_cli(*arguments)
    assert f"{existing_name} already exists" in message
    assert "--overwrite" in message
    assert read_file_contents(tmp_path) == before

    assert vgcn_cli(*arguments, "--overwrite")[0] == 0
    after = read_file_contents(tmp_path)
    assert [path.name for path in before if after[path] != before[path]] == [existing_name]


@pytest.mark.parametrize(
    "command",
    [
        "graph a.png b.png -o sub/../{name}.png",
        "graph a.png --mask b.png -o b.png",
        "predict RUN a.png --map a.png",
        "explain RUN a.png --mask b.png -o b.png",
    ],
)
def test_input_is_never_replaced(vgcn_cli, run_directory, tmp_path, command):
    (tmp_path / "sub").mkdir()
    before = read_file_contents(tmp_path)
    arguments = [run_directory if argument == "RUN" else argument for argument in command.split()]
    assert "is an input" in vgcn_cli(*arguments, "--overwrite")[0]
    assert read_file_contents(tmp_path) == before


def test_finished_shards_require_overwrite(vgcn_cli, tmp_path):
    command = "graph", "a.png", "b.png", "c.png", "-o", "set"
    assert [vgcn_cli(*command)[0] for _ in range(2)] == [0, 0]
    before = read_file_contents(tmp_path)
    assert "--overwrite" in vgcn_cli(*command, "--n-segments", 4)[0]
    assert "--overwrite" in vgcn_cli("graph", "a.png", "-o", "set")[0]
    assert "absent.png" in vgcn_cli("graph", "absent.png", "-o", "set", "--overwrite")[0]
    assert read_file_contents(tmp_path) == before
    assert vgcn_cli("graph", "c.png", "-o", "set", "--overwrite")[0] == 0
    assert vgcn.load_graphs("set").paths == ["c.png"]


def test_unfinished_and_damaged_shards_are_rebuilt_without_overwrite(vgcn_cli, tmp_path):
    command = "graph", "a.png", "b.png", "c.png", "-o", "set"
    vgcn_cli(*command)
    (tmp_path / "set" / "shards.json").unlink()
    shard = tmp_path / "set" / "shard-00001.safetensors"
    shard.write_bytes(shard.read_bytes()[:200])
    assert vgcn_cli(*command)[0] == 0
    assert len(vgcn.load_graphs("set")) == 3


def test_user_files_named_like_shards_are_preserved(vgcn_cli, tmp_path):
    vgcn.images_to_graphs([make_blob_image()]).save(tmp_path / "set" / "shard-00002.safetensors")
    for name in ("shard-mine", "shard-00007"):
        (tmp_path / "set" / f"{name}.safetensors").write_bytes(USER_CONTENT)
    user_files = read_file_contents(tmp_path / "set")
    assert vgcn_cli("graph", "a.png", "b.png", "-o", "set")[0] == 0
    assert vgcn_cli("graph", "a.png", "-o", "set", "--overwrite")[0] == 0
    message, _ = vgcn_cli("graph", "a.png", "b.png", "c.png", "-o", "set", "--overwrite")
    assert "shard-00002.safetensors is not from vgcn" in message
    assert user_files.items() < read_file_contents(tmp_path / "set").items()
    assert len(read_file_contents(tmp_path / "set")) == len(user_files) + 2


def test_clearing_parts_preserves_user_files(vgcn_cli, tmp_path):
    parts = get_parts_directory(tmp_path / "all.safetensors")
    vgcn.build_shards(["a.png"], parts)
    (parts / "notes.json").write_bytes(USER_CONTENT)
    assert vgcn_cli("graph", "a.png", "-o", "all.safetensors")[0] == 0
    assert read_file_contents(parts) == {parts / "notes.json": USER_CONTENT}


@pytest.fixture
def _stub_experiment(monkeypatch):
    def run_experiment(context):
        figure_name = report.save_figure(
            report.create_subplots(1, inches=1)[0], context.output_directory, "table4.png"
        )
        return report.Section("Table 4", "Words.", [["a"], [1.5]], [figure_name])

    monkeypatch.setitem(experiments.EXPERIMENTS, "table4", run_experiment)


@pytest.mark.usefixtures("_stub_experiment")
@pytest.mark.parametrize("name", ["results.md", "results.json", "table4.png"])
def test_reproduce_preserves_user_files(vgcn_cli, tmp_path, name):
    (tmp_path / name).write_text("{}")
    before = read_file_contents(tmp_path)
    assert f"{name} already exists" in vgcn_cli("reproduce", "table4", "-o", tmp_path)[0]
    assert read_file_contents(tmp_path) == before
    assert vgcn_cli("reproduce", "table4", "-o", tmp_path, "--overwrite")[0] == 0
    assert list(json.loads((tmp_path / "results.json").read_text())) == ["table4"]


@pytest.mark.usefixtures("_stub_experiment")
def test_reproduce_resumes_unless_report_was_edited(vgcn_cli, tmp_path):
    assert vgcn_cli("reproduce", "table4", "-o", "first")[0] == 0
    shutil.copy("first/table4.png", tmp_path)  # Simulate an interruption after the figure.
    assert [vgcn_cli("reproduce", "table4", "-o", tmp_path)[0] for _ in range(2)] == [0, 0]
    with (tmp_path / "results.md").open("a") as file:
        file.write("My remarks.")
    assert "results.md already exists" in vgcn_cli("reproduce", "table4", "-o", tmp_path)[0]


@pytest.mark.usefixtures("_stub_experiment")
def test_quick_run_does_not_replace_full_run(vgcn_cli, tmp_path):
    assert vgcn_cli("reproduce", "table4", "-o", tmp_path)[0] == 0
    assert "holds a full run" in vgcn_cli("reproduce", "table4", "--quick", "-o", tmp_path)[0]
    assert vgcn_cli("reproduce", "table4", "--quick", "-o", tmp_path, "--overwrite")[0] == 0
