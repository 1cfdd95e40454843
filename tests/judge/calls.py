"""The calls that the judge saw, and the files in `routes/` that keep those made with AITER on."""

import csv
import functools
from collections import defaultdict
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

ROUTES = Path(__file__).with_name("routes")


@dataclass(frozen=True, order=True, kw_only=True)
class Call:
    """One module's GEMM or MoE call, at every size at which the server makes it in this way."""

    module: str
    """Such as `self_attn.o_proj`."""
    op: str
    """Such as `aiter.gemm_a8w8_blockscale`, `torch.linear`, `wvSplitK` or `triton.<kernel>`."""
    weight: str
    """`NxK`, after the number of experts or heads where there are several matrices."""
    dtype: str
    """The weight's type."""
    stride: int = 0
    """The weight's row stride where it is not K."""
    details: str = ""
    """Other arguments, such as `bias rowwise` or `topk=8 hidden_pad=192`."""
    table: str = ""
    """The variable that names the table which AITER looked into, without `AITER_CONFIG_`."""
    key: str = ""
    """What AITER looked for there, without the size."""
    row: str = ""
    """The name of the kernel in the row that answered."""
    sizes: tuple = ()
    """The values of M, or the token counts."""

    @property
    def shape(self):
        return tuple(map(int, self.weight.split("x")))


def merged(events):
    """Returns one `Call` for all the events that differ only in their size."""
    sizes = defaultdict(set)
    for event in events:
        size = event.pop("size")
        sizes[Call(**event)].add(size)
    return sorted(replace(call, sizes=tuple(sorted(found))) for call, found in sizes.items())


def recorded(server, target, name):
    """Returns the calls of a deployment with AITER e4048607 on, and none of our rows applied."""
    return _read(server, target).get(name, [])


def save(server, target, calls_by_name):
    """Replaces these deployments in the file. Of a row, it keeps only that there is one."""
    kept = _read(server, target) | calls_by_name
    ROUTES.mkdir(exist_ok=True)
    with (ROUTES / f"{server}-{target}.csv").open("w", newline="") as file:
        columns = ["deployment", *(field.name for field in fields(Call))]
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for name, calls in sorted(kept.items()):
            events = [
                asdict(replace(call, sizes=(), row=call.row and "shipped")) | {"size": size}
                for call in calls
                for size in call.sizes
            ]
            for call in merged(events):
                writer.writerow(asdict(call) | {"deployment": name, "sizes": _packed(call.sizes)})
    _read.cache_clear()


@functools.cache
def _read(server, target):
    path, calls = ROUTES / f"{server}-{target}.csv", defaultdict(list)
    for cells in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        name = cells.pop("deployment")
        numbers = {"stride": int(cells["stride"]), "sizes": _unpacked(cells["sizes"])}
        calls[name].append(Call(**cells | numbers))
    return dict(calls)


def _packed(sizes):
    """Writes 1, 8, 16, 24 and 32 as `1 8:32:8`: the first, the last and the step of each run."""
    words, start = [], 0
    while start < len(sizes):
        end = start + 1
        step = sizes[end] - sizes[start] if end < len(sizes) else 0
        while end < len(sizes) and sizes[end] - sizes[end - 1] == step:
            end += 1
        is_run = end - start > 2
        words.append(f"{sizes[start]}:{sizes[end - 1]}:{step}" if is_run else str(sizes[start]))
        start = end if is_run else start + 1
    return " ".join(words)


def _unpacked(text):
    sizes = []
    for word in text.split():
        first, last, step = map(int, word.split(":") if ":" in word else (word, word, 1))
        sizes += range(first, last + 1, step)
    return tuple(sizes)
