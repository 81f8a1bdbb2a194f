import errno
import os
import re
import socket
import time
import tomllib
from io import BytesIO
from pathlib import Path
from threading import Event
from uuid import uuid4

import numpy as np
import pytest
import shapely
import tifffile
from filelock import FileLock
from PIL import Image

import vgcn
from tests.synthetic_images import write_geojson
from vgcn.interactive import server
from vgcn.interactive.security import MAX_REQUEST_BYTES, AccessGuard
from vgcn.interactive.web_app import create_app

ROOT = Path(__file__).parents[2]
ORIGIN = {"Origin": "http://localhost"}
WINDOW = "left=0&top=0&right=64&bottom=48"


class Session:
    """An app on an image with a dark left half and a light right half, and a logged-in client."""

    def __init__(self, directory):
        self.directory, self.guard = directory / "project", AccessGuard()
        pixels = np.tile(np.repeat(np.uint8([30, 220]), 32), (48, 1))
        Image.fromarray(pixels).save(directory / "photo.png")
        self.editor = vgcn.InteractiveSegmenter([directory / "photo.png"], self.directory)
        self.app = create_app(self.editor, self.directory, self.guard)
        self.client = self.app.test_client()
        self.client.get(f"/?token={self.guard.token}")
        self.image_id = self.get("project").json["images"][0]["id"]

    def get(self, path, **options):
        return self.client.get(f"{self.guard.url_prefix}/api/{path}", **options)

    def post(self, path, headers=ORIGIN, **options):
        return self.client.post(f"{self.guard.url_prefix}/api/{path}", headers=headers, **options)

    def send_edit(self, type, **fields):
        return self.post("edits", json={"type": type, "id": str(uuid4())} | fields)

    def draw_stroke(self, x, class_name, **fields):
        defaults = {"tool": "brush", "points": [[x, 5], [x, 40]], "width": 3}
        defaults |= {"imageId": self.image_id, "className": class_name}
        return self.send_edit("draw", **defaults | fields)

    def count_saved_strokes(self):
        return (self.directory / "annotations/photo.geojson").read_text().count('"Feature"')

    def wait_for_status(self, predicate):
        deadline = time.monotonic() + 120
        while not predicate(status := self.get("status").json):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return status

    def wait_for_export(self):
        return self.wait_for_status(lambda status: status["export"]["state"] != "running")["export"]


@pytest.fixture
def session(tmp_path):
    session = Session(tmp_path)
    with session.editor:
        yield session


@pytest.fixture
def drawn_session(session):
    session.draw_stroke(10, "dark")
    session.draw_stroke(54, "light")
    session.wait_for_status(lambda status: status["model"])
    session.editor.predict_window()
    return session


def test_every_route_requires_token(session):
    for rule in session.app.url_map.iter_rules():
        path = re.sub(r"<.*?>", "0", rule.rule)
        method = "POST" if "POST" in rule.methods else "GET"
        response = session.app.test_client().open(path, method=method, headers=ORIGIN)
        assert response.status_code == 403
    for query in ("", "?token=", "?token=é", f"?token={session.guard.token[:-1]}"):
        response = session.app.test_client().get(f"/{query}")
        assert response.status_code == 403
        assert session.guard.url_prefix not in f"{response.headers}{response.text}"


def test_launch_token_works_once_and_sets_restricted_cookie(session):
    url = f"/?token={session.guard.launch_token}"
    first, second = (session.app.test_client().get(url) for _ in range(2))
    assert (first.status_code, second.status_code) == (302, 403)
    assert f"HttpOnly; Path={session.guard.url_prefix}; SameSite=Lax" in first.headers["Set-Cookie"]


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [("localhost:9000", 302), ("127.0.0.1:1", 302), ("a.test", 400), ("localhost.a.test", 400)],
)
def test_host_must_be_loopback(session, host, expected_status):
    response = session.client.get(f"/?token={session.guard.token}", headers={"Host": host})
    assert response.status_code == expected_status


@pytest.mark.parametrize("origin", [None, "null", "http://a.test", "http://localhost:9000"])
def test_edit_from_other_origin_is_refused(session, origin):
    session.draw_stroke(10, "dark")
    headers = {"Origin": origin} if origin else {}
    assert session.post("edits", headers, json={"type": "undo", "id": "1"}).status_code == 403
    assert session.count_saved_strokes() == 1


