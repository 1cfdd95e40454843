"""Each benchmark is a module with a `main`, and runs in a process of its own."""

import subprocess
import sys

from tuner.executors.local import has_gpu

ON_CPU = (
    "startup",
    "replay",
    "ranking",
    "ck_compile",
    "tables",
    "logs",
    "traces",
    "estimate",
    "scheduler",
)
ON_GPU = (
    "tuning_time",
    "quality",
    "dispatch",
    "inductor",
    "untuned",
    "host_time",
    "decoder",
    "triton_moe",
)

names = sys.argv[1:] or (ON_CPU + ON_GPU if has_gpu() else ON_CPU)
if unknown := set(names) - {*ON_CPU, *ON_GPU}:
    sys.exit(f"error: no benchmark '{unknown.pop()}'; use {', '.join(ON_CPU + ON_GPU)}")
failed = False
for name in names:
    print(f"\n== {name}", flush=True)
    failed |= bool(subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode)
sys.exit(failed)
