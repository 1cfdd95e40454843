from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Ranked, Ranking, Role
from tuner.kernels.library import LibraryFamily
from tuner.ops.gemm import Gemm


class Scripted(LibraryFamily):
    backend, problem_type = "aiter", Gemm

    def serves(self, problem, device):
        return problem.dtype != "fp16" and device.is_amd

    def prepare(self, problem, gpu, inputs):
        """Overridden, so that the search asks the bench to prepare it."""

    def load(self, problem, gpu, candidate, builds):
        raise AssertionError("a scripted GPU loads nothing")


class Rival(Scripted):
    title, role, kernel = "Rival", Role.RIVAL, "public_op"


class Assembly(Scripted):
    title, role = "Assembly", Role.TUNED

    def discover(self, problem, gpu, inputs):
        """The scripted bench answers in its place."""

    def owns(self, problem, kernel):
        return kernel.startswith("asm_")

    def rank(self, problem, device, space, limit):
        entries = [Ranked(Candidate("aiter", f"asm_{n}"), 10 + n) for n in range(100)]
        return Ranking(entries[:limit], len(entries))


FAMILIES = [Rival(), Assembly()]
