import numpy as np
import pytest
import torch

from vgcn.interactive import kernel_cache
from vgcn.interactive.kernel_cache import KernelCache, KernelExpansion, hash_rows
from vgcn.interactive.tiles import NodeTable, Tile
from vgcn.tiling import Box

NODE_COUNT = 130  # The last block is incomplete.
POINTS = np.random.default_rng(0).normal(size=(NODE_COUNT, 5)).astype(np.float32)
PROJECTION = torch.eye(5)


def make_tile():
    nodes = NodeTable._make([torch.from_numpy(POINTS)] * 4)
    return Tile(Box(0, 0, 1, 1), np.zeros((1, 1), np.int16), nodes, 1, False)


def make_expansion(landmark_rows, weights=(0.25, 0.75)):
    landmarks = POINTS[landmark_rows]
    coefficients = np.random.default_rng(1).normal(size=(len(landmarks), 3)).astype(np.float32)
    offsets, weights = np.array([0, 2, 5]), np.float32(weights)
    return KernelExpansion(
        PROJECTION, hash_rows(landmarks), landmarks, offsets, weights, coefficients
    )


def compute_logits(cache, tile, rows, expansion):
    return cache.compute_logits(tile, rows, expansion, lambda rows: torch.from_numpy(POINTS[rows]))


def test_logits_are_exact_after_landmarks_rows_and_weights_change():
    cache, tile = KernelCache(4), make_tile()
    for rows, expansion in (
        (np.arange(10), make_expansion([0, 1])),
        (np.arange(100, NODE_COUNT), make_expansion([2, 1, 1, 3])),
        (np.arange(NODE_COUNT), make_expansion([4, 0, 5, 1])),
        (np.arange(5, 60), make_expansion([5])),
        (np.arange(5, 60), make_expansion([5, 4], weights=(1, 0))),
    ):
        deltas = np.split(POINTS[rows, None] - expansion.landmarks, [2], axis=2)
        kernels = np.exp([-np.linalg.norm(delta, axis=2) for delta in deltas])
        expected = np.tensordot(expansion.subspace_weights, kernels, 1) @ expansion.coefficients
        assert compute_logits(cache, tile, rows, expansion) == pytest.approx(expected, abs=1e-4)


def test_full_cache_evicts_only_tiles_of_earlier_models(monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_BYTES", 5000)  # One tile takes 4,032.
    cache, tiles, rows = KernelCache(4), [make_tile(), make_tile()], np.arange(NODE_COUNT)
    expansion = make_expansion([0, 1])
    assert compute_logits(cache, tiles[0], rows, expansion) is not None
    assert compute_logits(cache, tiles[1], rows, expansion) is None
    assert compute_logits(cache, tiles[1], rows, make_expansion([0, 1, 2])) is not None
    assert list(cache._columns) == tiles[1:]
