from tuner.explore.main_loop import instruction_mix

AMD = """<kernel>:
\ts_cbranch_scc1 L2
<L0>:
\tbuffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen
\tv_mfma_f32_16x16x32_fp8_fp8 a[0:3], v[0:1], v[2:3], a[0:3]
\ts_cbranch_scc1 L0
<L1>:
\tv_add_f32 v0, v0, v1
\tv_add_f32 v0, v0, v1
\tv_add_f32 v0, v0, v1
\tglobal_atomic_cmpswap v0, v[0:1], v[2:3], off
\ts_cbranch_execnz L1
<L2>:
\ts_endpgm
"""


def test_loop_of_matrix_instructions_is_chosen_over_a_longer_one():
    mix = instruction_mix(AMD)
    assert mix.is_loop
    assert mix.counts == {"matrix": 1, "global loads": 1, "scalar": 1}


def test_product_without_a_loop_is_counted_whole():
    mix = instruction_mix(AMD.replace("\ts_cbranch_scc1 L0\n", ""))
    assert not mix.is_loop
    assert sum(mix.counts.values()) == 9


def test_nvidias_commit_of_copies_is_a_wait_and_not_a_load():
    names = ("LDGSTS.E.BYPASS.128", "LDGDEPBAR", "UTMASTG.2D", "HMMA.16816.F32")
    assembly = "".join(f"        /*00{n}0*/ {name} R0 ;\n" for n, name in enumerate(names))
    counts = instruction_mix(assembly).counts
    assert counts == {"matrix": 1, "global loads": 1, "global stores": 1, "waits": 1}
