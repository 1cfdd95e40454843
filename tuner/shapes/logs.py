"""Reads the shapes in a log of AITER, TunableOp, hipBLASLt or tune's dispatch, for `sources.py`.

A log repeats a few layers at many batch sizes, in lines that are like `M:48, N:4096, K:512`. Each
`LineFormat` has a pattern that cuts such a line into the batch size, `48`, and the text around it.
That text stands for a series (one layer's shape at any size), and is parsed only once. A log of any
length is read in chunks, and memory grows only with the distinct shapes.
"""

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
# This much of a file is read to tell what kind of file it is.
HEAD_BYTES = 64 * 2**10
# By this point of its log a server has started, and named its GPU if it ever does.
START_BYTES = 4 * 2**20
# No message that names a shape is longer than this.
MAX_MESSAGE_BYTES = 4096
# The limit on distinct shapes allows every size up to 131,072 for each of thirty layers.
MAX_OBSERVED = 4_000_000
# These bound the memory of two caches: the texts already parsed, and the lines already seen.
MAX_REMEMBERED_TEXTS = 50_000
MAX_REMEMBERED_LINE_BYTES = 8 * 2**20
# The user is shown at most this many reasons why lines were left out.
MAX_NOTES = 10
# A model has at least this many kinds of linear layer.
MIN_LAYERS_OF_A_MODEL = 4
# At load, vLLM asks AITER for a layer's row at each of these sizes, until it finds one.
VLLM_SEARCH = frozenset((1, 2, 4, *range(8, 513, 8), 1024, 1536, *(2**n for n in range(11, 19))))

_VALIDATOR_GFX = re.compile(rb"GCN_ARCH_NAME,(gfx\w+)")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
_FORMATS = (*aiter_logs.LINE_FORMATS, *blas.LINE_FORMATS, *log_lines.line_formats())
# A marker is a fixed text that every line of one format contains.
_MARKERS = {format.marker for format in _FORMATS}


@dataclass(frozen=True)
class Log:
    """Holds the shapes and the GPUs that a log shows."""

    observed: dict[Problem, set[int]]
    """The sizes at which each series was seen. A series is given as its problem of size 1."""
    gpus: frozenset[SourceGpu]
    """The GPUs that the log's lines name."""
    logged_once: frozenset[Problem]
    """The series that probably ran at more sizes than the log shows. Newer releases of AITER log
    only the first call of a layer that finds no tuned row."""


def read_log(path: Path, flags: Mapping[str, str], note: Note) -> Log:
    """Reads a log. `flags`, such as `--dtype`, fill in the types that a line does not state.

    Raises:
        TuneError: If the log cannot be read, shows no shape, or is over the limit of shapes.
    """
    scanner = _Scanner(flags)
    with opened(path) as stream:
        for chunk in _chunks(stream):
            scanner.scan(chunk, path)
    observed = {}
    for series, size_texts in scanner.observed.items():
        sizes = {int(text) for text in size_texts}
        sizes.discard(0)  # a rank without tokens logs a size of 0
        if sizes:
            observed[series] = sizes
    if only_probed := _remove_vllm_probes(observed):
        scanner.left_out[_only_probed_reason(only_probed)] = None
    if not observed:
        reason = next(iter(scanner.left_out), "") or (
            "give a UTF-8 log of AITER (at level INFO), TunableOp, hipBLASLt or tune's dispatch, "
            "or the file name of a shape list or a config.json"
        )
        raise TuneError(f"found no shape in {path}: {reason}")
    for reason in scanner.left_out:
        note(f"Left out lines of {path}: {reason}.")
    has_only_aiter_lines = observed.keys() <= scanner.series_in(*aiter_logs.LINE_FORMATS)
    if has_only_aiter_lines:
        note(f"{path} shows only the layers that reach AITER's tables; `tune record` shows all.")
    return Log(observed, frozenset(scanner.gpus), _logged_once(scanner, observed))


def _logged_once(scanner: "_Scanner", observed: dict[Problem, set[int]]) -> frozenset[Problem]:
    """Returns the series of AITER's GEMM lines, if AITER seems to have logged each only once.

    A server runs each layer at many sizes. So if there are enough series for a whole model, and
    each has a single size, then the other sizes are missing from the log.
    """
    aiter_gemms = scanner.series_in(*aiter_logs.GEMM_LINES) & observed.keys()
    each_has_one_size = all(len(observed[series]) == 1 for series in aiter_gemms)
    is_logged_once = len(aiter_gemms) >= MIN_LAYERS_OF_A_MODEL and each_has_one_size
    return frozenset(aiter_gemms) if is_logged_once else frozenset()


