import subprocess
import sys

import networkx
import numpy as np
import pytest
import shapely
import tifffile
import torch
from hypothesis import given
from PIL import Image
from scipy import ndimage
from scipy.spatial import Delaunay, Voronoi

import vgcn
from tests.synthetic_images import (
    compute_boundary_lengths,
    generate_segmentation_cases,
    make_blob_image,
)


def get_edge_set(graph):
    return {(a, b) for a, b in graph.edge_index.T.tolist() if a < b}


@given(generate_segmentation_cases())
def test_edges_and_polygons_match_label_map(case):
    image, mask, count = case
    graph = vgcn.image_to_graph(image, count, mask=mask)
    expected = compute_boundary_lengths(graph.labels)
    expected |= {(b, a): length for (a, b), length in expected.items()}
    assert list(map(tuple, graph.edge_index.T.tolist())) == sorted(expected)
    assert graph.edge_attr[:, 0].tolist() == [expected[edge] for edge in sorted(expected)]
    a, b = graph.x[graph.edge_index, : image.shape[2]]
    np.testing.assert_allclose(graph.edge_attr[:, 1], np.linalg.norm(a - b, axis=1), atol=1e-6)

    polygons = graph.voronoi.polygons()
    assert len(polygons) == graph.num_nodes
    assert shapely.is_valid(polygons).all()
    assert shapely.area(polygons).sum() == pytest.approx((graph.labels >= 0).sum())


@pytest.mark.parametrize("channels", [1, 3, 13])
def test_plain_features_match_scipy_means(channels):
    image = make_blob_image(20, 31, channels)
    graph = vgcn.image_to_graph(image, 17)
    y, x = np.mgrid[:20, :31] + 0.5
    planes = [*np.moveaxis(image / 255, 2, 0), x / 31, y / 20]
    expected = np.transpose([ndimage.mean(plane, graph.labels, range(17)) for plane in planes])
    assert graph.x.dtype == graph.pos.dtype == graph.edge_attr.dtype == np.float32
    np.testing.assert_allclose(graph.x, expected, atol=1e-6)
    np.testing.assert_allclose(graph.pos, expected[:, -2:] * (31, 20), atol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image / 255,
        lambda image: image.astype(np.float32) * np.float32(1 / 255),
        lambda image: image.astype(np.float32),
        lambda image: image.astype(np.uint16) * 257,
        lambda image: (image.astype(np.uint16) * 257).astype(">u2"),
        lambda image: image.astype(np.int64),
        lambda image: image.astype(np.float16),
        np.asfortranarray,
        Image.fromarray,
        lambda image: torch.from_numpy(image).permute(2, 0, 1) / 255,
    ],
)
@pytest.mark.parametrize("features", ["plain", "rich"])
def test_graph_is_independent_of_dtype_and_container(convert, features):
    expected, actual = (
        vgcn.image_to_graph(i, features=features)
        for i in (make_blob_image(), convert(make_blob_image()))
    )
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.x, expected.x)


@pytest.mark.parametrize("channels", [1, 3])
def test_graph_is_independent_of_file_format(tmp_path, channels):
    image = make_blob_image(channels=channels)
    pil_image = Image.fromarray(image.squeeze())
    pil_image.save(tmp_path / "a.webp", lossless=True)
    pil_image.convert("RGB").save(tmp_path / "b.bmp")
    pil_image.convert("RGBA").save(tmp_path / "c.png")
    tifffile.imwrite(tmp_path / "d.tif", image.squeeze().astype(np.uint16) * 257)
    tifffile.imwrite(
        tmp_path / "e.tif",
        image.squeeze() / np.float32(255),
        photometric="rgb" if channels == 3 else None,
    )
    expected = vgcn.image_to_graph(image, features="rich")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(vgcn.image_to_graph(path, features="rich").x, expected.x)


