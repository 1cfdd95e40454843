"""Which kernels one AITER has, from its manifests, lists and shipped rows. No GPU is needed."""

import contextlib
import csv
import functools
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.aiter import formats, own_kernels
from tuner.aiter.deploy.folders import digest, in_aiter
from tuner.aiter.formats import FALLBACK_TAG, Format, Split
from tuner.aiter.install import Install
from tuner.aiter.own_kernels import MOE_NAME, block_m_of, kind_of, moe_name
from tuner.devices import ARCHITECTURES
from tuner.errors import TuneError
from tuner.files import read_text, write_atomically
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.paths import toolchain_dir
from tuner.tables.row import TAG, Row

MAX_SPLIT_K = 16
CK_MOE_LIST = "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_ck2stages_common.py"
FLYDSL_MOE_LIST = "aiter/ops/flydsl/moe_kernels.py"
OPUS_LIST = "csrc/opus_gemm/opus_gemm_common.py"
_RUNNER = Path(__file__).with_name("run_lists.py")
_USUAL_PAIRS = {
    ("moe_ck2stages", "moe_ck2stages"),
    ("fmoe_stage1", "moe_ck2stages"),
    ("flydsl_moe1", "flydsl_moe2"),
    ("flydsl_moe1", "flydsl_moe2_layout"),
}
_BLOCK_MS = (16, 32, 64, 128)
_CK_TYPES = {"bf16": "b16", "fp16": "f16", "fp8": "f8", "int8": "i8", "int4": "i4", "fp4": "fp4x2"}
_CK_SCALES = {"none": 0, "tensor": 1, "rowwise": 2, "block": 4}


class Listed(NamedTuple):
    """What the inventory knows of a GEMM kernel."""

    id: int
    splits: tuple[int, ...]
    source: str = ""
    """The file that lists it, as a checkout spells the path."""


class Layers(NamedTuple):
    """The MoE kernels of one kind of layer."""

    whole: dict[str, str]
    """Candidates' names of the one-stage kernels, each with the file that lists it."""
    stages: tuple[dict[tuple[str, int], str], ...]
    """For each stage, by name and `block_m`: the file that lists it."""
    pairs: set[tuple[str, str]]
    """The kinds of stage that work together."""


