"""The order of a ranking, and what the shipped CK models put at its top."""

import csv
import io
import re
from dataclasses import replace

import pytest

from tests.tables.access import FOR_AITER
from tuner.aiter.consumer import can_build
from tuner.backends.ck.gemm_rowwise import FAMILIES
from tuner.backends.ck.xdl_gemm import XdlGemm
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import cost, ordering, registry
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.search import strategy
from tuner.search.settings import DEFAULTS

(ROWWISE,) = FAMILIES
UNPROVEN = ROWWISE.with_model(replace(ROWWISE.coefficients, proven=()))
DECODE = Gemm(M=16, N=1280, K=8192, dtype="int8", scale="rowwise")
KINDS = [
    {"dtype": "int8", "scale": "rowwise"},
    {"dtype": "bf16"},
    {"dtype": "fp8", "scale": "block"},
    {"dtype": "fp8", "scale": "rowwise", "preshuffle": True},
    {"dtype": "fp8", "scale": "block", "preshuffle": True},
]


def family_of(problem, device):
    families = registry.families_for(problem, device, ["ck"])
    return next(family for family in families if isinstance(family, XdlGemm))


@pytest.mark.parametrize("M", [16, 2048])
def test_a_search_starts_in_the_listed_order_mostly_with_proven_kernels(tune, M):
    problem = replace(DECODE, M=M)
    pool = ROWWISE.rank(problem, DEFAULT_TARGET, Space(), DEFAULTS.pool).entries
    first = strategy.Guided(
        problem, DEFAULT_TARGET, {ROWWISE: pool}, {}, DEFAULTS, DEFAULTS.max_timed
    ).propose({})
    flags = f"--m {M} --n 1280 --k 8192 --dtype int8 --target mi300x --backend ck"
    listed = csv.DictReader(io.StringIO(tune(f"gemm {flags} --list {len(first)}").stdout))
    assert [(row["kernelName"], int(row["split_k"])) for row in listed] == [c[1:] for c in first]

    proven = set(map(ROWWISE.names(problem).format, ROWWISE.proven_kernels(problem)))
    assert len(proven & {candidate.kernel for candidate in first}) >= 0.75 * len(first)
    assert UNPROVEN.rank(problem, DEFAULT_TARGET, Space(), 1).entries[0].candidate in first
    assert len(first) < DEFAULTS.max_timed


@pytest.mark.parametrize(
    ("problem", "tile"),
    [
        (Gemm(M=4096, N=4096, K=4096, dtype="int8"), "_256x256x256x128_32x32_2x8_.*_v3"),
        (Gemm(M=16, N=1536, K=7168, dtype="fp8", scale="block"), "_64x16x16x512_"),
    ],
)
def test_tiles_that_spill_hundreds_of_registers_are_searched_only_on_request(problem, tile):
    def has_tile(space):
        ranking = family_of(problem, DEFAULT_TARGET).rank(problem, DEFAULT_TARGET, space, 300)
        return any(re.search(tile, entry.candidate.kernel) for entry in ranking.entries)

    assert has_tile(Space(axes={"split_k": (1,)})) and not has_tile(Space())


def test_proven_kernels_neither_add_nor_lose_a_candidate():
    space = Space(axes={"block_m": (16,), "block_n": (32, 64), "split_k": (1, 2)})
    ours, plain = (f.rank(DECODE, DEFAULT_TARGET, space, None) for f in (ROWWISE, UNPROVEN))
    assert ours.entries[0].is_in_opening and not plain.entries[0].is_in_opening
    assert sorted(e.candidate for e in ours.entries) == sorted(e.candidate for e in plain.entries)


@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_deepseeks_moe_leaders_for_aiter_can_all_be_exported(tokens):
    sizes = {"model_dim": 7168, "inter_dim": 256, "experts": 256, "topk": 8}
    layer = Moe(tokens=tokens, **sizes, dtype="fp8", scale="block").lookup_shape(DEFAULT_TARGET)
    (family,) = registry.families_for(layer, DEFAULT_TARGET, ["ck"])
    entries = family.rank(layer, DEFAULT_TARGET, FOR_AITER, 16).entries
    assert entries and all(can_build(family, layer, entry.candidate) for entry in entries)


