import pickle

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from scipy import ndimage

from tests.geometry.label_maps import (
    find_voronoi_vertices,
    label_components,
    label_maps,
    label_nearest_site,
    make_pixel_polygon,
)
from vgcn.geometry import simplify
from vgcn.geometry.voronoi import VoronoiDiagram

ALPHAS = [0, 1, 2, 5, 1e9, np.inf]


def to_linestrings(diagram):
    return shapely.linestrings(diagram.vertices[diagram.edges])


def to_point_set(points):
    return set(map(tuple, np.asarray(points).tolist()))


def count_holes(geometry):
    return sorted(shapely.get_num_interior_rings(shapely.get_parts(geometry)))


def assert_valid_tiling(labels, alpha):
    """Check the invariants that hold for the diagram of any label map, and return the diagram."""
    diagram = VoronoiDiagram(labels, alpha)
    polygons = np.array(diagram.polygons())
    exact = np.array(VoronoiDiagram(labels, 0).polygons())

    assert len(polygons) == labels.max() + 1
    assert set(shapely.is_valid_reason(polygons)) == {"Valid Geometry"}
    assert shapely.area(polygons).sum() == np.count_nonzero(labels >= 0)
    assert shapely.coverage_is_valid(polygons)
    assert shapely.union_all(polygons).equals(shapely.union_all(exact))
    assert list(map(count_holes, polygons)) == list(map(count_holes, exact))

    # Edges meet only at shared vertices, and edge_regions matches the polygons on both sides.
    assert shapely.multilinestrings(to_linestrings(diagram)).is_simple
    assert len(to_point_set(np.sort(diagram.edges))) == len(diagram.edges)
    assert len(to_point_set(diagram.vertices)) == len(diagram.vertices)
    start, end = diagram.vertices[diagram.edges.T]
    normal_offset = 1e-7 * (end - start)[:, ::-1] * [-1, 1]
    for regions, offset in zip(
        diagram.edge_regions.T, (normal_offset, -normal_offset), strict=True
    ):
        x, y = ((start + end) / 2 + offset)[regions >= 0].T
        assert shapely.contains_xy(polygons[regions[regions >= 0]], x, y).all()

    distances = shapely.hausdorff_distance(shapely.boundary(polygons), shapely.boundary(exact))
    assert distances.max() <= alpha + 1e-9
    return diagram


@pytest.mark.parametrize("alpha", ALPHAS)
@settings(max_examples=60)
@given(labels=label_maps)
def test_polygons_are_valid_and_tile_the_mask(labels, alpha):
    diagram = assert_valid_tiling(labels, alpha)
    expected = find_voronoi_vertices(labels)
    assert to_point_set(diagram.vertices[: len(expected)]) == expected


@settings(max_examples=60)
@given(label_maps)
def test_alpha_zero_matches_pixel_outlines(labels):
    for region, polygon in enumerate(VoronoiDiagram(labels, 0).polygons()):
        assert polygon.equals(make_pixel_polygon(labels == region))
        n_components = ndimage.label(labels == region)[1]
        assert polygon.geom_type == ("Polygon" if n_components == 1 else "MultiPolygon")
        assert shapely.get_num_geometries(polygon) == n_components


@pytest.mark.parametrize("rounds", [0, 1])
@settings(max_examples=40)
@given(labels=label_maps)
def test_final_round_resolves_all_blocked_chords(labels, rounds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simplify, "_MAX_ROUNDS", rounds)
        assert_valid_tiling(labels, np.inf)


@pytest.mark.parametrize("alpha", [0.9, 2.1, 4.7])
@pytest.mark.parametrize("seed", range(5))
def test_unobstructed_boundary_matches_shapely_simplify(seed, alpha):
    heights = 60 + np.random.default_rng(seed).integers(-3, 4, 101).cumsum()
    labels = (np.arange(120)[:, None] >= heights).astype(np.int32)

    def extract_boundary(alpha):
        diagram = VoronoiDiagram(labels, alpha)
        inner = to_linestrings(diagram)[diagram.edge_regions.min(axis=1) >= 0]
        return shapely.line_merge(shapely.multilinestrings(inner), directed=True)

    assert extract_boundary(alpha).equals(
        shapely.simplify(extract_boundary(0), alpha, preserve_topology=False)
    )


def test_voronoi_cells_become_convex_polygons():
    sites = np.array([[20, 22], [71, 17], [48, 50], [18, 77], [80, 69]])
    diagram = assert_valid_tiling(label_nearest_site(sites, (96, 96)), 2)
    cells = shapely.voronoi_polygons(shapely.multipoints(sites), ordered=True).geoms
    for polygon, cell in zip(diagram.polygons(), cells, strict=True):
        cell = cell & shapely.box(0, 0, 96, 96)
        assert len(polygon.exterior.coords) == len(cell.exterior.coords)
        assert polygon.hausdorff_distance(cell) < 2


