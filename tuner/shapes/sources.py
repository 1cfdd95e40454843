"""Turns models, logs, traces, recordings and lists into shapes. Start at `load_shapes`."""

import enum
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tuner import csvfile
from tuner.devices import CARDS, Device
from tuner.errors import TuneError
from tuner.ops.moe import Moe
from tuner.servers.common import with_activations
from tuner.shapes import lists, logs, recordings, traces
from tuner.shapes.bucketing import Bucketing
from tuner.shapes.config import (
    CONFIG_FILE,
    ModelConfig,
    builtin_config,
    builtin_names,
    hub_config,
    is_hub_id,
    read_config,
)
from tuner.shapes.gpus import SourceGpu
from tuner.shapes.lookups import Lookup
from tuner.shapes.model import model_shapes
from tuner.shapes.routes import Router, route_notes, with_moves, with_server
from tuner.shapes.shape import (
    DEFAULT_TOKENS,
    Buckets,
    Note,
    Options,
    Server,
    Shape,
    distinct,
    served_between,
)
from tuner.tabletools.sources import read_sources

MAX_LOADED_SHAPES = 1_000_000

Sources = Iterable[str | os.PathLike[str]]


class SourceKind(enum.Enum):
    NAME = enum.auto()
    HUB = enum.auto()
    CONFIG = enum.auto()
    LIST = enum.auto()
    TABLES = enum.auto()
    LOG = enum.auto()
    TRACE = enum.auto()
    RECORDING = enum.auto()


MODELS = (SourceKind.NAME, SourceKind.HUB, SourceKind.CONFIG)


@dataclass(frozen=True)
class SourceShapes:
    """Holds the shapes of one source. A model gives one of these for each value of `tp`."""

    name: str
    source: SourceKind
    shapes: list[Shape]
    gpus: frozenset[SourceGpu] = frozenset()
    """The GPUs that a log, a trace or a recording was made on, where it says."""
    model: tuple[ModelConfig, Options] | None = None
    """What a model's shapes were derived from."""
    unread: tuple[str, ...] = ()
    """The ops of a trace or a recording that are GEMMs or MoE layers, and gave no shape."""
    server: Server | None = None
    """The server whose routes the shapes have."""

    def runs_on(self, device: Device) -> bool:
        """Returns whether the device has the type of any of the shapes."""
        return any(s.problem.dtype in device.architecture.flops_per_clock for s in self.shapes)

    def on(self, device: Device, note: Note) -> "SourceShapes":
        """Returns the workload, without a trace's times if another GPU made the trace."""
        others = [str(gpu) for gpu in self.gpus if not gpu.could_be(device)]
        if not others:
            return self
        note(
            f"{self.name} comes from {min(others)}, and this answer is for "
            f"another, {device.card} ({device.folder}); name yours with --target."
        )
        return replace(self, shapes=[replace(s, profiled_us=None) for s in self.shapes])


def load_shapes(
    sources: Sources,
    options: Options,
    note: Note = lambda _: None,
    lookup: Lookup | None = None,
) -> list[Shape]:
    """Returns the distinct shapes of all sources.

    Args:
        sources: Built-in models, Hugging Face ids, and paths of configs, logs, traces, lists and
            tables.
        options: How a model is served, and which sizes and ops to keep.
        note: Is called with a message for whatever is left out, moved or assumed.
        lookup: The lookup whose buckets the sizes are moved to. The default is dispatch's buckets,
            plus any size at which a row of the installed AITER would hide ours.

    Raises:
        TuneError: If a source cannot be read, or none has a shape.
    """
    workloads = load_workloads(sources, options, note, lookup)
    return distinct(shape for workload in workloads for shape in workload.shapes)


