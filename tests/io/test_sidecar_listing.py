"""The cached directory listing, which saves the probes for sidecars."""

import os

from vgcn.storage import sidecars


def test_sidecar_is_found_after_its_directory_was_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(sidecars, "MAX_TIMESTAMP_RESOLUTION_SECONDS", -1)
    (image := tmp_path / "a.png").touch()
    os.utime(tmp_path, (0, 0))
    assert not sidecars.may_contain_sidecars(str(tmp_path))
    assert not sidecars.has_gdal_sidecar(str(image))
    (tmp_path / "a.PGW").touch()
    assert sidecars.has_gdal_sidecar(str(image))


def test_recently_changed_directory_is_probed(tmp_path, monkeypatch):
    monkeypatch.setattr(sidecars, "MAX_TIMESTAMP_RESOLUTION_SECONDS", 3600)
    assert sidecars.may_contain_sidecars(str(tmp_path))
