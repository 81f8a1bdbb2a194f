import numpy as np
import pytest

import vgcn
from tests.synthetic_images import make_blob_image, write_slide
from vgcn.io import source


@pytest.fixture
def force_strip_reading(monkeypatch):
    monkeypatch.setattr(source, "MAX_IN_MEMORY_PIXELS", 0)
    monkeypatch.setattr(source, "MAX_STRIP_VALUES", 1)


def add_slide_background(image):
    return np.pad(
        image // 2 + np.uint8([90, 10, 70]), [(90, 110), (200, 30), (0, 0)], constant_values=245
    )


@pytest.mark.usefixtures("force_strip_reading")
@pytest.mark.parametrize(
    ("image", "options"),
    [
        (make_blob_image(901, 333), {"features": "rich", "n_segments": 70}),
        (make_blob_image(600, 50), {"coarse": False, "max_skew": 40}),
        (
            make_blob_image(600, 200) * np.linspace(0, 16, 600).astype("u2")[:, None, None],
            {"edges": "knn"},
        ),
        (make_blob_image(600, 200, 1).repeat(3, 2), {"region_size": 30}),
        (
            add_slide_background(make_blob_image(500, 150)),
            {"mask": "tissue", "features": "rich", "n_segments": 200},
        ),
    ],
)
def test_strip_graph_matches_in_memory_graph(tmp_path, image, options):
    path = write_slide(tmp_path / "a.tif", image)
    graph = vgcn.image_to_graph(path, **options)
    assert not isinstance(graph.labels, np.ndarray)
    expected = vgcn.images_to_graphs([image], keep_labels=True, **options)[0]
    in_set = vgcn.images_to_graphs([path, path], keep_labels=True, **options)[1]
    for name in ("labels", "x", "pos", "pairs", "pair_attr"):
        np.testing.assert_array_equal(getattr(graph, name), getattr(expected, name))
        np.testing.assert_array_equal(getattr(in_set, name), getattr(expected, name))
    area = sum(polygon.area for polygon in graph.voronoi.polygons())
    assert area == pytest.approx((expected.labels >= 0).sum())


@pytest.mark.usefixtures("force_strip_reading")
def test_fit_and_explain_on_slides(tmp_path):
    y = np.arange(8) % 2
    paths = [
        write_slide(
            tmp_path / f"{i}.svs", make_blob_image(300, 200, seed=i) // (1 + 3 * int(y[i])), mpp=0.5
        )
        for i in range(8)
    ]
    model = vgcn.VGCNClassifier(n_segments=16, epochs=30, random_state=0).fit(paths, y)
    assert model.score(paths, y) == 1
    assert model.settings_.pixel_size == 0.5
    model.explain(paths[0]).save(tmp_path / "explanation.png")
    assert (tmp_path / "explanation.png").stat().st_size > 10_000


@pytest.mark.usefixtures("force_strip_reading")
def test_corrupt_tile_skips_only_its_slide(tmp_path):
    paths = [write_slide(tmp_path / f"{name}.tif", make_blob_image(600, 200)) for name in "abc"]
    data = bytearray(paths[1].read_bytes())
    data[-9000:-8000] = bytes(1000)
    paths[1].write_bytes(data)
    errors = {}
    assert len(vgcn.images_to_graphs(paths, on_error=errors.__setitem__)) == 2
    assert "b.tif is damaged" in errors[1]
