"""Makes the random inputs and the expected results with which attention kernels are checked.

Tensors are [batch, seq, heads, head_dim], and `lse` is the log-sum-exp of each query's scores. In
the `einsum` strings, q is a query, k a key, h a key head, g one of the query heads that share a key
head, and d a position in the head.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tuner import dtypes
from tuner.ops.attention import Attention
from tuner.ops.workload import Inputs, Random, Workload

# To limit its memory, the reference computes this many float64 scores at a time.
REFERENCE_SCORES = 2**25
# The scores' standard deviation. A flat softmax would hide a wrong running maximum.
SCORE_SPREAD = 2
# The paged cache has this many pages that belong to no sequence.
SPARE_PAGES = 7


class ForwardWorkload(Workload):
    """The forward pass takes q, k and v. It returns the output, and optionally the log-sum-exp."""

    cold_inputs = (0, 1, 2)  # the timer keeps q, k and v out of the cache

    def __init__(self, problem: Attention) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        return self._operands(random, (p.batch, p.seq), (p.batch, p.keys))

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        out, lse = self._attend_batch(*inputs)
        return (out, lse) if self.problem.lse else (out,)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.dtype, "fp32") if self.problem.lse else (self.problem.dtype,)

    def inner_error(self) -> float:
        """Allows for a kernel that rounds the probabilities before it multiplies them by v."""
        return 1.5 * dtypes.UNIT_ROUNDOFF[self.problem.dtype]

    def _operands(self, random: Random, queries: tuple[int, ...], keys: tuple[int, ...]) -> Inputs:
        """Returns random q, k and v. `queries` and `keys` are their leading dimensions."""
        p = self.problem
        # If q and k have the standard deviation s, the scores have s * s * scale * sqrt(head_dim).
        spread = (SCORE_SPREAD / (p.scale * p.head_dim**0.5)) ** 0.5
        return (
            random.operand((*queries, p.heads, p.head_dim), p.dtype, spread),
            random.operand((*keys, p.kv_heads, p.head_dim), p.dtype, spread),
            random.operand((*keys, p.kv_heads, p.head_dim), p.dtype),
        )

    def _attend_batch(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        outs, lses = [], []
        for sequence in range(len(q)):
            out, lse = self._attend(q[sequence], k[sequence], v[sequence])
            outs.append(out)
            lses.append(lse)
        return torch.stack(outs), torch.stack(lses)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one sequence's output, and its log-sum-exp as [heads, seq]."""
        v = v.double()
        outs, lses = [], []
        for _, scores in self._scores(q, k):
            outs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).float())
            lses.append(scores.logsumexp(-1).float())
        return torch.cat(outs).flatten(1, 2), torch.cat(lses, -1).flatten(0, 1)

    def _scores(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields the queries in chunks, each as its slice and its masked scores.

        The scores have the shape [kv_heads, group, queries, keys].
        """
        p, k = self.problem, k.double()
        step = max(1, REFERENCE_SCORES // (p.heads * len(k)))
        for start in range(0, len(q), step):
            rows = slice(start, start + step)
            scores = torch.einsum("qhgd,khd->hgqk", self._grouped(q[rows]), k).mul_(p.scale)
            if p.causal:
                # The last query sees every key, and each earlier query sees one key fewer. `triu`
                # selects the keys that each query of this chunk must not see.
                visible_key_count = 1 + start + len(k) - len(q)
                all_pairs = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
                scores.masked_fill_(all_pairs.triu(visible_key_count), -torch.inf)
            yield rows, scores

    def _grouped(self, rows: Tensor) -> Tensor:
        """Splits the heads of [queries, heads, head_dim] into [kv_heads, group], in float64."""
        return torch.unflatten(rows.double(), 1, (self.problem.kv_heads, -1))


class BackwardWorkload(ForwardWorkload):
    """The backward pass takes q, k, v, out, lse and out_grad, and returns three gradients."""

    def inputs(self, random: Random) -> Inputs:
        q, k, v = super().inputs(random)
        out, lse = self._attend_batch(q, k, v)
        return q, k, v, out.to(q.dtype), lse, random.operand(q.shape, self.problem.dtype)

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        by_sequence = [self._gradients(*sequence) for sequence in zip(*inputs, strict=True)]
        q_grads, k_grads, v_grads = zip(*by_sequence, strict=True)
        return torch.stack(q_grads), torch.stack(k_grads), torch.stack(v_grads)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.dtype,) * 3

    def inner_error(self) -> float:
        """Allows for a kernel that also rounds the scores' gradients and each head's partial sum.

        The gradients of k and v are sums over the query heads that share a key head.
        """
        return 2 * super().inner_error()

    def _gradients(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, _lse: Tensor, out_grad: Tensor
    ) -> list[Tensor]:
        """Returns the gradients of q, k and v for one sequence.

        The gradients are computed from the same rounded `out` that the kernel gets, so that the
        rounding of `out` does not count as the kernel's error.
        """
        k, v = k.double(), v.double()
        q_grads, k_grad, v_grad = [], torch.zeros_like(k), torch.zeros_like(v)
        for rows, scores in self._scores(q, k):
            probabilities = scores.softmax(-1)
            chunk_out, chunk_out_grad = self._grouped(out[rows]), self._grouped(out_grad[rows])
            probability_grad = torch.einsum("qhgd,khd->hgqk", chunk_out_grad, v)
            # The softmax's gradient subtracts the probability-weighted mean of `probability_grad`.
            # That mean equals the dot product of a query's `out_grad` and `out`.
            mean = torch.einsum("qhgd,qhgd->hgq", chunk_out_grad, chunk_out).unsqueeze(-1)
            score_grad = (probability_grad - mean) * probabilities
            score_grad *= self.problem.scale
            q_grads.append(torch.einsum("hgqk,khd->qhgd", score_grad, k).flatten(1, 2))
            k_grad += torch.einsum("hgqk,qhgd->khd", score_grad, self._grouped(q[rows]))
            v_grad += torch.einsum("hgqk,qhgd->khd", probabilities, chunk_out_grad)
        return [torch.cat(q_grads).float(), k_grad.float(), v_grad.float()]


class PagedWorkload(ForwardWorkload):
    """Paged prefill takes q, k_cache, v_cache, q_starts, kv_starts and kv_pages.

    A page holds one token. `q` and `kv_pages` list all sequences one after another, and `q_starts`
    and `kv_starts` give the index at which each sequence begins, followed by the total.
    """

    def inputs(self, random: Random) -> Inputs:
        query_counts, key_counts = zip(*self.problem.lengths, strict=True)
        queries, keys = sum(query_counts), sum(key_counts)
        q, k_cache, v_cache = self._operands(random, (queries,), (keys + SPARE_PAGES,))
        # The sequences use the pages in a random order, and never page 0.
        pages = 1 + torch.randperm(
            len(k_cache) - 1, generator=random.generator, device=random.where
        )
        used_pages, free_pages = pages[:keys], pages[keys:]
        # A server's free pages may hold anything. NaN there exposes a kernel that reads them.
        for cache in (k_cache, v_cache):
            cache[0] = torch.nan
            cache[free_pages] = torch.nan
        q_starts = torch.tensor([0, *itertools.accumulate(query_counts)], device=random.where).int()
        kv_starts = torch.tensor([0, *itertools.accumulate(key_counts)], device=random.where).int()
        return q, k_cache, v_cache, q_starts, kv_starts, used_pages.int()

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        q, k_cache, v_cache, q_starts, kv_starts, kv_pages = inputs
        sequences = zip(
            q.split(q_starts.diff().tolist()),
            kv_pages.split(kv_starts.diff().tolist()),
            strict=True,
        )
        outs = []
        for queries, pages in sequences:
            out, _lse = self._attend(queries, k_cache[pages], v_cache[pages])
            outs.append(out)
        return (torch.cat(outs),)
