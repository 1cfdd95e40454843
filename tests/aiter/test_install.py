"""What a change in AITER makes stale, and how an unknown release is probed."""

from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import ROWWISE, export, shipped, solution, winner
from tests.tables.samples import SMALL, write
from tuner.aiter import formats, probe
from tuner.aiter.install import Install
from tuner.devices import DEFAULT_TARGET
from tuner.ops.gemm import Gemm

pytestmark = pytest.mark.slow  # needs the release's sources
SHAPES = {
    "served by the row": Gemm(M=20, N=512, K=7168, dtype="int8"),
    "larger": Gemm(M=64, N=512, K=7168, dtype="int8"),
    "other layer": Gemm(M=32, N=1024, K=7168, dtype="int8"),
    "other table": Gemm(M=32, N=512, K=7168, dtype="bf16"),
}
KERNEL_LIST = "csrc/ck_gemm_a8w8/gemm_a8w8_common.py"


def versions(site):
    install = Install(site)
    return {name: install.baseline_version(p, DEFAULT_TARGET) for name, p in SHAPES.items()}


def ship(site, **changes):
    write(site / "aiter/configs" / ROWWISE, cpu_aiter.as_shipped(shipped(**{"M": 32} | changes)))


def append(file, text):
    return lambda site: cpu_aiter.edit(site, file, lambda old: old + text)


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (lambda site: ship(site, us=3), []),
        (lambda site: ship(site, kernel=SMALL), ["served by the row"]),
        (lambda site: ship(site, M=64), ["served by the row", "larger"]),
        (append(KERNEL_LIST, "\n# A comment.\n"), []),
        (append("csrc/ck_gemm_a8w8/gemm_a8w8.cu", "// A comment.\n"), []),
        (append(formats.MOE.op.file, "NEWER = 1\n"), []),
        (append(formats.BF16.op.file, "NEWER = '# no comment'\n"), ["other table"]),
        (append(KERNEL_LIST, "NEWER = 1\n"), ["served by the row", "larger", "other layer"]),
    ],
)
def test_a_change_makes_stale_only_the_shapes_that_it_can_affect(change, stale):
    site = cpu_aiter.copy("site")
    ship(site)
    before = versions(site)
    change(site)
    assert [name for name, version in versions(site).items() if version != before[name]] == stale


def test_a_row_for_another_gpu_makes_nothing_stale():
    site = cpu_aiter.copy("site")
    before = versions(site)
    ship(site, gfx="gfx950", cu_num=256)
    assert versions(site) == before


@pytest.mark.parametrize("format", formats.FORMATS, ids=lambda format: format.name)
def test_the_probe_passes_each_table_of_a_tested_release_and_notices_another_key(format):
    install = cpu_aiter.install()
    columns, key = install.columns(format), install.key_columns(format)
    assert probe.why_loader_fails(install.root, format, columns, key) is None
    assert "another key" in probe.why_loader_fails(install.root, format, columns, key[1:])


def test_a_renamed_constant_does_not_make_a_release_old():
    site = cpu_aiter.copy("site")
    cpu_aiter.needs(cpu_aiter.install().capabilities.keys_by_gfx, "such constants")
    for name in ("_PADDED_M_TIERS", "_ACT_TYPE_DISABLED_KEY", "tmpList"):
        cpu_aiter.edit(site, formats.MOE.op.file, lambda text, n=name: text.replace(n, n[:-1]))
    assert Install(site).capabilities == cpu_aiter.install().capabilities


def test_a_renamed_type_column_is_not_imported_as_int8(tune):
    fp8 = shipped(q_dtype_w="torch.float8_e4m3fnuz")
    renamed = {name.replace("q_dtype_w", "weight_type"): cell for name, cell in fp8.items()}
    result = tune("merge -o results", write(ROWWISE, renamed))
    assert "the key has weight_type" in result.output
    assert not list(Path().glob("results/*/*.csv"))


def rename_key_column(site):
    table = site / "aiter/configs" / formats.BF16.file_name
    table.write_text(table.read_text().replace("outdtype", "result_type"))


def widen_loaders_key(site):
    cpu_aiter.edit(site, formats.BF16.op.file, lambda t: t.replace('"cu_num",', '"cu_num", "us",'))


def rename_variable(site):
    cpu_aiter.edit(site, "aiter/jit/core.py", lambda t: t.replace("_GEMM_BF16", "_A16W16"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda site: None, "faster"),
        (rename_key_column, "a column that we do not know, result_type"),
        (widen_loaders_key, "has another key than we know: us"),
        (rename_variable, "does not read AITER_CONFIG_GEMM_BF16"),
    ],
)
def test_an_unknown_release_is_used_but_for_a_table_whose_probe_fails(tune, change, cause):
    site = cpu_aiter.copy("site")
    append(formats.MOE.op.file, "NEWER = 1\n")(site)
    change(site)
    rowwise, bf16 = export(tune, site, winner(), solution(7))
    assert rowwise == "faster"
    assert cause in bf16
    assert len(Install(site).notes()) == 1