def test_one_region_per_pixel_matches_figure_5a():
    graph = vgcn.image_to_graph(make_blob_image(8, 8), 64)
    expected = np.pad(np.full((6, 6), 8), 1, constant_values=5)
    expected[::7, ::7] = 3
    np.testing.assert_array_equal(np.bincount(graph.edge_index[0])[graph.labels], expected)


@pytest.mark.parametrize("seed", range(3))
def test_rasterized_voronoi_diagram_gives_delaunay_edges(seed):
    sites = np.random.default_rng(seed).uniform(0, 300, (60, 2))
    y, x = np.mgrid[:300, :300] + 0.5
    labels = np.hypot(x[..., None] - sites[:, 0], y[..., None] - sites[:, 1]).argmin(-1)
    actual = get_edge_set(vgcn.image_to_graph(np.zeros((300, 300)), labels=labels))

    triangles = Delaunay(sites).simplices.tolist()
    delaunay = {(a, b) for t in triangles for a in t for b in t if a < b}
    diagram, unambiguous, ambiguous = Voronoi(sites), set(), set()
    for pair, ridge in zip(diagram.ridge_points.tolist(), diagram.ridge_vertices, strict=True):
        endpoints = diagram.vertices[ridge]
        if min(ridge) >= 0 and np.linalg.norm(endpoints[0] - endpoints[1]) < 4:
            # Four sites are nearly cocircular, so either diagonal is valid.
            cocircular = {i for t in triangles if set(pair) <= set(t) for i in t}
            ambiguous |= {(a, b) for a in cocircular for b in cocircular}
        elif min(ridge) >= 0 and ((endpoints > 0) & (endpoints < 300)).all():
            unambiguous.add(tuple(sorted(pair)))
    assert len(unambiguous) > 90
    assert unambiguous <= actual & delaunay
    assert actual <= delaunay | ambiguous


def test_enclosed_region_has_one_edge():
    y, x = np.mgrid[-16:16, -16:16]
    disc = np.hypot(x, y) < 8
    graph = vgcn.image_to_graph(disc, seeds=[(1, 1), (16, 16)], max_skew=0)
    np.testing.assert_array_equal(graph.labels, disc)
    assert graph.edge_index.tolist() == [[0, 1], [1, 0]]
    assert [len(polygon.interiors) for polygon in graph.voronoi.polygons()] == [1, 0]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, {(0, 1): 2, (0, 2): 3, (1, 3): 3, (2, 3): 2, (0, 3): 0, (1, 2): 0}),
        ({"edges": "rag"}, {(0, 1): 2, (0, 2): 3, (1, 3): 3, (2, 3): 2}),
        ({"max_skew": 1}, {(0, 1): 2, (0, 2): 3, (1, 3): 3, (2, 3): 2}),
        ({"edges": "knn", "k": 1}, {(0, 2): 3, (1, 3): 3}),
        ({"edges": "knn"}, {(0, 1): 2, (0, 2): 3, (1, 3): 3, (2, 3): 2, (0, 3): 0, (1, 2): 0}),
    ],
)
def test_edge_rules_on_four_rectangles(options, lengths):
    labels = np.kron([[10, 20], [30, 70]], np.ones((2, 3), int))
    graph = vgcn.image_to_graph(np.zeros((4, 6)), labels=labels, **options)
    assert networkx.get_edge_attributes(graph.to_networkx(), "length") == lengths


def test_delaunay_edges_triangulate_centroids():
    graph = vgcn.image_to_graph(make_blob_image(40, 40), 30, edges="delaunay")
    triangles = Delaunay(graph.pos).simplices.tolist()
    assert get_edge_set(graph) == {(a, b) for t in triangles for a in t for b in t if a < b}


@pytest.mark.parametrize("edges", ["voronoi", "rag", "delaunay", "knn"])
def test_single_node_graph(edges):
    graph = vgcn.image_to_graph(np.zeros((1, 1)), edges=edges)
    assert (graph.edge_index.shape, graph.edge_index.dtype) == ((2, 0), np.int64)
    assert graph.edge_attr.shape == (0, 2)
    assert graph.to_pyg().validate()


