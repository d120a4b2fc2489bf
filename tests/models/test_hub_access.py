"""Tests for downloading pretrained weights when the Hugging Face Hub is unavailable or misconfigured."""

import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from huggingface_hub import constants

from segcore.models.hub import configure_hub
from tests.fixtures.samples import run_cli_process


def test_offline_error_suggests_model_from_scratch(data, tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    process = run_cli_process("train", f"data={data}", env=environment)
    assert process.returncode == 2
    assert "model=quick-unet" in process.stderr
    assert "about 88 MB, license apache-2.0" in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.rglob("run.json"))


def test_request_is_sent_despite_huge_timeout(data, tmp_path):
    requested_paths = []

    class EmptyHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), EmptyHubHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_ETAG_TIMEOUT": str(10**9),
        }
        process = run_cli_process("train", f"data={data}", env=environment)
        server.shutdown()
    assert requested_paths
    assert process.returncode == 2
    assert "Traceback" not in process.stderr


def test_hub_timeout_is_limited_only_during_downloads(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    with configure_hub():
        assert constants.HF_HUB_ETAG_TIMEOUT == 7 * 24 * 3600
    assert constants.HF_HUB_ETAG_TIMEOUT == 10**9
