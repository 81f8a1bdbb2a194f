import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.synthetic_images import compute_boundary_lengths
from vgcn.geometry.adjacency import find_adjacent_pairs


@given(
    st.integers(1, 12), st.integers(1, 12), st.integers(1, 30), st.booleans(), st.integers(0, 99)
)
def test_adjacent_pairs_match_brute_force(height, width, region_count, corners, seed):
    stack = np.random.default_rng(seed).integers(
        -1, region_count, (3, height, width), dtype=np.int32
    )
    pairs, lengths, offsets = find_adjacent_pairs(stack, region_count, corners=corners)
    for labels, start, stop in zip(stack, offsets, offsets[1:], strict=False):
        actual = sorted(
            zip(map(tuple, pairs[start:stop].tolist()), lengths[start:stop].tolist(), strict=True)
        )
        assert actual == sorted(compute_boundary_lengths(labels, corners).items())