class Inventory:
    """The kernels that one AITER has for one architecture."""

    def __init__(self, install: Install, gfx: str) -> None:
        self.install = install
        self.gfx = gfx
        self._listed: dict[str, list[dict[str, int]]] = {}
        self._kernels: dict[object, Any] = {}
        self.winners = functools.cache(self._read_winners)

    def gemm_kernels(self, problem: Gemm, format: Format) -> dict[str, Listed]:
        """By a candidate's name. hipBLASLt's solutions are not here: only a GPU can name them."""
        if (key := (format, problem.kind)) not in self._kernels:
            found = dict(self._gemm_kernels(problem, format))
            for row, candidate in self._same_kind(problem, format):
                if candidate.backend == own_kernels.BACKEND and candidate.kernel not in found:
                    number = int(row.number("kernelId") or 0)
                    found[candidate.kernel] = self._gemm_entry(format, candidate.kernel, number)
            op = self.install.source(format.op.module.partition(".")[2].replace(".", "/") + ".py")
            self._kernels[key] = {
                name: entry
                for name, entry in found.items()
                if kind_of(name) in op and kind_of(name) != "hipblaslt"
                # AITER's preshuffled int8 op runs assembly alone, and its fp8 op never does.
                if "q_dtype_w" not in format.shape_columns
                or (kind_of(name) == "asm") == (problem.dtype == "int8")
            }
        kernels: dict[str, Listed] = self._kernels[key]
        return kernels

    def layers(self, problem: Moe) -> Layers:
        if (key := _layer_kind(problem)) not in self._kernels:
            self._kernels[key] = self._layers(problem)
        layers: Layers = self._kernels[key]
        return layers

    def cells(self, problem: Problem, candidate: Candidate) -> dict[str, str]:
        """What a candidate puts into the columns of its table."""
        if layer := MOE_NAME.fullmatch(candidate.kernel):
            return {
                "block_m": layer[1],
                "ksplit": str(Split.COUNT.write(candidate.split_k)),
                "kernelName1": layer[4],
                "kernelName2": layer[5] or "",
                "run_1stage": str(int(not layer[5])),
                "xbf16": str(int(bool(layer[2]))),
                "flat": layer[3] or "0",
            }
        format, (libtype, _, name) = formats.format_of(problem), candidate.kernel.partition(":")
        assert format and isinstance(problem, Gemm)
        is_solution = libtype == "hipblaslt"
        number = (
            name.partition("@")[0]
            if is_solution
            else self.gemm_kernels(problem, format)[candidate.kernel].id
        )
        split = format.split_of(libtype)
        is_counted = split is Split.COUNT and libtype == "asm"  # to which 0 is no count
        return {
            "libtype": libtype,
            "solidx" if "solidx" in format.columns else "kernelId": str(number),
            "splitK": str(candidate.split_k if is_counted else split.write(candidate.split_k)),
            "kernelName": name,
        }

    def sources(self, problem: Problem, candidate: Candidate) -> list[str] | None:
        """The files that list a candidate's kernels. None if this AITER does not have them."""
        found: list[str | None]
        if isinstance(problem, Moe):
            layers, name = self.layers(problem), MOE_NAME.fullmatch(candidate.kernel)
            assert name
            stages = zip(layers.stages, name.group(4, 5), strict=True)
            found = (
                [s.get((n, int(name[1]))) for s, n in stages]
                if name[5]
                else [layers.whole.get(name[0])]
            )
        else:
            format = formats.format_of(problem)
            assert format and isinstance(problem, Gemm)
            entry = self.gemm_kernels(problem, format).get(candidate.kernel)
            found = [entry.source if entry and candidate.split_k in entry.splits else None]
        return None if None in found else list(filter(None, found))

    def ck_stages(self, problem: Moe) -> tuple[list[str], list[str]]:
        """The names that AITER generates for each stage of such a layer."""
        p = problem
        scale = 3 if p.is_microscaled else _CK_SCALES[p.scale]
        common = (*(_CK_TYPES[t] for t in (p.dtype, p.weight_dtype, p.out_dtype)), False, scale)
        first, second = self._run_lists(
            (CK_MOE_LIST, "get_gemm1_kernels_list", *common, p.activation, p.weight_first, True),
            (CK_MOE_LIST, "get_gemm2_kernels_list", *common, not p.weight_first, True),
        )
        # An early release takes every activation that it does not know for GELU.
        return [name for name in first if f"_{p.activation}_" in name], list(second)

    def _read_winners(self, format: Format) -> list[tuple[Row, Candidate]]:
        """The shipped rows of every GPU, each with what it runs."""
        rows = (row for row in self.install.shipped_rows(format) if row[TAG] != FALLBACK_TAG)
        return [(row, own_kernels.candidate_of(row) or row.candidate) for row in rows]

    def _same_kind(self, problem: Problem, format: Format) -> Iterator[tuple[Row, Candidate]]:
        kind = _layer_kind if isinstance(problem, Moe) else _gemm_kind
        wanted, winners = kind(problem), self.winners(format)
        return (
            (row, c) for row, c in winners if row.gfx == self.gfx and kind(row.problem) == wanted
        )

    def _gemm_kernels(self, p: Gemm, format: Format) -> Iterator[tuple[str, Listed]]:
        if p.scale == "tensor" or p.dtype == "fp16":
            plain = format.plain_kernels[: 1 if p.scale == "tensor" else None]
            yield from (
                (f"{lib}:{name}", Listed(n, (1,))) for lib, name, n in plain if not p.preshuffle
            )
            return
        for libtype, name, number in (
            () if p.preshuffle and p.scale == "none" else format.plain_kernels
        ):
            yield f"{libtype}:{name}", Listed(number, (1,))
        for source, entry in self._manifests(format.manifest):
            is_shuffled = "1" in (entry.get("bpreshuffle"), entry.get("bPreshuffle"))
            if is_shuffled == p.preshuffle and (entry.get("bias") == "1" or not p.bias):
                can_split = entry.get("splitK") == "1" or "splitk" in entry["knl_name"]
                splits = _splits(format.asm_split) if can_split else (1,)
                yield f"asm:{entry['knl_name']}", Listed(0, splits, source)
        for libtype, lists in format.lists.items():
            for listed in self._run_lists(*lists):
                for name, number in listed.items():
                    yield f"{libtype}:{name}", self._gemm_entry(format, f"{libtype}:{name}", number)

    def _gemm_entry(self, format: Format, name: str, number: int) -> Listed:
        """opus's module is built with the kernels of the shipped rows, so only they are here."""
        libtype, spelt = kind_of(name), re.search(r"_split_k(\d+)", name)
        can_split = libtype in ("cktile", "asm") or (libtype == "opus" and "splitk" in name)
        splits = (
            _splits(format.split_of(libtype)) if can_split else (int(spelt[1]) if spelt else 1,)
        )
        lists = format.lists.get(libtype, [[OPUS_LIST if libtype == "opus" else ""]])
        return Listed(number, splits, lists[0][0])

    def _layers(self, p: Moe) -> Layers:
        found = Layers({}, ({}, {}), set(_USUAL_PAIRS))
        for _, candidate in self._same_kind(p, formats.MOE):
            if not (name := MOE_NAME.fullmatch(candidate.kernel)):
                continue
            if not name[5]:
                found.whole[candidate.kernel] = ""
            elif candidate.split_k == 1 or "Splitk" in name[4]:
                found.pairs.add((kind_of(name[4]), kind_of(name[5])))
                for kernels, stage in zip(found.stages, name.group(4, 5), strict=True):
                    kernels[stage, int(name[1])] = FLYDSL_MOE_LIST if "flydsl_moe" in stage else ""
        if self.install.why_ignores_ck(p):
            found.pairs.remove(("moe_ck2stages", "moe_ck2stages"))
        for number, stage, source in self._listed_stages(p):
            found.stages[number - 1][stage, block_m_of(stage)] = source
        if not self.install.can.sorts_by_16_for_assembly:
            for stage, block_m in list(found.stages[0]):
                if (kind_of(stage), block_m) == ("fmoe_stage1", 16):
                    del found.stages[0][stage, block_m]
        is_possible = self.install.can.weights_first_in_one_stage or not p.weight_first
        for source, entry in self._manifests(*_one_stage_manifests(p) if is_possible else ()):
            kernel, flat = entry["knl_name"], int(entry.get("flat") or 0)
            xbf16 = bool(flat) or "blockscaleBf16" in kernel
            if entry["smf"] == "0" and not re.search("_multix|[iI]nt4|INT4", kernel):
                found.whole[moe_name(entry["subGU_m"], [kernel], xbf16=xbf16, flat=flat)] = source
        return found

    def _listed_stages(self, p: Moe) -> Iterator[tuple[int, str, str]]:
        """The number and the name of each stage, and the file that lists it."""
        if not p.gated:
            return
        is_uniform = p.weight_dtype == p.dtype and p.scale != "block32"
        if is_uniform or (p.weight_dtype, p.scale) == ("int4", "rowwise"):
            for stage, names in enumerate(self.ck_stages(p), 1):
                yield from ((stage, name, CK_MOE_LIST) for name in names)
        if p.is_microscaled and not p.weight_first:
            yield from ((*stage, FLYDSL_MOE_LIST) for stage in self._flydsl_stages(p))
        if is_uniform and p.dtype in ("fp8", "int8") and p.activation in ("silu", "gelu"):
            variant = "_doweight" * p.weight_first + "_blockscale" * (p.scale == "block")
            types = f"{p.out_dtype}_pertoken{p.dtype.title()}{variant}"
            for source, entry in self._manifests(f"fmoe_2stages/fmoe_stage1_{types}_g1u1.csv"):
                yield 1, entry["knl_name"], source

    def _flydsl_stages(self, p: Moe) -> Iterator[tuple[int, str]]:
        inputs = (p.dtype, p.weight_dtype) * (p.weight_dtype != "int4")
        ending, types = "" if inputs else "_int4_bf16", (*inputs, p.out_dtype)
        firsts, seconds, *in_layout = self._run_lists(
            *((FLYDSL_MOE_LIST, f"get_flydsl_stage{s}_kernels{ending}", *types) for s in (1, 2)),
            *((FLYDSL_MOE_LIST, "get_flydsl_stage2_v2_kernels", *types, m) for m in _BLOCK_MS),
        )
        # A suffix has stage 1 quantise its result, or stage 2 take tiles of a taller sort.
        fused = ("", f"_{p.dtype}") if p.dtype in ("fp4", "fp8") else ("",)
        yield from ((1, name + suffix) for name in firsts for suffix in fused)
        taller = [f"{n}_sbm{m}" for n in seconds for m in _BLOCK_MS if m > block_m_of(n)]
        yield from ((2, name) for name in itertools.chain(seconds, taller, *in_layout))

    def _manifests(self, *patterns: str) -> Iterator[tuple[str, dict[str, str]]]:
        for pattern in filter(None, patterns):
            for path in sorted((self.install.hsa / self.gfx).glob(pattern)):
                source = f"hsa/{path.relative_to(self.install.hsa)}"
                for entry in csv.DictReader(read_text(path).splitlines(), skipinitialspace=True):
                    yield source, entry

    def _run_lists(self, *lists: Sequence[Any]) -> list[dict[str, int]]:
        """Ids by name, of each list. The answer is kept on disk, since some take seconds."""
        files = [in_aiter(self.install.root, file) for file, *_ in lists]
        requests = json.dumps([[str(f), *rest] for f, (_, *rest) in zip(files, lists, strict=True)])
        if requests not in self._listed:
            texts = (path.read_bytes() for path in (_RUNNER, *files) if path.is_file())
            kept = toolchain_dir() / "aiter-lists" / f"{digest(self.gfx, lists, *texts)}.json"
            if kept.is_file():
                answer = kept.read_text()
            else:
                command = [sys.executable, "-IB", str(_RUNNER), self.gfx]
                command.append(str(ARCHITECTURES[self.gfx].lds_bytes))
                answer = subprocess.run(
                    command, input=requests, capture_output=True, text=True, check=True
                ).stdout
                with contextlib.suppress(TuneError):  # a read-only image
                    write_atomically(kept, answer)
            self._listed[requests] = json.loads(answer)
        return self._listed[requests]


