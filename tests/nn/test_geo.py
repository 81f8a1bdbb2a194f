import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data
from torch_geometric.nn import max_pool as pyg_max_pool

import vgcn
from tests.nn.helpers import assert_modules_close, use_threads
from tests.synthetic_images import generate_segmentation_cases, make_blob_image
from vgcn import nn
from vgcn.nn.batch import as_batch
from vgcn.nn.kernels import dense, parallel
from vgcn.nn.kernels.pool import max_pool
from vgcn.nn.layers.shape_conv import ShapeConv
from vgcn.nn.pyramid import MIN_DIRECTION_WEIGHT, GraphLevel

STAGES = [[64, 2], [128, 2]]


def collate_all(graphs):
    return nn.collate(graphs, np.arange(len(graphs)))


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(parallel, "MIN_ROWS_PER_CHUNK", 4)
    sizes = [(20, 20), (14, 30), (1, 1), (1, 6)]
    return vgcn.images_to_graphs(
        [make_blob_image(*size, 1, i) for i, size in enumerate(sizes)], n_segments=30
    )


def test_geo_conv_matches_known_values():
    """Node 0 has one neighbour to its right, and one diagonally below and to its right."""
    pos, edges = torch.tensor([[1.0, 1], [3, 1], [2, 2]]), torch.tensor([[1, 2], [0, 0]])
    data = Data(torch.tensor([[1.0], [10], [100]]), edges, pos=pos)
    conv = nn.GeoConv(1, 5).double()
    conv.weight.data = torch.eye(5).double()
    out = conv(data.x.double(), GraphLevel.from_batch(nn.batch.as_batch(data)))
    assert out[0].tolist() == pytest.approx([1, 0, (10 + 50) / 1.5, 0, 50])
    assert out[1].tolist() == [10, 0, 0, 0, 0]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_geo_conv_matches_dense_formula(graphs, thread_count):
    torch.manual_seed(0)
    batch, data = collate_all(graphs), Batch.from_data_list(list(graphs.to_pyg()))
    offsets = data.pos[None] - data.pos[:, None]
    cosines = torch.nn.functional.normalize(offsets, dim=2)
    adjacency = torch.zeros(len(data.x), len(data.x)).index_put_(
        tuple(data.edge_index), torch.tensor(1.0)
    )
    directions = [
        adjacency * (sign * cosines[..., axis]).relu() ** 2 for axis in (0, 1) for sign in (-1, 1)
    ]
    directions = [c * (c > MIN_DIRECTION_WEIGHT) for c in directions]
    directions = [c / c.sum(1, keepdim=True).clamp(min=1) for c in directions]
    module = nn.GeoConv(64, 128)

    def run_forward(conv, x):
        if conv is module:
            return conv(x, GraphLevel.from_batch(batch))
        return torch.cat([x, *(c @ x for c in directions)], 1) @ conv.weight.T

    reference, x = copy.deepcopy(module), torch.randn(len(data.x), 64)
    with use_threads(thread_count):
        assert_modules_close(module, reference, x, run_forward)
        weight_grads = [
            torch.autograd.grad(run_forward(c, x).square().sum(), c.weight)
            for c in (module, reference)
        ]
    torch.testing.assert_close(*weight_grads, rtol=1e-4, atol=1e-3)


def test_pooling_matches_pyg_on_same_clusters(graphs):
    data = Batch.from_data_list(list(graphs.to_pyg()))
    coarse, members = GraphLevel.from_batch(collate_all(graphs)).pooled
    clusters = torch.from_numpy(members.targets).long()
    data.x = torch.randn(len(data.x), 64, generator=torch.manual_seed(0)).round()  # With ties.
    expected = pyg_max_pool(clusters, data)
    torch.testing.assert_close(max_pool(data.x, members), expected.x)
    np.testing.assert_allclose(coarse.pos, expected.pos, atol=1e-5)
    edges = zip(coarse.topology.sources.tolist(), coarse.topology.targets.tolist(), strict=True)
    loops = [[i, i] for i in range(len(coarse.pos))]
    assert sorted(map(list, edges)) == sorted(expected.edge_index.T.tolist() + loops)
    assert coarse.topology.graph_means.targets.tolist() == expected.batch.tolist()

    fused, portable = torch.nn.Identity(), torch.nn.Identity()
    assert_modules_close(
        fused,
        portable,
        data.x,
        lambda layer, x: max_pool(x if layer is fused else x.double(), members),
    )


def test_pooling_ratio_is_about_four_with_and_without_mask():
    mask = np.zeros((200, 200), bool)
    mask[:50, :50] = mask[-50:, -50:] = True
    graphs = vgcn.images_to_graphs(
        [make_blob_image(200, 200)] * 2, None, 200, mask=[mask, mask | True]
    )
    sizes = np.diff(GraphLevel.from_batch(collate_all(graphs)).pooled[0].topology.node_offsets)
    assert ((sizes > 30) & (sizes < 70)).all()