def test_files_are_not_served_by_path(session, tmp_path):
    assert str(tmp_path) not in session.get("project").text
    for path in ("images/photo.png", f"images/{tmp_path}/photo.png", "../../web_app.py"):
        assert session.get(path, follow_redirects=True).status_code == 404


@pytest.mark.parametrize(
    "fields",
    [
        {"points": []},
        {"points": [[1, "a"]]},
        {"points": [[1e300, 0]]},
        {"points": [[-50, -50]]},
        {"width": 0},
        {"tool": "spray"},
        {"imageId": "0"},
        {"className": "a\n\0b"},
    ],
)
def test_invalid_edit_gets_plain_text_error(session, fields):
    response = session.draw_stroke(10, "dark", **fields)
    assert (response.status_code, response.mimetype) == (400, "text/plain")
    assert session.count_saved_strokes() == 0


def test_oversized_and_invalid_requests_are_refused(session):
    assert session.post("edits", data=b" " * (MAX_REQUEST_BYTES + 1)).status_code == 413
    assert session.post("edits", data=b"[" * 100_000).status_code == 400
    for path in (
        "map?left=0&top=0&right=9999&bottom=9999",
        f"map?{WINDOW}&step=0",
        "tiles/99/0/0?red=0&green=0&blue=0&clipPercent=0",
        "tiles/0/1/0?red=0&green=0&blue=0&clipPercent=0",
        "tiles/0/0/0?red=1&green=0&blue=0&clipPercent=0",
        "tiles/0/0/0?red=0&green=0&blue=0&clipPercent=nan",
    ):
        assert session.get(f"images/{session.image_id}/{path}").status_code == 400


def test_repeated_edits_apply_once_also_after_restart(session, tmp_path):
    for stroke_id, x in ("a", 10), ("b", 20), ("b", 20), ("c", 30):
        session.draw_stroke(x, "dark", id=stroke_id)
    for _ in range(2):
        assert session.send_edit("undo", id="d").json["editState"]["version"] == 4
    assert session.count_saved_strokes() == 2
    rename = {"name": "black", "oldName": "dark", "colour": "#010203"}
    session.send_edit("putClass", **rename)

    restarted = Session(tmp_path)
    with restarted.editor:
        restarted.draw_stroke(20, "black", id="b")
        classes = restarted.send_edit("putClass", **rename).json["editState"]["classes"]
    assert classes == [{"name": "black", "colour": "#010203"}]
    assert restarted.count_saved_strokes() == 2


def test_edit_on_full_disk_can_be_retried(session, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    session.draw_stroke(10, "dark")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        response = session.draw_stroke(20, "dark", id="a")
    assert (response.status_code, response.text) == (507, "The disk is full. Free some space.")
    assert session.count_saved_strokes() == 1
    assert session.draw_stroke(20, "dark", id="a").status_code == 200
    assert session.count_saved_strokes() == 2


def test_map_and_areas_follow_strokes(drawn_session):
    response = drawn_session.get(f"images/{drawn_session.image_id}/map?{WINDOW}&step=2")
    pixels = np.array(Image.open(BytesIO(response.data)).convert("RGB"))
    expected_row = np.repeat(drawn_session.editor.class_colours, 16, axis=0)
    np.testing.assert_array_equal(pixels, np.tile(expected_row, (24, 1, 1)))
    areas = drawn_session.get(f"images/{drawn_session.image_id}/statistics").json["areas"]
    assert areas == [["dark", "50.0%\n1,536 px"], ["light", "50.0%\n1,536 px"]]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (WINDOW, {"counts": [["dark", 2], ["light", 1]], "cutCount": 0}),
        (
            "left=36&top=0&right=64&bottom=48",
            {"counts": [["dark", 1], ["light", 1]], "cutCount": 1},
        ),
        ("left=0&top=0&right=16&bottom=48&step=2", {"counts": [["dark", 1]], "cutCount": 1}),
    ],
)
def test_objects_are_counted_in_the_view(drawn_session, window, expected):
    drawn_session.draw_stroke(0, "dark", points=[[46, 24]])
    assert drawn_session.get(f"images/{drawn_session.image_id}/objects?{window}").json == expected


