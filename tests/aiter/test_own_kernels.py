from hypothesis import given
from hypothesis import strategies as st

from tuner.aiter.own_kernels import LIBTYPES, gemm_kernel, moe_kernel, parse_gemm, parse_moe

NAMES = st.from_regex(r"[A-Za-z0-9_]{1,20}(_t?[0-9]{1,30}x[0-9]{1,3})?", fullmatch=True)


def test_a_stored_moe_name_gives_the_cells_of_aiters_row():
    layer = parse_moe("m16,xbf16,flat2:_ZN5aiter30fmoe_bf16_silu_emsort_16x128_pf3E")
    assert (layer.block_m, layer.xbf16, layer.flat) == (16, True, 2)
    assert [(stage.generator, stage.tile) for stage in layer.stages] == [("fmoe", (16, 128, 1))]


@given(st.sampled_from(LIBTYPES), NAMES)
def test_a_gemm_kernel_reads_back_from_its_candidate(libtype, name):
    kernel = gemm_kernel(libtype, name)
    assert parse_gemm(kernel.candidate().kernel) == kernel
    assert parse_moe(kernel.candidate().kernel) is None


@given(st.sampled_from(["", ",xbf16", ",xbf16,flat1"]), st.lists(NAMES, min_size=1, max_size=2))
def test_a_stored_moe_name_is_spelt_the_same_again(options, names):
    text = f"m32{options}:{'+'.join(names)}"
    layer = parse_moe(text)
    assert layer.stages == tuple(map(moe_kernel, names))
    assert layer.candidate().kernel == text
