import ast
import ctypes
import json
import random
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests import rig
from tests.tables.samples import SMALL, UNLISTED, WIDE, our_moe, ours, write
from tuner.backends.ck import toolchain
from tuner.consumers.dispatch import Dispatch
from tuner.devices import DEFAULT_TARGET
from tuner.gpu.hip import hip_runtime
from tuner.measure.check import Checker
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.workload import Random
from tuner.tables.answer import first_usable
from tuner.tables.store import Tables

RESULTS = "results/gfx942_cu304"
LOOK_UP = r"""
#include <iostream>
#include <string>
#include "tune_lookup.hpp"
int main() {
    const char* tiers[] = {"exact", "padded", "borrowed", "predicted", "none"};
    std::string op, dtype;
    int64_t size, N;
    bool deterministic;
    while (std::cin >> op >> size >> N >> dtype >> deterministic) {
        const tune::GemmShape gemm{size, N, 7168, dtype, "bf16", "rowwise"};
        const tune::MoeShape moe{size, N, 256, 8, 2, dtype, dtype, "bf16", "rowwise", true};
        const auto found =
            op == "gemm" ? tune::look_up(gemm, deterministic) : tune::look_up(moe, deterministic);
        std::cout << tiers[int(found.tier)];
        if (found) std::cout << ' ' << found.kernel->name << ' ' << found.kernel->split_k;
        std::cout << '\n';
    }
}
"""
OTHER_OPS = r"""
#include <iostream>
#include "tune_lookup.hpp"
int main() {
    tune::AttentionShape shape{1, 8, 40, 64, "bf16"};
    shape.kv_heads = 8;
    shape.causal = true;
    for (int keys : {0, 512, 1024}) {
        shape.kv_seq = keys;
        std::cout << bool(tune::look_up(shape)) << ' ';
    }
    std::cout << bool(tune::look_up(tune::NormShape{50, 4096, "bf16"}));
}
"""
RUN = r"""
#include "tune_lookup.hpp"
extern "C" int run(int M, void* x, void* w, void* x_scale, void* w_scale, void* out) {
    const tune::GemmShape shape{M, 48, 2048, "int8", "bf16", "rowwise"};
    return tune::run(tune::look_up(shape), shape, {x, w, x_scale, w_scale, nullptr, out}, nullptr);
}
"""


def random_tables(draw):
    def row(M, N, dtype):
        kernel = {
            "kernelName": draw.choice([WIDE, SMALL, UNLISTED]),
            "split_k": draw.choice([1, 1, 4]),
        }
        odd = [{"backend": "vendor", "kernelName": "torch"}, {"backend": "asm"}, {"us": "inf"}]
        odd += [{"backend": "vendor", "kernelName": f"torch_Gemm_Hipblaslt_7_M{M}_0123abcd"}]
        odd += [{"_tag": "dispatch"}]
        times = {"us": draw.randint(500, 900), "baseline_us": draw.choice(["", 900, 3000])}
        return ours(M=M, N=N, dtype=dtype, **kernel, **times) | draw.choice([{}] * 9 + odd)

    for name, count in (("gemm.csv", 7), ("gemm.predicted.csv", 3)):
        series = [(N, dtype) for N in (64, 512, 8192) for dtype in ("int8", "fp8")]
        sizes = (1, 3, 8, 16, 24, 48, 64, 100, 128, 512, 700, 4096)
        write(f"{RESULTS}/{name}", *(row(M, *s) for s in series for M in draw.sample(sizes, count)))
    write(f"{RESULTS}/moe.csv", *(our_moe(tokens=tokens, us=500) for tokens in (4, 24, 32, 4096)))


def in_python(tables, problem, deterministic):
    found, _ = first_usable(Dispatch(deterministic).lookup(tables, problem, DEFAULT_TARGET))
    if not found:
        return "none"
    return f"{found.tier} {found.candidate.kernel} {found.candidate.split_k}"


