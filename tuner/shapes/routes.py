"""Attaches a server's routes to shapes, and decides which table each shape is tuned for.

A *route* is the kernel that vLLM or SGLang calls for a layer, and the consumer (AITER, TunableOp or
the server's Triton MoE) whose table that kernel reads. The server may also pad or preshuffle the
weights, so routing can change the shape.

`Router` applies each server's routing rules, which are in `tuner.servers`. `assign` then pairs each
shape with the consumers to tune it for. In `Options`, `tuned_for` is the value of `--for`.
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

    `--for vllm` implies `--server vllm`. A model's config does not say whether its weights will be
    preshuffled, since the server decides that. So for a model, `--for aiter` implies a server too,
    unless the user gives the layout with `--preshuffle`.
    """
    server, tuned_for = options.server, options.tuned_for
    if tuned_for in set(Server):
        if server and server != tuned_for:
            raise TuneError(f"--for {tuned_for} contradicts --server {server}; leave --server out")
        server = Server(tuned_for)
    elif tuned_for == AITER and is_model and options.preshuffle is None:
        server = server or Server(usual_server().name)
    uses_aiter = options.uses_aiter
    if server and uses_aiter is None:
        uses_aiter = RELEASES[server].uses_aiter()  # reads the server's environment variable
    return replace(options, server=server, uses_aiter=uses_aiter)


class Router:
    """Routes the shapes of one source, such as a model or a log, for `options.server`.

    There is one method for each kind of source. Without a server, no shape gets a route.
    """

    def __init__(self, options: Options, model: ModelConfig | None = None) -> None:
        self._options = options
        self._server = RELEASES[options.server] if options.server else None
        if not self._server:
            return
        device = options.device()
        uses_aiter = bool(with_server(options, is_model=False).uses_aiter)
        aiter_install = chosen()  # the AITER of `--aiter`, or else the installed one
        aiter_facts = facts_of(aiter_install, device)
        self._serving = Serving(device, uses_aiter, options.fuse_shared, aiter=aiter_facts)
        """Everything besides the layer itself that the server's routing rules depend on."""
        if model:
            quantisation = model.section("quantization_config", "compression_config")
            quantiser, model_type = quantisation.text("quant_method"), model.text("model_type")
            self._serving = replace(self._serving, quantiser=quantiser, model_type=model_type)

    def route(self, layer: str, problem: Problem) -> tuple[Problem, Route | None]:
        """Returns a model's layer as the server calls it. Without a server, it has no route."""
        if self._server:
            return self._server.route(layer, problem, self._serving)
        if isinstance(problem, Moe):
            return self._for_dispatch(problem), None
        return problem, None

    def listed(self, shape: Shape) -> Shape:
        """Returns a shape from a shape list as the server calls it."""
        if not self._server:
            return shape
        problem, route = self.route(shape.layer, shape.problem)
        # If a MoE layer already has the server's layout, we assume that the list was written for
        # that server, and keep the layer's padding and types.
        if isinstance(shape.problem, Moe) and _have_same_layout(shape.problem, problem):
            return replace(shape, route=route)
        return replace(shape, problem=problem, route=route)

    def observed(self, shape: Shape) -> Shape:
        """Adds the route to a shape from a log or a trace, and keeps its observed layout."""
        routed = self.listed(shape)
        if routed.route and not _have_same_layout(routed.problem, shape.problem):
            # The observed layout is not the one that our rules predict. Trust the observation: keep
            # the shape as it is, and tune it for AITER's table.
            return replace(shape, route=Route("AITER", consumer=AITER))
        return routed

    def recorded(self, shape: Shape, op: str, table: str) -> Shape:
        """Adds the route that `tune record` saw: the server called `op`, which reads `table`.

        `table` is a consumer's name, `triton-moe` for either server's Triton MoE, or empty if the
        op reads no table of ours.
        """
        if not self._server:
            return shape
        consumer = f"{self._server.name}-moe" if table == "triton-moe" else table
        problem, predicted = self.route(layer="", problem=shape.problem)
        # If our rules agree with the recording, their route is preferred, because it also says
        # whether an export can move the layer from torch to AITER.
        if consumer and predicted and predicted.consumer == consumer and problem == shape.problem:
            return replace(shape, route=predicted)
        cause = "" if consumer else "it reads no table that tune writes"
        return replace(shape, route=Route(op, consumer, cause))

    def _for_dispatch(self, moe: Moe) -> Moe:
        """Returns a MoE layer as it is tuned when there is no server.

        Dispatch's CK kernels need whole tiles, as AITER's do, so the experts get vLLM's padding.
        That applies to MXFP4 experts on any GPU, and to other experts only on AMD.
        """
        padded = vllm.padded_experts(moe)
        if moe.scheme.has_mxfp4_weights:  # the activations get the type that AITER would give them
            return common.with_aiter_activation_type(padded, self._options.device())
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
        yield f"{release.title}'s routes decide the weights' layout, so --preshuffle is ignored."
    if warning := release.version_warning():
        yield warning


def with_aiter_calls(shapes: Iterable[Shape], options: Options) -> list[Shape]:
    """Returns the shapes, plus an AITER version of each layer that could move from torch to AITER.

    vLLM runs some layers with torch until AITER has a row for them, and then they *move* to AITER.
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
    """Yields each shape with each consumer to tune it for.

    A shape without a route goes to every consumer that the command asks for. A shape with a route
    goes to at most two: its route's consumer and dispatch, each only if the command allows it.

    Args:
        tuned_for: The word after `--for`, which names a consumer or a server.
        backends: The value of `--backend`, on which the default consumers depend.
    """
    if tuned_for in set(Server):
        # A server asks for no consumer by name. Its routes may lead to any consumer that can run
        # one of the backends.
        asked_for = []
        allowed_on_routes = {
            name
            for name, consumer_class in CONSUMERS.items()
            if not backends or not set(backends).isdisjoint(consumer_class.backends)
        }
    else:
        asked_for = consumers_for(tuned_for, backends)
        allowed_on_routes = {consumer.name for consumer in asked_for}
    consumer_of = functools.cache(_consumer_of)
    for shape in shapes:
        if shape.route is None:
            yield from (Assignment(shape, shape.problem, consumer) for consumer in asked_for)
            continue
        if Dispatch() in asked_for:
            yield Assignment(shape, _as_dispatched(shape.problem), Dispatch())
        if shape.route.consumer in allowed_on_routes:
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


def _have_same_layout(first: Problem, second: Problem) -> bool:
    """Returns whether the problems agree on `preshuffle`, which an op without weights lacks."""
    return getattr(first, "preshuffle", None) == getattr(second, "preshuffle", None)
