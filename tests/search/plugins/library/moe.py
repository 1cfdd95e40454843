from tests.search.plugins.library.gemm import Assembly
from tuner.kernels.candidate import Candidate
from tuner.ops.moe import Moe, MoeStage


class Stage(Assembly):
    title, problem_type = "Assembly stage", MoeStage


class Layer(Stage):
    title, problem_type = "Assembly layer", Moe

    def stage_plans(self, problem, device, space):
        return [tuple(problem.stage_problem(stage, m) for stage in (1, 2)) for m in (32, 64)]

    def join(self, problem, plan, winners):
        return Candidate("aiter", "+".join(winner.kernel for winner in winners))


FAMILIES = [Stage(), Layer()]
