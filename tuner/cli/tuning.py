"""The tuning commands: one for each op, made from its shape record."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import click

from tuner import paths, values
from tuner.cli import options
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.ops.problem import Problem
from tuner.shapes.shape import Server

if TYPE_CHECKING:
    from tuner.consumers.base import Consumer
    from tuner.executors import Executor
    from tuner.executors.local import LocalExecutor
    from tuner.search.request import Progress

# The search's matrices are small: numpy's thread pool would more than double its CPU time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


EXAMPLES = {
    "gemm": "--M 1,16,128 --N 4096 --K 8192 --dtype fp8",
    "moe": "--tokens 16,64 --model-dim 4096 --inter-dim 1792 --experts 8 --topk 2 --dtype fp8",
    "attention": "--batch 4 --heads 16 --seq 2048 --head-dim 128 --dtype bf16 --causal",
    "norm": "--M 1,64,4096 --N 8192 --dtype bf16 --residual",
}


def _read_backends(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    from tuner.kernels.registry import parse_backends

    return None if text is None else parse_backends(text)


backend = click.option(
    "--backend",
    callback=_read_backends,
    metavar="A[,B...]",
    help="ck, aiter, triton, vendor... Default: all that fit.",
)
jobs = click.option(
    "--jobs", type=click.IntRange(1, 1024), help="Compiles at a time. Default: the cores."
)
budget = click.option(
    "--budget",
    callback=lambda _, __, text: (
        None if text is None else values.read(values.duration_s, text, "--budget")
    ),
    metavar="TIME",
    help="Stop after, say, 30m.",
)
ray = click.option("--ray", metavar="ADDRESS", help="Work on this Ray cluster: auto, or HOST:PORT.")


aiter = click.option(
    "--aiter",
    type=options.PATH,
    metavar="DIR",
    expose_value=False,
    is_eager=True,
    callback=options.choose_aiter,
    help="The AITER to race and tune for. Default: the installed one.",
)


def read_consumer(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    from tuner.all_consumers import CONSUMERS

    # Only a command with sources knows the layers that a server's routes start from.
    servers = Server if context.command.name in ("run", "nightly") else ()
    return str(values.read(values.one_of(*servers, *CONSUMERS), text, option.opts[0]))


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
    options.target,
    backend,
    for_consumer,
    aiter,
    click.option(
        "--mode",
        type=click.Choice(["predict", "guided", "exhaustive"], case_sensitive=False),
        help="Default: guided on the target GPU, predict without it.",
    ),
    click.option(
        "--space", type=options.PATH, help="A JSON space, or a CSV with a kernelName column."
    ),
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
    options.deterministic,
    options.offline,
    options.results,
    options.as_json,
)


def search_options(function: Any) -> Any:
    """The flags that `tune_shapes` takes."""
    for option in reversed(_SEARCH_OPTIONS):
        function = option(function)
    return function


def op_command(kind: type[Problem]) -> click.Command:
    flags = EXAMPLES.get(kind.op, "--shapes shapes.csv")

    @click.command(kind.op, help=f"{kind.__doc__}\n\n\b\nExample:\n  tune {kind.op} {flags}")
    @options.shape_flags(kind)
    @click.option("--shapes", type=options.PATH, help="A shape list; flags fill in what it lacks.")
    @search_options
    def command(shapes: Path | None, **arguments: Any) -> None:
        from tuner.shapes.lists import from_flags

        problems = from_flags(kind, options.take_shape_flags(kind, arguments), shapes)
        tune_shapes(problems, **arguments)

    return command


@overload
def open_executor(jobs: int | None) -> "LocalExecutor": ...
@overload
def open_executor(jobs: int | None, ray_address: str | None) -> "Executor": ...
def open_executor(jobs: int | None, ray_address: str | None = None) -> "Executor":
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
    from tuner.cli.progress import open_progress

    with (
        contextlib.closing(open_progress()) as progress,
        contextlib.closing(open_executor(jobs, ray_address)) as executor,
    ):
        yield executor, progress


def default_device(target: Device | None, ray_address: str | None = None) -> Device:
    """The target if one was named, else the first GPU of this machine or cluster, else MI300X."""
    from tuner.measure.trial import GpuLostError

    if target:
        return target
    with contextlib.closing(open_executor(1, ray_address)) as executor:
        for gpu in executor.open_gpus():
            with contextlib.suppress(GpuLostError):
                return gpu.card.device
    return DEFAULT_TARGET


def tune_shapes(
    problems: Sequence[Problem],
    *,
    target: Device | None,
    backend: tuple[str, ...] | None,
    consumer: str | None,
    mode: str | None,
    space: Path | None,
    listed: int | None,
    jobs: int | None,
    budget: float | None,
    ray: str | None,
    deterministic: bool,
    results: Path | None,
    as_json: bool,
    lenient: bool = False,
    routes: Mapping[Problem, Sequence["Consumer"]] | None = None,
) -> None:
    """Tunes or lists the shapes as the flags ask, prints the result, and exits."""
    from tuner.all_consumers import consumers_for
    from tuner.cli import outcomes
    from tuner.cli.progress import open_progress
    from tuner.kernels.space import Space, read_space
    from tuner.search import run
    from tuner.search.request import Mode, Request

    axes = read_space(space) if space else Space()
    request = Request(
        problems=problems,
        results=paths.results_dir(results),
        targets=[target] if target else [],
        mode=Mode(mode.lower()) if mode else None,
        backends=backend,
        space=replace(axes, deterministic=deterministic),
        consumers=consumers_for(consumer, backend),
        routes=routes or {},
        budget_s=budget,
        lenient=lenient,
    )
    if listed:
        device = default_device(target, ray)
        rankings = run.rank(request, device, open_progress(), listed)
        raise SystemExit(outcomes.print_rankings(rankings, device, as_json))
    with working(jobs, ray) as (executor, progress):
        finished = run.tune(request, executor, progress)
    raise SystemExit(outcomes.print_outcomes(finished, request, as_json))