def _remove_vllm_probes(observed: dict[Problem, set[int]]) -> list[Problem]:
    """Removes the sizes that vLLM only probed at load, and returns the series left with none.

    vLLM probes AITER's table at the sizes in `VLLM_SEARCH`, and AITER logs each probe as if it were
    a call. Only the other sizes are surely real calls. If the largest of them is 300, the probed
    sizes above 300 are removed. A smaller probed size, such as 64, is kept. AITER logs each size
    only once, so the log would not show a real call at 64 after the probe.
    """
    only_probed = []
    for series, sizes in list(observed.items()):
        # vLLM probes only the layers that have rowwise scales.
        was_probed = series.cells().get("scale") == "rowwise" and sizes.issuperset(VLLM_SEARCH)
        if not was_probed:
            continue
        if largest_call := max(sizes - VLLM_SEARCH, default=0):
            observed[series] = {size for size in sizes if size <= largest_call}
        else:
            only_probed.append(series)
            del observed[series]
    return only_probed


def _only_probed_reason(only_probed: list[Problem]) -> str:
    """Returns the message for the series that vLLM probed and then never called."""
    example = series_title(only_probed[0])
    if len(only_probed) == 1:
        shapes, pronoun = example, "it"
    else:
        shapes, pronoun = f"{len(only_probed)} shapes such as {example}", "them"
    return (
        f"vLLM only searched AITER's tables for {shapes}, found no row, and runs {pronoun} "
        "elsewhere; `tune record` shows where"
    )


def shows_a_shape(text: bytes) -> bool:
    """Returns whether any line of `text` is in one of the known formats."""
    for format in _FORMATS:
        if format.marker in text and format.pattern.search(blas.tidied(text)):
            return True
    return False


def gpus_of(path: Path) -> frozenset[SourceGpu]:
    """Returns the GPUs that a log names while its server starts."""
    return _gpus_in(head(path, START_BYTES))


def _gpus_in(text: bytes) -> frozenset[SourceGpu]:
    gpus = {SourceGpu(gfx=gfx, cu_num=cu_num) for gfx, cu_num in aiter_logs.gpus_in(text)}
    # A results file of TunableOp names its architecture in a `Validator` line.
    gpus.update(SourceGpu(gfx=gfx.decode()) for gfx in _VALIDATOR_GFX.findall(text))
    return frozenset(gpus)


