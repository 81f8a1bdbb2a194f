import numpy as np
import pytest
from skimage.measure import label

from vgcn import Legend
from vgcn.instances import components
from vgcn.instances.components import find_background_indices, find_components
from vgcn.instances.merging import merge_labels
from vgcn.storage.run_length_encoding import RunLengthArray


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("strip_area", [1, 200, 2**22])
def test_components_match_scikit_image(monkeypatch, strip_area, is_on_disk):
    monkeypatch.setattr(components, "STRIP_AREA", strip_area)
    rng = np.random.default_rng(0)
    for width in (1, 2, 31, 32, 33, 64, 70):
        regions = rng.integers(-1, 12, (23, width), np.int32)
        probabilities = rng.dirichlet([1, 2, 3], 12).astype(np.float32)
        labels, class_indices, confidence = find_components(
            RunLengthArray([regions]) if is_on_disk else regions, probabilities, [0]
        )
        classes = np.where(regions < 0, 0, probabilities.argmax(axis=1)[regions])
        expected = label(classes, connectivity=1) - 1
        assert isinstance(labels, RunLengthArray) == is_on_disk
        np.testing.assert_array_equal(labels, expected)
        masks = [expected == index for index in range(expected.max() + 1)]
        assert class_indices.tolist() == [classes[mask][0] for mask in masks]
        means = [probabilities.max(axis=1)[regions[mask]].mean() for mask in masks]
        np.testing.assert_allclose(confidence, means, rtol=1e-5)


def test_background_alone_has_no_components():
    labels, class_indices, confidence = find_components(np.zeros((3, 4), np.int32), np.eye(2), [0])
    assert (labels.max(), len(class_indices), len(confidence)) == (-1, 0, 0)


def test_merge_labels_numbers_objects_in_raster_order():
    ids = np.int32([[4, -1, 1], [0, 2, 2]])
    labels, objects = merge_labels(ids, 6, np.array([[2, 5], [5, 4]]))
    assert labels.tolist() == [[0, -1, 1], [2, 0, 0]]
    assert objects.tolist() == [2, 1, 0, -1, 0, 0]
    with pytest.raises(ValueError, match="IDs must be from -1 to 3"):
        merge_labels(ids, 4, np.empty((0, 2)))


@pytest.mark.parametrize(
    ("legend", "background", "expected"),
    [
        (Legend(("cell", "background")), None, (1,)),
        (Legend(("house", "land"), class_map=(("background", "land"),)), None, (1,)),
        (Legend((0, 255)), None, (0,)),
        (Legend(("sky", "road"), values=(0, 1)), None, ()),
        (Legend((0, 1, 2)), [1, "2"], (1, 2)),
        (Legend((0, 1)), "none", ()),
    ],
)
def test_background_classes(legend, background, expected):
    assert find_background_indices(legend, background) == expected
