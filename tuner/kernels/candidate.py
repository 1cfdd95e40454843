"""Defines `Candidate` in a module of its own, so that tables need not import a backend."""

from typing import NamedTuple

JOINT = "+"
"""Separates the two stages in the name of a MoE layer's kernel, as in `first+second`."""


class Candidate(NamedTuple):
    """A kernel and its count of K splits. With a problem, these determine what to compile."""

    backend: str
    kernel: str
    """The kernel's name, which encodes its parameters."""
    split_k: int = 1

    def __str__(self) -> str:
        split = f" split_k={self.split_k}" if self.split_k > 1 else ""
        return f"{self.backend} {self.kernel}{split}"
