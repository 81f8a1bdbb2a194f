import base64
import io
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from vgcn.geometry.voronoi import VoronoiDiagram
from vgcn.viz.overlay import draw_graph, save_graph


def make_two_region_graph(height, width):
    """Return the generators, pairs and diagram of an image split across its longer side."""
    labels = np.zeros((height, width), np.int32)
    if width >= height:
        labels[:, width // 2 :] = 1
    else:
        labels[height // 2 :] = 1
    pos = [np.argwhere(labels == region).mean(axis=0)[::-1] + 0.5 for region in (0, 1)]
    return np.array(pos, np.float32), np.array([[0, 1]], np.int32), VoronoiDiagram(labels)


@pytest.fixture
def render(tmp_path):
    def render_image(image, graph):
        save_graph(tmp_path / "output.tmp", image, *graph, format="png")
        with Image.open(tmp_path / "output.tmp", formats=["PNG"]) as output:
            return np.asarray(output.convert("RGB")).astype(int)

    return render_image


@pytest.mark.parametrize("level", [0, 255])
def test_layer_colours(render, level):
    output = render(np.full((28, 28, 1), level, np.uint8), make_two_region_graph(28, 28))
    assert output.shape == (840, 840, 3)
    for (x, y), channel in {(420, 100): 2, (300, 420): 1, (210, 420): 0, (630, 420): 0}.items():
        assert output[y, x, channel] > np.delete(output[y, x], channel).max() + 100
    assert (output[100, 100] == level).all()


def test_a_small_image_is_enlarged_without_blur_or_margins(render):
    image = np.random.default_rng(0).integers(256, size=(20, 28, 3), dtype=np.uint8)
    output = render(image, make_two_region_graph(20, 28))
    enlarged = image.repeat(30, axis=0).repeat(30, axis=1)
    np.testing.assert_array_equal(output[5:280, 5:410], enlarged[5:280, 5:410])
    np.testing.assert_array_equal(output[320:-5, 430:-5], enlarged[320:-5, 430:-5])


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize(
    ("bands", "expected"),
    [([90], [90] * 3), ([20, 240], [130] * 3), ([9, 99, 199], [9, 99, 199]), (range(9), [0, 1, 2])],
)
def test_renders_any_band_count(render, bands, expected, dtype, scale):
    image = np.tile(np.array(bands, dtype) * scale, (2, 8, 1))
    assert render(image, make_two_region_graph(2, 8))[50, 50].tolist() == expected


def test_one_pixel_without_an_image_or_edges(render):
    voronoi = VoronoiDiagram(np.zeros((1, 1), np.int32))
    output = render(None, (np.full((1, 2), 0.5), np.empty((0, 2), np.int32), voronoi))
    assert output.shape == (840, 840, 3)
    assert (output[100, 100] == 255).all()


@pytest.mark.parametrize(
    ("shape", "size"),
    [((1, 100_000), (48, 2400)), ((9000, 2), (2400, 48)), ((500, 6000), (200, 2400))],
)
def test_output_size_is_bounded(render, shape, size):
    output = render(np.full((*shape, 1), 70, np.uint8), make_two_region_graph(*shape))
    assert output.shape[:2] == size
    assert (output[12, 12] == 70).all()


def test_rc_params_do_not_affect_output(render):
    expected = render(None, make_two_region_graph(4, 8))
    settings = {"savefig.bbox": "tight", "savefig.dpi": 30, "image.origin": "lower"}
    with mpl.rc_context(settings):
        np.testing.assert_array_equal(render(None, make_two_region_graph(4, 8)), expected)


def test_svg_has_vector_lines_over_the_original_pixels(tmp_path):
    path = tmp_path / "output.png"
    save_graph(path, np.zeros((6, 8, 1), np.uint8), *make_two_region_graph(6, 8), format="svg")
    root = ElementTree.parse(path).getroot()
    for name in ("voronoi", "delaunay", "generators"):
        assert root.find(f".//*[@id='{name}']//{{*}}path") is not None
    (image,) = root.findall(".//{*}image")
    assert "pixelated" in image.get("style")
    data = image.get("{http://www.w3.org/1999/xlink}href").partition(",")[2]
    assert Image.open(io.BytesIO(base64.b64decode(data))).size == (8, 6)


def test_saving_does_not_import_pyplot(tmp_path):
    script = """
import sys
import numpy as np
from vgcn.geometry.voronoi import VoronoiDiagram
from vgcn.viz.overlay import save_graph
voronoi = VoronoiDiagram(np.array([[0, 1]]))
save_graph(sys.argv[1], None, np.eye(2), np.array([[0, 1]]), voronoi, format="png")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "output.png"], check=True)


def test_draw_graph_uses_ax_in_pixel_coordinates():
    ax = Figure().subplots(1, 2)[1]
    assert draw_graph(None, *make_two_region_graph(6, 8), ax=ax) is ax
    assert (ax.get_xlim(), ax.get_ylim(), ax.get_aspect()) == ((0, 8), (6, 0), 1)


def test_draw_graph_creates_figure_without_margins():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    ax = draw_graph(None, *make_two_region_graph(6, 8))
    plt.close(ax.figure)
    assert ax.get_position().bounds == pytest.approx((0, 0, 1, 1))


@pytest.mark.parametrize(
    ("image", "format", "message"),
    [
        (None, "pdf", "png, svg"),
        (np.zeros((6, 8), np.uint8), "png", "H x W x C"),
        (np.zeros((6, 8, 1)), "png", "uint8 or uint16"),
    ],
)
def test_rejects_invalid_arguments_before_writing(tmp_path, image, format, message):
    with pytest.raises(ValueError, match=message):
        save_graph(tmp_path / "output", image, *make_two_region_graph(6, 8), format=format)
    assert not any(tmp_path.iterdir())
