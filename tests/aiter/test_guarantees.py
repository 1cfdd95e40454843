"""A search takes the kernels that need `--bf16-only` or `--one-activation` only with that flag."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests import cpu_aiter, stand_in
from tests.tables.samples import read
from tuner import settings
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.guarantees import BF16_ONLY, why_unsafe
from tuner.aiter.own_kernels import gemm_kernel, parse_gemm, parse_moe
from tuner.ops.gemm import Gemm

pytest_plugins = ["tests.own_cache"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]  # needs AITER's sources

SHAPES = {
    "bf16-only": "M,N,K,dtype,scale,preshuffle\n48,1280,2048,fp8,block,1\n",
    "one-activation": "tokens,model_dim,inter_dim,experts,topk,dtype\n16,1024,256,8,2,fp8\n",
}


def is_restricted(kernel_name):
    gemm, layer = parse_gemm(kernel_name), parse_moe(kernel_name)
    return bool(gemm and gemm.generator == "asm") or bool(layer and layer.is_one_stage)


class RestrictedKernelsWin(stand_in.ScriptedBench):
    def sample(self, trial, count):
        verdict = super().sample(trial, count)
        factor = 1 if is_restricted(trial.candidate.kernel) else 100
        return replace(verdict, samples_us=tuple(factor * us for us in verdict.samples_us))


@pytest.fixture(params=SHAPES)
def flag(request):
    cpu_aiter.needs(
        cpu_aiter.install().capabilities.ignores_activation, "kernels that need a guarantee"
    )
    cpu_aiter.copy("site")
    Path("list.csv").write_text(SHAPES[request.param])
    return request.param


@pytest.fixture
def on_gpu(tune):
    def run(command):
        bench = RestrictedKernelsWin(stand_in.Script(times_us={RIVAL.kernel: 1e7}), 0)
        with stand_in.installed(stand_in.ThreadExecutor([bench])):
            return tune(command)

    return run


def winner():
    (table,) = Path("results").glob("*/*.aiter.csv")
    (row,) = read(table)
    return row["kernelName"]


def outcome_of_export(tune, flags=""):
    done = tune(f"export --to aiter --aiter site --no-build --json {flags}")
    (row,) = json.loads(done.stdout)["rows"]
    return row["outcome"]


def coverage(tune, flags=""):
    return json.loads(tune(f"coverage list.csv --aiter site --json {flags}").stdout)


def tier(tune, flags=""):
    (shape,) = coverage(tune, flags)["shapes"]
    return shape["tier"]


def test_block_scale_assembly_needs_the_flag_and_other_kernels_do_not():
    layer = Gemm(M=48, N=1280, K=2048, dtype="fp8", scale="block", preshuffle=True)
    assembly, ck_tile = (gemm_kernel(libtype, "any").candidate() for libtype in ("asm", "cktile"))
    assert why_unsafe(layer, assembly, None) is BF16_ONLY
    assert why_unsafe(layer, ck_tile, None) is None
    assert why_unsafe(replace(layer, scale="rowwise"), assembly, None) is None
    with settings.changed(bf16_only=True):
        assert why_unsafe(layer, assembly, None) is None


def test_a_default_search_picks_a_winner_that_a_default_export_takes(tune, on_gpu, flag):
    on_gpu("run list.csv --for aiter --aiter site")
    assert not is_restricted(winner())
    assert outcome_of_export(tune) == "faster"
    assert tier(tune) in ("exact", "padded")


def test_the_flag_admits_the_kernel_to_the_search_the_export_and_coverage(tune, on_gpu, flag):
    on_gpu(f"run list.csv --for aiter --aiter site --{flag}")
    assert is_restricted(winner())
    assert outcome_of_export(tune) == "held"
    assert tier(tune) == "default"
    assert len(coverage(tune)["missing"]) == 1
    assert outcome_of_export(tune, f"--{flag}") == "faster"
    assert tier(tune, f"--{flag}") in ("exact", "padded")


def test_nightly_searches_again_when_the_key_is_added_or_removed(on_gpu, flag):
    config = 'aiter = "site"\nfor = "aiter"\n{key}\n[[shapes]]\nfile = "list.csv"\n'
    key = f"{flag.replace('-', '_')} = true"
    for line in ("", key, ""):
        Path("nightly.toml").write_text(config.format(key=line))
        on_gpu("nightly nightly.toml")
        assert is_restricted(winner()) == (line == key)
        assert "1 current, nothing to time" in on_gpu("nightly nightly.toml --dry-run").stdout
