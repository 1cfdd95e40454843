"""Defines the flags of the tuning commands, and makes a command for each op, such as `tune gemm`.

An op's command takes its shape flags from the op's `Problem` class. The module also opens the
executor, which compiles and times kernels in local processes or on a Ray cluster.
"""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import click

from tuner import values
from tuner.cli import options
from tuner.cli.help import TuningCommand
from tuner.cli.space_flags import SPACE_OPTIONS
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.ops.problem import Problem
from tuner.shapes.shape import Server

if TYPE_CHECKING:
    from tuner.executors import Executor
    from tuner.executors.local import LocalExecutor
    from tuner.search.request import Progress

# The search's matrices are small: numpy's thread pool would more than double its CPU time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

MAX_LEADERS = 1000
EXAMPLES = {
    "gemm": "--M 1,16,128 --N 4096 --K 8192 --dtype fp8",
    "moe": "--tokens 16,64 --model-dim 4096 --inter-dim 1792 --experts 8 --topk 2 --dtype fp8",
    "attention": "--batch 4 --heads 16 --seq 2048 --head-dim 128 --dtype bf16 --causal",
    "norm": "--M 1,64,4096 --N 8192 --dtype bf16 --residual",
}


def _read_backends(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    from tuner.kernels.registry import parse_backends

    return None if text is None else parse_backends(text)


def _read_budget(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    return None if text is None else values.read(values.duration_s, text, "--budget")


backend = click.option(
    "--backend",
    callback=_read_backends,
    metavar="A[,B...]",
    help="Backends to search, such as ck, aiter, triton or vendor. Default: all that apply.",
)
jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="How many compiles run at a time. Default: the number of cores.",
)
budget = click.option(
    "--budget",
    callback=_read_budget,
    metavar="TIME",
    help="Stop after this long, such as 30m.",
)
ray = click.option("--ray", metavar="ADDRESS", help="Work on this Ray cluster: auto, or HOST:PORT.")


aiter = click.option(
    "--aiter",
    type=options.PATH,
    metavar="DIR",
    expose_value=False,
    is_eager=True,
    callback=options.choose_aiter,
    help="The AITER to time against and tune for. Default: the installed one.",
)


def read_consumer(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """Parses `--for`, which names a consumer (a program that reads a table) or a server."""
    if text is None:
        return None
    from tuner.all_consumers import CONSUMERS

    # Which table a server reads depends on the layer, and only `run` and `nightly` know layers.
    servers = Server if context.command.name in ("run", "nightly") else ()
    flag = option.opts[0]
    return str(values.read(values.one_of(*servers, *CONSUMERS), text, flag))


for_consumer = click.option(
    "--for",
    "consumer",
    callback=read_consumer,
    metavar="NAME",
    help="Tune only this consumer's table, such as dispatch, aiter or tunableop. "
    "`run` and `nightly` also take vllm and sglang. "
    "Default: dispatch, and AITER if it is installed.",
)

_SEARCH_OPTIONS = (
    *SPACE_OPTIONS,
    options.target,
    backend,
    for_consumer,
    aiter,
    options.bf16_only,
    options.one_activation,
    click.option(
        "--mode",
        type=click.Choice(["predict", "guided", "exhaustive"], case_sensitive=False),
        metavar="MODE",
        help="guided, exhaustive or predict. Default: guided on the target GPU, else predict.",
    ),
    click.option(
        "--top",
        type=click.IntRange(1, MAX_LEADERS),
        metavar="N",
        help="Show each shape's N best candidates, with their resources.",
    ),
    click.option(
        "--trials",
        type=options.PATH,
        metavar="FILE",
        help="Write each candidate that was tried to a CSV file, with its time or its fault.",
    ),
    click.option("--no-save", is_flag=True, help="Neither read nor write the tables."),
    click.option(
        "--list",
        "listed",
        type=click.IntRange(1),
        metavar="N",
        help="Print each shape's N best-ranked candidates as CSV, and build nothing.",
    ),
    jobs,
    budget,
    ray,
    options.offline,
    options.results,
    options.as_json,
)


def search_options(function: Any) -> Any:
    """Adds the flags that `tune_shapes` takes."""
    for option in reversed(_SEARCH_OPTIONS):
        function = option(function)
    return function


def op_command(problem_class: type[Problem]) -> click.Command:
    """Returns the command that tunes one op, such as `tune gemm`."""
    example_flags = EXAMPLES.get(problem_class.op, "--shapes shapes.csv")
    example = f"tune {problem_class.op} {example_flags}"
    # Click does not rewrap a paragraph that starts with \b.
    help_text = f"{problem_class.__doc__}\n\n\b\nExample:\n  {example}"

    @click.command(problem_class.op, cls=TuningCommand, help=help_text)
    @options.shape_flags(problem_class)
    @click.option("--shapes", type=options.PATH, help="A shape list; flags fill in what it lacks.")
    @search_options
    def command(shapes: Path | None, **arguments: Any) -> None:
        from tuner.cli.tune_shapes import tune_shapes
        from tuner.shapes.lists import from_flags

        problems = from_flags(
            problem_class, options.take_shape_flags(problem_class, arguments), shapes
        )
        raise SystemExit(tune_shapes(problems, **arguments).exit_code)

    return command


@overload
def open_executor(jobs: int | None) -> "LocalExecutor": ...
@overload
def open_executor(jobs: int | None, ray_address: str | None) -> "Executor": ...
def open_executor(jobs: int | None, ray_address: str | None = None) -> "Executor":
    """Returns an executor on the Ray cluster at `ray_address`, or else on this machine."""
    if ray_address is not None:
        if not importlib.util.find_spec("ray"):
            raise TuneError("--ray needs Ray; install it with `pip install ray`")
        from tuner.executors.ray_cluster import RayExecutor

        return RayExecutor(ray_address, jobs)
    from tuner.executors.local import LocalExecutor

    return LocalExecutor(jobs)


@contextlib.contextmanager
def working(
    jobs: int | None, ray_address: str | None = None
) -> Iterator[tuple["Executor", "Progress"]]:
    """Opens an executor and a progress display, and closes both at the end."""
    from tuner.cli.progress import open_progress

    with (
        contextlib.closing(open_progress()) as progress,
        contextlib.closing(open_executor(jobs, ray_address)) as executor,
    ):
        yield executor, progress


def default_device(target: Device | None, ray_address: str | None = None) -> Device:
    """Returns the target, else the first GPU of this machine or cluster, else MI300X."""
    from tuner.measure.trial import GpuLostError

    if target:
        return target
    with contextlib.closing(open_executor(1, ray_address)) as executor:
        for gpu in executor.open_gpus():
            with contextlib.suppress(GpuLostError):
                return gpu.card.device
    return DEFAULT_TARGET
