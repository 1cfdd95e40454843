"""Chooses each token's experts while a MoE layer is measured.

The draw is seeded, so that the times of different runs can be compared. A routing is `skewed`,
`uniform`, or a count of tokens for each expert, written as `3:0:12`.
"""

import contextlib
import functools
import re
from collections import Counter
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
    """Parses `--routing`. A file's path is replaced by its counts, so that rows need no file."""
    text = text.strip()
    if text.lower() in NAMED or re.fullmatch(r"\d{1,15}(:\d{1,15})+", text):
        return text.lower()
    if not Path(text).is_file():
        raise ValueError("use skewed, uniform, or a file with a token count for each expert")
    counts = [_whole(word) for word in _read_counts(Path(text))]
    if len(counts) < 2:
        raise ValueError("the file must hold a count of tokens for each expert, in order")
    return ":".join(map(str, counts))


def require_match(routing: str, experts: int, topk: int) -> None:
    """Raises `TuneError` if the routing's counts do not fit the layer's experts and `topk`."""
    if routing in NAMED:
        return
    counts = [int(count) for count in routing.split(":")]
    used = sum(count > 0 for count in counts)
    if len(counts) != experts or used < topk:
        raise TuneError(
            f"the routing has {len(counts)} counts, {used} of them above 0; "
            f"give one for each of the {experts} experts, at least {topk} of them above 0"
        )


def has_shared_expert(experts: int, topk: int) -> bool:
    """Returns whether the last expert is a fused shared expert.

    Models have an even number of routed experts, so an odd count means that one was added.
    """
    return experts % 2 == 1 and 1 < topk < experts


@functools.lru_cache(maxsize=256)
def choices(routing: str, tokens: int, experts: int, topk: int) -> Any:
    """Returns an int32 array [tokens, topk] with distinct experts for each token."""
    import numpy as np

    generator = np.random.default_rng(0)
    if routing in NAMED:
        ranks = generator.permutation(experts) + 1.0
        popularity = ranks ** -(SKEW if routing == "skewed" else 0)
        if has_shared_expert(experts, topk):
            popularity[-1] = 1e30
    else:
        popularity = np.array(routing.split(":"), dtype=float) + 1e-30
    # Taking the smallest of these exponential variables is a weighted draw without replacement.
    arrivals = generator.standard_exponential((tokens, experts), dtype=np.float32) / popularity
    return np.argpartition(arrivals, topk - 1, axis=1)[:, :topk].astype(np.int32)


def local_places(experts: int, topk: int, local_experts: int) -> list[int]:
    """Returns each expert's index on the first GPU, or -1. Every GPU holds the shared expert."""
    places = [expert if expert < local_experts else -1 for expert in range(experts)]
    if has_shared_expert(experts, topk) and 1 < local_experts < experts:
        # The shared expert is the last one, and takes the last local place.
        places[local_experts - 1] = -1
        places[-1] = local_experts - 1
    return places


def gpus(experts: int, topk: int, local_experts: int) -> int:
    """Returns the expert-parallel size that gives each GPU `local_experts` experts.

    Several sizes may do so. They all share one row, which is stored under the size returned here.
    """
    routed = local_experts - 1
    if has_shared_expert(experts, topk) and routed and (experts - 1) % routed == 0:
        return (experts - 1) // routed
    return -(-experts // local_experts)


def _read_counts(path: Path) -> list[str]:
    """Returns the counts in a file of bare numbers, or in a CSV with a `count` column."""
    text = read_text(path, 2**20)
    has_header = re.search("[a-df-z]", text, re.IGNORECASE)  # an e may belong to an exponent
    if not has_header:
        return re.findall(r"[^\s,;\[\]]+", text)
    known = ("expert", *_COUNT_COLUMNS)
    sheet = csvfile.read_sheet(
        path, known, lambda columns: any(name in columns for name in _COUNT_COLUMNS), "count"
    )
    column = next(name for name in _COUNT_COLUMNS if name in sheet.columns)
    records = [cells for _, cells in sheet.records]
    records.sort(key=lambda cells: cells.get("expert", "").zfill(8))
    if "expert" in sheet.columns:
        experts = Counter(cells.get("expert", "") for cells in records)
        if repeated := [expert for expert, times in experts.items() if times > 1]:
            raise ValueError(f"expert {repeated[0]} has several rows; give one layer's counts")
    return [cells.get(column, "") for cells in records]


def _whole(word: str) -> int:
    """Parses a count. `torch.histc` and `numpy.savetxt` write counts as floats."""
    with contextlib.suppress(ValueError):
        if 0 <= (count := float(word)) < 1e15 and count.is_integer():
            return int(count)
    raise ValueError(f"the file holds '{word[:40]}'; give a whole number of tokens for each expert")
