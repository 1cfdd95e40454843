import json
from pathlib import Path

import pytest

from tests import cpu_aiter, stand_in
from tuner import doctor, settings
from tuner.backends.ck.family import families_on
from tuner.devices import DEFAULT_TARGET

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.slow  # needs the toolchain


def examine(tune, script):
    with stand_in.installed(stand_in.in_threads(script)):
        result = tune("doctor --full --json")
    return {found["subject"]: found for found in json.loads(result.stdout)}, result.exit_code


def script(rooflines=1.5, **changes):
    time_us = rooflines * doctor.TIMED_SHAPE.roofline_us(DEFAULT_TARGET)
    return stand_in.Script(times_us={"torch": time_us}, **changes)


def test_every_family_is_checked_and_timed_and_the_report_has_no_secret(
    tune, monkeypatch, own_cache
):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("AITER_API_TOKEN", "hunter2")
    found, exit_code = examine(tune, script())
    titles = {family.title for family in families_on(DEFAULT_TARGET)} | {"torch GEMM", "CK MoE"}
    assert [title for title in titles if "in a graph" not in found[title]["text"]] == []
    assert (found["timer"]["ok"], exit_code) == (True, 0)
    assert "AITER is not installed" in found["AITER GEMM"]["text"]
    report = Path("tune-doctor.txt").read_text()
    assert all(f"ok   {title}: " in report for title in titles)
    assert ("HIP_VISIBLE_DEVICES=3" in report, "hunter2" in report) == (True, False)


def test_aiter_is_tried_on_block_scales_and_with_each_of_its_generators(tune, own_cache):
    install = cpu_aiter.install()
    with settings.changed(aiter=install.root), stand_in.installed(stand_in.in_threads(script())):
        findings = json.loads(tune("doctor --full --json").stdout)
    texts = [found["text"] for found in findings if found["subject"].startswith("AITER")]
    assert any(text.startswith("public_op on gemm") and "scale=block" in text for text in texts)
    assert any("moe_ck2stages" in text and "scale=block" in text for text in texts)
    assert any(text.startswith("cktile:") for text in texts) == install.capabilities.keys_by_gfx


def test_a_wrong_kernel_and_a_clock_that_cannot_be_right_fail(tune, own_cache):
    family = families_on(DEFAULT_TARGET)[0]
    kernel = family.smallest(family.examples[0], DEFAULT_TARGET).kernel
    found, exit_code = examine(tune, script(0.5, faults={kernel: "wrong"}))
    failed = {subject for subject, finding in found.items() if not finding["ok"]}
    assert (failed, exit_code) == ({family.title, "timer"}, 1)


def test_without_a_gpu_a_kernel_is_compiled_and_nothing_is_written(tune):
    result = tune("doctor --target mi300x")
    assert (result.exit_code, "compiles; it was not run" in result.stdout) == (0, True)
    assert list(Path().iterdir()) == []
