"""An export on a server: what AITER's own loaders, builder and generators make of it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import (
    BF16,
    MOE,
    ROWWISE,
    build,
    builds,
    deployed,
    export,
    exported,
    run,
    served,
    shell,
    shipped,
    snapshot,
    solution,
    source,
    winner,
)
from tests.cpu_aiter import rocm
from tests.tables.access import FOR_AITER
from tests.tables.samples import (
    SMALL,
    STAGE_1,
    STAGE_2,
    UNLISTED,
    WIDE,
    our_moe,
    ours,
    read,
    their_moe,
    write,
)
from tuner import settings
from tuner.aiter import formats, probe
from tuner.aiter.backend.base import inventory
from tuner.devices import DEFAULT_TARGET, parse_target
from tuner.kernels import registry
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
APPLY, UNDO = "export/apply.sh", "export/undo.sh"
VARIABLE = formats.ROWWISE.variable
LAYER = Moe(tokens=16, model_dim=1024, inter_dim=256, experts=8, topk=2, dtype="fp8")
KERNEL_LIST = "csrc/ck_gemm_a8w8/gemm_a8w8_common.py"


def int8(m, n=512):
    return Gemm(M=m, N=n, K=7168, dtype="int8")


def notes(environment):
    return run(f"source {APPLY}", environment).stderr


def test_aiter_runs_our_rows_over_its_own_and_undo_restores_everything(tune):
    site = cpu_aiter.copy("site", {ROWWISE: [shipped(M=16), shipped(M=32)]})
    (site / "aiter/jit/module_norm.so").write_text("stock")
    export(tune, site, winner(kernelName=UNLISTED))
    before, files = source("/dev/null", shell(site)), snapshot(site)
    applied = deployed(site)
    assert served(applied, int8(16), int8(32)) == [UNLISTED, WIDE]
    assert builds() == ["module_gemm_a8w8"]
    assert Path(applied["AITER_JIT_DIR"], "module_norm.so").read_text() == "stock"
    assert list(exported()[0]) == cpu_aiter.install().columns(formats.ROWWISE)
    assert source(APPLY, applied) == applied
    assert source(UNDO, applied) == before
    assert snapshot(site) == files


def test_rows_that_the_users_own_table_leaves_out_stay_out(tune, monkeypatch):
    site = cpu_aiter.copy("site", {ROWWISE: [shipped(M=32), shipped(M=64)]})
    mine = write(f"mine/{ROWWISE}", cpu_aiter.as_shipped(shipped(SMALL, M=64))).resolve()
    monkeypatch.setenv(VARIABLE, str(mine))
    export(tune, site, winner())
    environment = shell(site) | {VARIABLE: str(mine)}
    build(environment)
    assert served(source(APPLY, environment), int8(16), int8(32), int8(64)) == [WIDE, None, SMALL]


def test_the_export_builds_where_the_compiler_is_and_a_failed_build_keeps_the_old_one(
    tune, monkeypatch
):
    site = cpu_aiter.copy("site")
    for name, value in shell(site).items():
        monkeypatch.setenv(name, value)
    export(tune, site, winner())
    assert notes(shell(site)) == ""
    monkeypatch.setenv(rocm.COMPILER_ERROR, "no member named 'Run'")
    write("results/gfx942_cu304/gemm.aiter.csv", winner(kernelName=SMALL))
    failed = tune("export --to aiter --aiter", site)
    assert failed.exit_code == 2
    assert failed.stderr.count("error: no member named 'Run'") == 1
    assert served(source(APPLY, shell(site)), int8(16)) == [WIDE]


def test_until_an_image_without_a_gpu_has_built_it_only_that_table_is_left_out(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, solution(7))
    export(tune, site, our_moe(aiter_us=60))
    assert "left out tuned_fmoe.csv" in notes(shell(site))
    early = source(APPLY, shell(site))
    assert formats.BF16.variable in early
    assert formats.MOE.variable not in early

    without_gpu = shell(site)
    Path("tools-mi300x/rocminfo").unlink()
    build(without_gpu)
    assert "rocminfo lists no GPU" in notes(without_gpu)
    with cpu_aiter.server(source(APPLY, shell(site))) as call:
        assert STAGE_1 in call("generated", LAYER)
    assert len(builds()) == 1


@pytest.mark.parametrize("has_our_kernels", [True, False])
def test_a_prebuilt_moe_module_is_replaced_only_if_it_lacks_our_kernels(tune, has_our_kernels):
    site = cpu_aiter.copy("site")
    module, other = probe.moe_module(site, LAYER).name, f"{probe.MOE_MODULES}_f8_f8_splitk"
    (site / f"aiter/jit/{module}.so").write_text(f"{STAGE_1}\0{STAGE_2 if has_our_kernels else ''}")
    (site / f"aiter/jit/{other}.so").write_text("stock")
    export(tune, site, our_moe(aiter_us=60))
    jit = Path(deployed(site)["AITER_JIT_DIR"])
    assert builds() == ([] if has_our_kernels else [module])
    assert STAGE_2.encode() in (jit / f"{module}.so").read_bytes()
    assert (jit / f"{other}.so").read_text() == "stock"


def test_a_module_that_was_built_without_our_kernel_is_refused(tune):
    site = cpu_aiter.copy("site")
    generator = "csrc/ck_gemm_moe_2stages_codegen/gen_instances.py"
    for_other_gpu = 'import os; os.environ["GPU_ARCHS"] = "gfx942;gfx950"\n'
    cpu_aiter.edit(site, generator, lambda text: for_other_gpu + text)
    export(tune, site, our_moe(aiter_us=60))
    done = run("sh export/build.sh", shell(site))
    assert done.returncode == 1
    assert f"without the kernel {STAGE_1}" in done.stderr


def test_a_module_follows_the_folder_but_not_a_change_of_sources_or_a_cut(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, winner(kernelName=UNLISTED))
    deployed(site)
    shutil.move("export", "it's $(here)")
    shutil.rmtree(site)
    site = cpu_aiter.copy("other")
    cpu_aiter.edit(site, KERNEL_LIST, lambda text: f"# A new comment.\n\n{text}")
    Path("export").symlink_to("it's $(here)")
    applied = source(APPLY, shell(site))
    assert "$" not in applied["AITER_JIT_DIR"]  # AITER hands it to a shell
    assert served(applied, int8(16)) == [UNLISTED]

    (module,) = Path("export").glob("built/modules/*/*.so")
    whole = module.read_bytes()
    module.write_bytes(whole[:-100])
    assert "module_gemm_a8w8 is not built" in notes(shell(site))
    module.write_bytes(whole)
    cpu_aiter.edit(site, "csrc/include/aiter_enum.h", lambda text: f"{text}int more;\n")
    assert "module_gemm_a8w8 is not built" in notes(shell(site))


def test_after_an_upgrade_only_what_it_touches_is_left_out(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, solution(7), solution(8, N=1024), winner())
    cpu_aiter.edit(site, KERNEL_LIST, lambda text: f"{text}\nkernels_list.clear()\n")
    theirs = exported(BF16)[0] | {"N": 1024, "solidx": 9}
    write(site / "aiter/configs" / BF16, theirs, theirs | {"N": 2048})
    said = notes(shell(site)).splitlines()
    assert "left out a8w8_tuned_gemm.csv: AITER's csrc/ck_gemm_a8w8 has changed" in said[0]
    assert "the rows that AITER loads for this layer have changed" in said[1]
    rows = read(source(APPLY, shell(site))[formats.BF16.variable])
    assert {row["N"]: row["solidx"] for row in rows} == {"512": "7", "1024": "9", "2048": "9"}


def test_replicas_that_start_together_agree_and_share_what_aiter_compiles(tune):
    site = cpu_aiter.copy("site")
    Path(".aiter/jit").mkdir(parents=True)
    Path(".aiter/jit/module_of_another_aiter.so").touch()
    export(tune, site, solution(7))
    command, environment = ["bash", "-c", f"source {APPLY} && echo $AITER_JIT_DIR"], shell(site)
    replicas = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(4)
    ]
    (jit,) = {replica.communicate()[0].decode().strip() for replica in replicas}
    Path(jit, "module_norm.so").write_text("compiled by a server")

    export(tune, site, solution(8))
    later = Path(source(APPLY, environment)["AITER_JIT_DIR"])
    assert later != Path(jit)
    assert [path.name for path in later.glob("*.so")] == ["module_norm.so"]


def test_a_solution_of_another_library_is_left_out(tune):
    site = cpu_aiter.copy("site")
    foreign = solution(8, N=1024) | {"kernelName": "hipblaslt:8@another"}
    export(tune, site, solution(7), foreign)
    assert len(exported(BF16)) == 2
    layers = (Gemm(M=16, N=n, K=7168, dtype="bf16") for n in (512, 1024))
    assert served(source(APPLY, shell(site)), *layers) == ["7", None]


@pytest.mark.parametrize(
    ("target", "prebuilt", "cause"),
    [
        ("mi308x", "module_norm.so", "this GPU is gfx942 with 80 CUs"),
        ("mi300x", "aiter_.so", "one"),
    ],
)
def test_a_server_that_cannot_take_the_rows_is_told_why_and_left_alone(
    tune, target, prebuilt, cause
):
    site = cpu_aiter.copy("site")
    export(tune, site, winner())
    (site / "aiter/jit" / prebuilt).write_text("stock")
    assert cause in notes(shell(site, target))
    assert source(APPLY, shell(site, target)) == source("/dev/null", shell(site, target))


GEMMS = {
    "mi300x": [
        {"dtype": "int8"},
        {"dtype": "fp8", "preshuffle": True},
        {"dtype": "fp8", "scale": "block"},
        {"dtype": "fp8", "scale": "block", "preshuffle": True},
        {"dtype": "int8", "B": 4},
        {"dtype": "bf16", "B": 4},
    ],
    "mi355x": [{"dtype": "fp4", "preshuffle": True}],
}


@pytest.mark.parametrize("target", GEMMS)
def test_aiters_generators_build_our_new_kernels_beside_every_shipped_row(tune, target):
    device, site, expected = parse_target(target), cpu_aiter.install().root, {}
    for kind in GEMMS[target]:
        problem = Gemm(M=64, N=4352, K=4096, **kind)
        families = registry.families_for(problem, device, ["ck"])
        rankings = (family.rank(problem, device, FOR_AITER, 60) for family in families)
        first, *others = dict.fromkeys(e.candidate.kernel for r in rankings for e in r.entries)
        names = [first, *others[-2:]]  # the leader is on AITER's list, and the last ones are not
        expected |= {problem.resized(16 << n): name for n, name in enumerate(names)}
    on_device = {"gfx": device.gfx, "cu_num": device.cu_num, "us": 1000, "aiter_us": 2000}
    rows = (ours(**on_device, **p.cells(), kernelName=name) for p, name in expected.items())
    assert set(export(tune, site, *rows)) == {"faster"}
    found = served(deployed(site, target), *expected)
    assert list(map(tile, found)) == list(map(tile, expected.values()))
    assert len(builds()) == len(GEMMS[target])


def tile(name):
    """Some of AITER's names leave out the waves' repeats."""
    return name.split("_16x16_")[0], name.split("_")[-6:]


@pytest.mark.parametrize("target", ["mi300x", "mi355x"])
def test_aiters_moe_generator_builds_the_stages_that_a_row_names(tune, target):
    device, site = parse_target(target), cpu_aiter.copy("site")
    first = STAGE_1.replace("256x32x64x128", "256x32x128x128")
    row = our_moe(
        gfx=device.gfx, cu_num=device.cu_num, kernelName=f"{first}+{STAGE_2}", aiter_us=60
    )
    assert export(tune, site, row) == ["faster"]
    image = shell(site, target) | {
        "GPU_ARCHS": "gfx950;gfx942" if target == "mi355x" else "gfx942;gfx950"
    }
    build(image)
    with cpu_aiter.server(source(APPLY, shell(site, target))) as call:
        (names, block_m), module = call("served", LAYER), call("generated", LAYER)
    assert ("256x32x128x128" in names, block_m) == (True, 32)
    assert [f'"{name}"' in module for name in names.split("+")] == [True, True]
    assert len(builds()) == 1


def test_aiters_moe_lookup_overlooks_the_activation_where_we_say_that_it_does():
    gelu = their_moe(act_type="ActivationType.Gelu", kernelName1=STAGE_1.replace("silu", "gelu"))
    site = cpu_aiter.copy("site", {MOE: [gelu, their_moe()]})
    (names,) = served(shell(site), LAYER)
    assert ("_gelu_" in names) == cpu_aiter.install().capabilities.ignores_activation


@pytest.mark.parametrize("kind", GEMMS["mi300x"][1:4], ids=str)
def test_a_row_of_ck_tile_gets_its_own_module(tune, kind):
    install, problem = cpu_aiter.install(), Gemm(M=64, N=4352, K=4096, **kind)
    cpu_aiter.needs(install.capabilities.keys_by_gfx, "CK Tile GEMMs")
    with settings.changed(aiter=install.root):
        _, own = registry.families_for(problem, DEFAULT_TARGET, ["aiter"])
        ranked = (e.candidate for e in own.rank(problem, DEFAULT_TARGET, Space(), None).entries)
        kernel = next(c.kernel for c in ranked if c.kernel.startswith("cktile:") and c.split_k == 1)
    row = winner(**problem.cells(), backend="aiter", kernelName=kernel, us=1000, aiter_us=2000)
    assert export(tune, install.root, row) == ["faster"]
    assert served(deployed(install.root), problem) == [kernel.removeprefix("cktile:")]
    assert builds() == [formats.format_of(problem).modules["cktile"]]


def test_a_split_first_stage_gets_the_module_for_splits(tune):
    site, layer = cpu_aiter.copy("site"), Moe(**LAYER.fields() | {"scale": "block"})
    cpu_aiter.needs(cpu_aiter.install().capabilities.keys_by_gfx, "split MoE stages")
    layer = layer.with_device_defaults(DEFAULT_TARGET)
    with settings.changed(aiter=site):
        first, second = inventory(DEFAULT_TARGET).ck_stages(layer)
    split = first[0].replace("blkscale", "blkscaleSplitk")
    kernel = f"m16:{split}+{second[0]}"
    shipped_row = their_moe(q_type="QuantType.per_1x128", token=1, block_m=16, ksplit=2)
    shipped_row |= {"kernelName1": split, "kernelName2": second[0]}
    site = cpu_aiter.copy("with-splits", {MOE: [shipped_row]})
    row = our_moe(scale="block", backend="aiter", kernelName=kernel, split_k=2, aiter_us=60)
    assert export(tune, site, row) == ["faster"]
    with cpu_aiter.server(deployed(site)) as call:
        assert split in call("generated", layer)
    assert sorted(name.endswith("_splitk") for name in builds()) == [False, True]
