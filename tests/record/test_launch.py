"""`tune record` around a command. These commands write their own lines, and need no torch."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.record.support import environment, mm, write_recording
from tests.shapes.support import document, refusal, write
from tuner.record.plugin import FILE_VARIABLE

APPEND = f"echo '{json.dumps(mm(8, 32, 64))}' >> \"${FILE_VARIABLE}\""


def test_the_servers_exit_code_is_passed_on_and_its_calls_are_summed_up(tune):
    result = tune("record -o calls.jsonl --json -- sh -c", f"{APPEND}; exit 7")
    (route,) = document(result, exit_code=7)["routes"]
    assert route["title"] == "aten::mm"
    assert [(line["sizes"], line["found"]) for line in route["rows"]] == [(1, 0)]
    assert [path.name for path in Path().iterdir()] == ["calls.jsonl"]
    assert "1 can read a table, and 0 found a row" in tune("record --show calls.jsonl").stdout


@pytest.mark.parametrize(
    ("command", "words"),
    [("true", "no GEMM or MoE call was recorded"), ("no-such-server", "cannot run no-such-server")],
)
def test_a_run_without_calls_is_an_error_and_keeps_the_earlier_recording(tune, command, words):
    earlier = write_recording(mm(1, 32, 64)).read_text()
    assert words in refusal(tune("record -o calls.jsonl --", command))
    assert [path.read_text() for path in Path().iterdir()] == [earlier]


@pytest.mark.parametrize("taken", ["calls.jsonl", "calls.jsonl.partial"])
def test_no_other_file_is_overwritten(tune, taken):
    write(taken, "precious")
    assert taken in refusal(tune("record -o calls.jsonl -- sh -c", APPEND))
    assert Path(taken).read_text() == "precious\n"


@pytest.mark.parametrize("arguments", ["", "-o calls.jsonl", "-- true", "--show a -o b -- true"])
def test_an_incomplete_command_shows_an_example(tune, arguments):
    assert "-- vllm serve MODEL" in refusal(tune(f"record {arguments}"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [(None, "unset unset"), ("", ",tune_recorder "), ("a", "a,tune_recorder a,tune_recorder")],
)
def test_a_list_of_allowed_plugins_gains_the_recorder(tune, monkeypatch, given, expected):
    for variable in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):
        monkeypatch.delenv(variable, raising=False)
        if given is not None:
            monkeypatch.setenv(variable, given)
    show = 'printf "%s" "${VLLM_PLUGINS-unset} ${SGLANG_PLUGINS-unset}" > seen'
    tune("record -o calls.jsonl -- sh -c", f"{APPEND}; {show}")
    assert Path("seen").read_text() == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_tune_stops_the_server_and_keeps_the_recording(number):
    server = ["sh", "-c", f"{APPEND}; echo ready; exec sleep 60"]
    command = [sys.executable, "-m", "tuner", "record", "-o", "calls.jsonl", "--", *server]
    with subprocess.Popen(
        command,
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert "aten::mm" in process.communicate(timeout=30)[0]
    assert process.returncode == 128 + number
