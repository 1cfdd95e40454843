import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import cpu_hip
from tuner.backends.ck import toolchain

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(torch.version.hip), reason="torch has loaded the real HIP runtime"),
]

SOURCE = Path(cpu_hip.__file__).with_name("test_kernels.hip")
INVALID_VALUE, INVALID_CONFIGURATION = 1, 9
FP8_TYPES = {
    "gfx942": {"fp8": torch.float8_e4m3fnuz, "bf8": torch.float8_e5m2fnuz},
    "gfx950": {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2},
}


class HipError(Exception):
    pass


def compile_kernels(output, *flags):
    tools = toolchain.locate()
    options = ["-x", "hip", "-O2", *tools.hip_flags, *cpu_hip.COMPILE_FLAGS, *flags]
    subprocess.run([tools.clang, *options, SOURCE, "-o", output], check=True)
    return output


def check(code):
    if code:
        hip = cpu_hip.library()
        hip.hipGetErrorString.restype = ctypes.c_char_p
        raise HipError(code, hip.hipGetErrorString(hip.hipGetLastError()).decode())


def pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu_hip")
    cpu_hip.install(toolchain.locate().clang, folder)
    ctypes.CDLL("libamdhip64.so", os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    flags = ["--offload-arch=gfx942,gfx950", "-shared", "-fPIC", "-no-hip-rt", "-static-libstdc++"]
    return ctypes.CDLL(compile_kernels(folder / "kernels.so", *flags))


@pytest.fixture(autouse=True)
def default_device(kernels):
    torch.manual_seed(0)
    yield
    cpu_hip.set_device("gfx942", 304)
    cpu_hip.set_reverse_order(False)


@pytest.fixture
def launch(kernels):
    class Dim3(ctypes.Structure):
        _fields_ = tuple((axis, ctypes.c_uint32) for axis in "xyz")

    def run(name, *arguments, grid=(1, 1, 1), block=(64, 1, 1), lds_bytes=0):
        values = [pointer(a) if torch.is_tensor(a) else ctypes.c_int(a) for a in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = Dim3(*grid), Dim3(*block)
        lds = ctypes.c_size_t(lds_bytes)
        check(cpu_hip.library().hipLaunchKernel(kernels[name], *sizes, addresses, lds, None))

    return run


def test_a_chevron_launch_passes_scalars_and_structs(kernels):
    out = ints(3 * 70)
    check(kernels.launch_affine(3, 70, pointer(out)))
    assert out.tolist() == [(1 + index) * 2 + 1000 + 3 for index in range(3 * 70)]


def test_every_thread_of_a_three_dimensional_grid_runs_once(launch):
    out = ints(24 * 105 + 1)
    launch("coordinates", out, grid=(2, 3, 4), block=(7, 5, 3))
    assert out.tolist() == [1] * (24 * 105) + [0]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"grid": (0, 1, 1)}, INVALID_CONFIGURATION),
        ({"grid": (2**31, 1, 1)}, INVALID_CONFIGURATION),
        ({"block": (64, 0, 1)}, INVALID_CONFIGURATION),
        ({"block": (64, 3, 1)}, INVALID_CONFIGURATION),
        ({"lds_bytes": 65536}, INVALID_VALUE),
    ],
)
def test_an_invalid_launch_returns_an_error_once(launch, options, code):
    with pytest.raises(HipError) as raised:
        launch("read_previous_wave", ints(128), 1, **options)
    assert raised.value.args[0] == code
    assert cpu_hip.library().hipGetLastError() == 0


def test_the_device_reports_what_was_set(kernels):
    cpu_hip.set_device("gfx950", 256)
    gfx = ctypes.create_string_buffer(256)
    assert kernels.describe_device(gfx) == 256
    assert gfx.value.startswith(b"gfx950:")


def test_code_for_another_device_does_not_launch(launch):
    cpu_hip.set_device("gfx90a", 104)
    with pytest.raises(HipError, match="device is gfx90a, but the code is for gfx942, gfx950"):
        launch("coordinates", ints(64))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("with_barrier", [False, True])
def test_a_missing_barrier_reads_poison_in_one_order(launch, reverse, with_barrier):
    cpu_hip.set_reverse_order(reverse)
    out = ints(64)
    launch("read_previous_wave", out, with_barrier, block=(128, 1, 1), lds_bytes=512)
    poisoned = reverse and not with_barrier
    assert out.tolist() == [1000 + (-1 if poisoned else lane) for lane in range(64)]


def test_buffers_check_the_range_of_each_dword(launch):
    out = ints(256) - 1
    launch("copy_buffers", ints(256) + 7, 4 * 9, out, 4 * 14)
    assert out.tolist() == [7] * 9 + [0] * 5 + [-1] * 242


def test_a_load_to_lds_fills_a_cell_for_each_lane(launch):
    out = ints(64)
    launch("copy_through_lds", torch.arange(64, dtype=torch.int32), 4 * 60, out)
    assert out.tolist() == [0] * 4 + list(range(59, -1, -1))


def test_packed_atomics_add_within_range_only(launch):
    buffer, plain = torch.zeros(4, dtype=torch.float16), torch.zeros(2, dtype=torch.bfloat16)
    launch("add_pairs", buffer, plain)
    assert buffer.tolist() == [32, 64, 0, 0]
    assert plain.tolist() == [64, 128]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("first_live", [0, 10])