inventory_of = functools.cache(Inventory)


def _splits(split: Split) -> tuple[int, ...]:
    most = 8 if split is Split.LOG2 else MAX_SPLIT_K
    return tuple(count for count in range(1, most + 1) if split.write(count) is not None)


def _one_stage_manifests(p: Moe) -> Iterable[str]:
    scalings = {
        ("bf16", "none"): ["noquant"],
        ("fp16", "none"): ["noquant"],
        ("fp8", "rowwise"): ["pertokenFp8"],
        ("int8", "rowwise"): ["pertokenInt8"],
        ("fp8", "block"): ["blockscaleFp8", "blockscaleBf16"],
        ("fp4", "block"): ["pertokenMXfp4"],
    }
    ending = f"g1u{int(p.gated)}_{p.activation}{'_tkw1' * p.weight_first}.csv"
    known = scalings.get((p.dtype, p.scale), []) if p.weight_dtype == p.dtype else []
    return (f"fmoe/{p.activation}/fmoe_{p.out_dtype}_{scaling}_{ending}" for scaling in known)


def _gemm_kind(p: Any) -> tuple[object, ...]:
    return p.dtype, p.out_dtype == "fp16", p.scale, p.preshuffle


def _layer_kind(p: Any) -> tuple[object, ...]:
    """Microscaled kernels take their activation at run time."""
    activation = p.activation if "gelu" in p.activation or not p.is_microscaled else ""
    return p.dtype, p.weight_dtype, p.out_dtype, p.scale, p.gated, p.weight_first, activation
