"""Attaches a server's routes to shapes, and decides which table each shape is tuned for.

A *route* is the kernel that vLLM or SGLang calls for a layer, and the *consumer* (AITER, TunableOp
or the server's Triton MoE) whose table that kernel reads. The server may also pad or preshuffle the
weights, so routing can change the shape. The rules themselves are in `tuner.servers`. *Dispatch*
(`tuner.gemm` and its siblings) is our own consumer, which is on no server's route.
"""

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tuner.aiter.install import chosen
from tuner.all_consumers import CONSUMERS, consumers_for
from tuner.consumers.base import Consumer
from tuner.consumers.dispatch import Dispatch
from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.servers import common, vllm
from tuner.servers.moves import AiterAgainstTorch
from tuner.servers.releases import RELEASES, usual_server
from tuner.servers.route import AITER, Route
from tuner.servers.serving import Serving, facts_of
from tuner.shapes.config import ModelConfig
from tuner.shapes.shape import Options, Server, Shape


def with_server(options: Options, *, is_model: bool) -> Options:
    """Returns the options with `server` and `uses_aiter` filled in.

    `--for vllm` implies `--server vllm`. For a model, `--for aiter` implies a server too, because
    the server decides whether the weights are preshuffled. No server is implied if `--preshuffle`
    or a shape list already gives that layout.
    """
    server, tuned_for = options.server, options.tuned_for
    if tuned_for in set(Server):
        if server and server != tuned_for:
            raise TuneError(f"--for {tuned_for} contradicts --server {server}; leave --server out")
        server = Server(tuned_for)
    elif tuned_for == AITER and is_model and options.preshuffle is None:
        server = server or Server(usual_server().name)
    if not server or options.uses_aiter is not None:
        return replace(options, server=server)
    return replace(options, server=server, uses_aiter=RELEASES[server].uses_aiter())


class Router:
    """Routes the shapes of one source, such as a model or a log, for `options.server`.

    There is one method for each kind of source. Without a server, no shape gets a route.
    """

    def __init__(self, options: Options, model: ModelConfig | None = None) -> None:
        self._options = options
        self._release = RELEASES[options.server] if options.server else None
        if not self._release:
            return
        device = options.device()
        uses_aiter = bool(with_server(options, is_model=False).uses_aiter)
        facts = facts_of(chosen(), device)
        self._serving = Serving(device, uses_aiter, options.fuse_shared, aiter=facts)
        if model:
            quantisation = model.section("quantization_config", "compression_config")
            quantiser, model_type = quantisation.text("quant_method"), model.text("model_type")
            self._serving = replace(self._serving, quantiser=quantiser, model_type=model_type)

    def route(self, layer: str, problem: Problem) -> tuple[Problem, Route | None]:
        """Returns a model's layer as the server calls it. Without a server, it has no route."""
        if self._release:
            return self._release.route(layer, problem, self._serving)
        if isinstance(problem, Moe):
            return self._for_dispatch(problem), None
        return problem, None

    def listed(self, shape: Shape) -> Shape:
        """Returns a shape from a shape list as the server calls it."""
        if not self._release:
            return shape
        problem, route = self.route(shape.layer, shape.problem)
        # A MoE layer that already has the server's layout was listed for that server, so its
        # padding and its types are kept as they are.
        if isinstance(shape.problem, Moe) and _layout(shape.problem) == _layout(problem):
            return replace(shape, route=route)
        return replace(shape, problem=problem, route=route)

    def observed(self, shape: Shape) -> Shape:
        """Adds the route to a shape from a log or a trace, and keeps its observed layout."""
        routed = self.listed(shape)
        if routed.route and _layout(routed.problem) != _layout(shape.problem):
            # The observed layout is not the one that our rules predict. Trust the observation: keep
            # the shape as it is, and tune it for AITER's table.
            return replace(shape, route=Route("AITER", AITER))
        return routed

    def recorded(self, shape: Shape, op: str, table: str) -> Shape:
        """Adds the route that `tune record` saw: the server called `op`, which reads `table`.

        If our rules predict the same table and shape, the predicted route is used. Only that route
        says whether an export can move the layer from torch to AITER (`can_move`).
        """
        if not self._release:
            return shape
        consumer = f"{self._release.name}-moe" if table == "triton-moe" else table
        problem, expected = self.route("", shape.problem)
        if consumer and expected and expected.consumer == consumer and problem == shape.problem:
            return replace(shape, route=expected)
        cause = "" if consumer else "it reads no table that tune writes"
        return replace(shape, route=Route(op, consumer, cause))

    def _for_dispatch(self, moe: Moe) -> Moe:
        """Returns a MoE layer as it is tuned when there is no server.

        Dispatch's CK kernels need whole tiles, as AITER's do, so the experts get vLLM's padding.
        That applies to MXFP4 experts on any GPU, and to other experts only on AMD.
        """
        padded = vllm.padded_experts(moe)
        if moe.scheme.has_mxfp4_weights:
            return common.with_activations(padded, self._options.device())
        if padded == moe:  # Finding the device is slow, and this layer does not need it.
            return moe
        return padded if self._options.device().is_amd else moe


