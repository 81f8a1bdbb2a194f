import numpy as np
import pytest
from scipy.spatial import Delaunay
from torch_geometric.data import Batch

from vgcn import InstanceMap


def make_points(points, **options):
    """Return single-pixel objects at the (x, y) ``points``."""
    mask = np.zeros((50, 50), int)
    for number, (x, y) in enumerate(points, 1):
        mask[y, x] = number
    return InstanceMap.from_label_map(mask, 2 * mask, **options)


def get_edges(data):
    return {(a, b) for a, b in data.edge_index.T.tolist() if a < b}


def test_graph_has_measurements_and_delaunay_edges():
    points = np.array([[3, 4], [40, 2], [22, 19], [5, 45], [47, 41], [30, 30]])
    objects = make_points(points, mpp=0.5)
    data = objects.to_pyg()
    triangles = np.sort(Delaunay(points).simplices).tolist()
    assert get_edges(data) == {e for a, b, c in triangles for e in ((a, b), (a, c), (b, c))}
    assert data.validate()
    assert data.is_undirected()
    assert data.pos.tolist() == points.tolist()
    assert data.x.T.tolist() == [objects.table[name].tolist() for name in data.feature_names]
    assert data.feature_names[0] == "area_um2"
    source, target = data.pos[data.edge_index]
    np.testing.assert_allclose(data.edge_attr[:, 0], 0.5 * (source - target).norm(dim=1), 1e-6)
    for max_edge_length in (21, "10.5um"):
        assert get_edges(objects.to_pyg(max_edge_length=max_edge_length)) == {(2, 5), (4, 5)}


def test_few_and_collinear_objects_form_a_chain():
    points = [(0, 0), (6, 3), (2, 1), (8, 4)]
    graphs = [make_points(points[:count]).to_pyg() for count in (0, 1, 2, 4)]
    assert list(map(get_edges, graphs)) == [set(), set(), {(0, 1)}, {(0, 2), (1, 2), (1, 3)}]
    assert Batch.from_data_list(graphs).x.shape == (7, 7)


def test_physical_edge_length_needs_a_pixel_size():
    with pytest.raises(ValueError, match="states no pixel size"):
        make_points([]).to_pyg(max_edge_length="5um")
