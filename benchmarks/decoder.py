"""`tune estimate` against real decoders of `transformers`, which have random weights.

Each is profiled, tuned from its traces, and profiled again with its linear layers on `tuner.gemm`.
The estimate gets the traces' shapes and calls, and never their times.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch.profiler import profile

import tuner
from benchmarks import common
from tuner.gpu.device import Gpu
from tuner.shapes import lists, traces

SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
MODELS = {
    "Llama-3.1-8B": ("llama", (4096, 14336, 32, 32, 8, 128256)),
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2, 151936)),
}
# Sequences, and new tokens of each. A batch of 48 is served by the row of 64.
PASSES = {"decode 1": (1, 1), "decode 16": (16, 1), "decode 48": (48, 1), "prefill": (1, 2048)}
CONTEXT = 128
PROFILED_STEPS = 3
GEMM_OPS = {False: "aten::linear", True: "tuner::gemm"}


class SwitchedLinear(torch.nn.Linear):
    is_tuned = False

    def forward(self, x):
        if self.is_tuned:
            return tuner.gemm(x, self.weight, bias=self.bias)
        return super().forward(x)


def build(model_type, sizes, gpu):
    config = transformers.AutoConfig.for_model(model_type, **dict(zip(SIZES, sizes, strict=True)))
    # Under its own name it would get a mask in a graph, and so run a slower kernel than eagerly.
    transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
    with gpu.where:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="causal"
        )
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = SwitchedLinear
    return model.eval()


def forward_pass(model, sequences, tokens):
    """Returns a function that runs the same pass at every call, on torch's GEMMs or ours."""
    shape = (sequences, CONTEXT + tokens)
    ids = torch.randint(model.config.vocab_size, shape, device=model.device)
    context, new = ids[:, :CONTEXT], ids[:, CONTEXT:]
    SwitchedLinear.is_tuned = False
    cache = model(context, logits_to_keep=1).past_key_values if tokens == 1 else None
    kept = [(layer, layer.keys, layer.values) for layer in cache.layers] if cache else []

    def step(is_tuned):
        SwitchedLinear.is_tuned = is_tuned
        for layer, keys, values in kept:
            layer.keys, layer.values = keys, values
        return model(new, past_key_values=cache, use_cache=bool(kept), logits_to_keep=1).logits

    return step


def profiled_ms(step, is_tuned, path, gpu):
    """Returns one pass's time in GEMMs by torch's own sums, and writes the trace."""
    for _ in range(2):
        step(is_tuned)
    gpu.synchronize()
    with profile(record_shapes=True) as profiler:
        for _ in range(PROFILED_STEPS):
            step(is_tuned)
        gpu.synchronize()
    profiler.export_chrome_trace(str(path))
    calls = (event for event in profiler.events() if event.name == GEMM_OPS[is_tuned])
    return sum(call.device_time_total for call in calls) / PROFILED_STEPS / 1000


def command(*arguments):
    words = [sys.executable, "-m", "tuner", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def read_ms(trace):
    """Returns one pass's time in GEMMs, as we read it from a trace."""
    shapes = traces.read_trace(trace, lambda _: None).shapes
    return sum(s.calls * (s.profiled_us or 0) for s in shapes) / PROFILED_STEPS / 1000


def estimated_ms(paths, results, gpu):
    """Returns each trace's estimated time for one pass, today and with the tables."""
    listed = [path.with_suffix(".csv") for path in paths]
    for trace, path in zip(paths, listed, strict=True):
        shapes = traces.read_trace(trace, lambda _: None).shapes
        path.write_text(lists.render([replace(shape, profiled_us=None) for shape in shapes]))
    found = command("estimate", *listed, "--results", results, "--target", gpu.device.folder)
    return [
        [sum(p[time] for p in each["passes"]) / PROFILED_STEPS for time in ("today_ms", "tuned_ms")]
        for each in found["estimates"]
    ]


def eager_timer(work, gpu):
    def time_us():
        start = time.perf_counter()
        work()
        gpu.synchronize()
        return (time.perf_counter() - start) * 1e6

    return time_us


def gain(timers):
    """Formats the second timer's speed-up over the first, measured in interleaved rounds."""
    rounds = [
        [timer() for timer in timers[::order]][::order] for order in (1, -1) * (common.ROUNDS // 2)
    ]
    before, after = (statistics.median(times) / 1000 for times in zip(*rounds, strict=True))
    ratios = common.geomean([old / new for old, new in rounds], "{:.3f}x")
    return f"{before:.2f} to {after:.2f} ms, {ratios}"


def compare(name, model, gpu):
    """Prints the estimates beside the profiles, and returns the passes."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=common.RESULTS))
    results = folder / "results"
    results.mkdir()
    steps = {label: forward_pass(model, *sizes) for label, sizes in PASSES.items()}
    old, new = ([folder / f"{label} {when}.json" for label in steps] for when in ("old", "new"))
    before = [profiled_ms(s, False, path, gpu) for s, path in zip(steps.values(), old, strict=True)]
    predicted = estimated_ms(old, results, gpu)
    start = time.perf_counter()
    outcomes = command("run", *old, "--results", results)
    print(f"{name}: tuned {len(outcomes)} shapes in {time.perf_counter() - start:.0f} s")
    tuner.configure(results)
    estimated = estimated_ms(old, results, gpu)
    for place, (label, step) in enumerate(steps.items()):
        after = profiled_ms(step, True, new[place], gpu)
        theirs, ours = step(False).float(), step(True).float()
        print(f"  {label}: logits differ by {(ours - theirs).norm() / theirs.norm():.1%}")
        for when, profiled, trace, estimate in (
            ("before, with no table", before[place], old[place], predicted[place][0]),
            ("before", before[place], old[place], estimated[place][0]),
            ("after", after, new[place], estimated[place][1]),
        ):
            print(
                f"    GEMMs {when}: profiled {profiled:.3f} ms, read as {read_ms(trace):.3f}, "
                f"estimated {estimate:.3f} ({estimate / (profiled or math.nan) - 1:+.1%})"
            )
    return steps


def end_to_end(steps, gpu):
    for label, step in steps.items():
        sides = [lambda step=step, on=on: step(on) for on in (False, True)]
        eager = gain([eager_timer(side, gpu) for side in sides])
        timers = [gpu.timer(side)[0] for side in sides]
        for timer in timers:
            timer()  # the first replay uploads the graph
        print(f"  {label}, the whole pass: in a graph {gain(timers)}; eager {eager}")


@torch.no_grad()
def main(names):
    gpu = Gpu(0)
    gpu.activate()
    torch.manual_seed(0)
    print(f"{gpu.device.card}, transformers {transformers.__version__}")
    for name in names:
        end_to_end(compare(name, build(*MODELS[name], gpu), gpu), gpu)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
