"""Reads the shapes in a log of any length. Memory grows only with the distinct shapes."""

import contextlib
import gzip
import itertools
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tuner.aiter import logs as aiter_logs
from tuner.errors import TuneError
from tuner.ops import log_lines
from tuner.ops.log_lines import PLACE, LineFormat
from tuner.ops.problem import Problem
from tuner.shapes import blas
from tuner.shapes.gpus import SourceGpu
from tuner.shapes.shape import MAX_SHAPES, Note, series_title

STANDARD_INPUT = Path("-")
# A chunk is small enough to stay in the processor's cache while each format searches it.
CHUNK_BYTES = 256 * 2**10
HEAD_BYTES = 64 * 2**10
# By this point of its log a server has started, and named its GPU if it ever does.
START_BYTES = 4 * 2**20
MAX_MESSAGE_BYTES = 4096
# This allows every size up to 131,072 for each of thirty layers.
MAX_OBSERVED = 4_000_000
MAX_REMEMBERED_TEXTS = 50_000
MAX_REMEMBERED_LINE_BYTES = 8 * 2**20
MAX_NOTES = 10
# A model has at least this many kinds of linear layer, and a server runs each at many sizes.
MIN_LAYERS_OF_A_MODEL = 4
# At load, vLLM asks AITER for a layer's row at each of these sizes, until it finds one.
VLLM_SEARCH = frozenset((1, 2, 4, *range(8, 513, 8), 1024, 1536, *(2**n for n in range(11, 19))))

_VALIDATOR_GFX = re.compile(rb"GCN_ARCH_NAME,(gfx\w+)")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
_FORMATS = (*aiter_logs.LINE_FORMATS, *blas.LINE_FORMATS, *log_lines.line_formats())
_MARKERS = {format.marker for format in _FORMATS}


@dataclass(frozen=True)
class Log:
    observed: dict[Problem, set[int]]
    """The sizes at which each series was seen. A series is given as its problem of size 1."""
    gpus: frozenset[SourceGpu]
    """The GPUs that the log's lines name."""
    logged_once: frozenset[Problem]
    """The series whose other sizes AITER kept out of the log, as its later releases do."""


def read_log(path: Path, flags: Mapping[str, str], note: Note) -> Log:
    """Reads a log. `flags` supplies the types and scales for lines that do not state them.

    Raises:
        TuneError: If the log cannot be read, shows no shape, or is over the limit of shapes.
    """
    scanner = _Scanner(flags)
    with opened(path) as stream:
        for chunk in _chunks(stream):
            scanner.scan(chunk, path)
    # A rank without tokens logs a size of 0.
    found = ((problem, set(map(int, digits)) - {0}) for problem, digits in scanner.observed.items())
    observed = {problem: sizes for problem, sizes in found if sizes}
    if searched := _remove_searches(observed):
        scanner.left_out[
            f"vLLM only searched AITER's tables for {len(searched)} shapes such as "
            f"{series_title(searched[0])}, found no row, and runs them elsewhere; `tune record` "
            "shows where"
        ] = None
    if not observed:
        reason = next(iter(scanner.left_out), "") or (
            "give a UTF-8 log of AITER (at level INFO), TunableOp, hipBLASLt or tune's dispatch, "
            "or the file name of a shape list or a config.json"
        )
        raise TuneError(f"found no shape in {path}: {reason}")
    for reason in scanner.left_out:
        note(f"Left out lines of {path}: {reason}.")
    if scanner.series_in(*aiter_logs.LINE_FORMATS) >= observed.keys():
        note(f"{path} shows only the layers that reach AITER's tables; `tune record` shows all.")
    gemms = scanner.series_in(*aiter_logs.GEMM_LINES) & observed.keys()
    is_once = len(gemms) >= MIN_LAYERS_OF_A_MODEL and all(len(observed[g]) == 1 for g in gemms)
    return Log(observed, frozenset(scanner.gpus), frozenset(gemms if is_once else ()))


def _remove_searches(observed: dict[Problem, set[int]]) -> list[Problem]:
    """Removes the sizes that vLLM only probed at load, and returns the series left with none.

    A series that also ran keeps the probed sizes up to its largest real call. AITER logs each size
    only once, so a probe hides any real call at the same size.
    """
    only_searched = []
    for series, sizes in list(observed.items()):
        if series.cells().get("scale") != "rowwise" or not sizes >= VLLM_SEARCH:
            continue
        if largest_call := max(sizes - VLLM_SEARCH, default=0):
            observed[series] = {size for size in sizes if size <= largest_call}
        else:
            only_searched.append(series)
            del observed[series]
    return only_searched


def shows_a_shape(text: bytes) -> bool:
    return any(f.marker in text and f.pattern.search(blas.tidied(text)) for f in _FORMATS)


def gpus_of(path: Path) -> frozenset[SourceGpu]:
    """Returns the GPUs that a log names while its server starts."""
    return _gpus_in(head(path, START_BYTES))


