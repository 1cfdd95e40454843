"""AITER tries finer sizes before a power of two, where a row that it ships would hide ours."""

from tests.shapes.support import aiter, document, miss, write
from tuner import settings
from tuner.aiter.install import Install
from tuner.shapes.shape import Options
from tuner.shapes.sources import load_shapes

POWERS = [2**power for power in range(15)]


def shared_gate_up(shapes):
    return [shape["M"] for shape in shapes if shape["layer"] == "shared_gate_up"]


def test_a_model_is_also_tuned_where_a_shipped_row_would_come_first(tune):
    command = (
        f"shapes deepseek-v3 --tp 8 --json --target mi300x --aiter {aiter([48, 64, 104, 7000])}"
    )
    assert shared_gate_up(document(tune(command))) == sorted([*POWERS, 48, 104])
    assert shared_gate_up(document(tune(f"{command} --tokens 32..64,128"))) == [
        32,
        48,
        64,
        104,
        128,
    ]
    assert shared_gate_up(document(tune(f"{command} --tokens 64"))) == [64]
    assert shared_gate_up(document(tune(f"{command} --exact"))) == POWERS


def test_an_installed_aiter_counts_without_being_named():
    log = write("server.log", miss(40, 512, 7168))

    def sizes(source, **options):
        shapes = load_shapes([source], Options(**options))
        return [
            s.problem.M
            for s in shapes
            if s.problem.op == "gemm" and s.problem.N == 512 < s.problem.K
        ]

    assert (sizes("deepseek-v3", tp=8), sizes(log)) == (POWERS, [64])
    with settings.changed(aiter=Install.at(aiter([48])).root):
        assert (sizes("deepseek-v3", tp=8), sizes(log)) == (sorted([*POWERS, 48]), [48, 64])
