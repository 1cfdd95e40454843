"""Chooses each token's experts while a MoE layer is measured, in place of a model's router.

The draw is seeded, so that the times of different runs can be compared. A routing is `skewed`,
`uniform`, or a count of tokens for each expert, written as `3:0:12`.

A fused shared expert is an expert that every token uses, and that a server appends to the routed
experts. Under expert parallelism, the local experts are the experts on one GPU.
"""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tuner import csvfile
from tuner.errors import TuneError
from tuner.files import read_text

NAMED = ("skewed", "uniform")
# An expert's popularity is `rank ** -SKEW`. Of 256 experts, the first gets 12 times the mean.
SKEW = 0.6
_COUNT_COLUMNS = ("count", "counts", "tokens")


def parse(text: str) -> str:
    """Parses `--routing`. A path is replaced by the file's counts, which a table can store."""
    text = text.strip()
    if text.lower() in NAMED or re.fullmatch(r"\d{1,15}(:\d{1,15})+", text):
        return text.lower()
    if not Path(text).is_file():
        raise ValueError("use skewed, uniform, or a file with a token count for each expert")
    counts = [_parse_count(word) for word in _read_counts(Path(text))]
    if len(counts) < 2:
        raise ValueError("the file must hold a count of tokens for each expert, in order")
    return ":".join(map(str, counts))


def require_match(routing: str, experts: int, topk: int) -> None:
    """Raises `TuneError` unless there is a count for each expert, and `topk` counts are above 0."""
    if routing in NAMED:
        return
    counts = [int(count) for count in routing.split(":")]
    used = len(counts) - counts.count(0)
    if len(counts) != experts or used < topk:
        raise TuneError(
            f"the routing has {len(counts)} counts, {used} of them above 0; "
            f"give one for each of the {experts} experts, at least {topk} of them above 0"
        )


def has_shared_expert(experts: int, topk: int) -> bool:
    """Returns whether the last expert is a fused shared expert.

    Models have an even number of routed experts, so an odd count includes a shared expert.
    """
    return experts % 2 == 1 and 1 < topk < experts


@functools.lru_cache(maxsize=256)
def choices(routing: str, tokens: int, experts: int, topk: int) -> Any:
    """Returns an int32 array [tokens, topk] with distinct experts for each token."""
    import numpy as np

    generator = np.random.default_rng(0)
    if routing in NAMED:
        ranks = generator.permutation(experts) + 1.0
        skew = SKEW if routing == "skewed" else 0
        popularity = ranks**-skew
        if has_shared_expert(experts, topk):
            popularity[-1] = 1e30  # every token chooses the shared expert
    else:
        popularity = np.array(routing.split(":"), dtype=float) + 1e-30  # avoids dividing by 0
    # For each token, every expert gets a random waiting time whose rate is the expert's popularity.
    # Taking the `topk` shortest times is a weighted draw without replacement.
    waits = generator.standard_exponential((tokens, experts), dtype=np.float32) / popularity
    return np.argpartition(waits, topk - 1, axis=1)[:, :topk].astype(np.int32)


def local_indices(experts: int, topk: int, local_experts: int) -> list[int]:
    """Returns each expert's index on the first GPU, or -1 for an expert on another GPU.

    Every GPU has the shared expert. With 4 routed experts, a shared expert and 3 local experts, the
    result is [0, 1, -1, -1, 2].
    """
    places = [expert if expert < local_experts else -1 for expert in range(experts)]
    if has_shared_expert(experts, topk) and 1 < local_experts < experts:
        # The shared expert is the last one, and takes the last local place.
        places[local_experts - 1] = -1
        places[-1] = local_experts - 1
    return places


def gpus(experts: int, topk: int, local_experts: int) -> int:
    """Returns the expert-parallel size that gives each GPU `local_experts` experts.

    Several sizes may do so: with 8 experts, 4 to 7 GPUs all give 2 local experts. All of these
    sizes share one row of the table, which is stored under the size returned here.
    """
    if has_shared_expert(experts, topk):
        all_routed, local_routed = experts - 1, local_experts - 1
        if local_routed and all_routed % local_routed == 0:
            return all_routed // local_routed
    return -(-experts // local_experts)  # rounded up


def _read_counts(path: Path) -> list[str]:
    """Returns the counts in a file of bare numbers, or in a CSV with a `count` column."""
    text = read_text(path, 2**20)
    # Any letter means a header, except the e of a number such as 1e3.
    has_header = re.search("[a-df-z]", text, re.IGNORECASE)
    if not has_header:
        return re.findall(r"[^\s,;\[\]]+", text)
    known_columns = ("expert", *_COUNT_COLUMNS)
    sheet = csvfile.read_sheet(path, known_columns, _has_count_column, "count")
    column = next(name for name in _COUNT_COLUMNS if name in sheet.columns)
    records = [cells for _, cells in sheet.records]
    # With leading zeros, the experts' numbers sort in numeric order.
    records.sort(key=lambda cells: cells.get("expert", "").zfill(8))
    if "expert" in sheet.columns:
        rows_per_expert = Counter(cells.get("expert", "") for cells in records)
        for expert, rows in rows_per_expert.items():
            if rows > 1:
                raise ValueError(f"expert {expert} has several rows; give one layer's counts")
    return [cells.get(column, "") for cells in records]


def _has_count_column(columns: Collection[str]) -> bool:
    return any(name in columns for name in _COUNT_COLUMNS)


def _parse_count(word: str) -> int:
    """Parses a count. `torch.histc` and `numpy.savetxt` write counts as floats."""
    with contextlib.suppress(ValueError):
        count = float(word)
        if 0 <= count < 1e15 and count.is_integer():
            return int(count)
    raise ValueError(f"the file holds '{word[:40]}'; give a whole number of tokens for each expert")
