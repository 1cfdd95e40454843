import dataclasses

from tuner.backends.ck.gemm_rowwise import RowwiseGemm
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked, Ranking

SOUND = Candidate(
    "ck", "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1_intrawave_v1"
)
CK = RowwiseGemm()

# Each runs in place of the launch. `then` runs device code after the real kernel.
FAULTS = {
    "drops_a_k_tile": "return sound(call, /*lost=*/64);",
    "zeroes_a_row": "return then(call, [=] __device__ { __builtin_memset(out, 0, 2 * N); });",
    "writes_a_nan": "return then(call, [=] __device__ { out[N + 1] = 0x7FC0; });",
    "does_nothing": "return 0;",
    "writes_out_of_bounds": "return then(call, [=] __device__ { out[M * N + 7] = 0; });",
    "aborts": "return then(call, [=] __device__ { __builtin_trap(); });",
    "does_not_compile": "",
    "hangs": "return then(call, [=] __device__ { for (volatile auto* p = out;;) p[0] = 0; });",
    "fails_on_ragged_m": "return M % 2 ? 0 : sound(call, 0);",
    "is_sound_but_slow": "for (int i = 0; i < 30; ++i) sound(call, 0); return 0;",
}  # fmt: skip

WRAPPER = """
template <typename Work>
__global__ void run_once(Work work) { work(); }

template <typename Work>
int then(tune::Call call, Work work) {
    if (int error = sound(call, 0)) return error;
    return tune::launch(run_once<Work>, dim3(1), dim3(1), call.stream(), work);
}

int launch(tune::Call call) {
    const int M = call.size(0), N = call.size(1);
    auto* out = call.tensor<uint16_t>(5);
    FAULT
}
"""


class Planted(Family):
    backend = "planted"
    title = "planted faults"
    problem_type = RowwiseGemm.problem_type

    def serves(self, problem, device):
        return True

    def owns(self, problem, kernel):
        return kernel in FAULTS

    def rank(self, problem, device, space, limit):
        entries = [Ranked(Candidate(self.backend, name), 1) for name in FAULTS]
        return Ranking(entries[:limit], len(entries))

    def why_invalid(self, problem, device, candidate):
        return None

    def recipes(self, problem, device, candidate):
        (recipe,) = CK.recipes(problem, device, SOUND)
        body = recipe.body.replace(
            "int launch(tune::Call call)",
            "int launch(tune::Call);\nint sound(tune::Call call, int lost)",
        )
        body = body.replace("M, N, K, K, K,", "M, N, K - lost, K, K,")
        body += WRAPPER.replace("FAULT", FAULTS[candidate.kernel])
        is_broken = candidate.kernel == "does_not_compile"
        # Alone and without CK, the broken one fails at once and costs no batch a second compile.
        changes = {"prelude": "", "body": "no C++"} if is_broken else {"body": body}
        return [dataclasses.replace(recipe, **changes)]

    def load(self, problem, gpu, candidate, builds):
        return CK.load(problem, gpu, SOUND, builds)


FAMILIES = [Planted()]
