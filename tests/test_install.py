from pathlib import Path

import pytest
from packaging.version import Version

import tasks
from vgcn._extras import import_extra

ROOT = Path(__file__).parents[1]


def test_every_dependency_is_pinned_at_or_above_its_minimum():
    lines = (ROOT / "constraints.txt").read_text().lower().splitlines()
    pinned = dict(line.split("==") for line in lines if "==" in line)
    minimum_versions = dict(line.split("==") for line in tasks.list_minimum_versions())
    assert {"torch", "pooch", "av", "dask"} <= minimum_versions.keys()
    for name, minimum in minimum_versions.items():
        assert Version(minimum) <= Version(pinned[name])


def test_missing_extra_error_names_install_command():
    with pytest.raises(ValueError, match=r'pip install "vgcn\[video\]"'):
        import_extra("no_such_package", "video", "Video")


def test_find_interpreter_returns_required_python_or_exits(tmp_path, monkeypatch):
    (tmp_path / ".python-version").write_text("3.99\n")
    monkeypatch.setattr(tasks, "ROOT", tmp_path)
    with pytest.raises(SystemExit, match=r"needs Python 3\.99"):
        tasks.find_interpreter()
    monkeypatch.setattr(tasks.shutil, "which", {"python3.99": "/opt/python"}.get)
    assert tasks.find_interpreter() == "/opt/python"


def test_unchecked_test_paths_exist():
    assert [path for path in tasks.UNCHECKED_TEST_PATHS if not (ROOT / path).exists()] == []