@pytest.mark.slow
def test_the_header_agrees_with_pythons_lookup_on_random_shapes(tune):
    draw = random.Random(0)
    random_tables(draw)
    assert tune("export --to cpp --predicted").exit_code == 0
    stubs = (
        f'extern "C" int {p.stem}_launch(const int64_t*) {{ return 0; }}'
        for p in Path("export/instances").iterdir()
    )
    Path("main.cpp").write_text("\n".join([LOOK_UP, *stubs]))
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-Iexport", "-static-libstdc++")
    subprocess.run([toolchain.locate().clang, *flags, "main.cpp", "-o", "main"], check=True)
    tables, questions, expected = Tables(Path("results")), [], []
    for _ in range(1500):
        size, deterministic = int(2 ** draw.uniform(0, draw.choice([7, 13, 20]))), draw.randrange(2)
        N, dtype = draw.choice([64, 512, 8192, 1024]), draw.choice(["int8", "fp8"])
        problem = Gemm(M=size, N=N, K=7168, dtype=dtype)
        if N == 1024:
            problem = Moe(tokens=size, model_dim=N, inter_dim=256, experts=8, topk=2, dtype=dtype)
        questions.append(f"{problem.op} {size} {N} {dtype} {deterministic}\n")
        expected.append(in_python(tables, problem, bool(deterministic)))
    done = subprocess.run("./main", input="".join(questions), capture_output=True, text=True)
    assert done.stdout.splitlines() == expected
    assert {line.split()[0] for line in expected} == {
        "exact",
        "padded",
        "borrowed",
        "predicted",
        "none",
    }


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_makefile_builds_a_library_whose_kernel_is_right(tune):
    write(f"{RESULTS}/gemm.csv", ours(N=48, K=2048, kernelName=SMALL, split_k=2))
    tune("export --to cpp")
    found, gpu = toolchain.locate(), rig.open_gpu()
    flags = shlex.join([*found.hip_flags, *found.extra_flags])
    variables = (f"HIPCC={found.clang}", f"CK={found.includes[0].parent}", f"HIPFLAGS={flags}")
    subprocess.run(["make", "-s", "-C", "export", *variables], check=True)
    Path("run.cpp").write_text(RUN)
    # For the CPU runtime the objects are bitcode, which only lld links.
    link = ("-shared", "-fPIC", "-fuse-ld=lld", "-Iexport", "run.cpp", "export/libtune_kernels.a")
    subprocess.run([found.clang, "-static-libstdc++", *link, "-o", "run.so"], check=True)
    ctypes.CDLL(hip_runtime()._name, ctypes.RTLD_GLOBAL)  # as a program that links to HIP has it
    run = ctypes.CDLL(str(Path("run.so").resolve())).run
    workload = Gemm(M=13, N=48, K=2048, dtype="int8").workload()
    inputs = workload.inputs(Random(gpu.device, gpu.where))

    def launch(empty, *tensors):
        out = empty((13, 48), dtype=torch.bfloat16)
        assert run(13, *(ctypes.c_void_p(t.data_ptr()) for t in (*tensors[:4], out))) == 0
        return out

    assert Checker(workload, inputs).check(launch, roundings=2).passed


@pytest.mark.slow
def test_the_header_finds_attention_and_norm_rows(tune):
    own = {"gfx": "gfx942", "cu_num": 304, "backend": "vendor", "kernelName": "torch", "us": 500}
    shape = {"batch": 1, "heads": 8, "head_dim": 64, "dtype": "bf16", "causal": 1}
    write(f"{RESULTS}/attention.csv", *(own | shape | {"seq": 64, "kv_seq": n} for n in ("", 512)))
    write(f"{RESULTS}/norm.csv", own | {"M": 64, "N": 4096, "dtype": "bf16"})
    assert tune("export --to cpp").exit_code == 0
    Path("main.cpp").write_text(OTHER_OPS)
    flags = ("-std=c++17", "-Wall", "-Werror", "-Iexport", "-static-libstdc++")
    subprocess.run([toolchain.locate().clang, *flags, "main.cpp", "-o", "main"], check=True)
    assert subprocess.check_output("./main", text=True) == "1 1 0 1"


def test_the_module_entry_is_python_that_names_each_source_and_old_sources_go(tune):
    for kernel in (WIDE, SMALL):
        write(f"{RESULTS}/gemm.csv", ours(kernelName=kernel), ours(M=8, kernelName=kernel))
        tune("export --to cpp -o", "it's here")
    (module,) = json.loads(Path("it's here/optCompilerConfig.json").read_text()).values()
    sources = [Path(ast.literal_eval(text)) for text in module["srcs"]]
    assert sources == list(Path("it's here/instances").resolve().iterdir())
    assert len(sources) == 1
    assert "-mllvm -enable-post-misched=0" in map(ast.literal_eval, module["flags_extra_hip"])


def test_several_devices_need_a_target(tune):
    write("results/t.csv", ours(), ours(cu_num=80))
    assert "give --target gfx942:80 or gfx942:304" in tune("export --to cpp").stderr
    assert tune("export --to cpp --target mi308x").exit_code == 0
    assert "kCuNum = 80" in Path("export/tune_lookup.hpp").read_text()


def test_an_export_replaces_its_own_makefile_and_not_the_users(tune):
    write(f"{RESULTS}/gemm.csv", ours())
    assert [tune("export --to cpp").exit_code for _ in range(2)] == [0, 0]
    Path("Makefile").write_text("all:")
    assert "Makefile is not from an export" in tune("export --to cpp -o .").stderr
    assert Path("Makefile").read_text() == "all:"
