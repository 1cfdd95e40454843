"""Turns the sources that a user names into the shapes to tune. Start at `load_shapes`.

A source is a model, a log, a profiler's trace, a file of `tune record`, a shape list or a folder of
tables. `classify` tells which, and the loader for that kind then takes three steps:

1. It reads the shapes. `--tokens`, if given, replaces their sizes (M, or a MoE's token count).
2. If a server is named, a `Router` gives each shape its route: the op that the server calls.
3. `Bucketing` reduces the sizes to those worth tuning. If a lookup uses the row at M = 64 for calls
   at 33, 40 and 57, those calls are one bucket, and only 64 is kept. `Options.buckets` says which
   kinds of source are bucketed.

A size that no lookup ever tries is rounded even without bucketing: a MoE call of 48 tokens becomes
64. In step 2, `with_aiter_calls` gives a second shape to each layer that vLLM would move from torch
to AITER if AITER had a row for it, so that both calls are tuned.
"""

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
from tuner.servers.common import with_aiter_activation_type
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
from tuner.shapes.routes import Router, route_notes, with_aiter_calls, with_server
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
from tuner.values import counted

MAX_LOADED_SHAPES = 1_000_000

Sources = Iterable[str | os.PathLike[str]]
SizesBySeries = dict[Shape, set[int]]
"""The sizes at which each layer is called. A key is the layer's shape at size 1."""


class SourceKind(enum.Enum):
    NAME = enum.auto()
    """A built-in model, such as `llama-70b`."""
    HUB = enum.auto()
    """A model's id on Hugging Face."""
    CONFIG = enum.auto()
    """A `config.json`, or a model's folder."""
    LIST = enum.auto()
    """A CSV file with a shape on each line."""
    TABLES = enum.auto()
    """A folder of tuned tables, whose rows give the shapes."""
    LOG = enum.auto()
    TRACE = enum.auto()
    RECORDING = enum.auto()


MODELS = (SourceKind.NAME, SourceKind.HUB, SourceKind.CONFIG)


