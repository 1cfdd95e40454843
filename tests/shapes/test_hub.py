"""Hugging Face ids, through the real client and a hub of our own on the loopback."""

import http.server
import json
import os
import socket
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
    "/acme/own/resolve/main/config.json": DENSE | {"quantization_config": {"quant_method": "fp8"}},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.replace("/resolve/" + "a" * 40, "/resolve/main")
        self.server.asked.append(path)
        body = json.dumps(FILES.get(path)).encode()
        fault = self.server.faults.get((self.command, path.rpartition("/")[2]))
        if fault == "drop":
            self.connection.shutdown(socket.SHUT_RDWR)
            return b""
        if isinstance(fault, int):
            self.send_error(fault)
            return b""
        self.send_response(200 if path in FILES else 404)
        if path not in FILES:
            self.send_header("X-Error-Code", "EntryNotFound" if "plain" in path else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body[:10] if fault == "cut" else body

    def do_GET(self):
        if body := self.do_HEAD():
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.faults = [], {}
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
    impatient = "import time; time.sleep = lambda _: None; import tuner.cli; tuner.cli.main()"
    command = [sys.executable, "-c", impatient, "shapes", "--tokens", "1", *arguments]
    command += ["--target", "mi300x"]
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name", "fault"),
    [
        ("HEAD", "hf_quant_config.json", 503),
        ("HEAD", "hf_quant_config.json", "drop"),
        ("GET", "hf_quant_config.json", 429),
        ("HEAD", "config.json", "drop"),
        ("GET", "config.json", "cut"),
    ],
)
def test_a_hub_that_does_not_answer_gives_an_error_and_never_other_types(hub, method, name, fault):
    hub.faults[method, name] = fault
    for flags in ([], ["--offline"]):
        done = shapes(hub, "acme/small", *flags)
        assert done.returncode == 2
        assert "Traceback" not in done.stderr
        assert name in done.stderr.splitlines()[-1]


def test_a_config_that_names_its_quantisation_needs_no_second_file(hub):
    hub.faults["HEAD", "hf_quant_config.json"] = 503
    assert "6144,4096,fp8" in shapes(hub, "acme/own").stdout


def test_an_unknown_id_is_named(hub):
    done = shapes(hub, "acme/absent")
    assert (done.returncode, done.stderr.startswith("error: acme/absent is not a file")) == (
        2,
        True,
    )


@pytest.mark.parametrize("path", ["logs/server.log", "here/model", "a/b/c"])
def test_a_mistyped_path_is_not_an_id(tune, path):
    Path("here").mkdir()
    assert f"cannot read {path}" in refusal(tune("shapes --offline", path))
