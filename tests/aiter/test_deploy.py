"""An export on a server: what AITER's own loaders and generators make of it."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import BF16, MOE, ROWWISE, export, exported, run, shell, snapshot, source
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
    theirs,
    write,
)
from tuner.aiter import formats
from tuner.aiter.deploy import hipblaslt_version
from tuner.devices import parse_target
from tuner.kernels import registry
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
APPLY, UNDO = "export/apply.sh", "export/undo.sh"
VARIABLE = formats.ROWWISE.variable
LAYER = Moe(tokens=16, model_dim=1024, inter_dim=256, experts=8, topk=2, dtype="fp8")
WITHOUT_A_GPU = """
import sys
if "compile" in sys.orig_argv:
    from tests.cpu_aiter import hooks
    hooks.replace_compiled_code()
"""
IDS = {WIDE: 34, SMALL: 78}


def int8(m, n=512):
    return Gemm(M=m, N=n, K=7168, dtype="int8")


def winner(**changes):
    return ours(aiter_us=20) | changes


def shipped(kernel=WIDE, **changes):
    return theirs(kernelName=kernel, kernelId=IDS[kernel], **changes)


def served(environment, *problems):
    """The kernel that a server which starts in this environment runs for each."""
    with cpu_aiter.server(environment) as call:
        return [found and found[0] for found in (call("served", p) for p in problems)]


def test_aiter_runs_our_rows_its_own_and_the_users_and_undo_restores_everything(tune, monkeypatch):
    site = cpu_aiter.copy("site", {ROWWISE: [shipped(M=16), shipped(M=32), shipped(M=64)]})
    mine = write(f"mine/{ROWWISE}", cpu_aiter.as_shipped(shipped(SMALL, M=64))).resolve()
    monkeypatch.setenv(VARIABLE, str(mine))
    export(tune, site, winner(kernelName=UNLISTED))
    before, files = source("/dev/null", shell(site) | {VARIABLE: str(mine)}), snapshot(site)
    applied = source(APPLY, before)
    assert served(applied, int8(16), int8(32), int8(64)) == [UNLISTED, WIDE, SMALL]
    assert (source(UNDO, applied), snapshot(site)) == (before, files)


def test_a_restart_changes_nothing_and_keeps_every_built_module(tune):
    site = cpu_aiter.copy("site")
    for name in ("module_gemm_a8w8.so", "module_norm.so"):
        (site / "aiter/jit" / name).write_text("stock")
    export(tune, site, winner())
    first = source(APPLY, shell(site))
    jit = Path(first["AITER_JIT_DIR"])
    assert [path.name for path in jit.glob("*.so")] == ["module_norm.so"]
    assert served(first, int8(16)) == [WIDE]
    assert WIDE in (jit / "module_gemm_a8w8.so").read_text()
    files = snapshot("export")
    assert source(APPLY, shell(site)) == source(APPLY, first) == first
    assert snapshot("export") == files


def test_an_image_without_a_gpu_builds_the_modules_that_its_server_then_finds(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, winner(kernelName=UNLISTED))
    export(tune, site, our_moe(aiter_us=60), name="moe.csv")
    Path("hooked").mkdir()
    Path("hooked/sitecustomize.py").write_text(WITHOUT_A_GPU)
    building = shell(site)
    building["PYTHONPATH"] += f"{os.pathsep}{Path('hooked').resolve()}"
    Path("tools-mi300x/rocminfo").unlink()
    done = run("bash export/build.sh", building)
    assert done.returncode == 0, done.stderr
    applied = source(APPLY, shell(site))
    modules = snapshot(applied["AITER_JIT_DIR"])
    with cpu_aiter.server(applied) as call:
        assert call("served", int8(16))[0] == UNLISTED
        assert STAGE_1 in call("generated", LAYER)
    assert snapshot(applied["AITER_JIT_DIR"]) == modules != {}


def test_replicas_that_start_together_agree(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, winner(kernelName=UNLISTED))
    command = ["bash", "-c", f"source {APPLY} && echo $AITER_JIT_DIR ${VARIABLE}"]
    replicas = [
        subprocess.Popen(command, env=shell(site), stdout=subprocess.PIPE) for _ in range(4)
    ]
    (said,) = {replica.communicate()[0] for replica in replicas}
    assert [Path(path).exists() for path in said.decode().split()] == [True, True]
    assert len(list(Path("export/built").iterdir())) == 2


@pytest.mark.parametrize("folder", ["image/tuned", "it's $(here)"])
def test_the_folder_and_aiter_can_both_move(tune, folder):
    export(tune, cpu_aiter.copy("site"), winner(kernelName=UNLISTED))
    source(APPLY, shell(Path("site").resolve()))
    shutil.move("export", folder)
    shutil.rmtree("site")
    environment = shell(cpu_aiter.copy("other")) | {"FOLDER": folder}
    applied = source('"$FOLDER/apply.sh"', environment)
    assert [row["kernelName"] for row in read(applied[VARIABLE])] == [UNLISTED]
    assert "$" not in applied["AITER_JIT_DIR"]  # AITER hands it to a shell


def test_a_newer_aiter_keeps_its_new_rows_and_wins_where_it_changed(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, winner(kernelName=SMALL), winner(kernelName=SMALL, N=1024))
    newer = cpu_aiter.copy("newer", {ROWWISE: [shipped(N=1024), shipped(N=2048)]})
    assert "left out the rows" in run(f"source {APPLY}", shell(newer)).stderr
    rows = read(source(APPLY, shell(newer))[VARIABLE])
    assert {r["N"]: r["kernelName"] for r in rows} == {"512": SMALL, "1024": WIDE, "2048": WIDE}


def test_an_aiter_with_another_kernel_list_is_refused_and_the_shell_is_left_alone(tune):
    export(tune, cpu_aiter.copy("site"), winner())
    manifest = json.loads(Path("export/export.json").read_text())
    manifest["needs"] = dict.fromkeys(manifest["needs"], "of another release")
    Path("export/export.json").write_text(json.dumps(manifest))
    done = run(f"source {APPLY}; echo $? ${VARIABLE}", shell(Path("site").resolve()))
    assert done.stdout == "1\n"
    assert "run `tune export --to aiter` against it" in done.stderr


def test_a_manifest_that_was_cut_short_is_named(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, winner())
    os.truncate("export/export.json", 20)
    (line,) = run(f"source {APPLY}", shell(site)).stderr.splitlines()
    assert "export.json is damaged" in line


def test_a_solution_of_another_library_is_left_out(tune):
    site, names = cpu_aiter.copy("site"), {512: f"7@{hipblaslt_version()}", 1024: "8@another"}
    kind = {"dtype": "bf16", "backend": "aiter"}
    rows = (winner(**kind, N=n, kernelName=f"hipblaslt:{name}") for n, name in names.items())
    export(tune, site, *rows, name="gemm.aiter.csv")
    assert len(exported(BF16)) == 2
    layers = (Gemm(M=16, N=n, K=7168, dtype="bf16") for n in names)
    assert served(source(APPLY, shell(site)), *layers) == ["7", None]


def test_running_the_script_instead_of_sourcing_it_is_an_error(tune):
    site = cpu_aiter.copy("site")
    export(tune, site, winner())
    done = run(f"bash {APPLY}", shell(site))
    assert (done.returncode, "use: source" in done.stderr) == (2, True)


def test_a_library_of_all_modules_does_not_hide_the_rebuild(tune):
    site = cpu_aiter.copy("site")
    (site / "aiter/jit/aiter_.so").write_text("stock")
    export(tune, site, winner())
    applied = source(APPLY, shell(site))
    found = applied.get("AITER_META_DIR") or applied["PYTHONPATH"].split(os.pathsep)[0]
    assert (Path(found).is_dir(), list(Path(found).glob("aiter/jit/aiter_.so"))) == (True, [])
    assert (site / "aiter/jit/aiter_.so").read_text() == "stock"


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
def test_aiters_generators_build_our_new_kernels_into_their_modules(tune, target):
    device, site, expected = parse_target(target), cpu_aiter.copy("site"), {}
    for kind in GEMMS[target]:
        problem = Gemm(M=64, N=4096, K=4096, **kind)
        families = registry.families_for(problem, device, ["ck"])
        rankings = (family.rank(problem, device, Space(exportable=True), 60) for family in families)
        first, *others = dict.fromkeys(e.candidate.kernel for r in rankings for e in r.entries)
        names = [first, *others[-2:]]  # the leader is on AITER's list, and the last ones are not
        expected |= {problem.resized(16 << n): name for n, name in enumerate(names)}
    on_device = {"gfx": device.gfx, "cu_num": device.cu_num, "us": 1000, "aiter_us": 2000}
    rows = (ours(**on_device, **p.cells(), kernelName=name) for p, name in expected.items())
    assert set(export(tune, site, *rows)) == {"faster"}
    assert json.loads(Path("export/export.json").read_text())["changed_lists"]
    found = served(source(APPLY, shell(site, target)), *expected)
    assert list(map(tile, found)) == list(map(tile, expected.values()))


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
    assert export(tune, site, row, name="moe.csv") == ["faster"]
    with cpu_aiter.server(source(APPLY, shell(site, target))) as call:
        (names, block_m), module = call("served", LAYER), call("generated", LAYER)
    assert ("256x32x128x128" in names, block_m) == (True, 32)
    assert [f'"{name}"' in module for name in names.split("+")] == [True, True]


class Server:
    """A shell, the AITER that it finds, and what that must run for two layers."""

    def __init__(self, tune, seed):
        self.tune, self.random = tune, random.Random(seed)
        self.site, self.shipped = cpu_aiter.copy("site"), {}
        self.clean = self.environment = source("/dev/null", shell(self.site))
        self.offered, self.raced_against = {}, {}
        self.expected = {}

    def export(self):
        layers = self.random.sample([512, 1024], self.random.randint(1, 2))
        self.offered = {n: self.random.choice([WIDE, SMALL, UNLISTED]) for n in layers}
        self.raced_against = dict(self.shipped)
        export(self.tune, self.site, *(winner(N=n, kernelName=k) for n, k in self.offered.items()))

    def apply(self):
        if Path(APPLY).exists():
            self.environment = source(APPLY, self.environment)
            fit = (n for n in self.offered if self.raced_against.get(n) == self.shipped.get(n))
            self.expected = self.shipped | {n: self.offered[n] for n in fit}

    def undo(self):
        if Path(UNDO).exists():
            self.environment, self.expected = source(UNDO, self.environment), self.shipped
            assert self.environment == self.clean

    def upgrade(self):
        """It ships another row, and a new shell starts."""
        layer, kernel = self.random.choice([512, 1024]), self.random.choice([WIDE, SMALL])
        self.expected = self.shipped = self.shipped | {layer: kernel}
        shutil.rmtree(self.site)
        cpu_aiter.copy(self.site, {ROWWISE: [shipped(k, N=n) for n, k in self.shipped.items()]})
        self.environment = self.clean
        shutil.rmtree(".aiter/jit", ignore_errors=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TUNE_TEST_SEEDS", 2))))
def test_any_order_of_export_apply_undo_and_upgrade_leaves_aiter_sound(tune, seed):
    server, steps = Server(tune, seed), []
    for _ in range(3):
        for step in server.random.choices(
            ["export", "apply", "undo", "upgrade"], [4, 4, 1, 1], k=4
        ):
            steps.append(step)
            getattr(server, step)()
        expected = [server.expected.get(n) for n in (512, 1024)]
        assert served(server.environment, int8(16), int8(16, 1024)) == expected, steps


def test_aiters_moe_lookup_overlooks_the_activation_where_we_say_that_it_does():
    gelu = their_moe(act_type="ActivationType.Gelu", kernelName1=STAGE_1.replace("silu", "gelu"))
    site = cpu_aiter.copy("site", {MOE: [gelu, their_moe()]})
    (names,) = served(shell(site), LAYER)
    assert ("_gelu_" in names) == cpu_aiter.install().can.ignores_activation