@dataclass(frozen=True)
class SourceShapes:
    """Holds a workload: the shapes of one source. A model has one for each value of `--tp`."""

    name: str
    source: SourceKind
    shapes: list[Shape]
    gpus: frozenset[SourceGpu] = frozenset()
    """The GPUs that a log, a trace or a recording was made on, if the file names them."""
    model: tuple[ModelConfig, Options] | None = None
    """The config and the options that a model's shapes were derived from."""
    shapeless_ops: tuple[str, ...] = ()
    """The GEMM and MoE ops of a trace or a recording from which no shape could be read."""
    server: Server | None = None
    """The server whose routes the shapes have."""

    def runs_on(self, device: Device) -> bool:
        """Returns whether the device supports the dtype of at least one of the shapes."""
        return any(s.problem.dtype in device.architecture.flops_per_clock for s in self.shapes)

    def on(self, device: Device, note: Note) -> "SourceShapes":
        """Returns the workload for use on `device`.

        If the source comes from another GPU, this drops its profiled times and notes a warning.
        """
        other_gpus = [str(gpu) for gpu in self.gpus if not gpu.could_be(device)]
        if not other_gpus:
            return self
        note(
            f"{self.name} comes from {min(other_gpus)}, and this answer is for "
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
        lookup: The lookup whose buckets the sizes are rounded to. The default is powers of two,
            plus any size at which a row of the installed AITER would hide a tuned row.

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
    is_split = options.each_tp != (1,) or options.ep > 1 or options.dp > 1
    has_model_flags = is_split or options.fuse_shared
    has_model = any(kind in MODELS for kind in kinds.values())
    if has_model_flags and not has_model:
        note(
            "--tp, --dp, --ep and --fuse-shared apply to models; "
            "these sources already hold one GPU's shapes."
        )
    # Notes are collected first, so that a note which several sources share is shown once.
    notes: list[str] = []
    workloads = []
    for path, kind in kinds.items():
        # `--for` may imply a server that `--server` does not name. `with_server` fills it in.
        source_options = with_server(options, is_model=kind in MODELS)
        notes += route_notes(source_options)
        bucketing = Bucketing(source_options, lookup)
        for workload in _load(path, kind, source_options, bucketing, notes.append):
            shapes = [s for s in workload.shapes if not options.ops or s.problem.op in options.ops]
            if shapes:
                workloads.append(replace(workload, shapes=shapes, server=source_options.server))
    for text in dict.fromkeys(notes):
        note(text)
    if not workloads:
        wanted = " or ".join(options.ops) or "tunable"
        raise TuneError(f"{', '.join(map(str, kinds))}: no {wanted} shape; try another source")
    return workloads


def recorded_on(sources: Sources, usual: Device) -> Device:
    """Returns the GPU that the logs, traces and recordings were made on.

    A file may describe its GPU only in part, so several cards can match. `usual` is returned if it
    matches every file, and also if no known card does.
    """
    readers = {
        SourceKind.LOG: logs.gpus_of,
        SourceKind.TRACE: traces.gpus_of,
        SourceKind.RECORDING: recordings.gpus_of,
    }
    gpus: set[SourceGpu] = set()
    for path in filter(os.path.isfile, map(Path, sources)):
        if read := readers.get(classify(path)):
            gpus |= read(path)
    for card in (usual, *CARDS.values()):
        if all(gpu.could_be(card) for gpu in gpus):
            return card
    return usual


def classify(path: Path) -> SourceKind:
    """Returns what kind of source a name or a path is."""
    # A local checkpoint beats a built-in model of the same name, since its quantisation may differ.
    is_local = any(map(os.path.isfile, (path, path / CONFIG_FILE)))
    if not is_local and builtin_config(str(path)):
        return SourceKind.NAME
    if is_hub_id(str(path)):
        return SourceKind.HUB
    try:
        if path.is_dir():
            return SourceKind.CONFIG if is_local else SourceKind.TABLES
        if path == logs.STANDARD_INPUT or path.is_fifo() or path.is_char_device():
            return SourceKind.LOG
        path.stat()  # raises if the file is missing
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
    # A config under another suffix has `{` alone on its first line, and a `hidden_size` field.
    if suffix == ".json" or re.match(r'\s*\{\s*\n[^\0]*"hidden_size"', text):
        return SourceKind.CONFIG
    top_lines = text.splitlines()[: csvfile.MAX_LINES_ABOVE_HEADER]
    rows = (re.split(f"[{csvfile.SEPARATORS}]", line.replace('"', "")) for line in top_lines)
    is_list = suffix in (".csv", ".tsv") or any(lists.is_header(row) for row in rows)
    return SourceKind.LIST if is_list else SourceKind.LOG


def _load(
    path: Path, kind: SourceKind, options: Options, bucketing: Bucketing, note: Note
) -> Iterator[SourceShapes]:
    """Yields a source's workload, or a model's workload for each value of `--tp`."""
    if kind in MODELS:
        config = _read_model_config(path, kind)
        for tp in options.each_tp:
            shapes = _bucketed_model_shapes(config, options, tp, bucketing, note)
            model = config, replace(options, tp=tp)
            yield SourceShapes(_model_name(path, options, tp), kind, shapes, model=model)
    elif kind is SourceKind.TRACE:
        trace = traces.read_trace(path, note)
        shapes = _bucketed_trace_shapes(trace.shapes, options, bucketing)
        yield SourceShapes(str(path), kind, shapes, trace.gpus, shapeless_ops=trace.shapeless_ops)
    elif kind is SourceKind.RECORDING:
        yield _load_recording(path, options, bucketing, note)
    elif kind is SourceKind.LOG:
        yield _load_log(path, options, bucketing, note)
    else:
        yield _load_list(path, kind, options, bucketing, note)


def _load_list(
    path: Path, kind: SourceKind, options: Options, bucketing: Bucketing, note: Note
) -> SourceShapes:
    """Loads a shape list or a folder of tables.

    Its own sizes are bucketed only with `LOGS_AND_LISTS`. The sizes of `--tokens` are not bucketed.
    """
    shapes = _read_list_or_tables(path, kind, options)
    shapes = _with_routes(shapes, Router(options).listed, options)
    if options.buckets is Buckets.LOGS_AND_LISTS or options.tokens:
        sizes_by_series, is_bucketed = _sizes_by_series(shapes), _rounds_to_buckets(options)
        shapes = _shapes_at_sizes(path, sizes_by_series, bucketing, note, is_bucketed=is_bucketed)
    return SourceShapes(path.name or str(path), kind, shapes)


def _load_log(path: Path, options: Options, bucketing: Bucketing, note: Note) -> SourceShapes:
    """Loads a log's shapes, then gives them routes, and then rounds their sizes to buckets."""
    # `dtype_cells` has `--dtype`, `--scale` and `--preshuffle`, for the lines that omit them.
    log = logs.read_log(path, options.dtype_cells, note)
    sizes_by_series = {Shape(problem): sizes for problem, sizes in log.observed.items()}
    is_bucketed = _rounds_to_buckets(options)
    if log.logged_once and not options.tokens:  # the series for which the log lacks most sizes
        cause = f"{path} has one size for each GEMM, since newer AITERs log only the first miss"
        if is_bucketed:
            sizes_by_series |= {Shape(series): set(DEFAULT_TOKENS) for series in log.logged_once}
            note(f"{cause}; using the default sizes for them, which --tokens changes.")
        else:
            note(f"{cause}; --tokens gives the others.")
    if options.tokens:
        sizes_by_series = {series: set(options.tokens) for series in sizes_by_series}
    if options.server:
        router = Router(options)
        routed: list[Shape] = []
        for series, sizes in sizes_by_series.items():
            routed += [router.observed(series.resized(size)) for size in sizes]
        sizes_by_series = _sizes_by_series(with_aiter_calls(routed, options))
    shapes = _shapes_at_sizes(path, sizes_by_series, bucketing, note, is_bucketed=is_bucketed)
    return SourceShapes(str(path), SourceKind.LOG, shapes, log.gpus)


def _load_recording(path: Path, options: Options, bucketing: Bucketing, note: Note) -> SourceShapes:
    """Loads the calls that `tune record` saw, with the routes that it saw."""
    recording = recordings.read_recording(path, note)
    router, shapes = Router(options), []
    is_bucketed = _rounds_to_buckets(options)
    # `calls_to_tune` adds the powers of two between the recorded sizes, which also run under load.
    calls = recording.calls_to_tune() if is_bucketed else recording.calls
    for call in calls:
        # A forward pass makes the call once in each layer that has this shape.
        layer_count = recording.layers[call.problem.resized(1)]
        shape = Shape(call.problem, calls=layer_count)
        for size in options.tokens or [call.problem.size]:
            shapes.append(router.recorded(shape.resized(size), call.route, call.table))
    sizes_by_series = _sizes_by_series(with_aiter_calls(shapes, options))
    shapes = _shapes_at_sizes(path, sizes_by_series, bucketing, note, is_bucketed=is_bucketed)
    return SourceShapes(
        str(path),
        SourceKind.RECORDING,
        shapes,
        recording.gpus,
        shapeless_ops=recording.shapeless_ops,
    )


def _read_model_config(path: Path, kind: SourceKind) -> ModelConfig:
    if kind is SourceKind.HUB:
        return hub_config(str(path))
    config = builtin_config(str(path)) if kind is SourceKind.NAME else None
    return config or read_config(path / CONFIG_FILE if path.is_dir() else path)


def _model_name(path: Path, options: Options, tp: int) -> str:
    """Returns a name such as `llama-70b tp8 fp8 vllm`."""
    name = path.absolute().parent.name if path.name == CONFIG_FILE else path.name
    words = [name, f"tp{tp}"]
    if options.dp > 1:
        words.append(f"dp{options.dp}")
    if options.ep > 1:
        words.append(f"ep{options.ep}")
    words += [options.dtype, options.scale, options.server or ""]
    if options.preshuffle and not options.server:
        words.append("preshuffled")
    if options.fuse_shared:
        words.append("fused-shared")
    return " ".join(filter(None, words))


def _bucketed_model_shapes(
    config: ModelConfig, options: Options, tp: int, bucketing: Bucketing, note: Note
) -> list[Shape]:
    """Returns a model's shapes at the chosen token counts, and at the buckets between them.

    The chosen counts are those of `--tokens`, or else `DEFAULT_TOKENS`. If 32 and 64 are chosen, a
    server also runs captured graphs of 40, 48 and 56 tokens. If the lookup would not round 40 up to
    64, but to 48, then 48 is included too.
    """
    chosen_tokens = set(options.tokens or DEFAULT_TOKENS)
    graph_tokens = served_between(chosen_tokens, options.server, config.text("model_type"))
    if options.buckets is Buckets.NONE:
        wants_graph_sizes = options.with_graph_sizes and not options.tokens
        token_counts = chosen_tokens | graph_tokens if wants_graph_sizes else chosen_tokens
        return model_shapes(config, options, tp, sorted(token_counts), note)
    shapes = model_shapes(config, options, tp, sorted(chosen_tokens | graph_tokens), note)
    shapes = with_aiter_calls(shapes, options)
    # A layer's size may differ from the batch's token count, as when the server pads the batch.
    chosen_sizes = _sizes_by_series(shape for shape in shapes if shape.tokens in chosen_tokens)
    bucketed: list[Shape] = []
    for series, sizes in _sizes_by_series(shapes).items():
        sizes_to_tune = _chosen_and_buckets(series, chosen_sizes[series], sizes, bucketing)
        # `shape_looked_up` may round two sizes to the same shape, which `dict.fromkeys` keeps once.
        bucketed += dict.fromkeys(bucketing.shape_looked_up(series, size) for size in sizes_to_tune)
    return bucketed


def _chosen_and_buckets(
    series: Shape, chosen: set[int], served: set[int], bucketing: Bucketing
) -> list[int]:
    """Returns the `chosen` sizes, and the sizes whose rows the other `served` sizes would use."""
    between = served - chosen
    if between and bucketing.takes_nearest(series):
        # A server's Triton MoE takes the nearest row, so a batch of any size may use another row.
        # This finds all of those rows, which lie at 1, 2, 3, 4, 6, 8, 12 tokens and so on.
        between = set(range(min(served), max(served)))
    return sorted(chosen | bucketing.covering(series, between))


def _bucketed_trace_shapes(
    traced_shapes: list[Shape], options: Options, bucketing: Bucketing
) -> list[Shape]:
    """Routes a trace's shapes, and returns one shape for each bucket that they fall into."""
    router = Router(options)
    traced_by_bucket: dict[Shape, list[Shape]] = defaultdict(list)
    for traced in traced_shapes:
        problem = traced.problem
        if isinstance(problem, Moe) and problem.scheme.has_mxfp4_weights:
            # A trace does not show the type to which AITER quantises such a layer's activations.
            problem = with_aiter_activation_type(problem, options.device())
        for routed in _with_routes([Shape(problem)], router.observed, options):
            sizes = {routed.problem.size}
            if _rounds_to_buckets(options):
                sizes = bucketing.covering(routed, sizes)
            for size in sizes:
                traced_by_bucket[bucketing.shape_looked_up(routed, size)].append(traced)
    shapes = [
        _with_totals(bucket, members, options) for bucket, members in traced_by_bucket.items()
    ]
    return sorted(shapes, key=lambda s: (s.problem.op, s.problem.series, s.problem.size))


def _with_totals(bucket: Shape, traced: list[Shape], options: Options) -> Shape:
    """Returns the bucket with the total calls and the mean time of the `traced` shapes in it."""
    calls = sum(shape.calls for shape in traced)
    total_us = sum(shape.calls * (shape.profiled_us or 0) for shape in traced)
    # The trace's times do not apply to the sizes of `--tokens`.
    mean_us = total_us / calls if total_us and not options.tokens else None
    return replace(bucket, calls=calls, profiled_us=mean_us)


def _rounds_to_buckets(options: Options) -> bool:
    """Returns whether a file's sizes go to buckets. The sizes of `--tokens` are not bucketed."""
    return options.buckets is not Buckets.NONE and not options.tokens


def _with_routes(
    shapes: list[Shape], route: Callable[[Shape], Shape], options: Options
) -> list[Shape]:
    """Returns the shapes with their routes, at the sizes of `--tokens` if it was given.

    `route` is the method of `Router` that suits the kind of source. A layer that may move from
    torch to AITER is returned twice, once with each route.
    """
    if options.tokens:
        all_series = _sizes_by_series(shapes)
        _require_within_limit(len(all_series) * len(options.tokens), "--tokens")
        shapes = []
        for series in all_series:
            shapes += [series.resized(size) for size in options.tokens]
    return with_aiter_calls(map(route, shapes), options)


def _read_list_or_tables(path: Path, kind: SourceKind, options: Options) -> list[Shape]:
    """Returns the shapes as the file or folder gives them, without routes or rounding."""
    if kind is SourceKind.TABLES:
        return [Shape(row.problem) for row in read_sources([path]).rows()]
    entries = lists.read_entries(path)
    for entry in entries:
        if options.tokens:
            # The list need not give M or a token count, since `_with_routes` replaces that size.
            entry.cells[entry.kind.axis] = "1"
        lists.require_dimensions(entry)
    wanted = (entry for entry in entries if not options.ops or entry.kind.op in options.ops)
    # `--dtype`, `--scale` and `--preshuffle` fill in the cells that the list leaves empty.
    return lists.complete(wanted, options.dtype_cells)


def _sizes_by_series(shapes: Iterable[Shape]) -> SizesBySeries:
    sizes_by_series = defaultdict(set)
    for shape in shapes:
        sizes_by_series[shape.resized(1)].add(shape.problem.size)
    return sizes_by_series


def _shapes_at_sizes(
    path: Path,
    sizes_by_series: SizesBySeries,
    bucketing: Bucketing,
    note: Note,
    *,
    is_bucketed: bool,
) -> list[Shape]:
    """Returns a shape for each size of each series, or for each bucket if `is_bucketed`."""
    final_sizes = sizes_by_series
    if is_bucketed:
        final_sizes = {
            series: bucketing.covering(series, sizes) for series, sizes in sizes_by_series.items()
        }
    count_before = sum(len(sizes) for sizes in sizes_by_series.values())
    count_after = sum(len(sizes) for sizes in final_sizes.values())
    _require_within_limit(count_after, path)
    if final_sizes != sizes_by_series:
        before, after = counted(count_before, "shape"), counted(count_after, "bucket")
        note(f"{path}: {before} moved to {after} that lookup reaches.")
    if too_large := bucketing.take_oversized_count():
        sizes_that_are = "1 size that is" if too_large == 1 else f"{too_large:,} sizes that are"
        note(f"{path}: left out {sizes_that_are} beyond the lookup's largest bucket.")
    shapes = []
    for series, sizes in final_sizes.items():
        shapes += [bucketing.shape_looked_up(series, size) for size in sorted(sizes)]
    return shapes


def _require_within_limit(count: int, source: object) -> None:
    if count > MAX_LOADED_SHAPES:
        raise TuneError(
            f"{source} gives over {MAX_LOADED_SHAPES:,} shapes; give fewer sizes, or let `tune "
            "shapes` round a file's sizes first"
        )
