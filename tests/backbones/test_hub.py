"""Downloads from a mock Hugging Face Hub on loopback."""

import hashlib
import http.server
import json
import sys
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from vgcn.backbones import fetch, hub

NAME, COMMIT = "owner/model", "c" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "preprocessor_config.json": b"{ }"}


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        filename = self.path.split("/")[-1]
        self.server.requests.append((self.command, filename))
        status, error_code = self.server.get_status(self.command, filename)
        if status is None:
            return  # Close the connection without a response.
        siblings = [{"rfilename": name} for name in self.server.files]
        info = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        body = self.server.files.get(filename, info)
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.get_status = dict(FILES), [], lambda *_: (200, "")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(hub, "RETRY_DELAY_SECONDS", 0)
        monkeypatch.setattr(fetch, "_convert_and_cache", read_snapshot)
        fetch._load_from_hub.cache_clear()
        yield server
        fetch._load_from_hub.cache_clear()
        server.shutdown()


def read_snapshot(directory, name, revision):
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    return SimpleNamespace(files=files, revision=revision)


def test_huge_timeout_does_not_overflow(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    assert vars(fetch.open_backbone(NAME)) == {"files": FILES, "revision": COMMIT}


@pytest.mark.parametrize("status", [None, 429, 503])
@pytest.mark.parametrize("failing_request", [("GET", "model"), ("HEAD", "model.safetensors")])
def test_transient_failure_is_retried(server, status, failing_request):
    def fail_once(*request):
        is_failing = request == failing_request and server.requests.count(request) == 1
        return status if is_failing else 200, ""

    server.get_status = fail_once
    assert fetch.open_backbone(NAME).files == FILES
    assert server.requests.count(failing_request) > 1


@pytest.mark.parametrize(
    ("response", "message", "attempt_count"),
    [
        ((403, "GatedRepo"), "is gated.*hf auth login", 1),
        ((404, "RepoNotFound"), "no such model", 1),
        ((429, ""), "rate-limiting", 2),
        ((503, ""), "HTTP status 503", 2),
        ((None, ""), "unreachable.*Check the network", 2),
    ],
)
def test_error_names_its_cause(server, response, message, attempt_count):
    server.get_status = lambda method, _: response if method == "HEAD" else (200, "")
    with pytest.raises(fetch.UnavailableError, match=message):
        fetch.open_backbone(NAME)
    assert server.requests.count(("GET", "model")) == attempt_count


def test_unwritable_cache_is_reported(server, tmp_path):
    (tmp_path / "hub").touch()  # Unlike a read-only directory, this also stops the root user.
    with pytest.raises(fetch.UnavailableError, match=r"not writable.*HF_HUB_CACHE"):
        fetch.open_backbone(NAME)


def test_partial_snapshot_is_completed_and_then_works_offline(server, monkeypatch):
    for filename in ("config.json", "model.safetensors"):  # As `AutoModel.from_pretrained` does.
        huggingface_hub.hf_hub_download(NAME, filename)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(fetch.UnavailableError, match="HF_HUB_OFFLINE is set"):
        fetch.open_backbone(NAME)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        fetch._load_from_hub.cache_clear()
        assert fetch.open_backbone(NAME).files == FILES


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FILES | {"config.json": b'{"pretrained_cfg": {}}'}, r"vgcn\[timm\]"),
        ({"config.json": b"{}", "pytorch_model.bin": b""}, "lacks config.json or model.safet"),
    ],
)
def test_unusable_model_is_rejected_before_its_weights(server, files, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    server.files = files
    with pytest.raises(ValueError, match=message):
        fetch.open_backbone(NAME)
    assert not {("GET", "model.safetensors"), ("GET", "pytorch_model.bin")} & set(server.requests)
