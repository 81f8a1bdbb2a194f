"""The feature cache returns only intact entries."""

import numpy as np
import pytest

from vgcn.backbones.cache import load_or_compute_features

PIXELS = np.zeros((4, 4, 3), np.uint8)
FEATURES = np.arange(12, dtype=np.float16).reshape(3, 4)


@pytest.fixture
def entry_path(tmp_path, monkeypatch):
    monkeypatch.setenv("VGCN_DATA", str(tmp_path))
    load_or_compute_features(PIXELS, "a", FEATURES.copy)
    (path,) = (tmp_path / "features").iterdir()
    return path


def test_intact_entry_is_reused(entry_path):
    np.testing.assert_array_equal(load_or_compute_features(PIXELS, "a", pytest.fail), FEATURES)


def test_any_flipped_or_truncated_byte_causes_recomputation(entry_path):
    entry = entry_path.read_bytes()
    for index, byte in enumerate(entry):
        for damaged in (entry[:index], entry[:index] + bytes([byte ^ 1]) + entry[index + 1 :]):
            entry_path.write_bytes(damaged)
            actual = load_or_compute_features(PIXELS, "a", FEATURES.copy)
            np.testing.assert_array_equal(actual, FEATURES)
            assert entry_path.read_bytes() == entry


def test_entry_of_another_key_is_not_reused(entry_path):
    load_or_compute_features(PIXELS, "b", lambda: -FEATURES)
    (other_path,) = set(entry_path.parent.iterdir()) - {entry_path}
    other_path.replace(entry_path)
    np.testing.assert_array_equal(load_or_compute_features(PIXELS, "a", FEATURES.copy), FEATURES)
