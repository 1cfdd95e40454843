"""Defines `Candidate` in a module of its own, so that tables need not import a backend."""

from typing import NamedTuple

JOINT = "+"
"""Stands between the names of the two stages in the name of a MoE layer's kernel."""


class Candidate(NamedTuple):
    """Identifies a kernel and its split count. With a problem, this is enough to build it."""

    backend: str
    kernel: str
    """This is the kernel's name, which spells out its parameters."""
    split_k: int = 1

    def __str__(self) -> str:
        split = f" split_k={self.split_k}" if self.split_k > 1 else ""
        return f"{self.backend} {self.kernel}{split}"