def test_lanes_exchange_values_around_exited_and_diverged_ones(launch, first_live, reverse):
    cpu_hip.set_reverse_order(reverse)
    out = ints(8, 64)
    launch("exchange", out, first_live)
    live = range(first_live, 64)
    held = {lane: lane + 100 for lane in live}
    assert out.T[first_live:].tolist() == [
        [
            held[first_live],
            held[40],
            held.get(63 - lane, 0),
            held.get((lane - 1) % 64, 0),
            held[lane ^ 1],
            held.get(lane - 1, -1) if lane % 16 else -1,
            len(live) // 2 * (lane % 2),
            len(live),
        ]
        for lane in live
    ]


@pytest.mark.parametrize("gfx", FP8_TYPES)
def test_8_bit_floats_round_as_torch_does(launch, gfx):
    cpu_hip.set_device(gfx, 1)
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    results = {name: torch.empty_like(values) for name in FP8_TYPES[gfx]}
    launch("round_trip_8_bits", values, *results.values(), grid=(256, 1, 1), block=(256, 1, 1))
    for name, dtype in FP8_TYPES[gfx].items():
        in_range = values.abs() <= torch.finfo(dtype).max
        assert torch.equal(results[name][in_range], values[in_range].to(dtype).float())
        assert not results[name][values.abs() > 2 * torch.finfo(dtype).max].isfinite().any()


def test_scalar_instructions_give_their_definitions(launch):
    out = torch.zeros(7)
    launch("arithmetic", torch.tensor([3.0, 16.0, 2051.9]), out)
    assert out.tolist() == [8, 4, 1 / 16, 1 / 4, 16, 2050, 0x00FF1003]


@pytest.mark.parametrize("gfx", FP8_TYPES)
@pytest.mark.parametrize(
    ("name", "side", "depth", "types"),
    [
        ("i32_16x16x32_i8", 16, 32, [torch.int8] * 2),
        ("i32_32x32x16_i8", 32, 16, [torch.int8] * 2),
        ("f32_16x16x32_fp8_bf8", 16, 32, ["fp8", "bf8"]),
        ("f32_32x32x16_fp8_fp8", 32, 16, ["fp8", "fp8"]),
        ("f32_16x16x16f16", 16, 16, [torch.float16] * 2),
        ("f32_32x32x8bf16_1k", 32, 8, [torch.bfloat16] * 2),
    ],
)
def test_a_matrix_instruction_adds_the_product(launch, gfx, name, side, depth, types):
    cpu_hip.set_device(gfx, 1)
    a, b = (torch.randint(-99, 99, (side, depth)).to(FP8_TYPES[gfx].get(t, t)) for t in types)
    out = torch.randint(99, (side, side)).to(torch.int32 if "i32" in name else torch.float32)
    expected = out + b.double() @ a.double().T
    launch(name, a, b, out)
    assert torch.equal(out.double(), expected)


def test_mxfp4_scales_each_block_of_32(launch):
    cpu_hip.set_device("gfx950", 1)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, (2, 16, 128))
    a, b = torch.cat([magnitudes, -magnitudes])[codes]
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    exponents = torch.randint(-2, 3, (16, 4), dtype=torch.int32)
    out = torch.zeros(16, 16)
    launch("scaled_fp4", *packed, out, (exponents + 127) << 8)
    assert torch.equal(out, 2 * b @ (a * 2.0 ** exponents.repeat_interleave(32, 1)).T)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [("unknown_intrinsic", "llvm.amdgcn.s.getpc"), ("unknown_assembly", "v_not_b32")],
)
def test_an_unknown_instruction_fails_by_name(launch, capfd, name, culprit):
    with pytest.raises(HipError, match=culprit):
        launch(name, ints(1))
    assert culprit in capfd.readouterr().err


@pytest.fixture(scope="module")
def code_object(tmp_path_factory):
    flags = ["--offload-arch=gfx942", "--offload-device-only", "--no-gpu-bundle-output"]
    return compile_kernels(tmp_path_factory.mktemp("code_object") / "kernels.co", *flags)


def test_a_bare_code_object_launches_with_packed_arguments(code_object):
    hip, image, out = cpu_hip.library(), code_object.read_bytes(), ints(128)
    module, function, packed = ctypes.c_void_p(), ctypes.c_void_p(), pointer(out)
    size = ctypes.c_size_t(ctypes.sizeof(packed))
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 3)
    check(hip.hipModuleLoadData(ctypes.byref(module), image))
    check(hip.hipModuleGetFunction(ctypes.byref(function), module, b"coordinates"))
    check(hip.hipModuleLaunchKernel(function, 2, 1, 1, 64, 1, 1, 0, None, None, extra))
    assert out.tolist() == [1] * 128


def test_a_trap_aborts_the_process(code_object):
    script = """
import ctypes, sys
from tests import cpu_hip
cpu_hip.install(sys.argv[1], sys.argv[2])
hip, image, function = cpu_hip.library(), open(sys.argv[3], "rb").read(), ctypes.c_void_p()
hip.hipModuleGetFunction(ctypes.byref(function), image, b"trap")
hip.hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None)
"""
    arguments = [toolchain.locate().clang, code_object.parent, code_object]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=SOURCE.parents[2], capture_output=True
    )
    assert done.returncode == -signal.SIGABRT
    assert b"the kernel trapped" in done.stderr
