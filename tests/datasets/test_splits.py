import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vgcn
from tests.synthetic_images import make_blob_image
from vgcn.datasets.leakage import compute_split_units
from vgcn.datasets.samples import TEST, TRAIN, VAL
from vgcn.datasets.splits import complete_splits, select_holdout


def test_holdout_is_stratified():
    y = np.repeat([0, 1, 2], [100, 50, 5])
    holdout_mask = select_holdout(y, np.arange(155), 0.2, seed=0)
    assert np.bincount(y[holdout_mask]).tolist() == [20, 10, 1]
    assert (holdout_mask != select_holdout(y, np.arange(155), 0.2, seed=1)).any()


@given(st.integers(2, 40), st.integers(1, 12), st.sampled_from([0.1, 0.2, 0.9]), st.integers(0, 99))
def test_holdout_preserves_units_and_training_classes(image_count, unit_count, fraction, seed):
    rng = np.random.default_rng(seed)
    y, units = rng.integers(4, size=image_count), rng.integers(unit_count, size=image_count)
    holdout_mask = select_holdout(y, units, fraction, seed)
    assert not set(units[holdout_mask]) & set(units[~holdout_mask])
    assert set(y[~holdout_mask]) == set(y)
    assert holdout_mask.any() == any(set(y[units != unit]) == set(y) for unit in set(units))


def test_split_units_are_transitive():
    units = compute_split_units([1, 1, 2, 3, 4], ["a", "b", "b", "c", "d"])
    assert units[0] == units[1] == units[2]
    assert len(set(units)) == 3


def test_duplicates_with_different_dtypes_share_split():
    images = [make_blob_image(8, 8, seed=i) for i in range(50)]
    graphs = vgcn.images_to_graphs(images + [image / 255 for image in images], n_segments=4)
    splits = complete_splits(graphs.labelled(np.arange(100) % 2), {TEST: 0.2, VAL: 0.1}, 0)
    np.testing.assert_array_equal(splits[:50], splits[50:])
    assert [(splits == split).sum() for split in (TRAIN, VAL, TEST)] == [72, 8, 20]


def test_in_split_takes_a_name():
    dataset = vgcn.Dataset(np.zeros((4, 4, 4, 1), np.uint8), splits=np.int8([0, 1, 2, 0]))
    graphs = vgcn.images_to_graphs(dataset, None, 2)
    indices = [np.flatnonzero(graphs.in_split(name)).tolist() for name in ("train", "val", "test")]
    assert indices == [[0, 3], [1], [2]]
    with pytest.raises(ValueError, match="split must be one of train"):
        graphs.in_split("holdout")
