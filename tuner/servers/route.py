"""Defines a route: the kernel that a server calls for a layer, and the table that the call reads.

A *consumer* is a library that reads one of our tables, such as AITER or torch's TunableOp. A call
whose kernel reads none of them is *unreachable*, because no tuning can change it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tuner.ops.problem import Problem

AITER = "aiter"
TUNABLEOP = "tunableop"


@dataclass(frozen=True, slots=True)
class Route:
    """Says what a server runs for one call, and which consumer's table can change that."""

    server_op: str
    """What the server calls without an export, such as `AITER's fused_moe` or `wvSplitK`."""
    consumer: str = ""
    """The name of the consumer whose table the call reads. It is empty if no row can reach it."""
    cause: str = ""
    """Why no row can reach the call."""
    can_move: bool = False
    """Whether one row in AITER's table would make the server call AITER instead, at every size."""


class RoutedCall(NamedTuple):
    """Pairs a call's problem with its route."""

    problem: Problem
    """The problem as the server calls it, with the server's layout, strides and padding."""
    route: Route


def to_aiter(problem: Problem, function: str) -> RoutedCall:
    """Routes a call to a function that reads AITER's tables."""
    return RoutedCall(problem, Route(f"AITER's {function}", AITER))


def to_torch(problem: Problem, function: str) -> RoutedCall:
    """Routes a call of hipBLASLt or rocBLAS. TunableOp's file chooses the library's solution."""
    return RoutedCall(problem, Route(f"torch.{function}", TUNABLEOP))


def to_own_kernel(problem: Problem, kernel: str) -> RoutedCall:
    """Routes a call to one of the server's own kernels, which no table can change."""
    return unreachable(problem, kernel, "it reads no table")


def to_aiters_triton(problem: Problem) -> RoutedCall:
    cause = "it reads AITER's JSON files, which tune does not write"
    return unreachable(problem, "AITER's Triton kernel", cause)


def unreachable(problem: Problem, server_op: str, cause: str) -> RoutedCall:
    """Routes a call that none of our rows can affect. `server_op` names the kernel that runs."""
    return RoutedCall(problem, Route(server_op, cause=cause))


def unchecked(problem: Problem) -> RoutedCall:
    """Routes a call for which we have not checked what the server does."""
    cause = "its route is not known; `tune record` shows it"
    return unreachable(problem, "a kernel of its own choice", cause)
