"""Rows of AITER's and of ours that another release, or another layer, would stumble over."""

import pytest

from tests import cpu_aiter
from tests.aiter.support import MOE, RESULTS, export
from tests.tables.samples import STAGE_1, STAGE_2, our_moe, ours, their_moe
from tuner import settings
from tuner.aiter import formats
from tuner.aiter.catalogues import Catalogues
from tuner.aiter.install import Install
from tuner.aiter.inventory import Inventory
from tuner.aiter.ranking import Ranker
from tuner.backends.ck.gemm_block import DATA_RACE
from tuner.devices import DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.space import Space
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
LAYER = Moe(tokens=16, model_dim=1024, inter_dim=256, experts=8, topk=2, dtype="fp8")
RACED = {"baseline": "aiter public_op", "baseline_us": 60}


def ranked(site):
    ranker = Ranker(Inventory(Install.at(site), DEFAULT_TARGET.gfx), DEFAULT_TARGET)
    scored, _ = ranker.rank(LAYER.with_device_defaults(DEFAULT_TARGET), formats.MOE)
    return [candidate for _, candidate in scored]


def test_a_race_that_asks_while_another_lists_the_layer_gets_all_kernels(monkeypatch):
    inventory = Inventory(cpu_aiter.install(), DEFAULT_TARGET.gfx)
    layer, list_kernels, meanwhile = (
        LAYER.with_device_defaults(DEFAULT_TARGET),
        Catalogues.lists,
        [],
    )

    def after_another_race_has_asked(catalogues, *requests):
        monkeypatch.setattr(Catalogues, "lists", list_kernels)
        meanwhile.extend(map(len, inventory.moe_kernels(layer.resized(32)).stages))
        return list_kernels(catalogues, *requests)

    monkeypatch.setattr(Catalogues, "lists", after_another_race_has_asked)
    assert list(map(len, inventory.moe_kernels(layer).stages)) == meanwhile


def test_shipped_rows_of_unknown_types_are_skipped_and_counted(tune, caplog):
    unknown = [their_moe(act_type="ActivationType.Relu2"), their_moe(q_dtype_w="torch.float6")]
    site = cpu_aiter.copy("site", {MOE: [their_moe(token=32), *unknown]})
    assert ranked(site) == ranked(cpu_aiter.copy("plain", {MOE: [their_moe(token=32)]}))
    assert "Skipped 2 rows of AITER's" in caplog.text
    assert f"{MOE}:3" in caplog.text
    assert export(tune, site, our_moe(**RACED), name="moe.aiter.csv") == ["faster"]


def test_a_one_stage_row_that_another_activation_would_reach_goes_only_on_request(tune):
    cpu_aiter.needs(
        cpu_aiter.install().capabilities.ignores_activation, "lookup that ignores activations"
    )
    site = cpu_aiter.copy("site")
    whole = next(candidate for candidate in ranked(site) if "+" not in candidate.kernel)
    row = our_moe(backend="aiter", kernelName=whole.kernel, **RACED)
    (cause,) = export(tune, site, row, name="moe.aiter.csv")
    assert cause.startswith("its kernel runs only this activation")
    assert export(tune, site, row, name="moe.aiter.csv", flags="--one-activation") == ["faster"]


def test_split_bf16_assembly_is_held_back_and_named_by_check(tune):
    cpu_aiter.needs(cpu_aiter.install().capabilities.keys_by_gfx, "split bf16 assembly")
    kernel = "asm:_ZN5aiter39bf16gemm_fp32bf16_tn_64x64_splitk_cleanE"
    row = {"gfx": "gfx942", "cu_num": 304, "M": 64, "N": 1536, "K": 4096, "dtype": "bf16"}
    row |= {"backend": "aiter", "kernelName": kernel, "split_k": 4, "us": 11} | RACED
    (cause,) = export(tune, cpu_aiter.copy("site"), row, name="gemm.aiter.csv")
    assert "can hang a graph's replay" in cause
    assert "can hang a graph's replay" in tune("check", RESULTS).stdout


def test_a_row_with_cks_race_is_held_back(tune):
    tile = "256x64x64x128_16x16_16x16_8x32x1_8x32x1_1x32x1x8_8_2x1"
    kernel = f"a8w8_blockscale_bpreshuffle_1x128x128_{tile}_intrawave_v"
    shape = {"N": 512, "dtype": "fp8", "scale": "block", "preshuffle": 1} | RACED
    rows = (
        ours(**shape, M=64, kernelName=f"{kernel}1"),
        ours(**shape, M=128, kernelName=f"{kernel}3"),
    )
    safe, racing = export(tune, cpu_aiter.copy("site"), *rows, name="gemm.aiter.csv")
    assert safe == "faster"
    assert DATA_RACE in racing


def test_votes_reach_the_search_as_an_order_and_never_as_times_or_tiles():
    site, layer = (
        cpu_aiter.copy("site", {MOE: [their_moe()]}),
        LAYER.with_device_defaults(DEFAULT_TARGET),
    )
    with settings.changed(aiter=site):
        _, own = registry.families_for(layer, DEFAULT_TARGET, ["aiter"])
        entries = own.rank(layer, DEFAULT_TARGET, Space(), 16).entries
    assert [entry.candidate for entry in entries] == ranked(site)[:16]
    assert entries[0].candidate.kernel == f"m32:{STAGE_1}+{STAGE_2}"
    assert len({entry.estimate_us for entry in entries}) == 1
    assert not any(entry.tile for entry in entries)