@settings(max_examples=25)
@given(st.lists(generate_segmentation_cases(), min_size=1, max_size=3))
def test_fused_and_portable_networks_match_on_random_graphs(cases):
    torch.manual_seed(0)
    network = nn.Geo(3, 4, STAGES).eval()
    torch.nn.init.normal_(network.head.weight)
    graph_list = [
        vgcn.image_to_graph(image[..., 0], region_count, mask=mask)
        for image, mask, region_count in cases
    ]
    data = Batch.from_data_list([graph.to_pyg() for graph in graph_list])
    batch_logits = network(data)
    torch.testing.assert_close(
        network(graph_list[-1].to_pyg())[0], batch_logits[-1], atol=1e-4, rtol=1e-4
    )
    data.x = data.x.double()
    torch.testing.assert_close(network.double()(data).float(), batch_logits, atol=1e-4, rtol=1e-4)


def test_whitening_decorrelates_and_ignores_constants():
    x = torch.randn(5000, 3, generator=torch.manual_seed(0)) @ torch.tensor(
        [[9.0, 1, 0], [0, 1, 0], [0, 0, 0]]
    )
    network = nn.Geo(3, 2, STAGES)
    network.adapt(x + 5)
    whitened = (x + torch.tensor([5, 5, 77]) - network.centre) @ network.whitening.T
    torch.testing.assert_close(
        whitened.T.cov(), torch.diag(torch.tensor([0.92, 0.92, 0])), atol=0.08, rtol=0
    )


def test_shape_conv_matches_formula():
    graph = vgcn.image_to_graph(make_blob_image(20, 30), 12)
    layer, data = ShapeConv(5, 8).double().eval(), graph.to_pyg()
    data.x = x = data.x.double()
    offsets = (data.pos[data.edge_index[0]] - data.pos[data.edge_index[1]]).double()
    edge_features = torch.hstack([offsets, offsets.norm(dim=1)[:, None], data.edge_attr[:, :1]])
    edge_features = 2 * edge_features / edge_features[:, 2].mean()

    def embed_edge(i, j, features):
        return layer.edge_norm(layer.lin(torch.hstack([x[i], x[j], features]))[None])[0]

    directions, totals = torch.zeros(12, 5, 4, dtype=x.dtype), torch.zeros(12, 5, 1)
    for (j, i), features in zip(data.edge_index.T, edge_features, strict=True):
        dx, dy, distance = features[:3].tolist()
        for direction, weight in (
            (1 + (dx > 0), (dx / distance) ** 2),
            (3 + (dy > 0), (dy / distance) ** 2),
        ):
            directions[i, direction] += weight * (weight > 0.1) * embed_edge(i, j, features)
            totals[i, direction] += weight * (weight > 0.1)
    directions[:, 0] = torch.stack([embed_edge(i, i, torch.zeros(4)) for i in range(12)])
    expected = layer.norm((directions / totals.clamp(min=1)).flatten(1) @ layer.conv.weight.T)
    for batch in as_batch(data), nn.collate(vgcn.GraphSet.of(graph), np.array([0])):
        torch.testing.assert_close(
            layer(x, batch, GraphLevel.from_batch(batch)), expected, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("seed", [0, 4])
def test_best_preset_is_rotation_invariant(seed):
    images = [make_blob_image(24, 24, seed=i) for i in range(12)]
    model = vgcn.VGCNClassifier(
        preset="best", flips="all", n_segments=16, epochs=3, precision="fp32", random_state=seed
    )
    graph = model.fit(images, np.arange(12) % 2).explain(images[0]).graph
    rotated = vgcn.image_to_graph(
        np.rot90(images[0]), labels=np.rot90(graph.labels), settings=model.settings_
    )
    a, b = model.explain(graph), model.explain(rotated)
    assert a.probability == pytest.approx(b.probability, abs=1e-4)
    np.testing.assert_allclose(
        a.contributions, b.contributions, atol=min(1e-3, 0.01 * abs(a.contributions).max())
    )


@pytest.mark.parametrize("row_count", [1, 63, 64, 65, 700, 1024, 5003])
def test_blocked_products_count_each_row_once(row_count):
    torch.manual_seed(row_count)  # The inputs are small integers, whose sums are exact in bfloat16.
    a, b = (torch.randint(-1, 2, (row_count, width)).bfloat16() for width in (7, 5))
    weight = torch.randint(-3, 4, (7, 4)).float()
    assert torch.equal(dense.multiply_matrices(a, weight).float(), a.float() @ weight)
    assert torch.equal(dense.multiply_transposed(a, b), a.float().T @ b.float())
