"""No input file reaches the network or another file, and no output reveals a local path."""

import http.server
import json
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx import helper

import vgcn
from tests.backbones.helpers import make_square_dataset, write_backbone
from vgcn.backbones.runtime import Backbone
from vgcn.io.vectors import read_shapes

SQUARE = {"type": "Polygon", "coordinates": [[[0, 0], [9, 0], [9, 9], [0, 9], [0, 0]]]}
FEATURE = {"type": "Feature", "geometry": SQUARE, "properties": {"class": "leaf"}}
IMPORT_HOOK = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
class Finder:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            os._exit(42 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 7)
sys.meta_path.insert(0, Finder())
import vgcn.backbones.convert
"""


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    assert subprocess.run([sys.executable, "-c", IMPORT_HOOK]).returncode == 42


@pytest.mark.parametrize("suffix", [".geojson", ".json", ".shp", ".gpkg"])
def test_gdal_pipeline_is_rejected(suffix, tmp_path):
    (other := tmp_path / "other.geojson").write_text(json.dumps(FEATURE))
    assert len(read_shapes(other).geometries) == 1
    pipeline = {"type": "gdal_streamed_alg", "command_line": f"gdal vector pipeline ! read {other}"}
    (path := tmp_path / f"shapes{suffix}").write_text(json.dumps(pipeline))
    with pytest.raises(ValueError, match="Cannot read the shapes"):
        read_shapes(path)


@pytest.mark.parametrize(("key", "crs_type"), [("crs", "link"), ("CRS", "URL"), ("crs\0", "link")])
@pytest.mark.parametrize("in_geometry", [False, True])
def test_linked_crs_causes_no_request(key, crs_type, in_geometry, tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/crs"
        crs = {key: {"type": crs_type, "properties": {"href": url, "url": url}}}
        document = FEATURE | ({"geometry": SQUARE | crs} if in_geometry else crs)
        (path := tmp_path / "shapes.geojson").write_text(json.dumps(document))
        with pytest.raises(ValueError, match="its crs is a link"):
            read_shapes(path)
        server.shutdown()
    assert not requests


def make_backbone(program):
    return Backbone("tiny", "0", 1, 1, 0, None, np.frombuffer(program, np.uint8))


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_onnx_external_data_is_rejected(in_subgraph):
    tensor = onnx.TensorProto(name="weight", data_type=onnx.TensorProto.UINT8, dims=[4])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="private.bin")
    graph = helper.make_graph([], "graph", [], [], [tensor])
    if in_subgraph:
        node = helper.make_node("If", ["condition"], ["output"], then_branch=graph)
        graph = helper.make_graph([node], "outer", [], [])
    with pytest.raises(ValueError, match="refers to external files"):
        make_backbone(helper.make_model(graph).SerializeToString())


def test_invalid_onnx_graph_gives_one_error():
    with pytest.raises(ValueError, match="ONNX graph cannot run"):
        make_backbone(b"not a graph").run(np.zeros((8, 8, 3), np.uint8))


def test_model_file_has_only_the_name_of_a_local_backbone(tmp_path):
    write_backbone(directory := tmp_path / "confidential" / "tiny", "Dinov2")
    images, y = make_square_dataset(8)
    graphs = vgcn.images_to_graphs(images, y, backbone=directory)
    model = vgcn.VGCNClassifier(backbone=directory).fit(graphs)
    model.save(tmp_path)
    assert b"confidential" not in (tmp_path / "model.safetensors").read_bytes()
    loaded = vgcn.load_model(tmp_path)
    assert loaded.backbone_ == "tiny"
    np.testing.assert_allclose(loaded.predict_proba(graphs), model.predict_proba(graphs))
