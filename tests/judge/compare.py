"""Describes the judge's calls and our routed shapes in the same words, so that they compare."""

from typing import NamedTuple

from tuner.aiter import formats
from tuner.ops.moe import Moe

TRITON_MOE = "its own Triton MoE kernel"
_BATCHED = "torch.bmm or Triton"
_OUR_NAMES = {"smallm_fp8": "its own HIP GEMM", "triton.fused_moe_kernel": TRITON_MOE}
_COMPARED_DETAILS = ("bias", "topk", "masked", "hidden_pad", "intermediate_pad")


class Seen(NamedTuple):
    """One call at one size."""

    op: str
    weight: tuple
    size: int
    stride: int = 0
    details: frozenset = frozenset()
    key: str = ""
    """The table that AITER looks into and, for experts, the key."""

    @property
    def has_table(self):
        return self.op.startswith(
            ("AITER's gemm", "AITER's fused", "torch.l", "torch._", TRITON_MOE)
        )


def of_calls(calls):
    """Returns what the judge saw, without the second launch of each Triton MoE layer."""
    experts = [call for call in calls if call.op.startswith("triton.") and "moe" in call.op]
    hidden = max((call.shape[-1] for call in experts), default=0)
    calls = [call for call in calls if call not in experts or call.shape[-1] == hidden]
    return {_of_call(call, size) for call in calls for size in call.sizes}


def _of_call(call, size):
    op = _OUR_NAMES.get(call.op, call.op.replace("aiter.", "AITER's "))
    if len(call.shape) == 3 and "moe" not in call.op:
        op = _BATCHED
    elif op.startswith("triton."):
        op = "Triton"
    elif call.dtype == "fp32":
        op = f"an fp32 {op}"
    seen = Seen(op, call.shape, size)
    if op == TRITON_MOE or not seen.has_table:
        return seen
    details = (word for word in call.details.split() if word.startswith(_COMPARED_DETAILS))
    key = f"{call.table} {call.key}" if call.table == "FMOE" else call.table
    return seen._replace(stride=call.stride, details=frozenset(details), key=key)


def of_shape(shape, gfx):
    """Returns what the judge should see for one of our routed shapes."""
    p, op = shape.problem, shape.route.server_op
    if "Triton" in op and op not in (TRITON_MOE, _BATCHED):
        op = "Triton"
    if isinstance(p, Moe):
        seen = Seen(op, p.weight_shapes(1)[0], p.tokens)
        slots = p.topk + (p.ep > 1 and not p.no_masked_slot)
        details = {f"topk={slots}": True, "masked": p.ep > 1, "bias": p.bias}
        details |= {f"hidden_pad={p.model_pad}": p.model_pad}
        details |= {f"intermediate_pad={p.inter_pad}": p.inter_pad}
    else:
        seen = Seen(op, (p.B, p.N, p.K) if p.batched else (p.N, p.K), p.M)
        details = {"bias": p.bias}
    if op == TRITON_MOE or not seen.has_table:
        return seen
    return seen._replace(
        stride=p.w_stride if getattr(p, "row_pad", 0) else 0,
        details=frozenset(word for word, is_passed in details.items() if is_passed),
        key=aiter_key(p, gfx) if shape.route.consumer == "aiter" else "",
    )


def aiter_key(problem, gfx):
    """Returns the table and, for experts, the key under which an export would write a row."""
    format = formats.format_of(problem)
    table = format.variable.removeprefix("AITER_CONFIG_")
    if format is not formats.MOE:
        return table
    _, *cells, gated, weight_first = format.cells(problem, gfx).values()
    return " ".join([table, *cells, str(gated == "1"), str(weight_first == "1")])


def disagreements(calls, shapes, gfx):
    """Returns the calls that no shape describes, and the shapes that the server does not call.

    A shape counts only at a size at which the judge ran its weight. The judge is the first rank,
    which alone adds the bias of a layer that is split along K.
    """
    seen = of_calls(calls)
    first_rank = {s.layer.removesuffix("_rank0") for s in shapes if s.layer.endswith("_rank0")}
    ours = {of_shape(shape, gfx) for shape in shapes if shape.layer not in first_rank}
    weights, run = {each.weight for each in seen}, {(each.weight, each.size) for each in seen}
    unasked = {s for s in ours - seen if s.weight not in weights or (s.weight, s.size) in run}
    return sorted(seen - ours), sorted(unasked)
