"""Defines the attention op, which computes softmax(q @ k.T * scale) @ v for each head.

A problem is a forward pass, a backward pass, or a prefill over a paged KV cache. Each `column` of
`Attention` is a flag of `tune attention` and a column of the attention table. A column with
`in_key=False` plays no part in finding a table's row.
"""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from typing_extensions import Self

from tuner import dtypes, values
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops.problem import Problem, column

if TYPE_CHECKING:
    from tuner.ops.workload import Workload

MAX_BATCH = 2**15
MAX_HEADS = 2**12
MAX_SEQ = 2**24
PAGE_SIZE = 1  # CK's batch prefill supports no other page size


def _page_size(text: str) -> int:
    """Parses a page size.

    The wrapper exists only to differ from `values.size`. `Problem` treats a column with that parser
    as a size, like `seq`, and any other column as a type or a layout. `page_size` must count as a
    layout, because paged and unpaged attention need different kernels.
    """
    return values.size(text)


@dataclass(frozen=True, kw_only=True)
class Attention(Problem):
    """Tune attention: forward, backward, or prefill over a paged KV cache."""

    op = "attention"
    axis = "seq"

    batch: int = column(values.size, "Sequences in a batch, rounded up to a power of two.")
    heads: int = column(values.size, "Query heads on this GPU.")
    seq: int = column(values.size, "Queries in a sequence, rounded up to a power of two.")
    head_dim: int = column(values.size, "The size of a head: 64, 128 or 256 for tuned kernels.")
    dtype: str = column(dtypes.parser("bf16", "fp16"), "bf16 or fp16.")
    kv_heads: int = column(values.size, "Key and value heads. Default: --heads.", default=0)
    kv_seq: int | None = column(
        values.size,
        "Keys in a sequence, rounded up to a power of two. Default: --seq.",
        default=None,
    )
    causal: bool = column(
        values.boolean,
        "Apply a causal mask, in which the last query sees every key.",
        default=False,
    )
    lse: bool = column(
        values.boolean, "Also return the log-sum-exp, as training needs.", default=False
    )
    backward: bool = column(values.boolean, "Compute the gradients of q, k and v.", default=False)
    page_size: int | None = column(
        _page_size,
        "Prefill over a paged cache, with this many tokens in a page. CK allows 1.",
        default=None,
    )
    pages: int | None = column(
        values.size,
        "Pages in the whole cache, all of which a kernel must be able to address.",
        default=None,
        in_key=False,
    )
    softmax_scale: float | None = column(
        values.non_negative,
        "The scale used while checking. A tuned kernel is valid for any scale. "
        "Default: head_dim ** -0.5.",
        default=None,
        in_key=False,
    )

    def __post_init__(self) -> None:
        self._default("kv_heads", self.heads)
        if self.kv_seq == self.seq:  # stored as None, so that the shape has only one key in a table
            object.__setattr__(self, "kv_seq", None)
        limits = {"batch": MAX_BATCH, "heads": MAX_HEADS, "seq": MAX_SEQ, "kv_seq": MAX_SEQ}
        for name, limit in limits.items():
            size = getattr(self, name)
            if size and size > limit:
                raise TuneError(f"{name}={size} is over {limit}; lower it")
        if self.heads % self.kv_heads:
            raise TuneError(f"kv_heads={self.kv_heads} must divide heads={self.heads}")
        if self.causal and self.keys < self.seq:
            raise TuneError(f"kv_seq={self.kv_seq} must be seq={self.seq} or more when causal")
        if [self.is_paged, self.lse, self.backward].count(True) > 1:
            raise TuneError("page_size, lse and backward exclude each other; give one")
        if self.page_size not in (None, PAGE_SIZE):
            raise TuneError(
                f"page_size={self.page_size} is not in CK's batch prefill; use {PAGE_SIZE}, "
                "and list the cache's slot for each token"
            )
        if self.softmax_scale == 0:
            raise TuneError("softmax_scale is 0; use a positive number")

    def lookup_shape(self, device: Device) -> Self:
        """Returns the shape whose row serves this call, with its batch and lengths rounded up."""
        return replace(
            self,
            batch=values.next_power_of_two(self.batch),
            seq=values.next_power_of_two(self.seq),
            kv_seq=values.next_power_of_two(self.keys),
        )

    def resized(self, size: int) -> Self:
        """Returns the problem with `size` queries. A causal mask needs at least as many keys."""
        min_keys = size if self.causal else 1
        kv_seq = max(self.kv_seq, min_keys) if self.kv_seq else None
        return replace(self, seq=size, kv_seq=kv_seq)

    def shrunk(self, size: int) -> Self:
        """Returns the problem with at most `size` queries and 3 sequences, for a cheap check."""
        # If `kv_seq` differs from `seq`, up to twice as many keys stay, so that the check can
        # still cover more keys than queries.
        max_keys = 2 * size if self.kv_seq else size
        seq, keys = min(self.seq, size), min(self.keys, max_keys)
        return replace(self, batch=min(self.batch, 3), seq=seq, kv_seq=keys)

    def sizes(self) -> list[int]:
        return [self.batch, self.heads, self.seq, self.head_dim, self.kv_heads, self.keys]

    @property
    def keys(self) -> int:
        """Returns the number of keys in a sequence."""
        return self.kv_seq or self.seq

    @property
    def group(self) -> int:
        """Returns how many query heads share one key head."""
        return self.heads // self.kv_heads

    @property
    def scale(self) -> float:
        return self.softmax_scale or float(self.head_dim**-0.5)

    @property
    def is_paged(self) -> bool:
        return self.page_size is not None

    @functools.cached_property
    def lengths(self) -> list[tuple[int, int]]:
        """Returns the number of queries and of keys in each sequence.

        Paged sequences are measured at varied lengths, from the full length down to about half.
        """
        if not self.is_paged:
            return [(self.seq, self.keys)] * self.batch
        shorter_length = min(self.seq, self.keys)
        lengths = []
        for index in range(self.batch):
            removed = shorter_length * index // (2 * self.batch)
            lengths.append((self.seq - removed, self.keys - removed))
        return lengths

    @functools.cached_property
    def pairs(self) -> int:
        """Returns the number of (query, key) pairs in one head that the mask leaves visible."""
        total = 0
        for queries, keys in self.lengths:
            # A causal mask hides 0 keys from the last query, 1 from the query before, and so on.
            masked = queries * (queries - 1) // 2 if self.causal else 0
            total += queries * keys - masked
        return total

    @property
    def flops(self) -> float:
        # The forward pass multiplies q by k, and the probabilities by v. The backward pass repeats
        # the first product, and needs four more for the gradients.
        products = 5 if self.backward else 2
        return 2 * products * self.pairs * self.heads * self.head_dim

    @functools.cached_property
    def traffic_bytes(self) -> float:
        vectors = sum(queries * self.heads + keys * self.kv_heads for queries, keys in self.lengths)
        # Each query has a vector in q and in the output, and each key has a vector in k and in v.
        # The backward pass also moves the gradients of all four tensors.
        tensors_per_vector = 4 if self.backward else 2
        return tensors_per_vector * vectors * self.head_dim * dtypes.BYTES[self.dtype]

    @property
    def footprint_bytes(self) -> float:
        """Returns the memory that the tensors take, or the paged cache's size if `pages` is set.

        In a paged call, `seq` and `kv_seq` are only upper bounds, so they may overstate the memory.
        """
        if self.pages:  # the cache holds k and v, and a page holds one token
            return 2 * self.pages * self.kv_heads * self.head_dim * dtypes.BYTES[self.dtype]
        return self.traffic_bytes

    def workload(self) -> "Workload":
        from tuner.ops import attention_workload as workloads

        if self.is_paged:
            return workloads.PagedWorkload(self)
        if self.backward:
            return workloads.BackwardWorkload(self)
        return workloads.ForwardWorkload(self)
