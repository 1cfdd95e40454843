"""Hugging Face ids, through the real client and a hub of our own on the loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tuner
from tests.shapes.support import refusal
from tests.shapes.test_model import DENSE

FILES = {
    "/acme/small/resolve/main/config.json": DENSE,
    "/acme/small/resolve/main/hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}},
    "/acme/plain/resolve/main/config.json": DENSE,
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.replace("/resolve/" + "a" * 40, "/resolve/main")
        self.server.asked.append(path)
        body = json.dumps(FILES.get(path)).encode()
        self.send_response(200 if path in FILES else 404)
        if path not in FILES:
            self.send_header("X-Error-Code", "EntryNotFound" if "plain" in path else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def shapes(hub, *arguments):
    """In a process of its own: the client reads its settings once."""
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(Path("hf").absolute()),
        "PYTHONPATH": str(Path(tuner.__file__).parents[1]),
    }
    command = [sys.executable, "-m", "tuner", "shapes", "--tokens", "1", *arguments]
    return subprocess.run(command, env=kept | settings, capture_output=True, text=True)


def test_an_id_fetches_its_configs_alone_and_offline_only_the_cache_serves(hub):
    assert "--offline forbids" in shapes(hub, "acme/small", "--offline").stderr
    assert not hub.asked
    online = shapes(hub, "acme/small", "acme/plain").stdout
    assert "6144,4096,fp8" in online and "6144,4096,bf16" in online
    assert all(path.endswith("config.json") for path in hub.asked if path.startswith("/acme"))
    hub.asked.clear()
    assert shapes(hub, "acme/small", "acme/plain", "--offline").stdout == online
    assert not hub.asked


def test_an_unknown_id_is_named(hub):
    done = shapes(hub, "acme/absent")
    assert (done.returncode, done.stderr.startswith("error: acme/absent is no file")) == (2, True)


@pytest.mark.parametrize("path", ["logs/server.log", "here/model", "a/b/c"])
def test_a_mistyped_path_is_not_an_id(tune, path):
    Path("here").mkdir()
    assert f"cannot read {path}" in refusal(tune("shapes --offline", path))
