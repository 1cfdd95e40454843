"""Rows of AITER's and of ours that another release, or another layer, would stumble over."""

import pytest

from tests import cpu_aiter
from tests.aiter.support import MOE, RESULTS, export
from tests.tables.samples import our_moe, their_moe
from tuner.aiter import formats
from tuner.aiter.install import Install
from tuner.aiter.inventory import Inventory
from tuner.aiter.ranking import Ranker
from tuner.devices import DEFAULT_TARGET
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
LAYER = Moe(tokens=16, model_dim=1024, inter_dim=256, experts=8, topk=2, dtype="fp8")
RACED = {"baseline": "aiter public_op", "baseline_us": 60}


def ranked(site):
    ranker = Ranker(Inventory(Install.at(site), DEFAULT_TARGET.gfx), DEFAULT_TARGET)
    scored, _ = ranker.rank(LAYER.as_run(DEFAULT_TARGET), formats.MOE)
    return [candidate for _, candidate in scored]


def test_shipped_rows_of_unknown_types_are_skipped_and_counted(tune, caplog):
    unknown = [their_moe(act_type="ActivationType.Relu2"), their_moe(q_dtype_w="torch.float6")]
    site = cpu_aiter.copy("site", {MOE: [their_moe(token=32), *unknown]})
    assert ranked(site) == ranked(cpu_aiter.copy("plain", {MOE: [their_moe(token=32)]}))
    assert "Skipped 2 rows of AITER's" in caplog.text
    assert f"{MOE}:3" in caplog.text
    assert export(tune, site, our_moe(**RACED), name="moe.aiter.csv") == ["faster"]


def test_a_one_stage_row_that_another_activation_would_reach_goes_only_on_request(tune):
    cpu_aiter.needs(cpu_aiter.install().can.ignores_activation, "lookup that ignores activations")
    site = cpu_aiter.copy("site")
    whole = next(candidate for candidate in ranked(site) if "+" not in candidate.kernel)
    row = our_moe(backend="aiter", kernelName=whole.kernel, **RACED)
    (cause,) = export(tune, site, row, name="moe.aiter.csv")
    assert cause.startswith("its kernel raises for another activation")
    assert export(tune, site, row, name="moe.aiter.csv", flags="--one-activation") == ["faster"]


def test_split_bf16_assembly_is_held_back_and_named_by_check(tune):
    cpu_aiter.needs(cpu_aiter.install().can.keys_by_gfx, "split bf16 assembly")
    kernel = "asm:_ZN5aiter39bf16gemm_fp32bf16_tn_64x64_splitk_cleanE"
    row = {"gfx": "gfx942", "cu_num": 304, "M": 64, "N": 1536, "K": 4096, "dtype": "bf16"}
    row |= {"backend": "aiter", "kernelName": kernel, "split_k": 4, "us": 11} | RACED
    (cause,) = export(tune, cpu_aiter.copy("site"), row, name="gemm.aiter.csv")
    assert "can hang a graph's replay" in cause
    assert "can hang a graph's replay" in tune("check", RESULTS).stdout