def load_workloads(
    sources: Sources,
    options: Options,
    note: Note = lambda _: None,
    lookup: Lookup | None = None,
) -> list[SourceShapes]:
    """Loads sources as `load_shapes` does, and keeps each source's shapes apart."""
    kinds = {path: classify(path) for path in map(Path, sources)}
    is_split = options.each_tp != (1,) or options.ep > 1 or options.dp > 1 or options.fuse_shared
    if is_split and not {*MODELS} & {*kinds.values()}:
        note("--tp, --dp, --ep and --fuse-shared apply to models; these shapes are one GPU's.")
    notes: dict[str, None] = {}
    workloads = []
    for path, kind in kinds.items():
        own = with_server(options, is_model=kind in MODELS)
        notes |= dict.fromkeys(route_notes(own))
        for found in _load(path, kind, own, Bucketing(own, lookup), notes.setdefault):
            shapes = [s for s in found.shapes if not options.ops or s.problem.op in options.ops]
            workloads += [replace(found, shapes=shapes, server=own.server)] if shapes else []
    for text in notes:
        note(text)
    if not workloads:
        wanted = " or ".join(options.ops) or "tunable"
        raise TuneError(f"{', '.join(map(str, kinds))}: no {wanted} shape; try another source")
    return workloads


def recorded_on(sources: Sources, usual: Device) -> Device:
    """Returns the card that the logs, traces and recordings all name, preferring `usual`."""
    readers = {
        SourceKind.LOG: logs.gpus_of,
        SourceKind.TRACE: traces.gpus_of,
        SourceKind.RECORDING: recordings.gpus_of,
    }
    gpus: set[SourceGpu] = set()
    for path in filter(os.path.isfile, map(Path, sources)):
        if read := readers.get(classify(path)):
            gpus |= read(path)
    cards = (usual, *CARDS.values())
    return next((card for card in cards if all(gpu.could_be(card) for gpu in gpus)), usual)


def classify(path: Path) -> SourceKind:
    # A local checkpoint beats a built-in model of the same name, since its quantisation may differ.
    is_own = any(map(os.path.isfile, (path, path / CONFIG_FILE)))
    if not is_own and builtin_config(str(path)):
        return SourceKind.NAME
    if is_hub_id(str(path)):
        return SourceKind.HUB
    try:
        if path.is_dir():
            return SourceKind.CONFIG if is_own else SourceKind.TABLES
        if path == logs.STANDARD_INPUT or path.is_fifo() or path.is_char_device():
            return SourceKind.LOG
        path.stat()
    except OSError as error:
        raise TuneError(
            f"cannot read {path}: {error.strerror}; name a config.json, a log, a trace, a shape "
            f"list, a Hugging Face id, or one of {', '.join(builtin_names())}"
        ) from None
    return _classify_file(path.suffix.lower(), logs.head(path))


def _classify_file(suffix: str, head: bytes) -> SourceKind:
    if recordings.is_recording(head):
        return SourceKind.RECORDING
    if traces.is_trace(head):
        return SourceKind.TRACE
    if suffix in (".log", ".gz") or logs.shows_a_shape(head):
        return SourceKind.LOG
    text = head.decode("utf-8-sig", errors="replace")
    if suffix == ".json" or re.match(r'\s*\{\s*\n[^\0]*"hidden_size"', text):
        return SourceKind.CONFIG
    top = text.splitlines()[: csvfile.MAX_LINES_ABOVE_HEADER]
    names = (re.split(f"[{csvfile.SEPARATORS}]", line.replace('"', "")) for line in top)
    is_list = suffix in (".csv", ".tsv") or any(map(lists.is_header, names))
    return SourceKind.LIST if is_list else SourceKind.LOG


def _load(
    path: Path, kind: SourceKind, options: Options, bucketing: Bucketing, note: Note
) -> Iterator[SourceShapes]:
    if kind in MODELS:
        config = _config(path, kind)
        for tp in options.each_tp:
            shapes = _model(config, options, tp, bucketing, note)
            model = config, replace(options, tp=tp)
            yield SourceShapes(_model_name(path, options, tp), kind, shapes, model=model)
    elif kind is SourceKind.TRACE:
        trace = traces.read_trace(path, note)
        shapes = _traced(trace.shapes, options, bucketing)
        yield SourceShapes(str(path), kind, shapes, trace.gpus, unread=trace.unread)
    elif kind is SourceKind.RECORDING:
        yield _recorded(path, options, bucketing, note)
    elif kind is SourceKind.LOG:
        yield _logged(path, options, bucketing, note)
    else:
        yield _list(path, kind, options, bucketing, note)