def _gpus_in(text: bytes) -> frozenset[SourceGpu]:
    of_aiter = {SourceGpu(gfx=gfx, cu_num=cu_num) for gfx, cu_num in aiter_logs.gpus_in(text)}
    return frozenset(of_aiter | {SourceGpu(gfx=g.decode()) for g in _VALIDATOR_GFX.findall(text)})


def head(path: Path, size: int = HEAD_BYTES) -> bytes:
    with opened(path) as stream:
        return stream.read(size)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Opens a file, a gzipped file or standard input. A fault in reading it names the file."""
    try:
        if path == STANDARD_INPUT:
            yield sys.stdin.buffer
        else:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
                yield stream
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise TuneError(f"cannot read {path}: {reason}; check the file") from None


class _Scanner:
    """Collects the shapes in the chunks of a log, with their sizes still as digits."""

    def __init__(self, flags: Mapping[str, str]) -> None:
        self.observed: dict[Problem, set[bytes]] = defaultdict(set)
        self.left_out: dict[str, None] = {}
        self.gpus: set[SourceGpu] = set()
        self._flags = flags
        self._read_bytes = 0
        self._ignored: set[bytes] = set()
        self._lines: set[bytes] = set()
        self._line_bytes = 0
        self._series_by_format: dict[LineFormat, set[Problem]] = defaultdict(set)
        self._sizes_by_text: dict[LineFormat, dict[tuple[bytes, bytes], set[bytes]]] = {
            format: {} for format in _FORMATS
        }

    def series_in(self, *formats: LineFormat) -> set[Problem]:
        """Returns the series that lines of these formats gave."""
        return {series for format in formats for series in self._series_by_format[format]}

    def scan(self, chunk: bytes, path: Path) -> None:
        if chunk.startswith((b"Gemm", b"ScaledGemm")):
            chunk = self._without_repeats(chunk)
        if b"\r" in chunk:  # progress bars end their lines with it
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\xa0" in chunk:  # copied from a web page
            chunk = chunk.replace("\N{NO-BREAK SPACE}".encode(), b" ")
        if b"\x1b" in chunk:
            chunk = _COLOUR.sub(b"", chunk)
        # Searching for single bytes is much quicker, and it rules out most markers.
        possible = (marker for marker in _MARKERS if all(byte in chunk for byte in marker))
        markers = {marker for marker in possible if marker in chunk}
        if blas.HIPBLASLT.marker in markers:
            chunk = blas.tidied(chunk)
        is_first_moe_line = not self.gpus and aiter_logs.MOE_LINE.marker in markers
        if self._read_bytes < START_BYTES or is_first_moe_line:
            self.gpus.update(_gpus_in(chunk))
        self._read_bytes += len(chunk)
        for format, known in self._sizes_by_text.items():
            if format.marker not in markers:
                continue
            if len(known) > MAX_REMEMBERED_TEXTS:
                known.clear()
            for before, digits, after in format.pattern.findall(chunk):
                try:
                    known[before, after].add(digits)
                except KeyError:
                    known[before, after] = self._sizes_of(format, before + b"1" + after)
                    known[before, after].add(digits)
        self._ignored.clear()
        if markers:
            self._require_within_limits(path)

    def _without_repeats(self, chunk: bytes) -> bytes:
        """Drops the lines seen before. TunableOp's have no time or rank, so they repeat exactly."""
        lines = [*itertools.filterfalse(self._lines.__contains__, chunk.splitlines(keepends=True))]
        fresh = b"".join(lines)
        if self._line_bytes < MAX_REMEMBERED_LINE_BYTES:
            self._lines.update(lines)
            self._line_bytes += len(fresh)
        return fresh

    def _sizes_of(self, format: LineFormat, text: bytes) -> set[bytes]:
        """Returns the set that collects the sizes of a line's series, or a throwaway set."""
        try:
            series = format.parse(text.decode(errors="replace"), self._flags)
        except TuneError as error:
            if len(self.left_out) < MAX_NOTES:
                self.left_out[str(error).removeprefix(f"{PLACE}: ")] = None
            return self._ignored
        self._series_by_format[format].add(series)
        return self.observed[series]

    def _require_within_limits(self, path: Path) -> None:
        observed = self.observed
        if len(observed) > MAX_SHAPES or sum(map(len, observed.values())) > MAX_OBSERVED:
            raise TuneError(
                f"{path} has over {MAX_SHAPES:,} distinct layers or {MAX_OBSERVED:,} distinct "
                "shapes; split it"
            )


def _chunks(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    """Yields whole lines. A very long line, such as a progress bar, comes in overlapping pieces."""
    rest = b""
    while block := stream.read(CHUNK_BYTES):
        block = rest + block
        end = block.rfind(b"\n") + 1
        if len(block) - end > MAX_MESSAGE_BYTES:
            yield block
            rest = block[-MAX_MESSAGE_BYTES:]
        else:
            yield block[:end]
            rest = block[end:]
    yield rest + b"\n"