@pytest.mark.parametrize(("measured", "twin"), [("fp8", "int8"), ("bf16", "fp16")])
def test_a_moe_stage_opens_with_the_winners_of_its_twin_type(measured, twin):
    def leader(dtype):
        sizes = {"model_dim": 4096, "inter_dim": 1024, "experts": 8, "topk": 2}
        stage = Moe(tokens=64, **sizes, dtype=dtype, preshuffle=True).stage_problem(2, 32)
        (family,) = registry.families_for(stage, DEFAULT_TARGET, ["ck"])
        (entry,) = family.rank(stage, DEFAULT_TARGET, Space(), 1).entries
        return entry, entry.candidate.kernel in family.coefficients.proven

    (known, is_named), (other, _) = leader(measured), leader(twin)
    assert is_named and other.is_in_opening
    assert (other.tile, other.details) == (known.tile, known.details)


def test_a_list_shows_each_kernel_once_in_its_unsplit_order(tune, tmp_path):
    entries = ROWWISE.rank(DECODE, DEFAULT_TARGET, Space(), 60).entries
    names = tuple(dict.fromkeys(entry.candidate.kernel for entry in entries))
    (tmp_path / "list.csv").write_text("\n".join(["kernelName", *names]))
    result = tune(
        "gemm --m 16 --n 1280 --k 8192 --dtype int8 --target mi300x --space list.csv --list 8"
    )
    listed = list(csv.DictReader(io.StringIO(result.stdout)))

    unsplit = ROWWISE.rank(DECODE, DEFAULT_TARGET, Space({"split_k": (1,)}, names), 8).entries
    assert [row["kernelName"] for row in listed] == [entry.candidate.kernel for entry in unsplit]
    assert any(row["split_k"] != "1" for row in listed)


def test_a_list_still_offers_every_split():
    (best,) = UNPROVEN.rank(DECODE, DEFAULT_TARGET, Space(), 1).entries
    ranking = ROWWISE.rank(DECODE, DEFAULT_TARGET, Space(kernels=(best.candidate.kernel,)), None)
    assert ranking.entries[0].candidate == best.candidate
    assert len({entry.candidate for entry in ranking.entries}) == ranking.valid > 1


@pytest.mark.parametrize("M", [1, 200, 4096])
def test_the_shortlist_loses_little_against_estimating_every_pair(M, monkeypatch):
    quick = UNPROVEN.rank(replace(DECODE, M=M), DEFAULT_TARGET, Space(), 1)
    assert quick.valid > ordering.MAX_PAIRS
    monkeypatch.setattr(ordering, "MAX_PAIRS", quick.valid)
    (best,) = UNPROVEN.rank(replace(DECODE, M=M), DEFAULT_TARGET, Space(), 1).entries
    assert quick.entries[0].estimate_us <= 1.1 * best.estimate_us


@pytest.mark.parametrize("card", ["mi300x", "mi308x", "mi355x"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))
def test_the_leaders_of_the_whole_space_suit_the_shape(kind, card):
    def leaders(M):
        problem = Gemm(M=M, N=7168, K=8192, **kind)
        family = family_of(problem, CARDS[card])
        entries = family.rank(problem, CARDS[card], Space(), 3).entries
        assert 0.8 < entries[0].estimate_us / problem.roofline_us(CARDS[card]) < 12
        return family.grid_of(problem, [entry.candidate for entry in entries])

    assert max(leaders(1).block_m) <= 32
    large = leaders(8192)
    assert min(large.block_m * large.block_n) >= 64 * 64
    assert large.split_k[0] == 1


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind.values())))
def test_a_shipped_model_weighs_only_features_that_its_family_has(kind):
    problem = Gemm(M=16, N=1280, K=8192, **kind)
    family = family_of(problem, DEFAULT_TARGET)
    k = family.kernels(problem, DEFAULT_TARGET, Space())[0][:1].assign(split_k=1)
    tiling = family.tiling(k, problem, DEFAULT_TARGET)
    _, features = cost.analyse(tiling, DEFAULT_TARGET, family.coefficients)
    assert set(family.coefficients.hidden_weights) - set(features) <= {"gfx950", "batched"}
    assert family.coefficients.hidden_weights
