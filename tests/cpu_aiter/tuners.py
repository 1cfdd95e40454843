"""Asks AITER's own tuners which kernels they would try on a shape.

This runs in a process that has the real AITER. Each tuner's `tune` method runs unchanged, up to
the point where it would hand its tasks to the GPUs.
"""

import contextlib
import functools
import importlib.util
import inspect
import io
import re
import sys
from unittest import mock

import pandas as pd

from tuner.aiter import formats
from tuner.aiter.install import installed
from tuner.aiter.inventory import inventory_of
from tuner.aiter.own_kernels import kernels_of, parse_moe
from tuner.aiter.ranking import Ranker

# For each table: the tuner's script, its class, and the flags that make it try every kernel.
_EVERY_LIBTYPE = ("--libtype", "all", "--splitK")
_BLOCKSCALE = ("ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py", "GemmA8W8BlockScaleTuner")
TUNERS = {
    formats.BF16: ("gemm_a16w16/gemm_a16w16_tune.py", "GemmA16W16Tuner", *_EVERY_LIBTYPE),
    formats.PRESHUFFLE: (
        "ck_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_tune.py",
        "GemmA8W8BpreShuffleTuner",
        *_EVERY_LIBTYPE,
    ),
    formats.BLOCKSCALE: (*_BLOCKSCALE, *_EVERY_LIBTYPE),
    formats.BLOCKSCALE_PRESHUFFLE: (*_BLOCKSCALE, *_EVERY_LIBTYPE, "--preshuffle"),
    formats.A4W4: (
        "ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_tune.py",
        "GemmA4W4BlockScaleTuner",
        "--splitK",
    ),
    formats.MOE: ("ck_gemm_moe_2stages_codegen/gemm_moe_tune.py", "FmoeTuner"),
}
# AITER ships rows for Triton's block-scale GEMM and for one-stage MXFP4, and has no tuner for them.
WITHOUT_TUNER = re.compile("^triton:triton$|MXfp4")
_ranker = functools.cache(Ranker)


def judge_ranking(problem, device):
    """Returns how many candidates we rank, and those of them that AITER's tuner would not try."""
    format, inventory = formats.format_of(problem), inventory_of(installed(), device.gfx)
    ranked = [candidate for _, candidate in _ranker(inventory, device).rank(problem, format)[0]]
    if not ranked:
        return 0, []
    if format is formats.MOE:
        tried, shipped = _stages_tried(problem, device), _stages_shipped(problem, inventory)
        refused = [c for c in ranked if not _stage_tags(c) - shipped <= tried]
    else:
        tried = _gemms_tried(problem, format, device)
        refused = [c for c in ranked if (kernels_of(c)[0].name, c.split_k) not in tried]
        refused += [c for c in ranked if _is_refused_at_launch(problem, kernels_of(c)[0].name)]
    return len(ranked), [c for c in refused if not WITHOUT_TUNER.search(c.kernel)]


def _is_refused_at_launch(problem, name):
    """Asks the launcher of FlyDSL's 16-bit GEMM, which refuses some that the tuner lists."""
    if not re.match(r"flydsl_gemm\d", name):
        return False
    from aiter.ops.flydsl import gemm_kernels

    validate = gemm_kernels._validate_hgemm_tiling
    config = gemm_kernels.get_flydsl_splitk_hgemm_kernel_params(name) | {"pack_n": 1}
    arguments = {key: config[key] for key in config.keys() & inspect.signature(validate).parameters}
    try:
        validate(problem.M, problem.N, problem.K, **arguments)
    except ValueError:
        return True
    return False


def _stages_shipped(problem, inventory):
    """Returns the stages that AITER ships for these widths, some from tuners that it keeps back."""
    widths = problem.model_dim, problem.inter_dim
    return {
        tag
        for row, winner in inventory.winners(formats.MOE)
        if (row.problem.model_dim, row.problem.inter_dim) == widths
        if len(kernels_of(winner)) == 2
        for tag in _stage_tags(winner)
    }


def _gemms_tried(problem, format, device):
    """Returns the name and the split of each kernel that the tuner would time."""
    tuner, tags = _tasks(problem, format, device)
    tried = set()
    for _, number, split, name, *rest in tags:
        libtype = rest[0] if rest else "asm"
        if libtype == "cktile":
            name = tuner.getKernelName(number, *rest)
        tried.add((name, format.split_of(libtype).read(split)))
    return tried


def _stages_tried(problem, device):
    """Returns each stage's name and `block_m`, and whether it uses the sorted layout."""
    _, tags = _tasks(problem, formats.MOE, device)
    return {(name, block_m, rest[1:] == [1]) for _, _, name, block_m, *rest in tags}


def _stage_tags(candidate):
    """Returns the tasks from which the tuner would put this candidate together."""
    layer = parse_moe(candidate.kernel)
    is_sorted = layer.stages[-1].generator.endswith("_layout")
    return {(stage.name, layer.block_m, is_sorted) for stage in layer.stages}


class _Dispatched(Exception):
    """Carries the tasks out of a tuner."""


def _tasks(problem, format, device):
    tuner, arguments = _tuner(format)
    cells = {"gfx": device.gfx, "cu_num": device.cu_num} | format.cells(problem, device.gfx)
    text = pd.DataFrame([cells]).to_csv(index=False)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            tuner.tune(pd.read_csv(io.StringIO(text)), pd.DataFrame(), arguments)
    except _Dispatched as dispatched:
        return tuner, [task[0] for task in dispatched.args[0]]
    return tuner, []


@functools.cache
def _tuner(format):
    script, class_name, *flags = TUNERS[format]
    path = installed().csrc / script
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault("einops", mock.Mock())  # only the reference results need it
    spec.loader.exec_module(module)

    def dispatch(tasks, *_, **__):
        raise _Dispatched(tasks)

    module.mp_tuner = dispatch
    module._opus_ensure_kids_compiled = None  # it would start the compiler
    keys = ["gfx", "cu_num", *format.shape_columns]
    tuner = getattr(module, class_name)(class_name, keys, list(format.result_columns))
    with mock.patch.object(sys, "argv", [script, *flags]):
        module.args = tuner.parse_args()  # one tuner reads this global of its script
    return tuner, module.args
