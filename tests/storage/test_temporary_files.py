import os
import subprocess
import sys

from vgcn.storage.files import write_atomically

WRITER_SCRIPT = """
import sys
from vgcn.storage.files import write_atomically
with write_atomically(sys.argv[1]) as temporary_path:
    temporary_path.write_text("partial")
    print(temporary_path, flush=True)
    sys.stdin.read()
"""


def write_file(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("complete")


def test_temporary_file_is_removed_after_writer_is_killed(tmp_path):
    (tmp_path / "unrelated.part").touch()
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "interrupted"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        temporary_path = tmp_path / process.stdout.readline().strip()
        write_file(tmp_path / "a")
        assert temporary_path.read_text() == "partial"
        process.kill()
        process.wait()
    assert temporary_path.exists()
    write_file(tmp_path / "a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "unrelated.part"]


def test_nested_write_preserves_outer_temporary_file(tmp_path):
    with write_atomically(tmp_path / "outer") as temporary_path:
        temporary_path.write_text("outer content")
        write_file(tmp_path / "inner")
    assert (tmp_path / "outer").read_text() == "outer content"


def test_large_directory_is_not_listed_on_every_write(tmp_path, monkeypatch):
    for i in range(2000):
        (tmp_path / f"old{i}").touch()
    listed_directories, listdir = [], os.listdir
    monkeypatch.setattr(
        os, "listdir", lambda directory: listed_directories.append(directory) or listdir(directory)
    )
    for i in range(40):
        write_file(tmp_path / f"new{i}")
    assert len(listed_directories) == 2