@pytest.mark.parametrize("alpha", ALPHAS)
def test_a_disc_gives_a_ring_and_a_hole(alpha):
    labels = (np.hypot(*np.indices((31, 31)) - 15) < 10).astype(np.int32)
    background, disc = assert_valid_tiling(labels, alpha).polygons()
    (hole,) = background.interiors
    assert hole.equals(disc.exterior)
    assert not disc.interiors
    assert alpha < 1e9 or len(hole.coords) == 4


def test_self_touching_outline_gives_shell_and_hole():
    labels = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 2]])
    polygon = assert_valid_tiling(labels, 0).polygons()[0]
    (hole,) = polygon.interiors
    assert hole.intersection(polygon.exterior) == shapely.Point(2, 2)


def test_chord_preserves_enclosed_region():
    labels = np.zeros((20, 21), np.int32)
    labels[15:] = labels[3:, 4:17] = 1
    assert VoronoiDiagram(labels, np.inf).polygons()[1].equals(shapely.box(0, 15, 21, 20))
    labels[9:11, 9:11] = 2
    _, enclosing, enclosed = assert_valid_tiling(labels, np.inf).polygons()
    assert shapely.Polygon(enclosing.exterior).contains_properly(enclosed)


def test_dropped_points_do_not_block_chord():
    labels = np.zeros((20, 21), np.int32)
    labels[15:] = labels[3:, 4:17] = 1
    labels[17:] = labels[6:, 7:14] = 2
    assert VoronoiDiagram(labels, np.inf).polygons()[1].equals(shapely.box(0, 15, 21, 17))


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (5, 7)])
def test_one_region_per_pixel_gives_the_grid(shape, alpha):
    height, width = shape
    diagram = VoronoiDiagram(np.arange(height * width).reshape(shape), alpha)
    assert diagram.shape == shape
    assert len(diagram.vertices) == (height + 1) * (width + 1)
    assert len(diagram.edges) == 2 * height * width + height + width
    y, x = np.indices(shape).reshape(2, -1)
    assert shapely.equals(diagram.polygons(), shapely.box(x, y, x + 1, y + 1)).all()


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("min_label", [0, -1])
def test_checkerboard_splits_into_unit_squares(min_label, alpha):
    labels = np.indices((6, 6)).sum(axis=0) % 2 + min_label
    for polygon in assert_valid_tiling(labels, alpha).polygons():
        assert shapely.area(polygon.geoms).tolist() == [1] * 18


@pytest.mark.parametrize("alpha", ALPHAS)
def test_nested_components_keep_their_holes(alpha):
    labels = np.abs(np.indices((21, 21)) - 10).max(axis=0) % 2
    even, odd = assert_valid_tiling(labels, alpha).polygons()
    assert count_holes(even) == [0, 1, 1, 1, 1, 1]
    assert count_holes(odd) == [1, 1, 1, 1, 1]


@pytest.mark.parametrize("alpha", [1, 5, np.inf])
@pytest.mark.parametrize("pattern", ["comb", "spiral", "rings", "isolated_pixels"])
def test_long_and_dense_boundaries(pattern, alpha):
    y, x = np.indices((140, 300))
    radius, angle = np.hypot(x - 130, y - 70), np.arctan2(y - 70, x - 130)
    labels = {
        "comb": y > 10 + x % 2 * 100,
        "spiral": (radius / 5 + angle / np.pi) % 2 < 1,
        "rings": radius // 4 % 2,
        "isolated_pixels": (y > 70 + 60 * np.sin(x / 40)) ^ (x % 17 + y % 13 == 0),
    }[pattern]
    assert_valid_tiling(label_components(labels.astype(int)), alpha)


def test_pickle_round_trip():
    diagram = VoronoiDiagram(np.array([[0, 1], [2, 1]]))
    assert pickle.loads(pickle.dumps(diagram)).polygons() == diagram.polygons()
    assert repr(diagram) == "VoronoiDiagram(shape=(2, 2), alpha=1, vertices=8, edges=10)"


@pytest.mark.parametrize("alpha", [-1, np.nan, None, "1"])
def test_rejects_invalid_alpha(alpha):
    with pytest.raises(ValueError, match="alpha"):
        VoronoiDiagram(np.zeros((2, 2), np.int32), alpha)


def test_polygons_require_consecutive_labels():
    with pytest.raises(ValueError, match="no gap"):
        VoronoiDiagram(np.array([[0, 2**31 - 1]])).polygons()
