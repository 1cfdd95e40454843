"""What names one kernel. Kept apart so that tables need not import a backend."""

from typing import NamedTuple


class Candidate(NamedTuple):
    """With the problem, this is all that is needed to rebuild and launch a kernel."""

    backend: str
    kernel: str
    """Spells the kernel's parameters."""
    split_k: int = 1

    def __str__(self) -> str:
        split = f" split_k={self.split_k}" if self.split_k > 1 else ""
        return f"{self.backend} {self.kernel}{split}"
