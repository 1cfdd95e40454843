"""From model names, configs, logs and lists to shapes. `load_shapes` is the way in."""

import enum
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tuner import csvfile
from tuner.aiter.formats import other_table
from tuner.aiter.lookup import AiterTables
from tuner.errors import TuneError
from tuner.shapes import builtin, lists, logs
from tuner.shapes.config import read_config
from tuner.shapes.model import model_shapes
from tuner.shapes.shape import Buckets, Note, Options, Shape, buckets_of, distinct, in_bucket
from tuner.tabletools.sources import read_sources

HEAD_BYTES = 64 * 2**10
MAX_LOADED_SHAPES = 1_000_000


class Source(enum.Enum):
    NAME = enum.auto()
    CONFIG = enum.auto()
    LIST = enum.auto()
    TABLES = enum.auto()
    LOG = enum.auto()


def load_shapes(
    sources: Iterable[str | os.PathLike[str]],
    options: Options,
    note: Note = lambda _: None,
    aiter: AiterTables | None = None,
) -> list[Shape]:
    """The distinct shapes of all sources. With `aiter`, buckets are those of its lookup."""
    kinds = {path: classify(path) for path in map(Path, sources)}
    is_split = options.tp > 1 or options.ep > 1 or options.fuse_shared
    if is_split and not {Source.NAME, Source.CONFIG} & {*kinds.values()}:
        note("--tp, --ep and --fuse-shared apply to models; these shapes are already one GPU's.")
    shapes = []
    for path, kind in kinds.items():
        found = _load(path, kind, options, note, aiter)
        shapes += [shape for shape in found if not options.ops or shape.problem.op in options.ops]
    if not shapes:
        wanted = " or ".join(options.ops) or "tunable"
        raise TuneError(f"{', '.join(map(str, kinds))}: no {wanted} shape; try another source")
    return distinct(shapes)


def classify(path: Path) -> Source:
    # A checkpoint's folder often has its model's name, and may be quantised otherwise.
    is_own = any(map(os.path.isfile, (path, path / "config.json")))
    if not is_own and builtin.find(str(path)):
        return Source.NAME
    try:
        if path.is_dir():
            return Source.CONFIG if (path / "config.json").exists() else Source.TABLES
        if path == logs.STANDARD_INPUT or path.is_fifo() or path.is_char_device():
            return Source.LOG
        with path.open("rb") as file:
            return _classify_file(path.suffix.lower(), file.read(HEAD_BYTES))
    except OSError as error:
        raise TuneError(
            f"cannot read {path}: {error.strerror}; name a config.json, a log, a shape list, "
            f"or one of {', '.join(builtin.names())}"
        ) from None


def _classify_file(suffix: str, head: bytes) -> Source:
    if suffix in (".log", ".gz") or logs.shows_a_shape(head):
        return Source.LOG
    text = head.decode("utf-8-sig", errors="replace")
    if suffix == ".json" or re.match(r'\s*\{\s*\n[^\0]*"hidden_size"', text):
        return Source.CONFIG
    top = text.splitlines()[: csvfile.MAX_LINES_ABOVE_HEADER]
    names = (re.split(f"[{csvfile.SEPARATORS}]", line.replace('"', "")) for line in top)
    is_list = suffix in (".csv", ".tsv") or any(map(lists.is_header, names))
    return Source.LIST if is_list else Source.LOG


def _load(
    path: Path, kind: Source, options: Options, note: Note, aiter: AiterTables | None
) -> list[Shape]:
    if kind in (Source.NAME, Source.CONFIG):
        config = builtin.find(str(path)) if kind is Source.NAME else None
        config = config or read_config(path / "config.json" if path.is_dir() else path)
        return _reachable(model_shapes(config, options, note), options, aiter)
    if kind is Source.LOG:
        observed = logs.read_log(path, options.family_cells, note)
        groups = {Shape(problem): sizes for problem, sizes in observed.items()}
        is_bucketed = options.buckets is not Buckets.NONE
    else:
        shapes = _listed(path, kind, options)
        is_bucketed = options.buckets is Buckets.LOGS_AND_LISTS
        if not (is_bucketed or options.tokens):
            return shapes
        groups = {}
        for shape in shapes:
            series = replace(shape, problem=shape.problem.resized(1))
            groups.setdefault(series, set()).add(shape.problem.size)
    if options.tokens:
        groups = {series: set(options.tokens) for series in groups}
    elif is_bucketed:
        groups = _bucketed(path, groups, note, aiter)
    return _reachable(_expanded(path, groups), options, aiter)


def _listed(path: Path, kind: Source, options: Options) -> list[Shape]:
    if kind is Source.TABLES:
        return [Shape(row.problem) for row in read_sources([path]).rows()]
    if purpose := other_table(path):
        raise TuneError(f"{path} is AITER's list for {purpose}, which tune does not tune; omit it")
    entries = lists.read_entries(path)
    for entry in entries:
        if options.tokens:
            entry.cells[entry.kind.axis] = "1"
        lists.require_dimensions(entry)
    wanted = (entry for entry in entries if not options.ops or entry.kind.op in options.ops)
    return lists.complete(wanted, options.family_cells)


def _reachable(shapes: list[Shape], options: Options, aiter: AiterTables | None) -> list[Shape]:
    """A size stays as it is, unless lookup would never ask for it."""
    if options.buckets is Buckets.NONE:
        return shapes
    moved = (in_bucket(shape.problem) for shape in shapes)
    problems = map(aiter.reachable, moved) if aiter else moved
    return [replace(s, problem=problem) for s, problem in zip(shapes, problems, strict=True)]


def _bucketed(
    path: Path, groups: dict[Shape, set[int]], note: Note, aiter: AiterTables | None
) -> dict[Shape, set[int]]:
    bucketed, alone = {}, 0
    for series, sizes in groups.items():
        buckets = (aiter.buckets(series.problem, sizes) if aiter else buckets_of(sizes)).values()
        bucketed[series] = set(filter(None, buckets))
        alone += sum(bucket is None for bucket in buckets)
    if bucketed != groups:
        before, after = (sum(map(len, found.values())) for found in (groups, bucketed))
        note(f"{path}: {before:,} shapes fall in {after:,} buckets that lookup reaches.")
    if alone:
        note(f"{path}: left out {alone:,} sizes that are beyond AITER's largest bucket.")
    return bucketed


def _expanded(path: Path, groups: dict[Shape, set[int]]) -> list[Shape]:
    if sum(map(len, groups.values())) > MAX_LOADED_SHAPES:
        raise TuneError(
            f"{path} has over {MAX_LOADED_SHAPES:,} shapes; let `tune shapes` bucket them first"
        )
    return [
        Shape(series.problem.resized(size), series.calls, series.layer)
        for series, sizes in groups.items()
        for size in sorted(sizes)
    ]