def _list(
    path: Path, kind: SourceKind, options: Options, bucketing: Bucketing, note: Note
) -> SourceShapes:
    shapes = _routed(_listed(path, kind, options), Router(options).listed, options)
    if options.buckets is Buckets.LOGS_AND_LISTS or options.tokens:
        is_bucketed = not options.tokens
        shapes = _resized(path, _by_series(shapes), bucketing, note, is_bucketed=is_bucketed)
    return SourceShapes(path.name or str(path), kind, shapes)


def _logged(path: Path, options: Options, bucketing: Bucketing, note: Note) -> SourceShapes:
    log = logs.read_log(path, options.family_cells, note)
    groups = {Shape(problem): sizes for problem, sizes in log.observed.items()}
    is_bucketed = options.buckets is not Buckets.NONE
    if log.logged_once and not options.tokens:
        cause = f"{path} has one size for each GEMM, since newer AITERs log only the first miss"
        if is_bucketed:
            groups |= {Shape(series): set(DEFAULT_TOKENS) for series in log.logged_once}
            note(f"{cause}; took a model's sizes for them, which --tokens changes.")
        else:
            note(f"{cause}; --tokens gives the others.")
    if options.tokens:
        groups = {series: set(options.tokens) for series in groups}
    if options.server:
        calls = (series.resized(size) for series, sizes in groups.items() for size in sizes)
        groups = _by_series(with_moves(map(Router(options).observed, calls), options))
    is_bucketed = is_bucketed and not options.tokens
    shapes = _resized(path, groups, bucketing, note, is_bucketed=is_bucketed)
    return SourceShapes(str(path), SourceKind.LOG, shapes, log.gpus)


def _recorded(path: Path, options: Options, bucketing: Bucketing, note: Note) -> SourceShapes:
    recording = recordings.read_recording(path, note)
    router, shapes = Router(options), []
    is_bucketed = options.buckets is not Buckets.NONE and not options.tokens
    for call in recording.calls_to_tune() if is_bucketed else recording.calls:
        series = Shape(call.problem, recording.layers[call.problem.resized(1)])
        for size in options.tokens or [call.problem.size]:
            shapes.append(router.recorded(series.resized(size), call.route, call.table))
    groups = _by_series(with_moves(shapes, options))
    shapes = _resized(path, groups, bucketing, note, is_bucketed=is_bucketed)
    return SourceShapes(
        str(path), SourceKind.RECORDING, shapes, recording.gpus, unread=recording.unread
    )


def _config(path: Path, kind: SourceKind) -> ModelConfig:
    if kind is SourceKind.HUB:
        return hub_config(str(path))
    config = builtin_config(str(path)) if kind is SourceKind.NAME else None
    return config or read_config(path / CONFIG_FILE if path.is_dir() else path)


def _model_name(path: Path, options: Options, tp: int) -> str:
    """Returns a name such as `llama-70b tp8 fp8 vllm`."""
    name = path.absolute().parent.name if path.name == CONFIG_FILE else path.name
    ranks = [f"{flag}{size}" for flag, size in (("dp", options.dp), ("ep", options.ep)) if size > 1]
    words = [name, f"tp{tp}", *ranks, options.dtype, options.scale, options.server or ""]
    if options.preshuffle and not options.server:
        words.append("preshuffled")
    if options.fuse_shared:
        words.append("fused-shared")
    return " ".join(filter(None, words))


def _model(
    config: ModelConfig, options: Options, tp: int, bucketing: Bucketing, note: Note
) -> list[Shape]:
    """Returns a model's shapes at the chosen token counts, and at the buckets between them.

    Those buckets serve the other batch sizes that the server runs in that range.
    """
    chosen = set(options.tokens or DEFAULT_TOKENS)
    between = served_between(chosen, options.server, config.text("model_type")) - chosen
    if options.buckets is Buckets.NONE:
        is_served = options.with_graph_sizes and not options.tokens
        return model_shapes(
            config, options, tp, sorted(chosen | between if is_served else chosen), note
        )
    shapes = with_moves(model_shapes(config, options, tp, sorted(chosen | between), note), options)
    exact = _by_series(shape for shape in shapes if shape.tokens in chosen)
    bucketed: list[Shape] = []
    for series, sizes in _by_series(shapes).items():
        others = sizes - exact[series]
        if others and bucketing.takes_nearest(series):
            others = set(range(min(sizes), max(sizes)))
        needed = exact[series] | bucketing.covering(series, others)
        bucketed += dict.fromkeys(bucketing.reachable(series, size) for size in sorted(needed))
    return bucketed


