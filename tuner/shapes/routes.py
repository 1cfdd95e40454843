"""Gives shapes the routes that the named server takes for them."""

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
    """Returns the options with the server that `--for` implies, and whether it has AITER on.

    `--for aiter` implies a server only if the source is a model and `preshuffle` was not given.
    """
    server, word = options.server, options.tuned_for
    if word in set(Server):
        if server and server != word:
            raise TuneError(f"--for {word} contradicts --server {server}; leave --server out")
        server = Server(word)
    elif word == AITER and is_model and options.preshuffle is None:
        server = server or Server(usual_server().name)
    if not server or options.uses_aiter is not None:
        return replace(options, server=server)
    return replace(options, server=server, uses_aiter=RELEASES[server].uses_aiter())


class Router:
    """Turns the layers of one source into the calls that the options' server makes."""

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
        return self._for_dispatch(problem) if isinstance(problem, Moe) else problem, None

    def listed(self, shape: Shape) -> Shape:
        """Returns a list's shape as the server calls it."""
        if not self._release:
            return shape
        problem, route = self.route(shape.layer, shape.problem)
        given = shape.problem
        # A MoE layer that already has the route's layout came from a server, so it is not changed.
        is_done = isinstance(given, Moe) and _layout(given) == _layout(problem)
        return replace(shape, problem=given if is_done else problem, route=route)

    def observed(self, shape: Shape) -> Shape:
        """Adds the route to a shape from a log or a trace, and keeps its observed layout."""
        routed = self.listed(shape)
        if routed.route and _layout(routed.problem) != _layout(shape.problem):
            return replace(shape, route=Route("AITER", AITER))
        return routed

    def recorded(self, shape: Shape, op: str, table: str) -> Shape:
        """Returns the shape of a recording, with the route that `tune record` saw."""
        if not self._release:
            return shape
        consumer = f"{self._release.name}-moe" if table == "triton-moe" else table
        problem, expected = self.route("", shape.problem)
        if expected and consumer and (problem, expected.consumer) == (shape.problem, consumer):
            return replace(shape, route=expected)
        cause = "" if consumer else "it reads no table that tune writes"
        return replace(shape, route=Route(op, consumer, cause))

    def _for_dispatch(self, moe: Moe) -> Moe:
        """Pads the experts as vLLM does, because CK's kernels need the same tiles as AITER's."""
        whole = vllm.padded_experts(moe)
        if moe.scheme.has_mxfp4_weights:
            return common.with_activations(whole, self._options.device())
        return whole if whole == moe or self._options.device().is_amd else moe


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
    """Returns the shapes, plus the AITER call of each layer that could move from torch to AITER.

    Those calls are added only if the run tunes AITER's table.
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
    is_for_server = tuned_for in set(Server)
    wanted = [] if is_for_server else consumers_for(tuned_for, backends)
    names = {consumer.name for consumer in wanted}
    if is_for_server:
        names = {
            n for n, kind in CONSUMERS.items() if not backends or {*backends} & {*kind.backends}
        }
    consumer_of = functools.cache(_consumer_of)
    for shape in shapes:
        if shape.route is None:
            yield from (Assignment(shape, shape.problem, consumer) for consumer in wanted)
            continue
        if Dispatch() in wanted:
            yield Assignment(shape, _as_dispatched(shape.problem), Dispatch())
        if shape.route.consumer in names:
            yield Assignment(shape, shape.problem, consumer_of(shape.route))


def consumers_by_problem(assignments: Iterable[Assignment]) -> dict[Problem, list[Consumer]]:
    found: dict[Problem, list[Consumer]] = {}
    for _, problem, consumer in assignments:
        if consumer not in found.setdefault(problem, []):
            found[problem].append(consumer)
    return found


def _consumer_of(route: Route) -> Consumer:
    is_moved = route.consumer == AITER and route.can_move
    return AiterAgainstTorch() if is_moved else CONSUMERS[route.consumer]()


def _as_dispatched(problem: Problem) -> Problem:
    """Removes the padding and the flags that apply to a server's call but not to dispatch's."""
    if isinstance(problem, Moe):
        return replace(problem, no_masked_slot=False, model_pad=0, inter_pad=0)
    return replace(problem, row_pad=0) if isinstance(problem, Gemm) else problem


def _layout(problem: Problem) -> bool | None:
    return getattr(problem, "preshuffle", None)