def head(path: Path, size: int = HEAD_BYTES) -> bytes:
    with opened(path) as stream:
        return stream.read(size)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Opens a file, a gzipped file or standard input. A read error becomes a `TuneError`."""
    try:
        if path == STANDARD_INPUT:
            yield sys.stdin.buffer
        elif path.suffix.lower() == ".gz":
            with gzip.open(path) as unzipped:
                yield unzipped
        else:
            with path.open("rb") as stream:
                yield stream
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise TuneError(f"cannot read {path}: {reason}; check the file") from None


class _Scanner:
    """Collects the shapes in the chunks of a log, and leaves the sizes unparsed for speed."""

    def __init__(self, flags: Mapping[str, str]) -> None:
        self.observed: dict[Problem, set[bytes]] = defaultdict(set)
        """The sizes of each series, as their digits. A series is its problem at size 1."""
        self.left_out: dict[str, None] = {}
        """The reasons why lines gave no shape, as an ordered set."""
        self.gpus: set[SourceGpu] = set()
        self._flags = flags
        self._read_bytes = 0
        # Lines that cannot be parsed put their sizes here, which spares `_collect_sizes` a test.
        self._discarded_sizes: set[bytes] = set()
        self._seen_lines: set[bytes] = set()
        self._seen_line_bytes = 0
        self._series_by_format: dict[LineFormat, set[Problem]] = defaultdict(set)
        # Maps a line's text before and after the size to its series' set in `observed`.
        self._sizes_by_text: dict[LineFormat, dict[tuple[bytes, bytes], set[bytes]]] = {
            format: {} for format in _FORMATS
        }

    def series_in(self, *formats: LineFormat) -> set[Problem]:
        """Returns the series that lines of these formats gave."""
        return {series for format in formats for series in self._series_by_format[format]}

    def scan(self, chunk: bytes, path: Path) -> None:
        """Adds the shapes and the GPUs in a chunk of whole lines."""
        if chunk.startswith((b"Gemm", b"ScaledGemm")):  # the lines of a TunableOp file
            chunk = self._without_repeats(chunk)
        chunk = _plain_text(chunk)
        markers = {marker for marker in _MARKERS if _contains(chunk, marker)}
        if blas.HIPBLASLT.marker in markers:
            chunk = blas.tidied(chunk)  # puts each `hipblaslt-bench` command on one line
        # Look for the GPU in the first `START_BYTES`. If none was found there, keep looking, but
        # only in the chunks that have one of AITER's MoE lines, since those lines name the GPU.
        may_name_first_gpu = not self.gpus and aiter_logs.MOE_LINE.marker in markers
        if self._read_bytes < START_BYTES or may_name_first_gpu:
            self.gpus.update(_gpus_in(chunk))
        self._read_bytes += len(chunk)
        for format in self._sizes_by_text:
            if format.marker in markers:
                self._collect_sizes(format, chunk)
        self._discarded_sizes.clear()
        if markers:
            self._require_within_limits(path)

    def _collect_sizes(self, format: LineFormat, chunk: bytes) -> None:
        """Adds the size in each of the chunk's lines of this format to its series in `observed`."""
        sizes_by_text = self._sizes_by_text[format]
        if len(sizes_by_text) > MAX_REMEMBERED_TEXTS:
            sizes_by_text.clear()
        for before, digits, after in format.pattern.findall(chunk):
            try:
                sizes_by_text[before, after].add(digits)
            except KeyError:  # this text is new, so parse it once to find its series
                text_at_size_1 = before + b"1" + after
                sizes_by_text[before, after] = self._size_set_for(format, text_at_size_1)
                sizes_by_text[before, after].add(digits)

    def _without_repeats(self, chunk: bytes) -> bytes:
        """Drops repeated lines. TunableOp's lines have no time or rank, so they repeat exactly."""
        lines = chunk.splitlines(keepends=True)
        # `filterfalse` is quicker than a comprehension, and this runs for every line of the log.
        new_lines = list(itertools.filterfalse(self._seen_lines.__contains__, lines))
        new_text = b"".join(new_lines)
        if self._seen_line_bytes < MAX_REMEMBERED_LINE_BYTES:
            self._seen_lines.update(new_lines)
            self._seen_line_bytes += len(new_text)
        return new_text

    def _size_set_for(self, format: LineFormat, text: bytes) -> set[bytes]:
        """Parses a line, and returns its series' set of sizes. A bad line gets a throwaway set."""
        try:
            series = format.parse(text.decode(errors="replace"), self._flags)
        except TuneError as error:
            if len(self.left_out) < MAX_NOTES:
                reason = str(error).removeprefix(f"{PLACE}: ")  # the prefix is only "a line: "
                self.left_out[reason] = None
            return self._discarded_sizes
        self._series_by_format[format].add(series)
        return self.observed[series]

    def _require_within_limits(self, path: Path) -> None:
        observed = self.observed
        if len(observed) > MAX_SHAPES or sum(map(len, observed.values())) > MAX_OBSERVED:
            raise TuneError(
                f"{path} has over {MAX_SHAPES:,} distinct layers or {MAX_OBSERVED:,} distinct "
                "shapes; split it"
            )


def _plain_text(chunk: bytes) -> bytes:
    """Returns the chunk with ordinary line ends and spaces, and without colour codes."""
    if b"\r" in chunk:  # progress bars end their lines with it
        chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\xa0" in chunk:  # a log that was copied from a web page has no-break spaces
        chunk = chunk.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    if b"\x1b" in chunk:
        chunk = _COLOUR.sub(b"", chunk)
    return chunk


def _contains(chunk: bytes, marker: bytes) -> bool:
    # Searching for single bytes is much quicker, and it rules out most markers.
    return all(byte in chunk for byte in marker) and marker in chunk


def _chunks(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    """Yields whole lines. A very long line, such as a progress bar, comes in overlapping pieces."""
    unfinished_line = b""
    while block := stream.read(CHUNK_BYTES):
        block = unfinished_line + block
        end = block.rfind(b"\n") + 1
        if len(block) - end > MAX_MESSAGE_BYTES:
            # The overlap ensures that a message cut by this piece's end is whole in the next piece.
            yield block
            unfinished_line = block[-MAX_MESSAGE_BYTES:]
        else:
            yield block[:end]
            unfinished_line = block[end:]
    yield unfinished_line + b"\n"