def _traced(shapes: list[Shape], options: Options, bucketing: Bucketing) -> list[Shape]:
    """Moves a trace's shapes to their buckets. Sizes that fall together add up their calls."""
    router, together = Router(options), defaultdict(list)
    for shape in shapes:
        problem = shape.problem
        if isinstance(problem, Moe) and problem.scheme.has_mxfp4_weights:
            problem = with_activations(problem, options.device())
        for call in _routed([Shape(problem)], router.observed, options):
            sizes = {call.problem.size}
            if options.buckets is not Buckets.NONE and not options.tokens:
                sizes = bucketing.covering(call, sizes)
            for size in sizes:
                together[bucketing.reachable(call, size)].append(shape)
    summed = []
    for call, same in together.items():
        calls = sum(shape.calls for shape in same)
        total_us = 0 if options.tokens else sum(s.calls * (s.profiled_us or 0) for s in same)
        summed.append(replace(call, calls=calls, profiled_us=total_us / calls or None))
    return sorted(summed, key=lambda s: (s.problem.op, s.problem.series, s.problem.size))


def _routed(shapes: list[Shape], route: Callable[[Shape], Shape], options: Options) -> list[Shape]:
    """Returns the shapes with their routes, at the sizes of `--tokens` if it was given."""
    if options.tokens:
        series = _by_series(shapes)
        _require_few(len(series) * len(options.tokens), "--tokens")
        shapes = [each.resized(size) for each in series for size in options.tokens]
    return with_moves(map(route, shapes), options)


def _listed(path: Path, kind: SourceKind, options: Options) -> list[Shape]:
    if kind is SourceKind.TABLES:
        return [Shape(row.problem) for row in read_sources([path]).rows()]
    entries = lists.read_entries(path)
    for entry in entries:
        if options.tokens:
            entry.cells[entry.kind.axis] = "1"
        lists.require_dimensions(entry)
    wanted = (entry for entry in entries if not options.ops or entry.kind.op in options.ops)
    return lists.complete(wanted, options.family_cells)


def _by_series(shapes: Iterable[Shape]) -> dict[Shape, set[int]]:
    """Returns each series, as its shape of size 1, with its sizes."""
    groups = defaultdict(set)
    for shape in shapes:
        groups[shape.resized(1)].add(shape.problem.size)
    return groups


def _resized(
    path: Path,
    groups: dict[Shape, set[int]],
    bucketing: Bucketing,
    note: Note,
    *,
    is_bucketed: bool,
) -> list[Shape]:
    """Returns each series at its sizes, or at the buckets that serve them."""
    moved = groups
    if is_bucketed:
        moved = {series: bucketing.covering(series, sizes) for series, sizes in groups.items()}
    before, after = (sum(map(len, sizes.values())) for sizes in (groups, moved))
    _require_few(after, path)
    if moved != groups:
        buckets = "1 bucket" if after == 1 else f"{after:,} buckets"
        shapes = "1 shape" if before == 1 else f"{before:,} shapes"
        note(f"{path}: {shapes} moved to {buckets} that lookup reaches.")
    if beyond := bucketing.take_unreachable():
        note(f"{path}: left out {beyond:,} sizes that are beyond the lookup's largest bucket.")
    return [bucketing.reachable(s, size) for s, sizes in moved.items() for size in sorted(sizes)]


def _require_few(count: int, source: object) -> None:
    if count > MAX_LOADED_SHAPES:
        raise TuneError(
            f"{source} gives over {MAX_LOADED_SHAPES:,} shapes; let `tune shapes` bucket them first"
        )