def test_exports_can_be_downloaded_and_replace_nothing(drawn_session):
    for format in ("model", "tif", "tif"):
        drawn_session.post(f"images/{drawn_session.image_id}/export", json={"format": format})
        assert drawn_session.wait_for_export()["state"] == "done"
    directory = drawn_session.directory / "exports"
    assert sorted(os.listdir(directory)) == ["model", "photo-map-2.tif", "photo-map.tif"]  # noqa: PTH208
    with drawn_session.get("export/file") as response:
        assert tifffile.imread(BytesIO(response.data))[0].tolist() == [0] * 32 + [1] * 32
    assert vgcn.load_model(directory / "model").classes_.tolist() == ["dark", "light"]


def test_cancelled_export_leaves_no_file(drawn_session, monkeypatch):
    resumed, export_map = Event(), drawn_session.editor.export_map
    monkeypatch.setattr(
        drawn_session.editor,
        "export_map",
        lambda *arguments, **options: resumed.wait() and export_map(*arguments, **options),
    )
    path = f"images/{drawn_session.image_id}/export"
    statuses = [drawn_session.post(path, json={"format": "tif"}).status_code for _ in range(2)]
    drawn_session.post("export/cancel")
    resumed.set()
    assert statuses == [200, 409]
    assert drawn_session.wait_for_export()["state"] == "cancelled"
    assert list(drawn_session.directory.glob("exports/*")) == []


def test_server_binds_loopback_and_skips_busy_port(monkeypatch):
    with server.bind_socket(0) as first:
        host, port = first.getsockname()
        monkeypatch.setattr(server, "DEFAULT_PORTS", [port, 0])
        with server.bind_socket(None) as second:
            assert (host, second.family) == ("127.0.0.1", socket.AF_INET)
            assert second.getsockname()[1] != port
        with pytest.raises(ValueError, match=f"Port {port} is in use"):
            server.bind_socket(port)


def test_second_server_on_project_is_refused(session, vgcn_cli):
    with FileLock(session.directory / server.LOCK_FILE):
        message, _ = vgcn_cli("annotate", "-o", session.directory, "--port", 0, "--no-browser")
    assert "Another vgcn annotate has" in message


def test_command_skips_exports_in_image_directory(tmp_path, vgcn_cli, monkeypatch):
    (tmp_path / "project/exports").mkdir(parents=True)
    for name in ("photo.png", "project/exports/photo-map.png"):
        Image.new("L", (8, 8)).save(tmp_path / name)
    editors = []
    monkeypatch.setattr(server, "run_server", lambda editor, *_, **__: editors.append(editor))
    assert vgcn_cli("annotate", tmp_path, "-o", tmp_path / "project", "--port", 0)[0] == 0
    assert [Path(info.name).name for info in editors[0].image_infos] == ["photo.png"]


def test_command_imports_annotations_and_a_model(tmp_path, vgcn_cli, monkeypatch):
    pixels = np.tile(np.repeat(np.uint8([30, 220]), 32), (48, 1))
    Image.fromarray(pixels).save(photo := tmp_path / "photo.png")
    shapes = [("dark", shapely.box(5, 5, 15, 40)), ("light", shapely.box(45, 5, 55, 40))]
    write_geojson(tmp_path / "drawn.geojson", shapes)

    def check_editor(editor, *_, **__):
        assert editor.class_names == ["dark", "light"]
        np.testing.assert_array_equal(editor.predict_window(), pixels > 100)
        editor.export_segmenter().save(tmp_path / f"run-{len(stroke_counts)}")
        stroke_counts.append(editor.export_geojson().count('"Feature"'))

    stroke_counts = []
    monkeypatch.setattr(server, "run_server", check_editor)
    for option, name in ("--annotations", "drawn.geojson"), ("--model", "run-0"):
        project = tmp_path / f"{name}-project"
        assert (
            vgcn_cli("annotate", photo, "-o", project, "--port", 0, option, tmp_path / name)[0] == 0
        )
    assert stroke_counts == [2, 0]


def test_package_data_includes_static_files():
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    package = ROOT / "src/vgcn"
    included = {
        path for glob in configuration["package-data"]["vgcn"] for path in package.glob(glob)
    }
    assert {package / "interactive/static/vendor/LICENSE.txt"} < included
    assert set(package.glob("interactive/static/**/*.*")) <= included