@pytest.mark.parametrize("features", ["plain", "rich"])
def test_masked_pixels_do_not_affect_features(features):
    image, mask = make_blob_image() / 255, np.tri(28, dtype=bool)
    corrupted = np.where(mask[..., None], image, [np.nan, np.inf, -1e9])
    a, b = (vgcn.image_to_graph(i, 20, mask=mask, features=features) for i in (image, corrupted))
    np.testing.assert_array_equal(a.x, b.x)


def test_negative_labels_are_excluded():
    graph = vgcn.image_to_graph([[0.5, np.nan, 1.0]], labels=[[7, -1, 3]])
    assert graph.labels.tolist() == [[1, -1, 0]]
    np.testing.assert_allclose(graph.x[:, 0], [1, 0.5], atol=1e-5)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ([[0, 1], [np.nan, 1]], {}, "1 NaN or infinite .* row 1, column 0"),
        ([[0, np.inf]], {}, "infinite"),
        ([[-1e308, 1e308]], {}, "too far apart"),
        (np.zeros((0, 5)), {}, "empty"),
        (np.zeros((3, 3)), {"mask": np.zeros((3, 3))}, "mask is empty"),
        (np.zeros((3, 3)), {"mask": np.ones((3, 4))}, "mask has shape"),
        (np.zeros((3, 3)), {"n_segments": 10}, "more regions than the image has pixels"),
        (np.zeros((3, 3)), {"n_segments": 4, "mask": np.eye(3)}, "at most 3"),
        (np.zeros((3, 3)), {"n_segments": 0}, "n_segments"),
        (np.zeros((3, 3)), {"n_segments": 2.5}, "n_segments"),
        (np.zeros((3, 3)), {"labels": np.full((3, 3), 0.5)}, "whole numbers"),
        (np.zeros((3, 3)), {"labels": np.full((3, 3), -1)}, "no region"),
        (np.zeros((3, 3)), {"compactness": np.nan}, "compactness"),
        (np.zeros((3, 3)), {"alpha": -1}, "alpha"),
        (np.zeros((3, 3)), {"edges": "knn", "max_skew": 5}, "max_skew"),
        (np.zeros((3, 3)), {"method": "magic"}, "method must be one of"),
        (np.zeros((3, 3)), {"value_range": (1, 1)}, "value_range"),
        (np.zeros((3, 3)), {"sigma": 1}, "no option 'sigma'"),
    ],
)
def test_invalid_input_is_rejected(image, options, message):
    with pytest.raises(ValueError, match=message):
        vgcn.image_to_graph(image, **options)


def test_transform_matches_to_slic():
    from torch_geometric.transforms import ToSLIC

    image = torch.from_numpy(make_blob_image(12, 20)).permute(2, 0, 1) / 255
    actual = vgcn.ToVoronoiGraph(9, add_seg=True, add_img=True)(image)
    expected = ToSLIC(n_segments=9, add_seg=True, add_img=True)(image)
    for name in ("x", "pos", "seg", "img"):
        assert (actual[name].shape[1:], actual[name].dtype) == (
            expected[name].shape[1:],
            expected[name].dtype,
        )
    torch.testing.assert_close(actual.img, expected.img)
    torch.testing.assert_close(actual.x[4], image[:, actual.seg[0] == 4].mean(1))
    assert actual.is_undirected()
    assert actual.is_coalesced()
    assert not actual.has_self_loops()


def test_building_graphs_does_not_import_torch():
    code = (
        "import sys, numpy, vgcn; vgcn.ToVoronoiGraph(); image = numpy.eye(9, dtype='u1');"
        "vgcn.image_to_graph(image).edge_index; vgcn.images_to_graphs([image]);"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
