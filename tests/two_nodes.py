"""Tunes on a real Ray cluster of two nodes, with real CK compiles, and kills one of the nodes.

`python -m tests.two_nodes FOLDER` prints what happened as JSON. The cluster runs in a network
namespace that has only loopback, and each node and the driver has its own kernel cache.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests import stand_in
from tuner import cli, paths
from tuner.cli import tuning
from tuner.executors.isolated import IsolatedBench

# Its own process ids too: Ray's agents outlive their node, and end only with the namespace.
OWN_NETWORK = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc")
# The first process there has to reap orphans: Ray's actors take a zombie raylet for a living one.
REAPER = ("bash", "-c", '"$@"; exit', "reaper")
# Given 127.0.0.1, Ray would look for the machine's outward address instead.
NODES = {"head": "127.0.0.2", "second": "127.0.0.3"}
ADDRESS = f"{NODES['head']}:6379"
CARDS = {"head": "mi300x", "second": "mi308x"}
TILE = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
FLAGS = "--M 1,5,21,33 --N 40 --K 64 --dtype int8 --backend ck --mode exhaustive"


def mixed_bench(index):
    return stand_in.isolated_bench(stand_in.Script(cards=(CARDS[os.environ["NODE"]],)), index)


def open_cpu_runtime(index):
    from tests import rig

    return rig.open_bench(index)


def checking_bench(index):
    return IsolatedBench(index, open_cpu_runtime, deadline_s=300)


def drive(bench):
    """`tune --ray`, with stand-ins for the GPUs that the nodes claim to have."""
    from tests import two_nodes
    from tuner.executors.ray_cluster import RayExecutor

    tuning.open_executor = lambda jobs, ray: RayExecutor(ray, jobs, getattr(two_nodes, bench))
    cli.main()


def hidden_gpu():
    """What a driver says of a cluster that offers no GPU, and whose nodes each find one."""
    from tuner.executors import ray_cluster

    ray_cluster.look_for_gpu = lambda: (True, None)
    with contextlib.closing(ray_cluster.RayExecutor(ADDRESS)) as executor:
        for node in executor._nodes:
            del node["Resources"]["GPU"]
        executor.open_gpus()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = {}
        self._token = secrets.token_hex(32)
        # Without this file the head asks cloud metadata services, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def environment(self, name):
        own = {
            "NODE": name,
            "CLUSTER": self.folder,
            "HOME": self.folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_worker_niceness": 0,
            "RAY_TMPDIR": self.folder,
            "RAY_USAGE_STATS_ENABLED": 0,
            # Off, Ray does not look for a route to the outside; a node that joins needs it on.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": int(name == "second"),
            "TUNE_CACHE": self.folder / name,
            "TUNE_TOOLCHAIN": paths.toolchain_dir(),
            "PYTHONPATH": Path(__file__).parents[1],
        }
        return os.environ | {name: str(value) for name, value in own.items()}

    def start(self, name, *flags):
        command = [Path(sys.executable).with_name("ray"), "start", "--block", *flags]
        command += [f"--node-ip-address={NODES[name]}", "--num-cpus=1", "--num-gpus=1"]
        command += ["--object-store-memory=100000000", "--disable-usage-stats"]
        (paths.cache_dir() / "cpu").mkdir(parents=True, exist_ok=True)
        (self.folder / name).mkdir()
        (self.folder / name / "cpu").symlink_to(paths.cache_dir() / "cpu")  # the tests' HIP runtime
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            self.nodes[name] = node = subprocess.Popen(
                command, env=self.environment(name), stdout=output, stderr=output
            )
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            time.sleep(0.2)

    def processes(self, name=None):
        """Those that this cluster started, known by their environment."""
        wanted = {"CLUSTER": str(self.folder)} | ({"NODE": name} if name else {})
        return stand_in.processes_with(wanted)

    def compilers_on(self, name):
        return [process for process in self.processes(name) if "clang" in process.info["name"]]

    def kill(self, name):
        """Only Ray's own processes: our workers and compilers have to follow by themselves."""
        node = psutil.Process(self.nodes[name].pid)
        for process in (node, *node.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.pop(name).wait()

    def tune(self, bench, results, kernels, once_both_compile=lambda driver: None):
        space = self.folder / "space.csv"
        space.write_text("\n".join(["kernelName", *(f"{TILE}_{kernel}" for kernel in kernels)]))
        command = [sys.executable, "-m", "tests.two_nodes", "drive", bench, "gemm", *FLAGS.split()]
        command += ["--ray", ADDRESS, "--space", space, "--results", results, "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        driver = subprocess.Popen(command, env=self.environment("driver"), cwd=self.folder, **pipes)
        compiling = set()
        while driver.poll() is None and compiling != set(NODES):
            compiling |= set(filter(self.compilers_on, self.nodes))
            time.sleep(0.5)
        once_both_compile(driver)
        output, errors = driver.communicate()
        return {
            "exit": driver.returncode,
            "compiled on": sorted(compiling),
            "notes": errors.splitlines(),
            "output": output,
            "compilers left": stand_in.outliving(lambda: self.compilers_on(None)),
        }


def scenario(folder):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    cluster = Cluster(folder)
    # Each kernel has two builds, with and without split-K: one for each node.
    one, two = ["intrawave_v1"], ["intrawave_v1", "interwave_v1"]
    try:
        cluster.start("head", "--head", "--include-dashboard=false")
        cluster.start("second", f"--address={ADDRESS}")
        hiding = [sys.executable, "-m", "tests.two_nodes", "hide"]
        options = {"env": cluster.environment("driver"), "capture_output": True, "text": True}
        return {
            "hidden": subprocess.run(hiding, **options).stderr,
            "stopped": cluster.tune("mixed_bench", "mixed", one, subprocess.Popen.terminate),
            "mixed": cluster.tune("mixed_bench", "mixed", one),
            "killed": cluster.tune(
                "checking_bench", "killed", two, lambda _: cluster.kill("second")
            ),
            "left on the killed node": stand_in.outliving(lambda: cluster.processes("second")),
        }
    finally:
        for process in cluster.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    if sys.argv[1] == "drive":
        bench = sys.argv[2]
        del sys.argv[1:3]
        drive(bench)
    elif sys.argv[1] == "hide":
        hidden_gpu()
    elif sys.argv[1] == "inside":
        print(json.dumps(scenario(Path(sys.argv[2]).absolute()), indent=1))
    else:
        from tests import rig

        rig.prepare_environment()
        inside = [sys.executable, "-m", "tests.two_nodes", "inside", sys.argv[1]]
        os.execvp("unshare", [*OWN_NETWORK, *REAPER, *inside])
