"""Locking and overwrite protection of the output directory of `train` and `demo`."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.synthetic_images import make_bar_dataset
from vgcn.cli import main
from vgcn.runs.directory_lock import MANIFEST_FILE, RunDirectoryLock
from vgcn.storage.archive import write_archive

FAST_TRAINING_FLAGS = "--epochs", "1", "--n-segments", "9"
MAIN_FILES = {"model.safetensors", "metrics.json", "split.csv", "report.html"}
CHECKPOINT_FILE = "checkpoint-model.safetensors"


@pytest.fixture(autouse=True, scope="module")
def _stub_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "vgcn.runs.classification.write_report", lambda path, *_: path.write_text("A page")
        )
        yield


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiles")
    for i, (image, label) in enumerate(zip(*make_bar_dataset(21), strict=True)):
        path = directory / ("flat", "upright")[label] / f"{i}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(path)
    return directory


@pytest.fixture(scope="module")
def finished_run_template(data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "train",
                str(data_directory),
                "-o",
                str(directory),
                "--folds",
                "2",
                *FAST_TRAINING_FLAGS,
            ]
        )
    return directory


@pytest.fixture
def finished_run(finished_run_template, tmp_path):
    return shutil.copytree(finished_run_template, tmp_path / "run")


@pytest.fixture
def interrupted_run(finished_run):
    """Return a run directory whose process was killed while it replaced a finished run."""
    checkpoints = [CHECKPOINT_FILE, "checkpoint-fold-3.safetensors"]
    for name in checkpoints:
        write_archive(finished_run / name, "checkpoint", 1, {}, {})
    recorded = json.loads((finished_run / MANIFEST_FILE).read_text())["files"]
    (finished_run / MANIFEST_FILE).write_text(json.dumps({"files": recorded + checkpoints}))
    return finished_run


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_failure_before_training_changes_no_files(
    vgcn_cli, data_directory, interrupted_run, tmp_path
):
    before = read_file_contents(interrupted_run)
    for arguments in (
        ["nowhere"],
        [data_directory, "--folds", 10**9],
        [data_directory, "--epochs", 0],
    ):
        for output in (interrupted_run, tmp_path / "new" / "run"):
            assert vgcn_cli("train", *arguments, "-o", output, "--overwrite")[0].startswith("Error")
    assert read_file_contents(interrupted_run) == before
    assert not (tmp_path / "new").exists()


def test_concurrent_run_is_rejected_until_lock_holder_is_killed(vgcn_cli, data_directory, tmp_path):
    lock_script = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); "
    command = [
        sys.executable,
        "-c",
        lock_script + "print(flush=True); input()",
        tmp_path / ".vgcn-lock",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for flag in ("--overwrite", "--resume"):
            assert (
                "in use by another run"
                in vgcn_cli("train", data_directory, "-o", tmp_path, flag)[0]
            )
        process.kill()
    with RunDirectoryLock(tmp_path):
        assert "in use by another run" in vgcn_cli("train", data_directory, "-o", tmp_path)[0]
    assert not read_file_contents(tmp_path)


def test_run_directory_inside_data_is_not_loaded_as_class(vgcn_cli, data_directory, tmp_path):
    data = shutil.copytree(data_directory, tmp_path / "tiles")
    arguments = "train", data, "-o", data / "runs" / "first", *FAST_TRAINING_FLAGS
    assert vgcn_cli(*arguments)[1][0] == "21 images in 2 classes: flat (11), upright (10)."
    _, [result] = vgcn_cli(*arguments, "--overwrite", "--json")
    assert result["classes"] == ["flat", "upright"]
    assert result["class_counts"] == {"flat": 11, "upright": 10}
    assert "flat (11), upright (10)" in vgcn_cli.errors
    assert "holds images" in vgcn_cli("train", data, "-o", data / "flat")[0]


def test_run_files_may_share_directory_with_classes(vgcn_cli, data_directory, finished_run):
    shutil.copytree(data_directory, finished_run, dirs_exist_ok=True)
    _, [result] = vgcn_cli(
        "train", finished_run, "-o", finished_run, "--overwrite", "--json", *FAST_TRAINING_FLAGS
    )
    assert result["class_counts"] == {"flat": 11, "upright": 10}
    assert result["split"].startswith("random")


@pytest.mark.parametrize("fixture_name", ["finished_run", "interrupted_run"])
def test_overwrite_removes_only_previous_run_files(vgcn_cli, data_directory, fixture_name, request):
    directory = request.getfixturevalue(fixture_name)
    names = "checkpoint-best.safetensors", "checkpoint-fold-9.safetensors", "digits.png", "a.csv"
    for name in names:
        (directory / name).write_text("user")
    before = read_file_contents(directory)
    assert "--overwrite" in vgcn_cli("train", data_directory, "-o", directory)[0]
    assert read_file_contents(directory) == before

    assert (
        vgcn_cli(
            "train",
            data_directory,
            "-o",
            directory,
            "--overwrite",
            "--seed",
            1,
            *FAST_TRAINING_FLAGS,
        )[0]
        == 0
    )
    after = read_file_contents(directory)
    written = MAIN_FILES | {"predictions-test.csv", "predictions-val.csv", "suspects.csv"}
    assert set(json.loads(after.pop(MANIFEST_FILE))["files"]) == written
    assert after["model.safetensors"] != before["model.safetensors"]
    assert {name: after[name] for name in after.keys() - written} == dict.fromkeys(names, b"user")


@pytest.mark.parametrize("name", ["split.csv", CHECKPOINT_FILE])
def test_user_file_with_reserved_name_is_never_replaced(
    vgcn_cli, data_directory, finished_run, name
):
    (finished_run / name).write_text("image,label,split\n")
    before = read_file_contents(finished_run)
    assert (
        "is not part of a run"
        in vgcn_cli("train", data_directory, "-o", finished_run, "--overwrite")[0]
    )
    assert read_file_contents(finished_run) == before


@pytest.mark.parametrize("name", ["split.csv", "predictions-folds.csv"])
def test_input_table_is_never_replaced_or_deleted(vgcn_cli, finished_run, name):
    assert (
        "is the data"
        in vgcn_cli("train", finished_run / name, "-o", finished_run, "--overwrite")[0]
    )


def test_manifest_cannot_delete_files_outside_directory(finished_run, tmp_path):
    (tmp_path / "user").touch()
    (finished_run / MANIFEST_FILE).write_text(json.dumps({"files": ["../user", "split.csv"]}))
    with RunDirectoryLock(finished_run, overwrite=True) as lock:
        lock.start_run()
    assert (tmp_path / "user").exists()


def test_demo_replaces_only_previous_demo_without_overwrite(vgcn_cli, tmp_path):
    (tmp_path / "digits.png").write_text("user")
    assert "digits.png already exists" in vgcn_cli("demo", "-o", tmp_path)[0]
    for overwrite in (True, False):
        with RunDirectoryLock(tmp_path, overwrite, is_demo=True) as lock:
            lock.start_run()
    with RunDirectoryLock(tmp_path, overwrite=True) as lock:
        lock.start_run()
        (tmp_path / "metrics.json").touch()
    assert read_file_contents(tmp_path).keys() == {MANIFEST_FILE, "metrics.json"}
    assert "already holds a finished run" in vgcn_cli("demo", "-o", tmp_path)[0]


def test_directory_without_manifest_is_not_overwritten(vgcn_cli, data_directory, finished_run):
    (finished_run / MANIFEST_FILE).unlink()
    before = read_file_contents(finished_run)
    assert (
        "is not part of a run"
        in vgcn_cli("train", data_directory, "-o", finished_run, "--overwrite")[0]
    )
    assert read_file_contents(finished_run) == before
