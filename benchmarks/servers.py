"""The share of a model's GEMM and MoE time that the judge sees reach a row after an export.

It needs TUNE_TEST_AITER, and takes about 4 CPU minutes for each server and GPU:

    python -m benchmarks.servers [vllm|sglang] [mi300x|mi355x] [DEPLOYMENT]... [EXPORT'S FLAG]...
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

from tests import cpu_aiter, judge
from tests.judge import compare
from tests.judge.deployments import PREFILL_TOKENS, UNBUILDABLE
from tests.servers.walk import Walk, asked_series, line_of
from tuner import settings
from tuner.devices import parse_target
from tuner.shapes.costs import is_counted, typical_us
from tuner.shapes.shape import Buckets, Options, Server
from tuner.shapes.sources import load_workloads

DECODE_TOKENS = 64
MOVED = "AITER's gemm_a8w8_bpreshuffle"
JUDGED_SIZES = (1, 8, DECODE_TOKENS, 272)


def reach(walk, deployment, calls, tokens):
    """Returns the shares of a pass that a row answered and that could be, and the other layers."""
    device, lines = parse_target(walk.target), walk.tunableop_lines()
    answered = {}
    for call in calls:
        for seen in compare.of_calls([call]):
            has_row = bool(call.row) or line_of(call, seen.size) in lines
            answered.setdefault((seen.op, seen.weight), {})[seen.size] = has_row
    total_us = reachable_us = answered_us = 0
    others = []
    for shape in filter(is_counted, shapes_of(walk, deployment, tokens)):
        time_us, seen = (
            shape.calls * typical_us(shape.problem, device),
            compare.of_shape(shape, device.gfx),
        )
        total_us += time_us
        if not shape.route.consumer:
            others.append(shape.layer)
            continue
        reachable_us += time_us
        if seen.op == compare.TRITON_MOE:
            has_row = walk.runs_our_tile(calls, seen.size)
        else:
            # vLLM computes logits outside its graphs, so the judge sees them at other sizes.
            by_size = answered.get((seen.op, seen.weight)) or answered[MOVED, seen.weight]
            has_row = by_size[min(by_size, key=lambda size: abs(size - seen.size))]
        answered_us += time_us if has_row else 0
    return answered_us / total_us, answered_us / reachable_us, others


def shapes_of(walk, deployment, tokens):
    _, tp, _, dp, _, ep = deployment.tune_flags(walk.server)
    options = Options(
        **{"tp": int(tp), "dp": int(dp), "ep": int(ep), "tokens": (tokens,)},
        server=Server(walk.server),
        buckets=Buckets.NONE,
        device=lambda: parse_target(walk.target),
    )
    with walk.machine(), settings.changed(aiter=cpu_aiter.install().root):
        return load_workloads([walk.folder / "whole" / deployment.name], options)[0].shapes


def measure(server, target, names, flags, folder):
    walk = Walk(server, target, folder, aiter=True)
    deployments = [
        judge.DEPLOYMENTS[name] for name in names if (server, target, name) not in UNBUILDABLE
    ]
    failed = [d.name for d in deployments if walk.tune(d).exit_code]
    fates = {title: len(places) for title, places in walk.export(*flags).items()}
    served = walk.serve(deployments, JUDGED_SIZES)
    series = walk.exported_series()
    unasked = series - asked_series(list(itertools.chain(*served)))
    print(f"{server} on {target}: {fates}; runs with a failed shape: {failed}")
    print(f"  {len(unasked)} of {len(series)} exported series were not asked for: {unasked}")
    for deployment, calls in zip(deployments, served, strict=True):
        wrong = walk.disagreements(deployment, calls)
        print(f"  {deployment.name}: coverage is wrong about {len(wrong)} calls {wrong[:2]}")
        for tokens in (DECODE_TOKENS, PREFILL_TOKENS):
            of_all, of_reachable, others = reach(walk, deployment, calls, tokens)
            print(f"    {tokens}: {of_all:.1%} of all, {of_reachable:.1%} of reachable; {others}")


def main():
    names = [word for word in sys.argv[1:] if word in judge.DEPLOYMENTS]
    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    for server, target in itertools.product(judge.SERVERS, judge.TARGETS):
        if set(sys.argv[1:]) <= {server, target, *names, *flags}:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["TUNE_CACHE"] = f"{folder}/cache"  # The scripted builds are not real.
                measure(server, target, names or list(judge.DEPLOYMENTS), flags, Path(folder))


if __name__ == "__main__":
    main()
