"""Defines the base class of kernel families that call a library, and so have nothing to compile.

Such a family has one candidate, such as torch's matmul. Tuning times that candidate beside the
generated kernels, and dispatch can run it for a shape that has no tuned row.
"""

from collections import Counter

from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, P, Ranked, Ranking, Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem

# A library call takes roughly this launch time, and reaches this share of the roofline. The
# estimate is used only to order candidates.
LAUNCH_US = 4
ROOFLINE_SHARE = 0.6


class LibraryFamily(Family[P]):
    """A library call, such as torch's matmul, as a family with one kernel."""

    backend = "vendor"
    role = Role.DEFAULT
    kernel = "torch"

    def owns(self, problem: P, kernel: str) -> bool:
        """Returns whether `kernel` is the name of this family's one kernel."""
        return kernel == self.kernel

    def why_invalid(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        """Returns why the library cannot run the shape, or None. Subclasses add the limits."""
        return None

    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        """Returns a ranking of the one candidate, or an empty ranking with the reason."""
        candidate = Candidate(self.backend, self.kernel)
        reason = self.why_invalid(problem, device, candidate)
        if space.deterministic and not self.is_deterministic(problem, candidate):
            reason = "not deterministic"
        if reason:
            return Ranking(entries=[], valid=0, rejected=Counter([reason]))
        return Ranking(entries=[Ranked(candidate, library_estimate_us(problem, device))], valid=1)


def library_estimate_us(problem: Problem, device: Device) -> float:
    """Returns a rough time for a library's call, from the roofline."""
    return LAUNCH_US + problem.roofline_us(device) / ROOFLINE_SHARE