def route_notes(options: Options) -> Iterator[str]:
    """Yields what the user should know about the routes that these options follow."""
    if not options.server:
        return
    release = RELEASES[options.server]
    if options.device().is_amd and not options.uses_aiter:
        yield f"Following {release.title}'s routes without AITER, since {release.switch} is off."
    if options.preshuffle is not None:
        yield f"{release.title}'s routes decide which weights are preshuffled, and not the flag."
    if warning := release.version_warning():
        yield warning


def with_moves(shapes: Iterable[Shape], options: Options) -> list[Shape]:
    """Returns the shapes, plus an AITER version of each layer that could move from torch to AITER.

    vLLM runs some layers with torch until AITER has a row for them (see `tuner.servers.moves`).
    Both versions are tuned, and the export picks the faster. Nothing is added unless `--for` names
    the server or AITER.
    """
    shapes = list(shapes)
    if options.tuned_for not in (options.server, AITER):
        return shapes
    return shapes + [moved(shape) for shape in shapes if shape.route and shape.route.can_move]


def moved(shape: Shape) -> Shape:
    """Returns the call that a layer makes once AITER's rows have moved it away from torch."""
    assert isinstance(shape.problem, Gemm)
    assert shape.route
    route = replace(shape.route, consumer=AITER)
    return replace(shape, problem=common.preshuffled(shape.problem), route=route)


class Assignment(NamedTuple):
    """A problem to tune for one of a source's shapes, and the consumer to tune it for."""

    shape: Shape
    problem: Problem
    consumer: Consumer


def assign(
    shapes: Iterable[Shape], tuned_for: str | None, backends: Collection[str] | None
) -> Iterator[Assignment]:
    """Yields what to tune. A routed shape goes only to its route's consumer and to dispatch.

    Args:
        tuned_for: The word after `--for`, which names a consumer or a server.
        backends: The value of `--backend`, on which the default consumers depend.
    """
    # `wanted` are the consumers of a shape without a route. A shape with a route goes to the
    # route's consumer, provided that its name is in `allowed`.
    if tuned_for in set(Server):
        wanted = []
        allowed = {
            name
            for name, consumer_class in CONSUMERS.items()
            if not backends or not set(backends).isdisjoint(consumer_class.backends)
        }
    else:
        wanted = consumers_for(tuned_for, backends)
        allowed = {consumer.name for consumer in wanted}
    consumer_of = functools.cache(_consumer_of)
    for shape in shapes:
        if shape.route is None:
            yield from (Assignment(shape, shape.problem, consumer) for consumer in wanted)
            continue
        if Dispatch() in wanted:
            yield Assignment(shape, _as_dispatched(shape.problem), Dispatch())
        if shape.route.consumer in allowed:
            yield Assignment(shape, shape.problem, consumer_of(shape.route))


def consumers_by_problem(assignments: Iterable[Assignment]) -> dict[Problem, list[Consumer]]:
    by_problem: dict[Problem, list[Consumer]] = {}
    for _, problem, consumer in assignments:
        consumers = by_problem.setdefault(problem, [])
        if consumer not in consumers:
            consumers.append(consumer)
    return by_problem


def _consumer_of(route: Route) -> Consumer:
    """Returns the route's consumer. A layer that `moved` gave to AITER is timed against torch."""
    is_moved = route.consumer == AITER and route.can_move
    return AiterAgainstTorch() if is_moved else CONSUMERS[route.consumer]()


def _as_dispatched(problem: Problem) -> Problem:
    """Removes the padding and the flags that apply to a server's call but not to dispatch's."""
    if isinstance(problem, Moe):
        return replace(problem, no_masked_slot=False, model_pad=0, inter_pad=0)
    return replace(problem, row_pad=0) if isinstance(problem, Gemm) else problem


def _layout(problem: Problem) -> bool | None:
    """Returns whether the weights are preshuffled, or None for an op that has no weights."""
    return getattr(problem, "preshuffle", None)
