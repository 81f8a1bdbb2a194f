"""`vgcn inspect`, and the same summary in `train`."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from shapely import box

import vgcn
from tests.annotations.files import make_stripes, write_geojson, write_image, write_text

FAST_TRAINING = "--backbone", "none", "--model", "vgcn-hops"


@pytest.fixture
def data_directory(tmp_path):
    """Six annotated images, of which two are duplicates, and one image without a mask."""
    for index, seed in enumerate([0, 1, 2, 3, 4, 4, 5]):
        noise = np.random.default_rng(seed).integers(0, 120, (6, 8, 3)).repeat(4, 0).repeat(4, 1)
        pixels = make_stripes(0, 120, 120, 0)[..., None] + noise
        write_image(tmp_path / f"data/images/{index}.png", pixels)
        if index < 6:
            write_image(tmp_path / f"data/masks/{index}.png", make_stripes(0, 1, 2, 255))
    write_text(tmp_path / "map.csv", "value,class\n0,soil\n1,<b>crop\n2,<b>crop\n")
    return tmp_path / "data"


def test_inspect_reports_what_train_uses(vgcn_cli, tmp_path, data_directory):
    arguments = data_directory, "--class-map", tmp_path / "map.csv", "--seed", 3
    status, (result,) = vgcn_cli("inspect", *arguments, "--json")
    assert not status
    classes = result["annotations"]["classes"]
    assert [(row["name"], row["pixels"]) for row in classes] == [("soil", 1152), ("<b>crop", 2304)]
    assert result["group_count"] == 5
    assert result["splits"][4][1:] == result["splits"][5][1:]

    _, lines = vgcn_cli("inspect", *arguments)
    assert "Left out 1 image(s) without labels, such as 6.png." in lines
    _, (summary,) = vgcn_cli("train", *arguments, "-o", tmp_path / "run", *FAST_TRAINING, "--json")
    assert vgcn_cli.errors.splitlines()[: len(lines)] == lines
    assert (summary["annotations"], summary["images"]) == (result["annotations"], result["images"])
    assert "such as 6.png" in (tmp_path / "run/report.html").read_text()
    # The saved model applies the class map again.
    _, (scores,) = vgcn_cli("evaluate", tmp_path / "run", data_directory, "--json")
    assert list(scores["iou"]) == ["soil", "<b>crop"]


def test_preview_draws_the_labels_and_escapes_names(vgcn_cli, tmp_path, data_directory):
    page = tmp_path / "preview.html"
    arguments = "inspect", data_directory, "--class-map", tmp_path / "map.csv", "-o", page
    assert not vgcn_cli(*arguments)[0]
    html = page.read_text()
    assert "&lt;b&gt;crop" in html
    assert "<b>crop" not in html
    panels = re.findall(r'base64,([^"]+)', html)
    assert len(panels) == 12
    chroma = np.ptp(np.asarray(Image.open(io.BytesIO(base64.b64decode(panels[1])))), axis=2)
    assert (chroma[:, :24] > 0).all()
    assert not chroma[:, 24:].any()
    assert "already exists" in vgcn_cli(*arguments)[0]


def test_python_options_name_the_background_and_rename(tmp_path):
    image = make_stripes(200, 20).astype(np.uint8)
    file = write_geojson(tmp_path / "a.geojson", (box(0, 0, 16, 24), "roof"))
    options = {"background": "other", "class_map": {"roof": "building"}}
    graphs = vgcn.images_to_graphs([image], annotations=[file], **options)
    assert list(graphs.node_classes) == ["other", "building"]
    model = vgcn.VGCNSegmenter(model="vgcn-hops", backbone="none", **options).fit(image, file)
    assert model.predict(image)[12, [2, 29]].tolist() == ["building", "other"]
